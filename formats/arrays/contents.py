"""What an HDF5 or .npz file holds, whatever the options make of it."""

import math
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypedDict

import h5py
import numpy as np

from ...episodes.errors import mismatch
from ...episodes.pins import Pins
from ...storage.cache import Cache
from ...storage.hdf5 import (
    HDF5_SUFFIXES,
    contents_of,
    foreign_filters,
    open_hdf5,
    own_item,
    row_layout,
    unwritten,
    with_filters,
)
from ...storage.images import peek
from ...storage.npz import Npz, is_npz, member_start
from ..blank_rows import blank_faults
from ..conventions import usual_rows
from ..frame_rows import MOST_ENCODED_BYTES, has_byte_rows, missing_last_image, starts_as_image
from ..texts import not_utf8, text_of

SUFFIXES = (*HDF5_SUFFIXES, ".npz")

_NPZ_KINDS = "fiubSUO"
_MOST_LETTERS = 2000
# XPolicyLab's JPEG comment segment, which says that red and blue are where they belong.
_STANDARD_MARK = b"\xff\xfe\x00\x0aXPL-RGB1"


class _Header(TypedDict):
    shape: list[int]
    dtype: str


class Stored(_Header, total=False):
    """One array, as JSON data.

    Attributes:
        dtype: `object` for anything but numbers.
        image: The shape and dtype of its first image, if its rows are image files.
        is_standard: Whether that file itself says that its colours are not swapped.
        row_bytes: The first row's size, if it is a run of bytes.
        rows: Its `row_layout`, if it is wide and single rows can be read.
        fault: Why it cannot be read.
        text_fault: Why it cannot be read as text.
    """

    image: list[Any]
    is_standard: bool
    row_bytes: int
    rows: list[Any]
    filters: list[int]
    fault: str
    text_fault: str


class Survey(TypedDict):
    """A file's arrays, and its attributes that are short texts, and the links that are not followed."""

    arrays: dict[str, Stored]
    texts: dict[str, str]
    links: list[str]


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    """By a quick look, which reads no array."""
    if is_npz(path):
        members = Npz(path, Cache(), Pins(), _NPZ_KINDS).members
        return {key: member.shape for key, member in members.items()}
    with open_hdf5(path) as file:
        return {key: dataset.shape for key, dataset in contents_of(file).datasets.items()}


def survey(path: Path, cache: Cache, pins: Pins) -> Survey:
    return _survey_npz(Npz(path, cache, pins, _NPZ_KINDS)) if is_npz(path) else _survey_hdf5(path)


def load(path: Path, key: str, cache: Cache, pins: Pins) -> np.ndarray:
    """A whole array. That of an .npz may be a mapping."""
    if is_npz(path):
        values = Npz(path, cache, pins, _NPZ_KINDS).load(key)
        return values if isinstance(values, np.ndarray) else values[:]
    with open_hdf5(path) as file:
        return np.asarray(own_item(file, key)[()])


def _survey_hdf5(path: Path) -> Survey:
    with open_hdf5(path) as file:
        datasets, links = contents_of(file)
        arrays: dict[str, Stored] = {}
        for key, dataset in datasets.items():
            element = h5py.check_vlen_dtype(dataset.dtype)
            if dataset.dtype.kind not in "fiubS" and element not in (str, bytes, np.uint8):
                arrays[key] = _refused(path, key, dataset, element or dataset.dtype)
                continue
            arrays[key] = own = _looked_at(path, key, dataset, partial(with_filters, dataset))
            if fault := unwritten(path, key, dataset):
                own["fault"] = str(fault)
            elif _is_wide(dataset):
                own["rows"] = row_layout(dataset)
            if dataset.chunks and (filters := foreign_filters(dataset)):
                own["filters"] = filters
        sound = {key: own for key, own in datasets.items() if "fault" not in arrays[key]}
        steps = (usual_rows(own.shape for own in sound.values()),)
        per_step = {key: own for key, own in sound.items() if own.shape[:1] == steps}
        for key, fault in blank_faults(path, per_step).items():
            arrays[key]["fault"] = fault
        for key, fault in links.items():
            arrays[key] = {"shape": [0], "dtype": "float32", "fault": fault}
        texts = {}
        for name in file.attrs:
            with suppress(TypeError):  # NumPy has no such type.
                values = np.array(file.attrs[name], object).ravel()
                # A list under `task` may hold its parts, and not its wordings.
                is_wordings = len(values) and "instruction" in text_of(name)
                if (len(values) == 1 or is_wordings) and isinstance(values[0], str | bytes):
                    texts[text_of(name)] = text_of(values[0])
    short = {name: text for name, text in texts.items() if len(text) <= _MOST_LETTERS}
    return {"arrays": arrays, "texts": short, "links": list(links)}


