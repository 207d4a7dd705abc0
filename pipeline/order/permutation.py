"""Random permutations that can be read at any place, and take no memory."""

from dataclasses import dataclass

import numpy as np

# Checkpoints count in the orders that these numbers give. Each pair serves two Feistel rounds.
_FACTORS = np.array(
    [
        [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9],
        [0x94D049BB133111EB, 0xFF51AFD7ED558CCD],
        [0xC4CEB9FE1A85EC53, 0xD1342543DE82EF95],
    ],
    np.uint64,
)
_LAST_FACTOR, _HALF = np.uint64(0xD6E8FEB86659FD93), np.uint64(32)
# With fewer digits on a side, six rounds would favour some orders.
_LEAST_BITS = 3


@dataclass(frozen=True)
class Permutation:
    """Shuffles the numbers from each of `edges` to the next among themselves.

    It is a Feistel network over a slightly larger range, which is applied again to whatever
    lands outside.
    """

    edges: np.ndarray
    keys: np.ndarray

    @classmethod
    def within(cls, edges: np.ndarray | list[int], generator: np.random.Generator) -> "Permutation":
        keys = generator.integers(2**64, size=len(edges) - 1, dtype=np.uint64)
        return cls(np.asarray(edges, np.int64), keys)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        first, last = self.edges.searchsorted([places.min(), places.max()], side="right") - 1
        flat = places.ravel()
        runs = np.array([first]) if first == last else self.edges.searchsorted(flat, "right") - 1
        starts = self.edges[runs]
        sizes = (self.edges[runs + 1] - starts).astype(np.uint64)
        moved = _walked((flat - starts).astype(np.uint64), sizes, self.keys[runs])
        return (moved.view(np.int64) + starts).reshape(places.shape)


def _walked(numbers: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`sizes` and `keys` hold one value for each number, or one for all."""
    bits = np.maximum(np.frexp(sizes)[1] // 2, _LEAST_BITS).astype(np.uint64)
    rows = np.maximum((sizes >> bits) + np.uint64(1), np.uint64(2**_LEAST_BITS))
    numbers = _scrambled(numbers, bits, rows, keys)
    outside = np.flatnonzero(numbers >= sizes)
    while len(outside):
        own = outside if len(sizes) > 1 else slice(None)
        numbers[outside] = again = _scrambled(numbers[outside], bits[own], rows[own], keys[own])
        outside = outside[again >= sizes[own]]
    return numbers


def _scrambled(
    numbers: np.ndarray, bits: np.ndarray, rows: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """Turns the rows and the columns of a table of `rows` by `2**bits` numbers, by turns."""
    mask = (np.uint64(1) << bits) - np.uint64(1)
    row, column = numbers >> bits, numbers & mask
    for first, second in _FACTORS:
        column += _hashed(row, keys, first)
        column &= mask
        row += _hashed(column, keys, second) * rows >> _HALF
        # A remainder without a division: what would be negative wraps to a huge number.
        np.minimum(row, row - rows, out=row)
    return row << bits | column


def _hashed(numbers: np.ndarray, keys: np.ndarray, factor: np.uint64) -> np.ndarray:
    """32 bits for each."""
    mixed = numbers + keys
    mixed *= factor
    mixed ^= mixed >> _HALF
    mixed *= _LAST_FACTOR
    mixed >>= _HALF
    return mixed
