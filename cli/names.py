"""The formats' short names, where LightningCLI looks names up: among a class's subclasses."""

from functools import cache

from ..datamodules.registry import DATAMODULES


@cache
def register_short_names() -> list[type]:
    """Make each name resolve to `<this module>.<name>`. The cache keeps the subclasses alive."""
    return [type(name, (real,), {"__module__": __name__}) for name, real in DATAMODULES.items()]


def __getattr__(name: str) -> type:
    # Importing a name gives the real class, since checkpoints file state under its class name.
    if name not in DATAMODULES:
        raise AttributeError(name)
    return DATAMODULES[name]
