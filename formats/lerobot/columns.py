"""What a LeRobot data file's columns hold, by their values: declared shapes and dtypes are often wrong."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...episodes.errors import mismatch
from ...episodes.features import CAMERA_PREFIX, UNKNOWN_CAMERA, Feature
from ...episodes.pictures import picture_size
from ...storage.images import peek
from ...storage.parquet import opened
from ..voters import votes_of
from .images import EncodedImages
from .metadata import Metadata
from .parquet import as_array
from .usual import is_as_declared


def describe_columns(
    path: Path, meta: Metadata, images: EncodedImages
) -> dict[str, Feature | None]:
    """None for a column that is no array, such as the language columns' lists of structs."""
    with opened(path) as file:
        if (row := next(file.iter_batches(1, use_threads=False), None)) is None:
            raise mismatch(path, "rows", "at least one", "none", "Copy it again.")
        firsts = dict(zip(row.schema.names, row.columns, strict=True))
        for key in (key for key in firsts if firsts[key].null_count):
            others = file.read([key], use_threads=False).column(0).combine_chunks().drop_null()
            firsts[key] = others[:1] if len(others) else firsts[key]
        for key in (key for key in firsts if meta.kinds.get(key) != "image"):
            if (found := _array(key, firsts[key], meta)) and not is_as_declared(meta, key, found):
                column = file.read([key], use_threads=False).column(0).combine_chunks()
                firsts[key] = _usual_row(key, column.drop_null(), meta) or firsts[key]
    return {
        key: _image(key, images.first(path, key, first[0].as_py()), meta)
        if meta.kinds.get(key) == "image"
        else _array(key, first, meta)
        for key, first in firsts.items()
    }


def _usual_row(key: str, column: Any, meta: Metadata) -> Any:
    """The first episode of a shared file may be the odd one."""
    rows = list(votes_of(range(len(column)), lambda row: column[row : row + 1]))
    kinds = [_array(key, row, meta) for row in rows]
    return rows[kinds.index(max(kinds, key=kinds.count))] if rows else None


def _image(key: str, encoded: bytes, meta: Metadata) -> Feature:
    try:
        shape, dtype = peek(encoded)
    except ValueError:  # Reading it says what is wrong.
        return UNKNOWN_CAMERA
    if len(shape) == 3:
        is_camera = dtype == "uint8" or not meta.is_depth(key)
    else:
        is_camera = dtype == "uint8" and key.startswith(CAMERA_PREFIX) and not meta.is_depth(key)
    return Feature((*shape[:2], 3), "uint8", is_image=True) if is_camera else Feature(shape, dtype)


def _array(key: str, first: Any, meta: Metadata) -> Feature | None:
    with suppress(ValueError):
        if (values := as_array(first)).dtype == object and values.ndim > 1:
            return None
        shape, dtype = values.shape[1:], values.dtype.name
        if key.startswith(CAMERA_PREFIX):
            is_flat = len(shape) == 1 and math.prod(meta.shape(key)) == shape[0]
            shape = meta.shape(key) if is_flat and picture_size(meta.shape(key)) else shape
            # Lists of Python's integers become int64.
            dtype = "uint8" if meta.kinds.get(key) == "uint8" and "int" in dtype else dtype
        return Feature(shape, dtype)
    return None
