"""The formats' short names, where LightningCLI looks names up: among a class's subclasses."""

from functools import cache

from ..datamodules import FormatDataModule
from ..datamodules.registry import DATAMODULES, datamodule_class, datamodule_names


@cache
def register_short_names() -> list[type]:
    """Make each name resolve to `<this module>.<name>`. The cache keeps the subclasses alive."""
    return [
        type(name, (DATAMODULES.get(name, _Plugin),), {"__module__": __name__})
        for name in datamodule_names()
    ]


class _Plugin(FormatDataModule):
    """Stands in for another package's class, which is imported only if it is used."""


def class_path(kind: type) -> str:
    if kind in DATAMODULES.values():
        return f"robofeed.datamodules.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def __getattr__(name: str) -> type:
    # Importing a name gives the real class, since checkpoints file state under its class name.
    if name not in datamodule_names():
        raise AttributeError(name)
    return datamodule_class(name)
