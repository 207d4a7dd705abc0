"""Exact statistics over pooled steps, in bounded memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..episodes.progress import with_progress
from ..storage import Cache

Statistics = dict[str, np.ndarray]
"""`mean`, `std`, `min`, `max`, `q01` and `q99` in a step's shape, and `count`; all float64."""

ACT_STD_FLOOR = 0.01
ACT_RANGE_MARGIN = 1e-4

_TAIL_SHARE = 0.01
_MOST_TAIL_VALUES = 2**21


class Population(NamedTuple):
    """Steps to describe: the facts that they follow from, if known, and their (steps, ...) blocks."""

    facts: object
    blocks: Callable[[], Iterable[np.ndarray]]


def describe(cache: Cache, populations: Sequence[Population]) -> Statistics:
    """The statistics of all these steps together, from the cache if they are there."""

    def compute() -> dict[str, Any]:
        stats = compute_statistics(lambda: chain.from_iterable(p.blocks() for p in populations))
        return to_plain({"": stats})

    facts = [population.facts for population in populations]
    return from_plain(compute() if None in facts else cache.json(["statistics", facts], compute))[
        ""
    ]


def describe_steps(
    cache: Cache, datasets: Sequence[Sequence[Population]], per_step: bool
) -> Statistics:
    """The same for each step of a window apart, if each dataset has a population for each."""
    steps = [describe(cache, populations) for populations in zip(*datasets, strict=True)]
    if not per_step:
        return steps[0]
    return {kind: np.stack([own[kind] for own in steps]) for kind in steps[0]} | {
        "count": steps[0]["count"]
    }


def compute_statistics(blocks: Callable[[], Iterable[np.ndarray]]) -> Statistics:
    """Describe the steps that each call of `blocks` gives anew as (steps, ...) arrays.

    `std` is the n-1 estimate, and 0 for a single step. Quantiles interpolate linearly.
    """
    seen, mean, squares, shape = 0, np.zeros(()), np.zeros(()), ()
    for block in blocks():
        shape = block.shape[1:]
        values = block.astype(np.float64)
        block_mean = values.mean(axis=0)
        values -= block_mean
        # Chan's update merges centred moments, so a large mean costs no precision.
        shift, total = block_mean - mean, seen + len(block)
        squares = squares + np.square(values, out=values).sum(axis=0)
        squares = squares + shift**2 * (seen * len(block) / total)
        mean, seen = mean + shift * (len(block) / total), total
    moments = {"mean": np.asarray(mean), "std": np.asarray(np.sqrt(squares / max(1, seen - 1)))}
    extremes = {k: v.reshape(shape) for k, v in _extremes(blocks, seen, mean.size).items()}
    return moments | extremes | {"count": np.array(float(seen))}


def _extremes(blocks: Callable[[], Iterable[np.ndarray]], count: int, width: int) -> Statistics:
    """Only the outer hundredths of a column decide these, so only they are kept."""
    below, between = divmod(_TAIL_SHARE * (count - 1), 1)
    kept = min(count, int(below) + 2)
    columns_per_pass = max(1, _MOST_TAIL_VALUES // kept)
    parts = []
    for first in with_progress(range(0, width, columns_per_pass), "Finding quantiles", "pass"):
        held, values = [], 0
        for block in blocks():
            held.append(block.reshape(len(block), -1)[:, first : first + columns_per_pass].T.copy())
            # Thinning only once the held values have doubled keeps the time linear.
            if (values := values + len(block)) > 4 * kept:
                held, values = [_tails(held, kept)], 2 * kept
        ordered = np.sort(np.hstack(held), axis=1).T
        low, high = ordered[[int(below), -1 - int(below)]].astype(np.float64)
        q01 = low + between * (ordered[kept - 1] - low)
        q99 = high + between * (ordered[-kept] - high)
        parts.append(np.stack([ordered[0], ordered[-1], q01, q99]))
    return dict(zip(("min", "max", "q01", "q99"), np.hstack(parts), strict=True))


def _tails(parts: list[np.ndarray], kept: int) -> np.ndarray:
    """Each row's lowest and highest values, in any order."""
    joined = np.hstack(parts)
    joined.partition(kept, axis=1)
    joined[:, kept:].partition(-kept, axis=1)
    return np.hstack([joined[:, :kept], joined[:, -kept:]])


def first_difference(
    ours: Mapping[str, Statistics], theirs: Mapping[str, Statistics]
) -> str | None:
    """Where two sets of statistics disagree by more than float32 rounding, if anywhere."""
    for name in sorted(ours.keys() & theirs.keys()):
        for kind in sorted(ours[name].keys() & theirs[name].keys() - {"count"}):
            first, second = ours[name][kind], theirs[name][kind]
            if kind == "std" and "count" not in ours[name].keys() & theirs[name].keys():
                # ACT's files, which have no count, keep only the floored deviation.
                first, second = np.maximum(first, ACT_STD_FLOOR), np.maximum(second, ACT_STD_FLOOR)
            if first.shape != second.shape or not np.allclose(first, second, 1e-5, 1e-7):
                return (
                    f"{kind} of {name!r} {second.round(6).tolist()}, not {first.round(6).tolist()}"
                )
    return None


def to_plain(stats: Mapping[str, Statistics]) -> dict[str, dict[str, Any]]:
    """Statistics by feature as lists and floats, for JSON and checkpoints."""
    return {name: {k: v.tolist() for k, v in values.items()} for name, values in stats.items()}


def from_plain(plain: Mapping[str, Mapping[str, Any]]) -> dict[str, Statistics]:
    return {
        name: {kind: np.array(numbers, np.float64) for kind, numbers in values.items()}
        for name, values in plain.items()
    }
