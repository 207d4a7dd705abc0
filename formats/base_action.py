"""Mobile ALOHA's base velocities, (linear, angular), on their way to and from a model."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from ..episodes.errors import check_choice

Smoothing = Literal["zero_padded", "edge_padded", "raw"]
_TAPS = 5


def smooth_base_action(base_action: np.ndarray, mode: Smoothing = "zero_padded") -> np.ndarray:
    """A centred five-step mean over (steps, 2), as float32 of the same length.

    `zero_padded` is what ACT++ checkpoints were trained on, and pulls the first and last two steps
    towards zero. `edge_padded` keeps a constant constant. `raw` does not smooth.
    """
    check_choice("base_smoothing", mode, get_args(Smoothing))
    if mode == "raw":
        return base_action.astype(np.float32)
    margins = ((_TAPS // 2, _TAPS // 2), (0, 0))
    padded = np.pad(base_action, margins, "constant" if mode == "zero_padded" else "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, _TAPS, axis=0)
    return windows.mean(axis=-1, dtype=np.float64).astype(np.float32)


def calibrate_linear_vel(base_action: np.ndarray, c: float | None = None) -> np.ndarray:
    """Remove the linear velocity that turning on the spot reads as: `c` times the angular one."""
    return base_action - (c or 0.0) * base_action[..., ::-1] * np.array([1, 0], base_action.dtype)


def preprocess_base_action(
    base_action: np.ndarray, mode: Smoothing = "zero_padded", c: float | None = None
) -> np.ndarray:
    """Recorded velocities as a model is trained on them: calibrated, then smoothed."""
    return smooth_base_action(calibrate_linear_vel(base_action, c), mode)


def postprocess_base_action(
    base_action: ArrayLike, linear_gain: float = 1.0, angular_gain: float = 1.0
) -> np.ndarray:
    """Predicted velocities, (..., 2), as the command that the base is sent."""
    velocities = np.asarray(base_action)
    return velocities * np.array(
        [linear_gain, angular_gain], np.result_type(velocities, np.float32)
    )
