"""Lost video frames that only their messages' times give away."""

from itertools import pairwise

import numpy as np

from .bitstream import KEYFRAME, NO_FRAME


def after_hidden_losses(kinds: np.ndarray, times: np.ndarray, counter_period: int) -> list[int]:
    """The messages from a long gap up to the next keyframe.

    A frame counter starts again at each keyframe, and wraps. So it also goes on after a loss of
    just the right number of frames.
    """
    rows = np.flatnonzero(kinds != NO_FRAME)
    gaps = np.diff(times[rows])
    # Messages may come in bursts, so the median could be next to nothing.
    if not len(gaps) or (period := np.quantile(gaps, 0.75, method="lower")) <= 0:
        return []
    keyframes = np.flatnonzero(kinds[rows] == KEYFRAME).tolist()
    sizes = np.sort(np.diff(keyframes))
    usual, found = int(sizes[len(sizes) // 2]) if len(sizes) else 0, []
    for start, stop in pairwise([*keyframes, len(rows)]):
        least = usual if stop - start == usual else usual % counter_period or counter_period
        if (is_long := gaps[start : stop - 1] > (least + 0.5) * period).any():
            found += rows[start + 1 + is_long.argmax() : stop].tolist()
    return found
