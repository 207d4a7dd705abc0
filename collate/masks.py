"""MaskGIT's random masks and token corruption, with HMA's distributions."""

import math
from collections.abc import Sequence

import numpy as np

_LEVELS = 2**16
_MOST_REDRAWS = 100

Generators = Sequence[np.random.Generator]


def _words(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Uniform 16-bit words, which cost a fraction of what floats do."""
    count = math.prod(shape)
    raw = np.asarray(generator.bit_generator.random_raw(-(-count // 4)))
    return raw.view(np.uint16)[:count].reshape(shape)


def _thresholds(probabilities: np.ndarray) -> np.ndarray:
    return np.minimum(np.rint(probabilities * _LEVELS), _LEVELS - 1).astype(np.uint16)


def cosine_masks(
    generators: Generators, frames: int, cells: int, first: int, least_progress: float
) -> np.ndarray:
    """(batch, frames, cells) bool, with something masked, and nothing before frame `first`.

    Each frame masks its cells with probability cos(pi/2 u), for u uniform on [least_progress, 1).
    """
    masks = np.zeros((len(generators), frames, cells), bool)
    for _ in range(_MOST_REDRAWS):
        progress = np.array([generator.random(frames - first) for generator in generators])
        progress = least_progress + (1 - least_progress) * progress
        thresholds = _thresholds(np.cos(progress * (np.pi / 2)))[..., None]
        for generator, threshold, mask in zip(
            generators, thresholds, masks[:, first:], strict=True
        ):
            np.less(_words(generator, mask.shape), threshold, out=mask)
        if masks.any():
            return masks
    # At probabilities this low, a draw that masks anything masks a single cell.
    chosen = generators[0].integers((0, first, 0), masks.shape)
    masks[tuple(chosen)] = True
    return masks


def corrupt(
    tokens: np.ndarray, generators: Generators, rates: np.ndarray, base: int, digits: int
) -> None:
    """In (batch, frames, cells) tokens, replace each digit by a random one at its frame's rate."""
    thresholds = _thresholds(rates)[:, None]
    for generator, sample in zip(generators, tokens, strict=True):
        for place in (base**digit for digit in range(digits)):
            hit = _words(generator, sample.shape) < thresholds
            old = sample[hit]
            sample[hit] = (
                old + (generator.integers(base, size=len(old)) - old // place % base) * place
            )
