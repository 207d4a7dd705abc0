"""Random choices as a pure function of the seed and the position in the stream."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import numpy as np

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MOST_PILES = 1024


def seeded(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """A generator that no other seed, purpose or position shares."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def shuffled_in_piles(size: int, generator: np.random.Generator, block: int = 2**16) -> np.ndarray:
    """A uniform permutation, whose time stays linear once it outgrows the CPU's cache.

    Each block of numbers is dealt onto random piles, and then each pile is shuffled.
    """
    order = np.empty(size, np.int32 if size < 2**31 else np.int64)
    firsts = np.arange(0, size, max(block, size // _MOST_PILES))
    piles = len(firsts)
    dealt = generator.multinomial(np.diff(firsts, append=size), np.full(piles, 1 / piles))
    # For each block and pile, where its numbers end in the order.
    ends = dealt.T.cumsum().reshape(piles, piles).T
    for first, counts, stops in zip(firsts, dealt, ends, strict=True):
        places = np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())
        order[places] = first + generator.permutation(len(places))
    for pile in np.split(order, ends[-1, :-1]):
        pile[:] = pile[generator.permutation(len(pile))]
    return order


@lru_cache(maxsize=256)
def _key(seed: int, purpose: str) -> np.uint64:
    return seeded(seed, purpose).integers(2**64, dtype=np.uint64)


def _mix(positions: np.ndarray, key: np.ndarray | np.uint64) -> np.ndarray:
    """SplitMix64, which can be evaluated at any position."""
    mixed = positions.astype(np.uint64) * _GOLDEN_GAMMA + key
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


class _MixedState(np.random.bit_generator.ISeedSequence):
    """Three words that need no more hashing, which is most of the cost of a new generator."""

    def __init__(self, words: np.ndarray) -> None:
        self._words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint64) -> np.ndarray:
        return self._words


@dataclass(slots=True)
class Draws:
    """The randomness of one batch. Each `purpose` is an independent stream.

    A sample's draws follow from its number in the stream, so they are the same whichever rank,
    worker or thread builds it.

    Attributes:
        seed: The DataModule's seed.
        numbers: Each sample's number in the stream, (batch,) int64.
        batch_number: The number of the first sample of the batch, over all ranks.
    """

    seed: int
    numbers: np.ndarray
    batch_number: int

    def seeds(self, purpose: str) -> np.ndarray:
        """A well-mixed uint64 for each sample."""
        return _mix(self.numbers, _key(self.seed, purpose))

    def uniform(self, purpose: str) -> np.ndarray:
        """A number in [0, 1) for each sample."""
        return (self.seeds(purpose) >> np.uint64(11)) * 2.0**-53

    def words(self, purpose: str, count: int) -> np.ndarray:
        """(batch, count) uniform uint64."""
        return _mix(np.arange(1, count + 1), self.seeds(purpose)[:, None])

    def per_sample(self, purpose: str) -> list[np.random.Generator]:
        """A generator for each sample."""
        return list(map(_generator, self.words(purpose, 3)))

    def per_batch(self, purpose: str) -> np.random.Generator:
        """One generator for the batch, the same on every rank."""
        positions = np.arange(3 * self.batch_number, 3 * self.batch_number + 3)
        return _generator(_mix(positions, _key(self.seed, f"{purpose} of the batch")))


def _generator(words: np.ndarray) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(cast(Any, _MixedState(words))))
