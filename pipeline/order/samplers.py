"""Which samples each rank gets in each batch."""

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, Sampler

from ...episodes import DatasetError
from ..loading.host import nodes_of_calling_fabric
from .lazy_order import LazyOrder
from .stream import Layout, Mark, Order, Pace, Pass, Progress

Placement = Callable[[], tuple[int, int]]
"""Gives (rank, world size). It is asked late, since a loader may be built before DDP starts."""

_BATCHES_AT_ONCE, _SAMPLES_AT_ONCE = 64, 2**13


class Request(NamedTuple):
    """One rank's batch: the samples' indices, and their and the batch's numbers in the stream."""

    indices: np.ndarray
    numbers: np.ndarray
    batch_number: int


class ShardingSampler(Sampler[Request], ABC):
    """Gives one rank's requests. A loader calls `begin` before each iteration."""

    def __init__(self, batch_size: int, placement: Placement) -> None:
        self.batch_size, self.placement = batch_size, placement
        self.on_begin: Callable[[ShardingSampler], Progress] | None = None
        self.nodes: int | None = None
        self.fetched: Callable[[Iterator[Request]], Iterator[Request]] = iter

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def of_rank(self, rank: int) -> Iterator[Request]: ...

    def __iter__(self) -> Iterator[Request]:
        yield from self.fetched(self.of_rank(self.placement()[0]))

    def begin(self) -> Progress:
        """Find the place to go on from. Delivered batches are counted in the result."""
        return self.on_begin(self) if self.on_begin else Progress()

    def placed(self, rank: int, world_size: int) -> "ShardingSampler":
        sampler = copy(self)
        sampler.placement = partial(tuple, (rank, world_size))  # pyright: ignore
        sampler.nodes = nodes_of_calling_fabric()
        return sampler

    def set_epoch(self, epoch: int) -> None:
        """The order does not depend on the epoch, which Lightning sets too late on resuming."""


class LeftAlone(DistributedSampler[Any]):
    """A sampler that Lightning takes for sharded, and so neither replaces nor warns of."""

    def __init__(self, sampler: ShardingSampler) -> None:
        self._sampler, self.shuffle = sampler, False

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sampler)


@dataclass
class EveryRank:
    """Each step's requests for all ranks in turn, as a batch sampler that another library shards.

    Its loader is taken to hold one batch back, beside the `batches_ahead` of its workers.
    """

    sampler: ShardingSampler
    batch_size: None = None
    drop_last: bool = False
    batches_ahead: int = 0

    def __len__(self) -> int:
        return len(self.sampler) * self.sampler.placement()[1]

    def __iter__(self) -> Iterator[Request]:
        sampler, report = self.sampler, self.sampler.begin().reporter(len(self.sampler))
        own, size = sampler.placement()
        ranks = (sampler if rank == own else sampler.of_rank(rank) for rank in range(size))
        for count, requests in enumerate(zip(*ranks, strict=True)):
            report(max(0, count - self.batches_ahead))
            yield from requests
        report(len(sampler))


