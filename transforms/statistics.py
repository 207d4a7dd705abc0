"""Exact statistics over pooled steps, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..episodes.progress import with_progress
from ..storage import Cache
from ..storage.parts import Blocks, Parts, even_bounds, is_built

Statistics = dict[str, np.ndarray]
"""`mean`, `std`, `min`, `max`, `q01` and `q99` in a step's shape, and `count`; all float64."""

ACT_STD_FLOOR = 0.01
ACT_RANGE_MARGIN = 1e-4

_TAIL_SHARE = 0.01
_MOST_TAIL_VALUES = 2**21

_is_deferred = ContextVar("is_deferred", default=False)


class Population(NamedTuple):
    """Steps to describe: the facts that they follow from, if known, and their (steps, ...) blocks.

    Attributes:
        origin: What another process needs to find the same steps.
    """

    facts: object
    blocks: Blocks
    origin: Any = None


class Fit:
    """The statistics of some populations together: first the moments, and then the extremes.

    Each part reads all steps, in order. So no bit depends on where the parts are computed.
    """

    def __init__(self, cache: Cache, populations: Sequence[Population]) -> None:
        self.cache, self.populations = cache, populations
        self._facts = [population.facts for population in populations]

    @property
    def is_due(self) -> bool:
        """Whether the cache could hold them, but does not."""
        return None not in self._facts and not is_built(self._entry)

    @property
    def moments(self) -> Parts:
        bounds = np.arange(2)
        return Parts(
            self.cache, ["moments", self._facts], bounds, lambda *_: _moments(self._blocks)
        )

    def extremes(self, count: int, width: int) -> Parts:
        """A part for each run of columns that fits into memory."""
        bounds, find = (
            even_bounds(width, _columns_per_pass(count)),
            partial(_extremes, self._blocks),
        )
        return Parts(self.cache, ["extremes", self._facts], bounds, partial(find, count))

    def statistics(self) -> Statistics:
        """From the cache if they are there."""
        if None in self._facts:
            return compute_statistics(self._blocks)

        def compute() -> dict[str, Any]:
            count, mean, std = self.moments.blocks()
            extremes = self.extremes(int(count), mean.size)
            stats = _joined(count, mean, std, extremes.blocks())
            for parts in (self.moments, extremes):
                parts.discard()
            return to_plain({"": stats})

        return from_plain(self._entry(compute))[""]

    def _entry(self, compute: Callable[[], Any]) -> Any:
        return self.cache.json(["statistics", self._facts], compute)

    def _blocks(self) -> Iterator[np.ndarray]:
        return chain.from_iterable(population.blocks() for population in self.populations)


class Deferred(Exception):
    """Hands fits that are due to whoever is `deferring`."""

    def __init__(self, fits: list[Fit]) -> None:
        super().__init__()
        self.fits = fits


@contextmanager
def deferring() -> Iterator[None]:
    """Statistics that the cache lacks raise `Deferred`, and are not computed."""
    token = _is_deferred.set(True)
    try:
        yield
    finally:
        _is_deferred.reset(token)


def describe_steps(
    cache: Cache, datasets: Sequence[Sequence[Population]], per_step: bool
) -> Statistics:
    """Of all datasets together. For each step of a window apart, if each has a population for each."""
    fits = [Fit(cache, populations) for populations in zip(*datasets, strict=True)]
    if _is_deferred.get() and (due := [fit for fit in fits if fit.is_due]):
        raise Deferred(due)
    steps = [fit.statistics() for fit in fits]
    if not per_step:
        return steps[0]
    return {kind: np.stack([own[kind] for own in steps]) for kind in steps[0]} | {
        "count": steps[0]["count"]
    }


def compute_statistics(blocks: Blocks) -> Statistics:
    """Describe the steps that each call of `blocks` gives anew as (steps, ...) arrays.

    `std` is the n-1 estimate, and 0 for a single step. Quantiles interpolate linearly.
    """
    count, mean, std = _moments(blocks)
    return _joined(count, mean, std, _extremes(blocks, int(count), 0, mean.size))


def _joined(
    count: np.ndarray, mean: np.ndarray, std: np.ndarray, extremes: Iterable[np.ndarray]
) -> Statistics:
    rows = zip(("min", "max", "q01", "q99"), np.hstack(list(extremes)), strict=True)
    return {"mean": mean, "std": std, **{k: v.reshape(mean.shape) for k, v in rows}, "count": count}


def _moments(blocks: Blocks) -> list[np.ndarray]:
    """The count, the mean and the standard deviation."""
    seen, mean, squares = 0, np.zeros(()), np.zeros(())
    for block in blocks():
        values = block.astype(np.float64)
        block_mean = values.mean(axis=0)
        values -= block_mean
        # Chan's update merges centred moments, so a large mean costs no precision.
        shift, total = block_mean - mean, seen + len(block)
        squares = squares + np.square(values, out=values).sum(axis=0)
        squares = squares + shift**2 * (seen * len(block) / total)
        mean, seen = mean + shift * (len(block) / total), total
    return list(map(np.asarray, (float(seen), mean, np.sqrt(squares / max(1, seen - 1)))))


def _tail_length(count: int) -> int:
    return min(count, int(_TAIL_SHARE * (count - 1)) + 2)


def _columns_per_pass(count: int) -> int:
    return max(1, _MOST_TAIL_VALUES // _tail_length(count))


def _extremes(blocks: Blocks, count: int, start: int, stop: int) -> Iterator[np.ndarray]:
    """Blocks of (4, columns). Only a column's outer hundredths decide these, so only they are kept."""
    below, between = divmod(_TAIL_SHARE * (count - 1), 1)
    kept, columns_per_pass = _tail_length(count), _columns_per_pass(count)
    for first in with_progress(range(start, stop, columns_per_pass), "Finding quantiles", "pass"):
        held, values, inner = [], 0, None
        for block in blocks():
            own = block.reshape(len(block), -1)[:, first : first + columns_per_pass].T.copy()
            if inner is not None:  # A step between the tails in every column changes neither.
                own = own.compress(((own < inner[0]) | (own > inner[1])).any(axis=0), axis=1)
            held.append(own)
            # Thinning only once the held values have doubled keeps the time linear.
            if (values := values + own.shape[1]) > 4 * kept:
                held, values = [tails := _tails(held, kept)], 2 * kept
                inner = tails[:, :kept].max(1, keepdims=True), tails[:, kept:].min(1, keepdims=True)
        ordered = np.sort(np.hstack(held), axis=1).T
        low, high = ordered[[int(below), -1 - int(below)]].astype(np.float64)
        q01 = low + between * (ordered[kept - 1] - low)
        q99 = high + between * (ordered[-kept] - high)
        yield np.stack([ordered[0], ordered[-1], q01, q99])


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
