"""The order in which a mixture draws from its datasets."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from ...episodes.draws import seeded
from .chances import Chances


@dataclass(frozen=True)
class MixedOrder:
    """Passes as long as all datasets together, in which each has its share.

    Samples are numbered through all datasets. Within a pass, a dataset repeats a sample only
    after it has given all of them, unless it has `chances`.
    """

    sizes: list[int]
    shares: list[float]
    seed: int
    keeps_batches_apart: bool
    chances: Sequence[Chances | None] = ()

    def __len__(self) -> int:
        return sum(self.sizes)

    def of_pass(self, number: int, batch_size: int) -> np.ndarray:
        generator, unit = (
            seeded(self.seed, "mixture", number),
            batch_size if self.keeps_batches_apart else 1,
        )
        # One shared random offset rounds each share up or down without bias.
        edges = np.cumsum([0, *self.shares]) / sum(self.shares) * (len(self) // unit)
        counts = np.diff(np.floor(edges.round(6) + generator.random()).astype(int)) * unit
        dtype, parts = np.int32 if len(self) < 2**31 else np.int64, []
        firsts = np.cumsum([0, *self.sizes[:-1]])
        for first, size, count, chances in zip_longest(firsts, self.sizes, counts, self.chances):
            if chances is not None:
                parts.append((first + chances.draw(count, generator)).astype(dtype))
                continue
            rounds = np.tile(np.arange(first, first + size, dtype=dtype), (-(-count // size), 1))
            parts.append(generator.permuted(rounds, axis=1, out=rounds).ravel()[:count])
        units = np.concatenate(parts).reshape(-1, unit)
        return units[generator.permutation(len(units))].ravel()
