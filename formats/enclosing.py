"""Whether a place that is to be written lies in a dataset."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from ..episodes.errors import mismatch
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
    real = out.resolve()
    own = [(root.resolve(), "")] if (root := holder_of(out, roots)) else []
    marked = (
        (folder, f", which has {marker.name}")
        for folder in (real, *real.parents)
        for name in _MARKERS
        for marker in folder.glob(name)
    )
    for folder, proof in chain(own, marked):
        found = f"{'' if folder == real else 'one inside '}the dataset {folder}{proof}"
        raise mismatch(out, "out", "a folder of its own", found, "Name a new one elsewhere.")
