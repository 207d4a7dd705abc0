"""Readers by name, and the name for a path."""

from collections.abc import Iterable, Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from ..episodes import Reader
from ..episodes.errors import check_choice, listing, mismatch
from ..episodes.outages import outages_raised
from ..storage import Cache
from ..storage.remote import located
from . import unknown
from .aloha import AlohaReader
from .arrays import SUFFIXES as EPISODE_SUFFIXES
from .arrays import ArraysReader
from .d4rl import D4rlReader
from .lerobot import LeRobotReader
from .maniskill import ManiSkillReader
from .mcap import McapReader
from .memmap import MemmapReader
from .minari import MinariReader
from .rlds import RldsReader
from .robomimic import RobomimicReader
from .stitched import StitchedReader
from .trajectory import TrajectoryReader
from .zarr import ZarrReader

ENTRY_POINT_GROUP = "robofeed.formats"

# In the order of detection: formats with a marker file come before those found by a search.
BUILT_IN: dict[str, type[Reader]] = {
    "lerobot": LeRobotReader,
    "rlds": RldsReader,
    "zarr": ZarrReader,
    "memmap": MemmapReader,
    "trajectory": TrajectoryReader,
    "stitched": StitchedReader,
    "robomimic": RobomimicReader,
    "aloha": AlohaReader,
    "minari": MinariReader,
    "d4rl": D4rlReader,
    "maniskill": ManiSkillReader,
    "mcap": McapReader,
    "arrays": ArraysReader,
}
# It would take what belongs to another package's format.
_LAST = "arrays"


def format_names() -> list[str]:
    """Ours, and then those of other packages. None of these is imported for it."""
    return [*BUILT_IN, *_plugins()]


def registered_class(name: str) -> Any:
    """A format's reader class or, if its package registered that, its DataModule class."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    check_choice("format", name, sorted(format_names()))
    entry, fix = _plugins()[name], "Correct that package, or remove it."
    where, expected = f"{ENTRY_POINT_GROUP}: {name} = {entry.value}", "a Reader or DataModule class"
    try:
        found = entry.load()
    except Exception as error:  # Importing a package can raise anything.
        raise mismatch(where, "entry point", expected, repr(error), fix) from error
    reader = getattr(found, "reader_class", found)
    if not (isinstance(reader, type) and issubclass(reader, Reader)):
        raise mismatch(where, "entry point", expected, repr(found), fix)
    return found


def reader_class(name: str) -> type[Reader]:
    found = registered_class(name)
    return getattr(found, "reader_class", found)


def detect(
    root: str | Path, storage_options: Mapping[str, Any] | None = None, cache: Cache | None = None
) -> str:
    """The name of the format that `root` holds."""
    return detect_among(BUILT_IN, root, storage_options, cache)


def detect_among(
    readers: Mapping[str, type[Reader]],
    root: str | Path,
    storage_options: Mapping[str, Any] | None,
    cache: Cache | None,
) -> str:
    """These readers are asked before other packages'."""
    path = located(root, "root", storage_options, cache)
    # Listing other packages' formats takes longer than a small dataset's whole start.
    with outages_raised():
        name = next((n for n in readers if n != _LAST and readers[n].recognizes(path)), None)
        if name := name or _recognize(path, [*_plugins(), _LAST]):
            return name
    found, names = unknown.survey(path)
    fix = "Point at the dataset's own folder, or name its format (`--format`) to learn what is missing."
    if any(name.lower().endswith(EPISODE_SUFFIXES) for name in [path.name, *names]):
        fix += f" If each file is one episode, the format is {_LAST!r}."
    if near := unknown.nearest(names, BUILT_IN):
        fix = f"The nearest is {near!r}, which has {listing(BUILT_IN[near].landmarks)}. {fix}"
    raise mismatch(path, "format", f"one of {listing(sorted(format_names()))}", found, fix)


def other_format_hint(readers: Iterable[Reader]) -> str | None:
    """What to add to an error if a root holds another format than the one that failed on it."""
    for reader in readers:
        root = reader.root
        # Its own format may still answer, if only a failing disk hid it.
        name = root.exists() and not reader.recognizes(root) and _recognize(root, BUILT_IN)
        if name and not isinstance(reader, BUILT_IN[name]):
            used = type(reader).__name__.removesuffix("Reader")
            return f"{root} holds the format {name!r}: use that in place of {used}."
    return None


def _recognize(path: Path, names: Iterable[str]) -> str | None:
    return next((name for name in names if reader_class(name).recognizes(path)), None)


def _plugins() -> dict[str, EntryPoint]:
    found = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name)
    return {entry.name: entry for entry in found if entry.name not in BUILT_IN}
