"""Fetches episodes from an object store ahead of the batches that need them."""

import os
import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any, cast

import numpy as np

from ...episodes import DatasetError
from ...episodes.reader import Span
from ...storage.eviction import Room, spelled
from ...storage.leases import Lease
from ...storage.remote import RemotePath, is_remote
from ...storage.remote.pieces import BLOCK_BYTES
from ..batching.batches import BatchDataset
from ..order.samplers import Request

_THREADS = 16
_SAMPLED_EPISODES = 8
_MOST_SAMPLES_AHEAD = 2**20
# The look ahead grows by so many batches at each step, so that the first one need not wait for it.
_GROWTH = 16
# The rest of the cache is for the indexes, and for what is fetched on demand.
_SHARE_OF_CACHE = 0.85
_EPISODES_AHEAD_IN_ORDER = 32


class Fetcher:
    """One loader's. It only saves time: a read fetches whatever it finds missing.

    Args:
        window: Among how many episodes the samples are shuffled. None if they come in order.
        lag: How many requests may be handed out and not yet read.
    """

    def __init__(self, samples: BatchDataset, window: int | None, lag: int) -> None:
        self._samples, self._lag, self._most = samples, lag, 0
        counts = samples.sample_counts()
        if not len(owners := np.flatnonzero(counts)):
            return
        some = np.unique(owners[np.arange(_SAMPLED_EPISODES) * len(owners) // _SAMPLED_EPISODES])
        spans = [span for own in _pool(os.getpid()).map(self._spans, some.tolist()) for span in own]
        if not spans:
            return
        size = sum(stop - start for _, start, stop in spans) / counts[some].sum() * counts.sum()
        paths = [cast(RemotePath, span.path) for span in spans]
        # Episodes that can only be had with their whole file would count it many times.
        whole = min(size, sum(bucket.size for bucket in {path.bucket for path in paths}))
        self._least, self._room = min(window or 1, len(owners)), paths[0].room
        self._most = _episodes_to_hold(len(owners), size / len(owners), whole, window, self._room)

    def __call__(self, requests: Iterable[Request]) -> Iterator[Request]:
        """The same requests, each once its episodes are on the disk."""
        if not self._most:
            yield from requests
            return
        wanted = ((each, self._samples.owners(each.indices).tolist()) for each in requests)
        held = _Held(self._least, self._most, self._fetch, self._room)
        samples_ahead, following = 0, next(wanted, None)
        coming: deque[tuple[Request, list[int]]] = deque()
        behind: deque[list[int]] = deque()
        try:
            while True:
                for _ in range(_GROWTH):
                    has_room = following and held.has_room_for(following[1])
                    if not following or (
                        coming and not (has_room and samples_ahead < _MOST_SAMPLES_AHEAD)
                    ):
                        break
                    held.need(following[1])
                    coming.append(following)
                    samples_ahead, following = samples_ahead + len(following[1]), next(wanted, None)
                if not coming:
                    return
                request, owners = coming.popleft()
                samples_ahead -= len(request.indices)
                held.wait_for(owners)
                behind.append(owners)
                if len(behind) > self._lag + 1:
                    held.done_with(behind.popleft())
                yield request
        finally:
            held.close()

    def _spans(self, owner: int) -> list[Span]:
        return _merged([span for span in self._samples.spans(owner) if is_remote(span.path)])

    def _fetch(self, owner: int) -> list[Lease | None]:
        with suppress(DatasetError):  # The read that needs these bytes will say what is wrong.
            return list(_pool(os.getpid(), "spans").map(_fetch_span, self._spans(owner)))
        return []


class _Held:
    """The episodes that are fetched or on their way. Dropping one lets it be evicted."""

    def __init__(
        self, least: int, most: int, fetch: Callable[[int], list[Lease | None]], room: Room
    ) -> None:
        self._least, self._most, self._fetch = least, most, fetch
        self._room, self._crowded_at, self._half = room, room.crowded_at(), max(least, most // 2)
        self._early: set[int] = set()
        self._needed: Counter[int] = Counter()
        self._fetches: dict[int, Future[list[Lease | None]]] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    def has_room_for(self, owners: list[int]) -> bool:
        return len(self._needed) + sum(o not in self._needed for o in set(owners)) <= self._most

    def need(self, owners: list[int]) -> None:
        self._needed.update(owners)
        for owner in owners:
            self._idle.pop(owner, None)
            if owner not in self._fetches:
                self._drop_idle(self._most - 1)
                self._begin(owner)
                self._early.add(owner)

    def wait_for(self, owners: list[int]) -> None:
        """One that found no room when it was early gets another try."""
        due = self._early.intersection(owners)
        self._early -= due
        if crowded_out := [owner for owner in due if None in self._fetches[owner].result()]:
            self._room.report_crowding()
            self._most = max(self._least, self._most * 2 // 3)
            self._drop_idle(0)
            wait(list(map(self._begin, crowded_out)))
        elif due and self._most > self._half and self._room.crowded_at() != self._crowded_at:
            # The loader that came first would never lack room itself, and so starve the others.
            self._most = self._half

    def done_with(self, owners: list[int]) -> None:
        for owner in owners:
            self._needed[owner] -= 1
            if not self._needed[owner]:
                del self._needed[owner]
                self._idle[owner] = None
        self._drop_idle(self._most)

    def _begin(self, owner: int) -> Future[list[Lease | None]]:
        self._fetches[owner] = _pool(os.getpid()).submit(self._fetch, owner)
        return self._fetches[owner]

    def _drop_idle(self, most: int) -> None:
        while self._idle and len(self._fetches) > most:
            del self._fetches[self._idle.popitem(last=False)[0]]

    def close(self) -> None:
        for fetch in self._fetches.values():
            fetch.cancel()
        self._fetches.clear()


def _fetch_span(span: Any) -> Lease | None:
    return span.path.pieces.fetch(span.start, span.stop)


def _merged(spans: Sequence[Span]) -> list[Span]:
    """A small gap costs less than another request."""
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: (str(span.path), span.start)):
        if merged and merged[-1].path == span.path and span.start <= merged[-1].stop + BLOCK_BYTES:
            merged[-1] = merged[-1]._replace(stop=max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def _episodes_to_hold(
    episodes: int, each: float, size: float, window: int | None, room: Room
) -> int:
    """0 if those that are shuffled together do not fit: each would be fetched for one sample."""
    capacity = room.capacity(size / _SHARE_OF_CACHE)
    usable = _SHARE_OF_CACHE * capacity
    fitting = episodes if size <= usable else int(usable / each)
    at_once, advice = min(window or 1, episodes), f"shuffle_window={max(1, fitting // 2)}"
    found = f"The data is about {spelled(size)}, and the cache has room for {spelled(capacity)}."
    if window and fitting < episodes and room.limit is None:
        message = (
            f"{found} Set cache_limit={spelled(usable)!r} and {advice}, or it will fill the disk."
        )
        warnings.warn(message, stacklevel=2)
    elif window and fitting < at_once:
        slow = f"Shuffled among {at_once:,} episodes, it is fetched many times in a pass."
        warnings.warn(f"{found} {slow} Set {advice}, or a larger cache_limit.", stacklevel=2)
    return min(fitting, 2 * at_once + _EPISODES_AHEAD_IN_ORDER) if at_once <= fitting else 0


@cache
def _pool(process_id: int, purpose: str = "episodes") -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, f"robofeed-{purpose}")
