"""Merges several runs of numbers at random, and keeps each run's own order."""

from bisect import bisect_right

import numpy as np

from ...episodes.draws import seeded

_BLOCK = 4096


class Interleaving:
    """Run `i` is `counts[i]` numbers from `firsts[i]`. Each block holds every run at its share.

    Only the blocks between the places that are asked for are worked out.
    """

    def __init__(
        self, firsts: np.ndarray, counts: np.ndarray, generator: np.random.Generator
    ) -> None:
        self._firsts, self._counts = firsts, counts
        self._blocks = max(1, int(counts.sum()) // _BLOCK)
        # Without these, a run with fewer numbers than there are blocks would always come late.
        self._phases = generator.integers(self._blocks, size=len(counts))
        self._seed = int(generator.integers(2**63))

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        if len(self._counts) == 1:
            return self._firsts[0] + places
        first, last = (
            bisect_right(range(self._blocks), place, key=self._start) - 1
            for place in (places.min(), places.max())
        )
        numbers = np.concatenate([self._block(block) for block in range(first, last + 1)])
        return numbers[places - self._start(first)]

    def _used_before(self, block: int) -> np.ndarray:
        return (block * self._counts + self._phases) // self._blocks

    def _start(self, block: int) -> int:
        return int(self._used_before(block).sum())

    def _block(self, block: int) -> np.ndarray:
        used = self._used_before(block)
        counts = self._used_before(block + 1) - used
        runs = np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)
        in_order = np.arange(len(runs)) + (self._firsts + used - counts.cumsum() + counts)[runs]
        turns = runs[seeded(self._seed, "block", block).permutation(len(runs))]
        numbers = np.empty_like(in_order)
        numbers[turns.argsort(kind="stable")] = in_order
        return numbers
