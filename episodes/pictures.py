"""Which arrays are pictures, and how they become the uint8 (height, width, 3) of a camera."""

import re
from typing import Any

import numpy as np

from .features import Feature

NO_COLOUR = re.compile("depth|seg|mask", re.I)
"""In the name of a picture that is no camera's."""

_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 5


def feature_of(shape: tuple[int, ...], dtype: str, **flags: Any) -> Feature:
    """An array whose steps have this shape. RGB bytes are frames."""
    return Feature(shape, dtype, len(shape) == 3 and shape[2] == 3 and dtype == "uint8", **flags)


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """-1 or -3, or None if it has none."""
    if len(shape) != 3:
        return None
    return -1 if shape[-1] in _CHANNELS else -3 if shape[0] in _CHANNELS else None


def picture_size(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    axis = channel_axis(shape)
    size = shape if axis is None else shape[:2] if axis == -1 else shape[1:]
    return size if len(size) == 2 and min(size) >= _SMALLEST_SIDE else None


def channels_of(shape: tuple[int, ...]) -> int:
    return 1 if (axis := channel_axis(shape)) is None else shape[axis]


def as_camera(stored: Feature) -> Feature | None:
    """What `to_rgb` makes of it, if it can."""
    if stored.is_image:
        return stored
    is_rgb = len(stored.shape) == 3 and stored.shape[2] == 3
    size = stored.shape[:2] if is_rgb else picture_size(stored.shape)
    if size is None or stored.dtype != "uint8":
        return None
    return Feature((*size, 3), "uint8", True, stored.per_step)


def colours_of(frames: np.ndarray) -> np.ndarray:
    """A view of (steps, ...) pictures as (steps, height, width, 1 or 3), without any alpha."""
    axis = channel_axis(frames.shape[1:])
    return frames[..., None] if axis is None else np.moveaxis(frames, axis, -1)[..., :3]


def to_rgb(frames: np.ndarray) -> np.ndarray:
    colours = colours_of(frames)
    return np.array(np.broadcast_to(colours, (*colours.shape[:-1], 3)), order="C")
