"""Frames that are stored in a dtype other than uint8."""

from collections.abc import Iterable

import numpy as np

from ..episodes.errors import mismatch


def white_level(blocks: Iterable[np.ndarray]) -> float:
    """1 or 255, by the first block that can only be one of them."""
    for values in blocks:
        # Resampling may overshoot white a little.
        if (values > 1.5).any():
            return 255.0
        if (values % 1 > 0).any():
            break
    return 1.0


def to_uint8(
    frames: np.ndarray, white: float, where: object, episode_id: str, steps: np.ndarray
) -> np.ndarray:
    if frames.dtype == np.uint8:
        return frames
    scaled = np.rint(frames.astype(np.float32) * (255 / white))
    if not (scaled.min() >= 0 and scaled.max() <= 255):
        bad = tuple(np.argwhere(~((scaled >= 0) & (scaled <= 255)))[0])
        what = f"episode {episode_id}, step {steps[bad[0]]}"
        fix = "Leave it out of `cameras` if it is no image, or (for zarr) set `float_image_max`."
        raise mismatch(where, what, f"pixels from 0 to {white:g}", frames[bad], fix)
    return scaled.astype(np.uint8)
