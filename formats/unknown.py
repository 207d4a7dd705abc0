"""What a path holds that no format recognizes, and which format comes nearest."""

import difflib
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..episodes import DatasetError, Reader
from ..episodes.errors import listing
from ..storage.files import find_files, for_library, refuse_lfs_pointer
from ..storage.hdf5 import HDF5_SUFFIXES, contents_of, open_hdf5

_MOST_FILES = 200


def survey(path: Path) -> tuple[str, list[str]]:
    """A description, and all the names that were seen."""
    files = list(islice(find_files(path, ("",)), _MOST_FILES)) if path.is_dir() else [path]
    names = [file.relative_to(path if path.is_dir() else path.parent).as_posix() for file in files]
    archives = [file for file in files if file.suffix.lower() in (*HDF5_SUFFIXES, ".npz", ".zip")]
    first = path if path.is_file() else next(iter(archives), None)
    found, inner = _inside(first) if first else ("", [])
    if path.is_dir():
        own = listing(sorted(entry.name for entry in path.iterdir()))
        found = f"{own}, where {first.name} is {found}" if first else own
    return found, names + inner


def nearest(names: list[str], readers: Mapping[str, type[Reader]]) -> str | None:
    """The format most of whose landmarks are among these names, or nearly."""
    parts = [part for name in names for part in name.lower().split("/")]
    suffixes = {Path(part).suffix.partition("-")[0].replace(".h5", ".hdf5") for part in parts}
    words = suffixes | {re.sub(r"_?\d+$", "", part) for part in parts}

    def weight(mark: str) -> float:
        if mark.startswith("."):
            return 2 * (mark in words)
        return 1 if mark in words else 0.5 * bool(difflib.get_close_matches(mark, words, 1, 0.7))

    def score(name: str) -> float:
        return sum(map(weight, readers[name].landmarks))

    best = max(readers, key=score)
    return best if score(best) >= 1 else None


def _inside(path: Path) -> tuple[str, list[str]]:
    refuse_lfs_pointer(path, "a dataset")
    try:
        if path.suffix.lower() in HDF5_SUFFIXES:
            with open_hdf5(path) as file:
                shapes = {key: dataset.shape for key, dataset in contents_of(file).datasets.items()}
            found = listing(f"{key} {shape}" for key, shape in shapes.items())
            return f"HDF5 with {found}", list(shapes)
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(for_library(path)) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()[:_MOST_FILES]]
            return f"an archive of {listing(names)}", names
        with path.open("rb") as file:
            return f"a file that starts with {file.read(16)!r}", []
    except (DatasetError, OSError) as error:
        return f"a file that does not open ({error})", []
