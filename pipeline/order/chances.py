"""How often each training sample is drawn under `balance_by` and `weight_by`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...episodes.draws import seeded
from ...episodes.errors import listing, mismatch
from ..choosing.table import Table


@dataclass(frozen=True)
class Chances:
    """One value for each training episode, in order.

    Attributes:
        counts: Its number of samples.
        rates: The weight of each of them.
        classes: The number of its value under `balance_by`.
    """

    counts: np.ndarray
    rates: np.ndarray
    classes: np.ndarray

    @classmethod
    def even(cls, counts: np.ndarray) -> "Chances":
        return cls(counts, np.ones(len(counts)), np.zeros(len(counts), np.uint8))

    @classmethod
    def weighted(cls, table: Table, counts: np.ndarray, weight_by: str | None) -> "Chances":
        rates = np.ones(len(counts))
        if weight_by is not None:
            values = table.filled("weight_by", weight_by)
            is_odd = [isinstance(value, str) or not 0 <= value < np.inf for value in values]
            if any(is_odd) or not np.dot(values, counts):
                odd = (
                    f"{i}: {v}" for i, v, no in zip(table.ids, values, is_odd, strict=True) if no
                )
                found = listing(odd) if any(is_odd) else "only zeros"
                expected = f"numbers from 0 in {weight_by!r}"
                raise mismatch(table.where, "weight_by", expected, found, "Correct them.")
            rates = np.array(values, float)
        return cls(counts, rates, np.zeros(len(counts), np.uint8))

    def balanced(self, values: Sequence[object]) -> "Chances":
        """The same within each value, and as much for each value as for any other."""
        numbers: dict[object, int] = {}
        classes = np.array([numbers.setdefault(value, len(numbers)) for value in values])
        totals = np.bincount(classes, self.rates * self.counts)
        rates = self.rates / np.where(totals > 0, totals, 1)[classes]
        return Chances(self.counts, rates, classes.astype(np.min_scalar_type(len(numbers))))

    @property
    def total(self) -> float:
        return float(self.rates @ self.counts)

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Samples in a random order. Each, and each class, is within one of its expected count."""
        owners = np.arange(len(self.counts), dtype=np.int32).repeat(self.counts)
        samples = generator.permutation(np.flatnonzero(self.rates[owners]))
        samples = samples[self.classes[owners[samples]].argsort(kind="stable")]
        edges = self.rates[owners[samples]].cumsum()
        marks = (np.arange(count) + generator.random()) * (edges[-1] / max(1, count))
        places = edges[:-1].searchsorted(marks, side="right")
        return generator.permutation(samples[places])

    def of_episodes(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """How many of `count` draws each episode gets, as near to its due as in `draw`."""
        episodes, draws = generator.permutation(len(self.counts)), np.zeros_like(self.counts)
        episodes = episodes[self.classes[episodes].argsort(kind="stable")]
        if count:
            draws[episodes] = apportioned(count, (self.rates * self.counts)[episodes], generator)
        return draws


def apportioned(count: int, weights: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Whole parts of `count`. One shared random offset rounds each up or down without bias."""
    edges = weights.cumsum(dtype=float)
    # Away from 0 and 1, so that an error of rounding cannot move an edge that is whole.
    offset = np.clip(generator.random(), 1e-4, 1 - 1e-4)
    return np.diff((edges / edges[-1] * count + offset).astype(np.int64), prepend=0)


@dataclass(frozen=True)
class Weighted:
    """Passes of as many samples as there are, drawn by their chances."""

    chances: Chances
    seed: int
    keeps_batches_apart = False

    def __len__(self) -> int:
        return int(self.chances.counts.sum())

    def of_pass(self, number: int, batch_size: int = 1) -> np.ndarray:
        return self.chances.draw(len(self), seeded(self.seed, "weighted", number))
