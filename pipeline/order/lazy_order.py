"""Orders that are worked out as they are read, in memory that grows only with the episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...episodes import AnchorRanges, DatasetError
from ...episodes.draws import seeded
from .chances import Chances, apportioned
from .interleaving import Interleaving
from .permutation import Permutation
from .shuffle_windows import Lanes
from .stream import MOST_SHUFFLED_WHOLE, Layout, Pass

# Nodes share the episodes at a strand's cuts. Classes become strands if that is one in so many.
_EPISODES_FOR_A_CUT = 8


@dataclass(frozen=True)
class LazyOrder:
    """Passes as long as all datasets together, in which each has its share.

    Each dataset, class, episode and sample is drawn within one of its expected count, and a
    dataset within one batch if `keeps_batches_apart`.

    Attributes:
        window: How many episodes a lane draws from at a time. Default: all.
    """

    datasets: Sequence[Chances]
    shares: Sequence[float]
    seed: int
    window: int | None = None
    keeps_batches_apart: bool = False

    def __post_init__(self) -> None:
        if self.window and self.window < (drawn := np.count_nonzero(self.shares)):
            raise DatasetError(
                f"shuffle_window: expected an episode for each of {drawn} datasets, found "
                f"{self.window}. Raise it."
            )

    def __len__(self) -> int:
        return sum(int(each.counts.sum()) for each in self.datasets)

    def is_used(self, layout: Layout) -> bool:
        return bool(self.window) or (layout.is_lazy and len(self) > MOST_SHUFFLED_WHOLE)

    def of_pass(self, number: int, batch_size: int, lanes: int = 1) -> Pass:
        generator, size = seeded(self.seed, "lazy order", number), len(self)
        if not self.window and len(self.datasets) == 1 and np.ptp(self.datasets[0].rates) == 0:
            return Permutation.within([0, size], generator)
        unit = batch_size if self.keeps_batches_apart else 1
        totals = apportioned(size // unit, np.array(self.shares), generator) * unit
        pairs = zip(self.datasets, totals, strict=True)
        draws = np.concatenate([each.of_episodes(total, generator) for each, total in pairs])
        episodes = np.flatnonzero(draws)
        # Batches that are kept apart first choose a dataset, and then their places in it.
        groups = _edges(totals[totals > 0] if unit > 1 else totals.sum(keepdims=True))
        if self.window:
            episodes = generator.permutation(episodes)
            strands = self._strands(episodes, self.window, lanes)
            sizes = np.bincount(strands, draws[episodes]).astype(np.int64)
            episodes = episodes[strands.argsort(kind="stable")]
            edges = _edges(draws[episodes]), _edges(sizes[sizes > 0]), groups
            shuffle: Pass = Lanes(*edges, lanes, self.window, generator)
        else:
            shuffle = Permutation.within(groups, generator)
        counts = np.concatenate([each.counts for each in self.datasets])
        batches = Interleaving(groups[:-1] // unit, np.diff(groups) // unit, generator)
        return _LazyPass(batches, unit, shuffle, _Line(counts, draws, episodes, generator))

    def _strands(self, episodes: np.ndarray, window: int, lanes: int) -> np.ndarray:
        """Each episode's class, numbered through all datasets, or else only its dataset."""
        datasets = np.arange(len(self.datasets)).repeat([len(d.counts) for d in self.datasets])
        classes = np.concatenate([each.classes for each in self.datasets]).astype(np.int64)
        pairs = (datasets * (classes.max() + 1) + classes)[episodes]
        found, strands = np.unique(pairs, return_inverse=True)
        cuts = len(found) * (lanes - 1)
        has_room = len(found) <= window and cuts * _EPISODES_FOR_A_CUT <= len(episodes)
        return strands if has_room else datasets[episodes]


class _Line:
    """The sample of each draw, where the draws of `episodes` lie end to end."""

    def __init__(
        self,
        counts: np.ndarray,
        draws: np.ndarray,
        episodes: np.ndarray,
        generator: np.random.Generator,
    ) -> None:
        firsts, counts, draws = _edges(counts)[episodes], counts[episodes], draws[episodes]
        self._draws = AnchorRanges(0, draws)
        # In rows, since one miss of the CPU's cache then brings all four.
        self._episodes = np.stack([firsts, counts, draws, generator.integers(counts)], axis=1)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        episodes, numbers = self._draws.locate(places)
        first, count, draws, phase = self._episodes.take(episodes, axis=0).T
        # Evenly spaced, so that no sample comes again before all have come.
        return first + (numbers * count + phase) // draws


@dataclass(frozen=True)
class _LazyPass:
    batches: Interleaving
    unit: int
    shuffle: Pass
    line: _Line

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        flat = places.ravel()
        if self.unit > 1:
            batches = flat // self.unit
            flat = flat + (self.batches[batches] - batches) * self.unit
        return self.line[self.shuffle[flat]].reshape(places.shape)


def _edges(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()])
