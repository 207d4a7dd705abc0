"""Window arithmetic: which steps may anchor a sample, and which steps a sample reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .cached import cached
from .draws import Draws


@dataclass(slots=True)
class Anchors:
    """A batch of samples before anything is read. Each array is (batch,) int64.

    Attributes:
        episodes: Each sample's episode index.
        steps: Each sample's anchor step.
        lengths: The length of each sample's episode.
        draws: The source of all random choices for these samples.
    """

    episodes: np.ndarray
    steps: np.ndarray
    lengths: np.ndarray
    draws: Draws


@dataclass(frozen=True)
class Window:
    """The steps of a feature that each sample reads. Steps outside the episode repeat its edge.

    Attributes:
        feature: A feature's name, which gives (batch, steps, ...), or a list of names of one
            shape, which gives (batch, steps, features, ...).
        offsets: Steps to read, counted from the anchor.
        origin: Gives the (batch,) steps to count from, in place of the anchors' own.
        fill: A raw value for steps outside the episode, set before normalization.
        reaches_final: Whether the edge is the observation after the last action, where the data
            stores one.
    """

    feature: str | Sequence[str]
    offsets: Sequence[int] = (0,)
    origin: Callable[[Anchors], np.ndarray] | None = None
    fill: float | None = None
    reaches_final: bool = False

    @property
    def features(self) -> list[str]:
        return [self.feature] if isinstance(self.feature, str) else list(self.feature)


def history(steps: int, stride: int = 1) -> range:
    """Offsets of `steps` steps that end at the anchor."""
    return range(-(steps - 1) * stride, 1, stride)


class AnchorRanges:
    """The valid anchors of a dataset, as runs of steps, so that memory grows with episodes.

    Args:
        first: Each run's first anchor.
        stop: The step after each run's last anchor. A run that ends before it starts is empty.
        episodes: Each run's episode, ascending. By default run `i` belongs to episode `i`.
    """

    def __init__(
        self, first: np.ndarray | int, stop: np.ndarray, episodes: np.ndarray | None = None
    ) -> None:
        first = np.broadcast_to(first, stop.shape)
        filled = stop > first
        self.episodes = (np.arange(len(stop)) if episodes is None else episodes)[filled]
        self.first = first[filled].astype(np.int64)
        self.stop = stop[filled].astype(np.int64)
        self._ends = np.cumsum(self.stop - self.first)
        self._index_to_step = self.stop - self._ends

    @classmethod
    def without_padding(cls, lengths: np.ndarray, offsets: Sequence[int]) -> "AnchorRanges":
        """The anchors from which every offset stays inside the episode."""
        return cls(max(0, -min(offsets)), lengths - max(0, *offsets))

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def of(self, episodes: np.ndarray) -> "AnchorRanges":
        """The anchors of some episodes only."""
        kept = np.isin(self.episodes, episodes)
        return AnchorRanges(self.first[kept], self.stop[kept], self.episodes[kept])

    def within(self, other: "AnchorRanges") -> "AnchorRanges":
        """The anchors that `other` has too. Its runs must be in order, and apart."""
        span = max(self.stop.max(initial=0), other.stop.max(initial=0)) + 1
        own, theirs = self.episodes * span, other.episodes * span
        first = (theirs + other.stop).searchsorted(own + self.first, side="right")
        counts = (theirs + other.first).searchsorted(own + self.stop) - first
        ours = np.arange(len(counts)).repeat(counts)
        others = np.arange(len(ours)) + (first - counts.cumsum() + counts)[ours]
        return AnchorRanges(
            np.maximum(self.first[ours], other.first[others]),
            np.minimum(self.stop[ours], other.stop[others]),
            self.episodes[ours],
        )

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episodes and steps of anchors that are numbered through all runs."""
        shift, first_runs, is_crowded = self._guide
        runs = first_runs[indices >> shift]
        runs += indices >= self._ends[runs]
        if is_crowded:
            late = np.flatnonzero(indices >= self._ends[runs])
            runs[late] = self._ends.searchsorted(indices[late], side="right")
        return self.episodes[runs], indices + self._index_to_step[runs]

    @cached
    def _guide(self) -> tuple[int, np.ndarray, bool]:
        """The first run in each bucket of 2**shift anchors. Looking it up beats a binary search.

        Last comes whether a bucket may hold more than two runs.
        """
        shift = max(0, (len(self) // max(1, len(self._ends))).bit_length() - 2)
        first_runs = self._ends.searchsorted(np.arange(0, len(self), 1 << shift), side="right")
        return shift, first_runs, bool((self.stop - self.first < 1 << shift).any())

    def keep_inside(self, lengths: np.ndarray, offsets: Sequence[int]) -> bool:
        """Whether no anchor leaves its episode at any of these offsets."""
        starts_inside = (self.first + min(offsets) >= 0).all()
        return bool(starts_inside and (self.stop + max(offsets) <= lengths[self.episodes]).all())
