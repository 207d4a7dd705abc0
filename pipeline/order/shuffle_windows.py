"""Cuts a pass into a lane for each node, and each lane into windows of a few episodes."""

from itertools import pairwise

import numpy as np

from .interleaving import Interleaving
from .permutation import Permutation


class Lanes:
    """For each place in a pass, its draw on a line where the episodes' draws lie end to end.

    The line consists of strands, such as a mixture's datasets. Each is cut into a piece for each
    lane, and a lane goes through its pieces side by side, so that their shares hold at all times.
    Each piece has its own windows, and those that are open at once hold `window` episodes at most.

    Args:
        episodes: The edges of the episodes on the line.
        strands: The edges of the strands.
        groups: Those of them that no strand is mixed across. Each group keeps its own places.
        lanes: Place `p` belongs to lane `p % lanes`.
    """

    def __init__(
        self,
        episodes: np.ndarray,
        strands: np.ndarray,
        groups: np.ndarray,
        lanes: int,
        window: int,
        generator: np.random.Generator,
    ) -> None:
        self._groups, self._lanes = groups, lanes
        # As if the line were dealt out, so that each lane gets as many draws as it has places.
        counts = np.diff((strands[:, None] + np.arange(lanes)[::-1]) // lanes, axis=0)
        firsts = counts.cumsum().reshape(counts.shape) - counts
        self._pieces = [
            Interleaving(firsts[start:stop, lane], counts[start:stop, lane], generator)
            for start, stop in pairwise(strands.searchsorted(groups))
            for lane in range(lanes)
        ]
        cuts = [
            _window_starts(episodes, *own, window) for own in zip(firsts.T, counts.T, strict=True)
        ]
        self._windows = Permutation.within(np.sort(np.concatenate([*cuts, groups[-1:]])), generator)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        groups = self._groups.searchsorted(places, side="right") - 1
        owners = groups * self._lanes + places % self._lanes
        in_lane, draws = (places - self._groups[groups]) // self._lanes, np.empty_like(places)
        for owner in np.flatnonzero(np.bincount(owners)):
            is_own = owners == owner
            draws[is_own] = self._pieces[owner][in_lane[is_own]]
        return self._windows[draws]


def _window_starts(
    episodes: np.ndarray, firsts: np.ndarray, counts: np.ndarray, window: int
) -> np.ndarray:
    """Of one lane's pieces. A piece's windows are equally wide, so that none is a small rest."""
    firsts, counts = firsts[counts > 0], counts[counts > 0]
    first_episodes = episodes.searchsorted(firsts, side="right") - 1
    held = episodes.searchsorted(firsts + counts) - first_episodes
    windows = -(-held // _widths(held, counts, window))
    pieces, numbers = _numbered(windows)
    starts = episodes[first_episodes[pieces] + numbers * held[pieces] // windows[pieces]]
    return np.maximum(starts, firsts[pieces])


def _widths(held: np.ndarray, counts: np.ndarray, window: int) -> np.ndarray:
    """Shares `window` out by the pieces' draws: one episode at least, and no more than it holds."""
    pieces, had = _numbered(np.minimum(held, window))
    granted = (had / counts[pieces]).argsort(kind="stable")[:window]
    return np.bincount(pieces[granted], minlength=len(held))


def _numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of the counted items, its owner and its number there."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
