"""DataModules by name, and the name for a path."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..episodes.errors import check_choice, listing, mismatch
from ..storage.files import existing
from .aloha import AlohaDataModule
from .base import FormatDataModule
from .lerobot import LeRobotDataModule
from .memmap import MemmapDataModule
from .mixture import MixtureDataModule
from .rlds import RldsDataModule
from .robomimic import RobomimicDataModule
from .stitched import StitchedDataModule
from .trajectory import TrajectoryDataModule
from .zarr import ZarrDataModule

# In the order of detection: formats with a marker file come before those found by a search.
FORMATS: dict[str, type[FormatDataModule]] = {
    "lerobot": LeRobotDataModule,
    "rlds": RldsDataModule,
    "zarr": ZarrDataModule,
    "memmap": MemmapDataModule,
    "trajectory": TrajectoryDataModule,
    "stitched": StitchedDataModule,
    "robomimic": RobomimicDataModule,
    "aloha": AlohaDataModule,
}
DATAMODULES: dict[str, Any] = {**FORMATS, "mixture": MixtureDataModule}


def create(name: str, **options: Any) -> Any:
    """Build the DataModule that is called `name`, such as `create("aloha", root="data")`."""
    check_choice("format", name, sorted(DATAMODULES))
    return DATAMODULES[name](**options)


def detect(root: str | Path) -> str:
    """The name of the format that `root` holds."""
    path = existing(root, "root")
    if name := _recognize(path):
        return name
    found = listing(sorted(p.name for p in path.iterdir())) if path.is_dir() else "another file"
    fix = "Point at the dataset's own folder, or name its format to learn what is missing."
    raise mismatch(path, "format", f"one of {listing(sorted(FORMATS))}", found, fix)


def other_format_hint(used: type[FormatDataModule], roots: Sequence[Path]) -> str | None:
    """What to add to an error if a root holds another format than the one that failed on it."""
    for root in roots:
        if root.exists() and not used.reader_class.recognizes(root) and (name := _recognize(root)):
            return f"{root} holds the format {name!r}: use that in place of {used.__name__}."
    return None


def _recognize(path: Path) -> str | None:
    return next((n for n, kind in FORMATS.items() if kind.reader_class.recognizes(path)), None)
