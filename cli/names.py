"""The formats' short names as classes, since that is how LightningCLI looks names up."""

from typing import Any

from ..datamodules.registry import DATAMODULES


def _alias(name: str, real: type) -> type:
    # Checkpoints file a DataModule's state under its class name, so this must be the real class.
    def build_real(cls: type, *arguments: Any, **options: Any) -> Any:
        return real(*arguments, **options)

    return type(name, (real,), {"__new__": build_real, "__module__": __name__})


def register_short_names() -> None:
    for name, real in DATAMODULES.items():
        if name not in globals():
            globals()[name] = _alias(name, real)


def __getattr__(name: str) -> type:
    """A saved config that names a class here opens in any LightningCLI."""
    if name not in DATAMODULES:
        raise AttributeError(name)
    register_short_names()
    return globals()[name]
