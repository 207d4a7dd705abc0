"""Rates of contenders that take turns, so that the machine's moods touch all alike."""

import gc
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, cycle, islice, repeat
from typing import Any

import cv2
import numpy as np
import psutil
import torch
from floors import Floor

CORES = sorted(os.sched_getaffinity(0))
ONE_THREAD = {"num_threads": 1, "num_workers": 0, "prefetch_factor": 0}

Rate = Callable[[], float]


def use_cores(count: int) -> None:
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, CORES[:count])
    torch.set_num_threads(count)
    cv2.setNumThreads(count)


def endless(batches: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(repeat(batches))


def floor_batches(floor: Floor, batch_size: int, seed: int = 0) -> Iterator[Any]:
    for indices in cycle(
        np.random.default_rng(seed).integers(floor.samples, size=(2000, batch_size))
    ):
        yield deque(floor(indices), maxlen=0)


def rate(
    batches: Iterator[Any], seconds: float, clock: Callable[[], float], burst: int = 1
) -> float:
    """Batches per second of `clock`, in whole bursts. Each is held until the next one is there."""
    count, start = 0, clock()
    while (elapsed := clock() - start) < seconds or not count or count % burst:
        _held = next(batches)
        count += 1
    return count / elapsed


def cpu_rate(batches: Iterable[Any], seconds: float = 0.2) -> Rate:
    stream = endless(batches)
    return lambda: rate(stream, seconds, time.process_time)


def wall_rate(loader: Any, seconds: float = 0.5, step: Callable[[], Any] | None = None) -> Rate:
    """Each round has a new iterator, so that nothing read ahead between rounds counts."""
    burst = max(1, loader.num_workers)

    def measure() -> float:
        batches = endless(loader)
        batches = ((batch, step()) for batch in batches) if step else batches
        deque(islice(batches, max(2, burst)), maxlen=1)
        found = rate(batches, seconds, time.perf_counter, burst)
        del batches
        _wait_until_idle()
        return found

    return measure


def threaded_floor_rate(floor: Floor, batch_size: int, threads: int, seconds: float = 0.5) -> Rate:
    pool = ThreadPoolExecutor(threads)
    streams = [floor_batches(floor, batch_size, seed) for seed in range(threads)]
    return lambda: sum(pool.map(lambda stream: rate(stream, seconds, time.perf_counter), streams))


def _wait_until_idle() -> None:
    def busy() -> float:
        workers = psutil.Process().children()
        return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)

    before = -1.0
    while (now := busy()) - before > 0.005:
        before = now
        time.sleep(0.03)


def interleaved(contenders: Mapping[Any, Rate], rounds: int) -> dict[Any, np.ndarray]:
    """Each contender's rate in each round, after one to warm up."""
    gc.collect()
    table = np.array([[measure() for measure in contenders.values()] for _ in range(rounds + 1)])
    return dict(zip(contenders, table[1:].T, strict=True))


def ratio(rates: np.ndarray, others: np.ndarray) -> float:
    return float(np.median(rates / others))


def verdict(found: float, target: float | None) -> str:
    """A ratio, with how it stands to its target."""
    text = f"{found:,.0f}" if found >= 10 else f"{found:.2f}"
    return text + (f" ({'target' if found >= target else 'misses'} {target:g})" if target else "")
