"""Statistics in the shapes that LeRobot stores."""

from typing import Any

import numpy as np

from ...episodes import Feature
from ...formats.lerobot.writer import Design
from ...storage.parts import Blocks
from ...transforms.depth import depths_among
from ...transforms.statistics import compute_statistics
from .source import is_narrow

_LEVELS = np.arange(256) / 255
_SAMPLED_SIDE = 48


def described(design: Design) -> dict[str, Feature]:
    """The numbers that get statistics. LeRobot takes all with `image` in their name for pictures."""
    columns, depths = design.columns.items(), depths_among(design.features)
    numbers = {name: own for name, own in columns if own.is_numeric and is_narrow(own)}
    return {
        name: own for name, own in numbers.items() if name not in depths and "image" not in name
    }


def number_stats(blocks: Blocks) -> dict[str, list[Any]]:
    """As LeRobot's, whose deviation divides by n."""
    stats = compute_statistics(
        lambda: (b.view(np.uint8) if b.dtype == bool else b for b in blocks())
    )
    count = int(stats.pop("count"))
    stats["std"] = stats["std"] * np.sqrt((count - 1) / count)
    return {kind: np.atleast_1d(own).tolist() for kind, own in stats.items()} | {"count": [count]}


def image_stats(histogram: np.ndarray, frames: int) -> dict[str, list[Any]]:
    """For each channel, of pixels from 0 to 1."""
    below = histogram.cumsum(axis=1)
    total = below[:, -1:]
    mean = histogram / total @ _LEVELS
    stats = {
        "mean": mean,
        "std": np.sqrt((histogram / total * (_LEVELS - mean[:, None]) ** 2).sum(1)),
    }
    for kind, share in (("min", 0), ("max", 1), ("q01", 0.01), ("q99", 0.99)):
        stats[kind] = _LEVELS[(below > share * (total - 1)).argmax(axis=1)]
    return {kind: own.reshape(3, 1, 1).tolist() for kind, own in stats.items()} | {
        "count": [frames]
    }


def histogram_of(frames: np.ndarray) -> np.ndarray:
    """Of a grid of pixels in every frame."""
    step = max(1, min(frames.shape[1:3]) // _SAMPLED_SIDE)
    sample = frames[:, ::step, ::step]
    return np.stack([np.bincount(sample[..., c].ravel(), minlength=len(_LEVELS)) for c in range(3)])
