"""The arrays of an HDF5 file, behind the interface that `Npz` has."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..episodes.errors import DatasetError
from ..episodes.progress import with_progress
from .cache import Cache
from .hdf5 import contents_of, open_hdf5, own_item, start_of, unwritten
from .notes import Notes
from .remote import is_remote
from .rows import mapped
from .store import BLOCK_BYTES


class Member(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int | None
    fault: str | None


class Hdf5Arrays:
    """They are mapped where they are stored plain, and unpacked once where not.

    Attributes:
        others: The dtypes of the arrays that hold no numbers.
        links: Errors about the links that are not followed.
    """

    def __init__(self, path: Path, cache: Cache, notes: Notes) -> None:
        self.path, self._cache, self._pins = path, cache, notes.pins
        members, self.others, self.links = notes.about(path, ["arrays", 4], self._survey)
        self.members = {
            key: Member(tuple(shape), np.dtype(dtype), *others)
            for key, (shape, dtype, *others) in members.items()
        }

    def load(self, key: str) -> Any:
        """An array or, for wide plain rows in an object store, `FetchedRows`."""
        shape, dtype, offset, fault = self.members[key]
        if fault:
            raise DatasetError(fault)
        with self._pins.unchanged(self.path):
            if offset is not None and (len(shape) > 2 or not is_remote(self.path)):
                return mapped(self.path, dtype, shape, offset)
            facts = ["hdf5 array", self._pins.stamp(self.path), key]
            return self._cache.array(facts, shape, dtype.name, lambda: self._blocks(key))

    def _blocks(self, key: str) -> Iterator[np.ndarray]:
        with self._pins.unchanged(self.path), open_hdf5(self.path) as file:
            dataset = own_item(file, key)
            # Whole chunks, so that none is unpacked twice.
            unit = dataset.chunks[0] if dataset.chunks else 1
            unit_bytes = unit * math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
            rows = unit * max(1, BLOCK_BYTES // max(1, unit_bytes))
            for start in with_progress(range(0, len(dataset), rows), f"Unpacking {key}", "block"):
                yield dataset[start : start + rows]

    def _survey(self) -> list[dict[str, Any]]:
        found, others = {}, {}
        with open_hdf5(self.path) as file:
            datasets, links = contents_of(file)
            for key, dataset in datasets.items():
                if dataset.dtype.kind not in "fiub":
                    others[key] = str(dataset.dtype)
                elif dataset.shape:
                    fault = unwritten(self.path, key, dataset)
                    offset = start_of(dataset) if dataset.dtype.isnative and not fault else None
                    found[key] = [dataset.shape, dataset.dtype.str, offset, fault and str(fault)]
        return [found, others, links]
