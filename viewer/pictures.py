"""Frames, depth maps and a model's image tensors, as something to look at."""

import base64

import cv2
import numpy as np

from ..episodes.pictures import channel_axis, colours_of, picture_size
from ..storage.images import JPEG_START, swap_red_and_blue

_LOSSLESS_PLAYING, _LOSSLESS_IN_A_SAMPLE = 2**15, 2**16
_WIDEST = 1280


def as_pixels(picture: np.ndarray) -> np.ndarray:
    """One picture as (height, width, 3) uint8. Values beyond 0 to 1 are stretched to be visible."""
    colours = colours_of(picture[None])[0]
    if colours.dtype != np.uint8:
        colours = np.nan_to_num(colours.astype(np.float32), posinf=0, neginf=0)
        if (low := colours.min()) < 0 or colours.max() > 1:
            colours = (colours - low) / max(colours.max() - low, 1e-9)
        colours = (colours * 255).round().astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(colours, (*colours.shape[:2], 3)))


def pictures_in(values: np.ndarray) -> np.ndarray | None:
    """An array that ends in colour pictures, as (count, ...) of them."""
    shape = values.shape[-3:]
    axis = channel_axis(shape)
    is_colour = axis is not None and shape[axis] == 3 and picture_size(shape) is not None
    return values.reshape(-1, *shape) if is_colour and values.size else None


def image_file(step: np.ndarray, lossless_pixels: int = _LOSSLESS_PLAYING) -> bytes:
    """One step of a camera. Several pictures stand side by side, and small ones keep every value."""
    pictures = step.reshape(-1, *step.shape[-3:]) if step.ndim > 3 else [step]
    pixels = np.hstack(list(map(as_pixels, pictures)))
    if (scale := _WIDEST / pixels.shape[1]) < 1:
        size = _WIDEST, max(1, round(scale * len(pixels)))
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    kind = ".png" if pixels[..., 0].size <= lossless_pixels else ".jpg"
    quality = [cv2.IMWRITE_JPEG_QUALITY, 88] if kind == ".jpg" else []
    return cv2.imencode(kind, swap_red_and_blue(pixels), quality)[1].tobytes()


def image_address(step: np.ndarray) -> str:
    file = image_file(step, _LOSSLESS_IN_A_SAMPLE)
    kind = "jpeg" if file.startswith(JPEG_START) else "png"
    return f"data:image/{kind};base64,{base64.b64encode(file).decode()}"
