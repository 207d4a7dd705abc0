"""Evenly spaced numbers in short: the gaps between them, and how often each repeats."""

from collections.abc import Sequence

import numpy as np


def to_runs(numbers: np.ndarray) -> list[list[int]]:
    gaps = np.diff(numbers, prepend=0)
    starts = np.flatnonzero(np.diff(gaps, prepend=gaps[:1] - 1))
    return [gaps[starts].tolist(), np.diff(starts, append=len(gaps)).tolist()]


def from_runs(runs: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
    gaps, counts = np.array(runs, np.int64)
    return gaps.repeat(counts).cumsum()


class Runs:
    """Looks single numbers up without laying them all out."""

    def __init__(self, runs: Sequence[Sequence[int]]) -> None:
        self._gaps, counts = np.array(runs, np.int64)
        self._stops, self._lasts = counts.cumsum(), (self._gaps * counts).cumsum()

    def __getitem__(self, place: int) -> int:
        run = self._stops.searchsorted(place, "right")
        return self._lasts.item(run) - self._gaps.item(run) * (self._stops.item(run) - 1 - place)

    def floor(self, number: int) -> int | None:
        """The greatest that is not above `number`. They must rise."""
        run = self._lasts.searchsorted(number, "right")
        before = self._lasts.item(run - 1) if run else None
        if run == len(self._lasts) or (before is None and number < self[0]):
            return before
        gap = self._gaps.item(run)
        return self._lasts.item(run) + (number - self._lasts.item(run)) // gap * gap
