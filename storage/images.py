"""Decoding and resizing of single frames."""

import io
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from PIL import Image

from ..episodes.errors import mismatch
from ..episodes.reader import Episode
from .in_place import decoded_in_place

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_DECODED_BY_MODE = {"L": ((), "uint8"), "I;16": ((), "uint16"), "I": ((), "uint16")}
# Despite their names, these flags say nothing about colour.
_REDUCED = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}

Encoded = bytes | bytearray


def peek(encoded: Encoded) -> tuple[tuple[int, ...], str]:
    """The shape and dtype of an encoded image, from its header alone."""
    try:
        with Image.open(io.BytesIO(encoded), formats=_FORMATS) as image:
            channels, dtype = _DECODED_BY_MODE.get(image.mode, ((3,), "uint8"))
            return (image.height, image.width, *channels), dtype
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"bytes that start with {bytes(encoded[:8])!r}") from error


def decode(encoded: Encoded, out: np.ndarray, swap_channels: bool, shape: tuple[int, ...]) -> None:
    """Decode an image of `shape`, and resize it into `out`. Padding after it is ignored.

    Channels come in OpenCV's order unless they are swapped.
    """
    is_jpeg = encoded.startswith(_JPEG_START)
    # The decoder would paint the missing part of a cut JPEG grey.
    if is_jpeg and encoded.rfind(_JPEG_END) < 0:
        raise ValueError("a JPEG that is cut short")
    colours = cv2.IMREAD_COLOR_RGB if swap_channels else cv2.IMREAD_COLOR
    flags = colours if out.ndim == 3 else cv2.IMREAD_ANYDEPTH
    scale = _reduction(shape, out.shape) if is_jpeg else 1
    flags |= cv2.IMREAD_IGNORE_ORIENTATION | _REDUCED[scale]
    fits = is_jpeg and (scale * out.shape[0], scale * out.shape[1]) == shape[:2]
    if fits and decoded_in_place(encoded, out, flags):
        return
    frame = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags) if encoded else None
    if frame is None:
        raise ValueError("bytes that do not decode")
    if (found := (*(scale * side for side in frame.shape[:2]), *frame.shape[2:])) != shape:
        raise ValueError(f"an image of shape {found}")
    out[...] = frame if frame.shape == out.shape else resize(frame, out.shape[:2])


@cache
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
