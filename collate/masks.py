"""MaskGIT's random masks and token corruption, with HMA's distributions."""

import math

import numpy as np

from ..episodes import Draws

_LEVELS = 2**16
_MOST_REDRAWS = 100


def _short_words(draws: Draws, purpose: str, *shape: int) -> np.ndarray:
    """(batch, *shape) uniform 16-bit words, which cost a fraction of what floats do."""
    count = math.prod(shape)
    return draws.words(purpose, -(-count // 4)).view(np.uint16)[:, :count].reshape(-1, *shape)


def _thresholds(probabilities: np.ndarray) -> np.ndarray:
    return np.minimum(np.rint(probabilities * _LEVELS), _LEVELS - 1).astype(np.uint16)[..., None]


def cosine_masks(
    draws: Draws, frames: int, cells: int, first: int, least_progress: float
) -> np.ndarray:
    """(batch, frames, cells) bool, with something masked, and nothing before frame `first`.

    Each frame masks its cells with probability cos(pi/2 u), for u uniform on [least_progress, 1).
    """
    masks = np.zeros((len(draws.numbers), frames, cells), bool)
    for attempt in range(_MOST_REDRAWS):
        words = _short_words(draws, f"masks {attempt}", frames - first, 1 + cells)
        progress = least_progress + (1 - least_progress) / _LEVELS * words[..., 0]
        np.less(words[..., 1:], _thresholds(np.cos(progress * (np.pi / 2))), out=masks[:, first:])
        if masks.any():
            return masks
    # At probabilities this low, a draw that masks anything masks a single cell.
    masks[tuple(draws.per_batch("last mask").integers((0, first, 0), masks.shape))] = True
    return masks


def corrupt(tokens: np.ndarray, draws: Draws, rates: np.ndarray, base: int, digits: int) -> None:
    """In (batch, frames, cells) tokens, replace each digit by a random one at its frame's rate."""
    for digit in range(digits):
        words = draws.words(f"digit {digit}", tokens[0].size).reshape(tokens.shape)
        hit = words.astype(np.uint16) < _thresholds(rates)
        random = (words[hit] >> np.uint64(16)).astype(np.int64) % base
        tokens[hit] += (random - tokens[hit] // base**digit % base) * base**digit
