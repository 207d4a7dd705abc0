"""Whether all of a dataset was written."""

import math
from itertools import product
from pathlib import Path

import h5py

from ...episodes.errors import DatasetError, mismatch
from .contents import own_item, stored_here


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
        taken = _clipped(taken, stored_here(dataset.file, source))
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