def _survey_npz(file: Npz) -> Survey:
    arrays: dict[str, Stored] = {}
    for key, member in sorted(file.members.items()):
        if member.dtype.hasobject:
            arrays[key] = _refused(file.path, key, member, "a pickle, which could run code")
            continue
        arrays[key] = own = _looked_at(file.path, key, member, lru_cache(partial(file.load, key)))
        row_bytes = math.prod(member.shape[1:]) * member.dtype.itemsize
        is_plain = member.info.compress_type == zipfile.ZIP_STORED and not member.is_fortran
        if is_plain and _is_wide(member):
            rows, start = member.shape[0], member_start(file.path, member.info)
            # If the header and the size disagree, `load` says so.
            if member.info.file_size == member.header_bytes + rows * row_bytes:
                runs = [[start + member.header_bytes, row_bytes], [1, rows - 1]]
                own["rows"] = [member.dtype.str, member.shape[1:], runs]
    return {"arrays": arrays, "texts": {}, "links": []}


def _is_wide(array: Any) -> bool:
    return math.prod(array.shape) > 0 and (len(array.shape) > 2 or has_byte_rows(array))


def _refused(path: Path, key: str, array: Any, found: object) -> Stored:
    expected, fix = "numbers of one shape, text or image files", "Save it as a plain array."
    fault = str(mismatch(path, repr(key), expected, found, fix))
    return {"shape": list(array.shape), "dtype": "float32", "fault": fault}


def _looked_at(path: Path, key: str, array: Any, values: Callable[[], Any]) -> Stored:
    """Only an array of bytes or text has to be read for it."""
    is_numbers, shape = array.dtype.kind in "fiub", array.shape
    own: Stored = {"shape": list(shape), "dtype": array.dtype.name if is_numbers else "object"}
    row_bytes = math.prod(shape[1:]) * array.dtype.itemsize
    if not math.prod(shape) or row_bytes > MOST_ENCODED_BYTES:
        return own
    if has_byte_rows(array):
        # NumPy cuts the zeros off the end of a fixed-width string, and a TIFF ends with some.
        first = bytes(values()[0]).ljust(row_bytes * (array.dtype.kind == "S"), b"\0")
        own["row_bytes"] = len(first) if array.dtype.hasobject else row_bytes
        if image := _image_in(first):
            own["image"], own["is_standard"] = image, _STANDARD_MARK in first
            if missing := missing_last_image(path, key, bytes(values()[-1])):
                own["fault"] = missing
            return own
        # A camera that was slow to start must not pass for an array of bytes.
        later = () if first.strip(b"\0") else (shape[0] // 2, shape[0] - 1)
        for image in filter(None, (_image_in(bytes(values()[row])) for row in later)):
            fix = "Cut off the rows before its first frame, or leave the camera out of `cameras`."
            fault = mismatch(path, repr(key), "an image in its first row", "none", fix)
            own["image"], own["fault"] = image, str(fault)
            return own
    if not is_numbers:
        first = values()[(0,) * len(shape)]
        if isinstance(first, np.ndarray):
            expected, fix = "an image file in its first row", "For pixels, set `raw_sizes`."
            fault = mismatch(path, repr(key), expected, f"{len(first)} other bytes", fix)
        else:
            fault = not_utf8(path, repr(key), text_of(first))
        if fault:
            own["text_fault"] = str(fault)
    return own


def _image_in(row: bytes) -> list[Any] | None:
    with suppress(ValueError):
        return list(peek(row)) if starts_as_image(row) else None
    return None
