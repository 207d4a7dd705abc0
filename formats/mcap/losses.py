"""Lost video frames that only their messages' times give away."""

from itertools import pairwise
from statistics import mode

import numpy as np

from ..gaps import skipped_periods
from .bitstream import KEYFRAME, NO_FRAME

# Messages may come in bursts, and a recorder that stalled takes a while to catch up.
_LONGEST_BURST, _CATCHES_UP_WITHIN = 30, 128


def after_hidden_losses(kinds: np.ndarray, times: np.ndarray, counter_period: int) -> list[int]:
    """The messages from a telling gap up to the next keyframe.

    A frame counter starts again at each keyframe, and wraps. So it also goes on after a loss of
    just the right number of frames.
    """
    rows = np.flatnonzero(kinds != NO_FRAME)
    times, lag = times[rows], min(_LONGEST_BURST, len(rows) // 4)
    if not lag or (period := float(np.median(times[lag:] - times[:-lag])) / lag) <= 0:
        return []
    # A camera that has slowed down, as in the dark, has long gaps on end.
    gaps = np.pad(np.diff(times), 1)
    beyond_neighbours = (gaps[1:-1] - np.maximum(gaps[:-2], gaps[2:]).clip(period)) / period
    skipped = np.minimum(skipped_periods(times, period, _CATCHES_UP_WITHIN), beyond_neighbours)
    keyframes, found = np.flatnonzero(kinds[rows] == KEYFRAME).tolist(), []
    if not (interval := _regular_interval(keyframes, skipped)):
        return []
    for start, stop in pairwise([*keyframes, len(rows)]):
        least = min(interval, counter_period)
        if stop < len(rows) and (stop - start - interval) % counter_period == 0:
            least = interval - (stop - start) % interval  # What makes whole intervals of it.
        if (is_telling := skipped[start : stop - 1] > least - 0.5).any():
            found += rows[start + 1 + is_telling.argmax() : stop].tolist()
    return found


def _regular_interval(keyframes: list[int], skipped: np.ndarray) -> int | None:
    """The frames from one keyframe to the next: most often so, or once the skipped ones count."""
    if len(keyframes) < 3:
        return None
    sizes = np.diff(keyframes)
    if (sizes == (usual := mode(sizes.tolist()))).mean() > 0.5:
        return usual
    lost = np.diff(np.append(0, np.rint(skipped).clip(0).cumsum())[keyframes])
    interval = mode(sizes[lost == lost.min()].tolist())
    fits = (sizes == interval) | ((lost > 0) & ((sizes + lost) % interval == 0))
    return interval if interval > 1 and fits.mean() > 0.5 else None
