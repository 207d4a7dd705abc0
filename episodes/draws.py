"""Random choices as a pure function of the seed and the position in the stream."""

import zlib
from dataclasses import dataclass

import numpy as np

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def seeded(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """A generator that no other seed, purpose or position shares."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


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
        key = seeded(self.seed, purpose).integers(2**64, dtype=np.uint64)
        # SplitMix64, which can be evaluated at any position.
        mixed = self.numbers.astype(np.uint64) * _GOLDEN_GAMMA + key
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return mixed ^ (mixed >> np.uint64(31))

    def uniform(self, purpose: str) -> np.ndarray:
        """A number in [0, 1) for each sample."""
        return (self.seeds(purpose) >> np.uint64(11)) * 2.0**-53

    def per_sample(self, purpose: str) -> list[np.random.Generator]:
        """A generator for each sample."""
        return [np.random.default_rng(seed) for seed in self.seeds(purpose).tolist()]

    def per_batch(self, purpose: str) -> np.random.Generator:
        """One generator for the batch, the same on every rank."""
        return seeded(self.seed, purpose, self.batch_number)