class TrainSampler(ShardingSampler):
    """An epoch's worth of the stream from `start`, running on into the next pass if need be.

    `lazy` takes the place of `order` where the run's `layout` or a window asks for it. Iterating
    moves nothing, so a second iterator may look ahead, also from another thread.
    """

    def __init__(
        self,
        order: Order,
        batch_size: int,
        placement: Placement,
        batches_per_epoch: int | None,
        lazy: LazyOrder | None = None,
    ) -> None:
        super().__init__(batch_size, placement)
        self._order, self._lazy, self._batches_per_epoch = order, lazy, batches_per_epoch
        self._latest: tuple[tuple[int, int, Layout], Pass] | None = None
        self.start, self.layout = Mark(), Layout()

    @property
    def pace(self) -> Pace:
        size, world_size = len(self._order), self.placement()[1]
        if size < world_size:
            raise DatasetError(
                f"Expected a training sample for each of {world_size} ranks, found {size}. "
                "Use more data or fewer devices."
            )
        batch_size = min(self.batch_size, size // world_size) * world_size
        return Pace(size, batch_size, self._order.keeps_batches_apart)

    def __len__(self) -> int:
        return self._batches_per_epoch or self.pace.pass_size // self.pace.batch_size

    def of_rank(self, rank: int) -> Iterator[Request]:
        pace, mark, layout = self.pace, self.start, self.layout
        last, lanes = mark.batches + len(self), layout.lanes or 1
        seats = _seats(rank, self.placement()[1], pace.batch_size, lanes)
        at_once = max(_BATCHES_AT_ONCE, _SAMPLES_AT_ONCE // seats.shape[1])
        held: dict[int, Pass] = {}
        while mark.batches < last:
            number, offset = divmod(mark.sample, pace.pass_size)
            if number not in held:
                held.clear()  # Two orders at once would double the index's memory.
                held[number] = self._pass(number, pace.batch_size, layout)
            count = min(last - mark.batches, (pace.pass_size - offset) // pace.batch_size, at_once)
            starts = offset + np.arange(count) * pace.batch_size
            places = starts[:, None] + seats[starts % lanes]
            indices = held[number][places].astype(np.int64, copy=False)
            firsts = itertools.count(mark.sample, pace.batch_size)
            yield from map(Request, indices, places + (mark.sample - offset), firsts)
            mark = pace.advance(mark, count)

    def _pass(self, number: int, batch_size: int, layout: Layout) -> Pass:
        if (latest := self._latest) and latest[0] == (number, batch_size, layout):
            return latest[1]
        self._latest = latest = None
        if self._lazy is not None and self._lazy.is_used(layout):
            order = self._lazy.of_pass(number, batch_size, layout.lanes or 1)
        else:
            order = self._order.of_pass(number, batch_size)
        self._latest = (number, batch_size, layout), order
        return order


def _seats(rank: int, world_size: int, batch_size: int, lanes: int) -> np.ndarray:
    """A rank's places in a batch of all ranks, for each lane that the batch may start in.

    A node's ranks are neighbours, so they take their places lane by lane.
    """
    if lanes == 1:
        return np.arange(rank, batch_size, world_size)[None]
    lane_of_place = (np.arange(lanes)[:, None] + np.arange(batch_size)) % lanes
    by_lane = lane_of_place.astype(np.min_scalar_type(lanes)).argsort(kind="stable")
    return np.sort(by_lane.reshape(lanes, world_size, -1)[:, rank])


class EvalSampler(ShardingSampler):
    """Every sample once, in order. Ranks get equally many batches, of nearly equal size.

    No batch spans two of the `segments`, which are counts of samples.
    """

    def __init__(self, segments: list[int], batch_size: int, placement: Placement) -> None:
        super().__init__(batch_size, placement)
        self._segments = segments

    def __len__(self) -> int:
        return sum(map(self._batches_in, self._segments))

    def of_rank(self, rank: int) -> Iterator[Request]:
        world_size = self.placement()[1]
        for first, size in zip(
            itertools.accumulate(self._segments, initial=0), self._segments, strict=False
        ):
            if 0 < size < world_size:
                message = (
                    f"{size} samples cannot be shared by {world_size} ranks, so some count twice."
                )
                warnings.warn(message, stacklevel=2)
            for batch in range(batches := self._batches_in(size)):
                if world_size == 1:
                    start, stop = batch * self.batch_size, min(size, (batch + 1) * self.batch_size)
                else:
                    start, stop = batch * size // batches, (batch + 1) * size // batches
                # Most models fail on an empty batch, and the other ranks would wait for ever.
                indices = first + np.arange(start + rank % size, stop, world_size)
                yield Request(indices, indices, first + start)

    def _batches_in(self, size: int) -> int:
        world_size = self.placement()[1]
        return min(math.ceil(size / (self.batch_size * world_size)), max(1, size // world_size))
