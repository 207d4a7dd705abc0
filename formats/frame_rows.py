"""Arrays that hold a frame in each row, as pixels or as an image file."""

import re
from typing import Any

import numpy as np

from ..episodes.errors import mismatch
from ..episodes.pictures import colours_of
from ..storage.images import swap_red_and_blue

MOST_ENCODED_BYTES = 2**28
# JPEG, PNG, TIFF in both byte orders, WebP and BMP.
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|II\*\0|MM\0\*|RIFF.{4}WEBP|BM.{4}\0{4}", re.S)


def starts_as_image(row: bytes) -> bool:
    return bool(_IMAGE_START.match(row))


def has_byte_rows(array: Any) -> bool:
    """Whether its rows could be image files: padded, as byte strings or of varying length."""
    if len(array.shape) == 1:
        return array.dtype.kind in "SO"
    return (len(array.shape), array.dtype.name) == (2, "uint8")


def missing_last_image(path: object, key: str, last_row: bytes) -> str | None:
    if last_row.strip(b"\0"):
        return None
    expected, fix = "an image in its last row", "The recording stopped early."
    return str(mismatch(path, repr(key), expected, "none", fix))


def swap_colours(frames: np.ndarray) -> None:
    """In place, wherever the channels lie. Grey stays as it is."""
    for frame in colours_of(frames):
        frame[...] = swap_red_and_blue(frame) if frame.shape[-1] == 3 else frame
