"""Gaps in a run of times that should be regular."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def skipped_periods(times: np.ndarray, period: float, reach: int) -> np.ndarray:
    """From each time to the next. A delay that is made up for within `reach` others skips none."""
    lateness = (times - times[0]) / period - np.arange(len(times))
    least = sliding_window_view(np.pad(lateness, reach - 1, "edge"), reach).min(1)
    return np.minimum(np.diff(lateness), least[reach:] - least[: len(times) - 1])
