"""Rows of HDF5 datasets, read by file offset wherever they are stored unfiltered."""

import atexit
import errno
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5l  # pyright: ignore[reportAttributeAccessIssue]

from ..episodes.cached import cached
from ..episodes.errors import DatasetError, mismatch
from ..episodes.reader import Span
from .files import for_library, open_plainly, unreadable
from .runs import from_runs, to_runs

HDF5_SUFFIXES = (".hdf5", ".h5")

# Reads by offset hold one more file per thread, which keeps a process within 64.
MOST_OPEN_FILES = 32
_MOST_NAMES = 20_000
_BUILT_IN_FILTERS = (1, 2, 3, 5, 6, 32000)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def _open(path: Path) -> h5py.File:
    try:
        return h5py.File(for_library(path), "r")
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return h5py.File(path, "r", locking=False)


@contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError as error:
        found, fix = "one that a program has open for writing", "Let it finish."
        raise mismatch(path, "file", "an HDF5 file to read", found, fix) from error
    except (OSError, RuntimeError, KeyError) as error:
        expected = "an HDF5 file" if "signature not found" in str(error) else "a whole HDF5 file"
        raise unreadable(path, expected, error) from error


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a file for a moment. Whatever HDF5 rejects in it becomes a `DatasetError`."""
    with _naming_the_file(path), _open(path) as file:
        yield file


class Contents(NamedTuple):
    """What a group holds at any depth, by path.

    Attributes:
        links: Errors about links that lead nowhere, or to another file, and about names
            that are not UTF-8.
    """

    datasets: dict[str, h5py.Dataset]
    links: dict[str, str]


def contents_of(group: h5py.Group) -> Contents:
    """Soft and hard links are followed, so a dataset is there under each of its names."""
    found, file, visits = Contents({}, {}), group.file, 0
    waiting, own_number = [("", group, [group.id])], file.id.fileno
    for prefix, parent, ancestors in waiting:
        for name in parent:
            if (visits := visits + 1) > _MOST_NAMES:
                fix = "Remove links between groups."
                raise mismatch(
                    file.filename, str(group.name), f"up to {_MOST_NAMES:,} names", "more", fix
                )
            if not isinstance(name, str):
                key = prefix + _printable(name)
                fault = mismatch(file.filename, repr(key), "a name in UTF-8", name, "Rename it.")
                found.links[key] = str(fault)
            elif (item := _followed(parent, name)) is None or item.id.fileno != own_number:
                found.links[prefix + name] = str(_bad_link(parent, name, prefix + name))
            elif isinstance(item, h5py.Group) and item.id not in ancestors:
                waiting.append((f"{prefix}{name}/", item, [*ancestors, item.id]))
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                found.datasets[prefix + name] = _stored_here(file, item)
    in_order = sorted(found.datasets, key=lambda key: key.split("/"))
    return Contents({key: found.datasets[key] for key in in_order}, found.links)


def _followed(group: h5py.Group, name: str) -> Any:
    """None if the link leads nowhere, or names another file."""
    kind = group.id.links.get_info(name.encode()).type
    try:
        return None if kind == h5l.TYPE_EXTERNAL else group[name]
    except (KeyError, RuntimeError):
        if kind == h5l.TYPE_HARD:
            raise
        return None


def _bad_link(group: h5py.Group, name: str, key: str) -> DatasetError:
    link = group.get(name, getlink=True)
    target = ":".join(filter(None, (getattr(link, part, "") for part in ("filename", "path"))))
    return _stored_elsewhere(group.file, key, target)


def _stored_here(file: h5py.File, dataset: h5py.Dataset) -> h5py.Dataset:
    sources = dataset.virtual_sources() if dataset.is_virtual else []
    elsewhere = [name for name, *_ in dataset.external or []]
    elsewhere += [source.file_name for source in sources if source.file_name != "."]
    elsewhere += [s.dset_name for s in sources if s.file_name == "." and s.dset_name not in file]
    if elsewhere:
        raise _stored_elsewhere(file, dataset.name, elsewhere[0])
    return dataset


def own_item(file: h5py.File, key: str) -> Any:
    """A group or dataset, which no link may have taken from another file."""
    try:
        item = file[key]
    except (KeyError, RuntimeError, OSError):
        _refuse_bad_links(file, key)
        raise
    if item.id.fileno != file.id.fileno:
        raise _stored_elsewhere(file, key, item.file.filename)
    return with_filters(item) if isinstance(item, h5py.Dataset) else item


def _refuse_bad_links(group: h5py.Group, key: str) -> None:
    """HDF5 reports a link that dangles as it does damage."""
    names = key.strip("/").split("/")
    for depth, name in enumerate(names, 1):
        if not (isinstance(group, h5py.Group) and group.id.links.exists(name.encode())):
            return
        if (item := _followed(group, name)) is None:
            raise _bad_link(group, name, "/".join(names[:depth]))
        group = item


def _stored_elsewhere(file: h5py.File, key: object, where: str) -> DatasetError:
    fix = "Copy the data into the file, as `h5repack --merge -l CONTI` does."
    return mismatch(file.filename, repr(key), "data in this file", f"a link to {where!r}", fix)


def foreign_filters(dataset: h5py.Dataset) -> list[int]:
    """Those of its filters that h5py does not always have."""
    settings = dataset.id.get_create_plist()
    numbers = (settings.get_filter(place)[0] for place in range(settings.get_nfilters()))
    return [number for number in numbers if number not in _BUILT_IN_FILTERS]


def load_filters(path: object, key: object, numbers: Sequence[int]) -> None:
    for number in numbers:
        if not h5py.h5z.filter_avail(number):
            with suppress(ImportError):
                import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(number):
            fix = "hdf5plugin has the usual ones: pip install 'robofeed[hdf5]'."
            raise mismatch(path, repr(key), "a filter that is installed", f"filter {number}", fix)


def with_filters(dataset: h5py.Dataset) -> h5py.Dataset:
    if dataset.chunks and (numbers := foreign_filters(dataset)):
        load_filters(dataset.file.filename, dataset.name, numbers)
    return dataset


def scalars_of(group: h5py.Group) -> dict[str, Any]:
    """Its attributes that hold one value, and such datasets at any depth."""
    found: dict[str, Any] = {}
    for name in group.attrs:
        with suppress(TypeError):  # NumPy has no such type.
            found[_printable(name)] = group.attrs[name]
    for key, dataset in contents_of(group).datasets.items():
        if not dataset.ndim:
            found[key] = with_filters(dataset)[()]
    single = {name: np.asarray(v).item() for name, v in found.items() if np.size(v) == 1}
    return {name: _printable(value) for name, value in single.items()}


def _printable(value: Any) -> Any:
    value = value.encode(errors="replace") if isinstance(value, str) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


# The files that this process keeps open, the most recently used last. Dropping an entry closes
# its file as soon as no thread is reading from it.
_kept_open: dict[Path, tuple[h5py.File, dict[str, h5py.Dataset]]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_kept_open.clear)
# HDF5 would close a Python file only after the interpreter has gone.
atexit.register(_kept_open.clear)


@contextmanager
def _kept_dataset(path: Path, key: str) -> Iterator[h5py.Dataset]:
    with _naming_the_file(path):
        file, datasets = _kept_open[path] = _kept_open.pop(path, None) or (_open(path), {})
        for oldest in list(_kept_open)[:-MOST_OPEN_FILES]:
            _kept_open.pop(oldest, None)
        if key not in datasets:
            datasets[key] = own_item(file, key)
        yield datasets[key]


def unwritten(path: Path, key: str, dataset: h5py.Dataset) -> DatasetError | None:
    """HDF5 serves zeros for what a file declares but its recorder never wrote."""
    if dataset.is_virtual:
        expected, fix = "a written source for each value", "Map all of it to written data."
        gap = _virtual_gap(dataset, ())
        return mismatch(path, repr(key), expected, gap, fix) if gap else None
    if dataset.chunks:
        expected, written = _chunk_count(dataset), dataset.id.get_num_chunks()
    else:
        expected, written = int(bool(dataset.size)), int(dataset.id.get_storage_size() > 0)
    if written < expected:
        return mismatch(
            path, repr(key), f"{expected} written chunks", written, "The recording stopped early."
        )
    return None


def _chunk_count(dataset: h5py.Dataset) -> int:
    return math.prod(-(-n // c) for n, c in zip(dataset.shape, dataset.chunks or (), strict=True))


def _virtual_gap(dataset: h5py.Dataset, within: tuple[h5py.Dataset, ...]) -> str | None:
    """Where a virtual dataset would serve its fill value. `within` are those that lead to it."""
    unmapped = _clipped(dataset.id.get_space(), dataset)
    for place, _, name, taken in dataset.virtual_sources():
        if not (count := (place := _clipped(place, dataset)).get_select_npoints()):
            continue
        source = own_item(dataset.file, name)
        if not isinstance(source, h5py.Dataset) or source in within:
            return f"no array in {name!r}"
        taken = _clipped(taken, _stored_here(dataset.file, source))
        if taken.get_select_npoints() < count or not _is_written(source, taken):
            return f"a part of {name!r} that was never written"
        if source.is_virtual and (gap := _virtual_gap(source, (*within, dataset))):
            return gap
        if not dataset.ndim:
            return None
        if unmapped.get_select_npoints():
            unmapped.modify_select(place, h5py.h5s.SELECT_NOTB)
    return f"{count} values without one" if (count := unmapped.get_select_npoints()) else None


def _clipped(selection: h5py.h5s.SpaceID, dataset: h5py.Dataset) -> h5py.h5s.SpaceID:
    """The part that lies inside a dataset. A selection may be endless, or just say "all"."""
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        selection = dataset.id.get_space()
    if rank := dataset.ndim:
        selection.select_hyperslab(
            (0,) * rank, (1,) * rank, None, dataset.shape, h5py.h5s.SELECT_AND
        )
    return selection


def _is_written(source: h5py.Dataset, taken: h5py.h5s.SpaceID) -> bool:
    if not source.chunks:
        return source.is_virtual or source.id.get_storage_size() > 0
    if source.id.get_num_chunks() == _chunk_count(source):
        return True
    # A virtual dataset may be the written start of an array that was allocated too long.
    sides = zip(*taken.get_select_bounds(), source.chunks, strict=True)
    corners = product(*(range(low - low % step, high + 1, step) for low, high, step in sides))
    return all(source.id.get_chunk_info_by_coord(corner).size for corner in corners)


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
