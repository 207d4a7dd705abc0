"""DataModules by name."""

import inspect
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..episodes import Reader
from ..episodes.errors import check_choice
from ..formats.registry import detect_among, format_names, registered_class
from ..formats.source import Roots, options_of
from ..storage import Cache
from .aloha import AlohaDataModule
from .arrays import ArraysDataModule
from .base import FormatDataModule
from .d4rl import D4rlDataModule
from .lerobot import LeRobotDataModule
from .maniskill import ManiSkillDataModule
from .mcap import McapDataModule
from .memmap import MemmapDataModule
from .minari import MinariDataModule
from .mixture import MixtureDataModule
from .normalization_mixin import NormalizationMixin
from .rlds import RldsDataModule
from .robomimic import RobomimicDataModule
from .stitched import StitchedDataModule
from .trajectory import TrajectoryDataModule
from .transform_mixin import TransformMixin
from .zarr import ZarrDataModule

__all__ = ["DATAMODULES", "FORMATS", "create", "datamodule_class", "datamodule_names", "detect"]

FORMATS: dict[str, type[FormatDataModule]] = {
    "lerobot": LeRobotDataModule,
    "rlds": RldsDataModule,
    "zarr": ZarrDataModule,
    "memmap": MemmapDataModule,
    "trajectory": TrajectoryDataModule,
    "stitched": StitchedDataModule,
    "robomimic": RobomimicDataModule,
    "aloha": AlohaDataModule,
    "minari": MinariDataModule,
    "d4rl": D4rlDataModule,
    "maniskill": ManiSkillDataModule,
    "mcap": McapDataModule,
    "arrays": ArraysDataModule,
}
DATAMODULES: dict[str, Any] = {**FORMATS, "mixture": MixtureDataModule}


def create(name: str, **options: Any) -> Any:
    """Build the DataModule that is called `name`, such as `create("aloha", root="data")`."""
    return datamodule_class(name)(**options)


def detect(
    root: str | Path, storage_options: Mapping[str, Any] | None = None, cache: Cache | None = None
) -> str:
    """The name of the format that `root` holds."""
    readers = {name: kind.reader_class for name, kind in FORMATS.items()}
    return detect_among(readers, root, storage_options, cache)


def datamodule_names() -> list[str]:
    return sorted({*DATAMODULES, *format_names()})


def datamodule_class(name: str) -> Any:
    if name in DATAMODULES:
        return DATAMODULES[name]
    check_choice("format", name, datamodule_names())
    registered = registered_class(name)
    return _around(name, registered) if issubclass(registered, Reader) else registered


@cache
def _around(name: str, reader: type[Reader]) -> type:
    """The DataModule of a format whose package registers only a reader."""
    own = options_of(reader)

    class Plugin(TransformMixin, NormalizationMixin, FormatDataModule):
        reader_class = reader

        def __init__(self, root: Roots, **kwargs: Any) -> None:
            vars(self).update({option: kwargs.pop(option, own[option].default) for option in own})
            super().__init__(root=root, **kwargs)

    # Hyperparameters and the command line find a class's options in its signature.
    *first, rest = inspect.signature(Plugin.__init__).parameters.values()
    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own.values()]
    vars(Plugin.__init__)["__signature__"] = inspect.Signature([*first, *named, rest])
    Plugin.__name__ = Plugin.__qualname__ = name
    return Plugin


def __getattr__(name: str) -> type:
    # Pickles and configs name such a class by this module.
    if name not in format_names():
        raise AttributeError(name)
    return datamodule_class(name)
