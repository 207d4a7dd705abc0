"""Rows of HDF5 datasets, read by file offset wherever they are stored unfiltered."""

import atexit
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...episodes.cached import cached
from ...episodes.reader import Span
from ..files import open_plainly, unreadable
from ..runs import from_runs, to_runs
from .contents import own_item
from .opening import naming_the_file, open_file

# Reads by offset hold one more file per thread, which keeps a process within 64.
MOST_OPEN_FILES = 32


# The files that this process keeps open, the most recently used last. Dropping an entry closes
# its file as soon as no thread is reading from it.
_kept_open: dict[Path, tuple[h5py.File, dict[str, h5py.Dataset]]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_kept_open.clear)
# HDF5 would close a Python file only after the interpreter has gone.
atexit.register(_kept_open.clear)


@contextmanager
def _kept_dataset(path: Path, key: str) -> Iterator[h5py.Dataset]:
    with naming_the_file(path):
        file, datasets = _kept_open[path] = _kept_open.pop(path, None) or (open_file(path), {})
        for oldest in list(_kept_open)[:-MOST_OPEN_FILES]:
            _kept_open.pop(oldest, None)
        if key not in datasets:
            datasets[key] = own_item(file, key)
        yield datasets[key]


def row_layout(dataset: h5py.Dataset) -> list[Any]:
    """All that `Hdf5Rows` needs to know about a dataset that was written in full, as JSON data."""
    return [dataset.dtype.str, dataset.shape[1:], _row_offsets(dataset)]


def start_of(dataset: h5py.Dataset) -> int | None:
    """Where its bytes start in the file, if they lie there in one piece and as NumPy has them."""
    start = dataset.id.get_offset()
    return start if start is not None and _has_numpys_bytes(dataset) else None


def _has_numpys_bytes(dataset: h5py.Dataset) -> bool:
    if dataset.dtype.hasobject or dataset.file.userblock_size or not dataset.size:
        return False
    # NumPy has no flags of four bytes, nor numbers with a bit offset or unused bits.
    is_number = dataset.dtype.kind in "fiub"
    return not is_number or dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)


def _row_offsets(dataset: h5py.Dataset) -> list[list[int]] | None:
    """Where each row starts in the file, as runs, if rows are stored as they are."""
    if dataset.id.get_create_plist().get_nfilters() or not _has_numpys_bytes(dataset):
        return None
    row_bytes = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
    if dataset.chunks is None:
        start = dataset.id.get_offset()
        return None if start is None else [[start, row_bytes], [1, len(dataset) - 1]]
    if dataset.chunks[1:] != dataset.shape[1:] or not hasattr(dataset.id, "chunk_iter"):
        return None
    rows, rows_per_chunk, starts = np.arange(len(dataset)), dataset.chunks[0], {}
    dataset.id.chunk_iter(lambda c: starts.__setitem__(c.chunk_offset[0], c.byte_offset))
    in_order = np.array([starts[row] for row in range(0, len(rows), rows_per_chunk)])
    return to_runs(in_order[rows // rows_per_chunk] + rows % rows_per_chunk * row_bytes)


class Hdf5Rows:
    """Random access to the rows of one dataset, safe across threads and processes."""

    def __init__(self, path: Path, key: str, layout: Sequence[Any]) -> None:
        dtype, shape, runs = layout
        self.path, self.key = path, key
        self.dtype, self.row_shape = np.dtype(dtype), tuple(shape)
        self._row_bytes = math.prod(shape) * self.dtype.itemsize
        self._runs = runs and np.array(runs, np.int64)
        if runs is None:
            self.close()  # The file may have been replaced since it was opened.
            weakref.finalize(self, _kept_open.pop, path, None)

    @property
    def plain_offset(self) -> int | None:
        """Where the rows start in the file, if they lie there as one array in native byte order."""
        if self._runs is None or not self.dtype.isnative:
            return None
        start, *gaps = self._runs[0].tolist()
        is_plain = gaps == [self._row_bytes] and self._runs[1, 0] == 1
        return start if is_plain else None

    def close(self) -> None:
        _kept_open.pop(self.path, None)

    def spans(self) -> list[Span]:
        """Where its rows lie. Those of varying length may lie anywhere."""
        if self._offsets is not None:
            return [Span(self.path, at, at + self._row_bytes) for at in self._offsets.tolist()]
        with _kept_dataset(self.path, self.key) as dataset:
            if self.dtype.hasobject or not (dataset.chunks and hasattr(dataset.id, "chunk_iter")):
                return [Span(self.path, 0, self.path.stat().st_size)]
            chunks: list[Any] = []
            dataset.id.chunk_iter(chunks.append)
        return [Span(self.path, c.byte_offset, c.byte_offset + c.size) for c in chunks]

    def read_into(self, steps: np.ndarray, out: np.ndarray) -> None:
        """Fill `out[i]` with row `steps[i]`."""
        if self._offsets is None:
            with _kept_dataset(self.path, self.key) as dataset:
                for position, step in enumerate(steps.tolist()):
                    out[position] = dataset[step]
        elif out.dtype == self.dtype and out[:1].flags.c_contiguous:
            offsets = self._offsets[steps].tolist()
            # Rows that follow each other, in the file and in `out`, take one read.
            size, first = self._row_bytes, offsets[0]
            if out.flags.c_contiguous and offsets == list(range(first, first + out.nbytes, size)):
                self._read_at([first], [out.data])
            else:
                self._read_at(offsets, [out[row : row + 1].data for row in range(len(out))])
        else:
            stored = np.empty(out.shape, self.dtype)
            self.read_into(steps, stored)
            out[...] = stored

    def read_bytes(self, steps: np.ndarray) -> list[bytearray]:
        """Rows that each hold one encoded file."""
        if self._offsets is None:
            with _kept_dataset(self.path, self.key) as dataset:
                return [bytearray(dataset[step]) for step in steps.tolist()]
        rows = [bytearray(self._row_bytes) for _ in steps]
        self._read_at(self._offsets[steps].tolist(), list(map(memoryview, rows)))
        return rows

    def _read_at(self, offsets: list[int], targets: list[memoryview]) -> None:
        try:
            with open_plainly(self.path) as file:
                for offset, target in zip(offsets, targets, strict=True):
                    file.seek(offset)
                    if file.readinto(target) != target.nbytes:
                        raise OSError(f"it ends inside {self.key!r}")
        except OSError as error:
            raise unreadable(self.path, "a whole HDF5 file", error) from error

    @cached
    def _offsets(self) -> np.ndarray | None:
        return None if self._runs is None else from_runs(self._runs)
