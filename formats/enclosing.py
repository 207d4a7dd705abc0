"""Whether a place that is to be written lies in a dataset."""

from collections.abc import Iterable
from pathlib import Path

from ..episodes.errors import mismatch
from ..episodes.pins import SelfPinned
from ..storage.remote import is_remote

# What lies in a dataset's own folder. Detection would not do, since it searches all that is below.
_MARKERS = (
    "meta/info.json",
    "dataset_info.json",
    ".zgroup",
    "zarr.json",
    "video.bin",
    "seq_lengths.pkl",
    "episode_*.hdf5",
    "episode_*.mcap",
    "train.npz",
    "data/metadata.json",
    "*_0.mcap",
)


def holder_of(path: Path, roots: Iterable[Path]) -> Path | None:
    """The dataset that a file would be part of, by its name or by where links lead."""
    for root in (root for root in roots if not is_remote(root)):
        if path.is_relative_to(root) or path.resolve().is_relative_to(root.resolve()):
            return root
    return None


def refuse_inside_dataset(out: Path, roots: Iterable[Path]) -> None:
    """`roots` are datasets whatever they hold. Links are followed."""
    own = {root.resolve() for root in roots if not isinstance(root, SelfPinned)}
    for folder in (real := out.resolve(), *real.parents):
        marker = next((path for name in _MARKERS for path in folder.glob(name)), None)
        if marker or folder in own:
            found = f"the dataset {folder}" + (f", which has {marker.name}" if marker else "")
            found = found if folder == real else f"one inside {found}"
            raise mismatch(out, "out", "a folder of its own", found, "Name a new one elsewhere.")
