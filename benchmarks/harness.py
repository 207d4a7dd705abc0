"""Measures contenders against each other, interleaved, in one process."""

import contextlib
import io
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from itertools import chain, cycle, repeat
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

OURS = "robofeed"
ONE_THREAD = {"val_fraction": 0, "num_threads": 1, "num_workers": 0}


@dataclass
class Workload:
    """Each contender is an iterable of batches, which is started again when it ends."""

    name: str
    batch_size: int
    contenders: dict[str, Iterable[Any]]
    targets: dict[str, float] = field(default_factory=dict)


def original(name: str) -> ModuleType | None:
    """An original loader, if ROBOFEED_REFERENCE names the folder that holds them."""
    if "ROBOFEED_REFERENCE" not in os.environ:
        return None
    sys.path.append(str(Path(os.environ["ROBOFEED_REFERENCE"], "originals")))
    import load

    return load.load(name)


def peer(module: str) -> ModuleType | None:
    """Another project's loader, if it is installed. None of them is a dependency."""
    try:
        return quietly(import_module, module)
    except ImportError:
        return None


class Repeated:
    """A contender that is just a function, called once for each batch."""

    def __init__(self, batch: Callable[[], Any]) -> None:
        self._batch = batch

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self._batch()


def bare_gather(table: np.ndarray, batch_size: int, window: int) -> Repeated:
    """The floor: random windows copied into two buffers in turn, as one batch is always held."""
    random = np.random.default_rng(0)
    rows = cycle(
        [
            random.integers(len(table) - window, size=(batch_size, 1)) + np.arange(window)
            for _ in range(2000)
        ]
    )
    buffers = cycle(
        [np.empty((batch_size, window, *table.shape[1:]), table.dtype) for _ in range(2)]
    )
    return Repeated(lambda: table.take(next(rows), axis=0, out=next(buffers), mode="clip"))


def quietly(kind: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return kind(*arguments, **options)


def shuffled(dataset: Any, batch_size: int, **options: Any) -> DataLoader:
    return DataLoader(dataset, batch_size, shuffle=True, drop_last=True, **options)


def first_samples(dataset: Any, count: int) -> Any:
    return default_collate([dataset[index] for index in range(count)])


def use_one_thread() -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)


def endless(batches: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(repeat(batches))


def rate(batches: Iterator[Any], seconds: float, clock: Callable[[], float]) -> float:
    """Batches per second of `clock`. Each batch is held until the next one is there."""
    count, start = 0, clock()
    while (elapsed := clock() - start) < seconds:
        _held = next(batches)
        count += 1
    return count / elapsed


def compare(
    workload: Workload, rounds: int, clock: Callable[[], float] = time.process_time
) -> dict[str, list[float]]:
    """Each contender's samples per second in each round, after a warm-up."""
    streams = {name: endless(batches) for name, batches in workload.contenders.items()}
    rates: dict[str, list[float]] = {name: [] for name in streams}
    for _ in range(rounds + 1):
        for name, stream in streams.items():
            rates[name].append(workload.batch_size * rate(stream, 0.5, clock))
    return {name: values[1:] for name, values in rates.items()}


def report(workload: Workload, rates: dict[str, list[float]]) -> str:
    """A line with median rates, and the median of each round's ratio to ours."""
    cells = [f"{workload.name:<44}{statistics.median(rates[OURS]):>12,.0f}"]
    for name, values in rates.items():
        if name != OURS:
            ratio = statistics.median(np.divide(rates[OURS], values))
            target = workload.targets.get(name)
            verdict = f", {'meets' if ratio >= target else 'MISSES'} {target:g}x" if target else ""
            cells.append(f"{name} {statistics.median(values):,.1f} ({ratio:.3g}x{verdict})")
    return "  |  ".join(cells)


def footage(steps: int, seed: int, size: tuple[int, int] = (480, 640)) -> Iterator[np.ndarray]:
    """A pan over a textured scene with sensor noise: about 30 kB a frame as ALOHA's JPEG."""
    random, (height, width) = np.random.default_rng(seed), size
    scene = np.full((height + steps, width + steps, 3), 128, np.float32)
    for cell, depth in ((96, 45), (24, 18), (6, 11)):
        texture = random.normal(0, depth, (len(scene) // cell + 1, scene.shape[1] // cell + 1, 3))
        scene += cv2.resize(
            texture.astype(np.float32), scene.shape[1::-1], None, 0, 0, cv2.INTER_CUBIC
        )
    noise = random.normal(0, 3, (8, height, width, 3)).astype(np.float32)
    for step in range(steps):
        view = scene[step : step + height, step : step + width] + noise[step % 8]
        yield view.clip(0, 255).astype(np.uint8)
