"""Decoding and resizing of single frames."""

import io
from collections import deque
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from PIL import Image

from ..episodes.errors import mismatch
from ..episodes.reader import Episode
from .in_place import decoded_in_place

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_GREY_DTYPES = {"1": "uint8", "L": "uint8", "F": "float32"}
_PNG_BIT_DEPTH = 24
# Despite their names, these flags say nothing about colour.
_REDUCED = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}

Encoded = bytes | bytearray

# A camera's frames begin alike, and parsing one takes longer than the rest of an episode's set-up.
_jpeg_headers: deque[tuple[bytes, tuple[tuple[int, ...], str]]] = deque(maxlen=8)


def peek(encoded: Encoded) -> tuple[tuple[int, ...], str]:
    """The shape and dtype of an encoded image, from its header alone."""
    for header, found in tuple(_jpeg_headers):
        if encoded[: len(header)] == header:
            return found
    try:
        with Image.open(file := io.BytesIO(encoded), formats=_FORMATS) as image:
            found = _shape_and_dtype(image, encoded)
            if image.format == "JPEG":
                _jpeg_headers.append((bytes(encoded[: file.tell()]), found))
            return found
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"bytes that start with {bytes(encoded[:8])!r}") from error


def _shape_and_dtype(image: Image.Image, encoded: Encoded) -> tuple[tuple[int, ...], str]:
    size, mode = (image.height, image.width), image.mode
    if mode in _GREY_DTYPES or mode.startswith("I"):
        is_wide = mode == "I" and image.format == "TIFF"
        return size, _GREY_DTYPES.get(mode, "int32" if is_wide else "uint16")
    is_deep = image.format == "PNG" and encoded[_PNG_BIT_DEPTH] == 16
    return (*size, 4 if mode in ("RGBA", "LA") else 3), "uint16" if is_deep else "uint8"


def decode(encoded: Encoded, out: np.ndarray, swap_channels: bool, shape: tuple[int, ...]) -> None:
    """Decode an image of `shape`, and resize it into `out`. Padding after it is ignored.

    Channels come in OpenCV's order unless they are swapped. For a camera's uint8 RGB, grey is
    repeated, alpha is dropped, and of 16 bits the upper 8 are kept.
    """
    is_jpeg = encoded.startswith(JPEG_START)
    # The decoder would paint the missing part of a cut JPEG grey.
    if is_jpeg and encoded.rfind(JPEG_END) < 0:
        raise ValueError("a JPEG that is cut short")
    if out.shape[2:] != (3,) or out.dtype != np.uint8:
        out[...] = _as_stored(encoded, swap_channels, shape, out.dtype)
        return
    flags, scale, decoded_shape = _decoding(is_jpeg, swap_channels, shape, out.shape)
    if is_jpeg and decoded_shape == out.shape and decoded_in_place(encoded, out, flags):
        return
    frame = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags) if encoded else None
    if frame is None:
        raise ValueError("bytes that do not decode")
    if frame.shape != decoded_shape:
        found = (*(scale * side for side in frame.shape[:2]), *frame.shape[2:])
        raise ValueError(f"an image of shape {found}")
    out[...] = frame if frame.shape == out.shape else resize(frame, out.shape[:2])


def _as_stored(encoded: Encoded, swap: bool, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    is_grey = len(shape) == 2 and dtype == np.uint8
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION if is_grey else cv2.IMREAD_UNCHANGED
    frame = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags) if encoded else None
    if frame is None:
        raise ValueError("bytes that do not decode")
    if swap and frame.ndim == 3:
        frame[..., :3] = frame[..., 2::-1].copy()
    # TFDS keeps the four bytes of a float in the channels of a PNG.
    if dtype == np.float32 and frame.dtype == np.uint8 and frame.shape == (*shape, 4):
        frame = frame.view("<f4")[..., 0]
    if frame.shape != shape or not np.can_cast(frame.dtype, dtype):
        raise ValueError(f"an image of {frame.dtype} {frame.shape}")
    return frame


@cache
def _decoding(
    is_jpeg: bool, swap_channels: bool, stored: tuple[int, ...], wanted: tuple[int, ...]
) -> tuple[int, int, tuple[int, ...]]:
    """OpenCV's flags, the factor that they shrink a frame by, and the shape that results."""
    scale = _reduction(stored, wanted) if is_jpeg else 1
    flags = cv2.IMREAD_COLOR_RGB if swap_channels else cv2.IMREAD_COLOR
    flags |= cv2.IMREAD_IGNORE_ORIENTATION | _REDUCED[scale]
    return flags, scale, (stored[0] // scale, stored[1] // scale, *stored[2:])


def _reduction(stored: tuple[int, ...], wanted: tuple[int, ...]) -> int:
    """The most that the JPEG decoder itself can shrink a frame, without moving its edges."""
    sides = list(zip(stored[:2], wanted[:2], strict=True))
    fitting = (n for n in _REDUCED if all(side % n == 0 and side >= n * to for side, to in sides))
    return max(fitting, default=1)


def decode_steps(
    rows: Sequence[Encoded],
    out: np.ndarray,
    swap_channels: bool,
    episode: Episode,
    key: str,
    steps: np.ndarray,
) -> None:
    """Decode each row into `out`, with an error that names the step."""
    shape = episode.arrays[key].shape
    for position, encoded in enumerate(rows):
        # Padding repeats a step, and so does a camera that is slower than the steps.
        if position and encoded == rows[position - 1]:
            out[position] = out[position - 1]
            continue
        try:
            decode(encoded, out[position], swap_channels, shape)
        except (ValueError, cv2.error) as found:
            what, expected = (
                f"{key!r}, step {steps[position]}",
                f"an encoded image of shape {shape}",
            )
            fix = f"Repair the file, or exclude {episode.id!r}."
            raise mismatch(episode.path, what, expected, found, fix) from None


def swap_red_and_blue(frame: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


def interleave(planes: np.ndarray, out: np.ndarray) -> None:
    """Copy float32 (frames, channels, cells) into (frames, cells, channels)."""
    if 1 < planes.shape[1] <= 4:
        cv2.merge([planes[:, channel] for channel in range(planes.shape[1])], out)
    else:
        out[...] = planes.swapaxes(1, 2)


def resize(frame: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resize to (height, width): by area when shrinking, so that nothing aliases."""
    height, width = size
    if frame.shape[:2] == (height, width):
        return frame
    shrinks = height < frame.shape[0] or width < frame.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return cv2.resize(frame, (width, height), interpolation=method)
