"""The index of 10 million steps: time and memory to build it, beside the original loaders.

Then the order of 100 million samples, as it is read and laid out whole.
"""

import argparse
import gc
import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dppo
import dynamo
import hma
import numpy as np
from clocks import use_cores
from harness import original, quietly

from robofeed.collate import MaskGitCollator, SequenceCollator, SliceCollator
from robofeed.datamodules import create
from robofeed.pipeline.order.chances import Chances, Weighted
from robofeed.pipeline.order.lazy_order import LazyOrder
from robofeed.pipeline.order.mixed_order import MixedOrder
from robofeed.pipeline.order.samplers import TrainSampler
from robofeed.pipeline.order.stream import Layout, Order, Shuffled

STEPS = 10**7
BATCH_SIZE, EPISODE_STEPS = 256, 1000


def seconds(work: Callable[[], Any], rounds: int = 3) -> float:
    times = []
    for _ in range(rounds):
        _held = None
        gc.collect()
        start = time.process_time()
        _held = work()
        times.append(time.process_time() - start)
    return float(np.median(times))


def index(name: str, **options: Any) -> tuple[Any, Any]:
    """The episodes, their split and the valid anchors: all that locates a sample."""
    module = create(name, **options)
    _ = module.train_episodes
    return module, module.collate.anchors(module.data)


def megabytes(name: str, **options: Any) -> float:
    """With one pass's shuffled order."""
    tracemalloc.start()
    _module, anchors = index(name, **options)
    counts = (anchors.stop - anchors.first)[: int(0.95 * len(anchors.stop))]
    _order = LazyOrder([Chances.even(counts)], [1], 0).of_pass(0, BATCH_SIZE)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held / 1e6


def orders(samples: int, window: int | None) -> dict[str, tuple[Order, LazyOrder]]:
    counts = np.full(samples // EPISODE_STEPS, EPISODE_STEPS)
    even = Chances.even(counts)
    balanced = even.balanced((np.arange(len(counts)) % 100 // 30).tolist())
    parts = [Chances.even(own) for own in np.split(counts, [len(counts) // 10])]
    sizes = [int(part.counts.sum()) for part in parts]
    return {
        "plain": (Shuffled(samples, 0), LazyOrder([even], [1], 0, window)),
        "balanced": (Weighted(balanced, 0), LazyOrder([balanced], [1], 0, window)),
    } | {
        name: (MixedOrder(sizes, [1, 1], 0, apart), LazyOrder(parts, [1, 1], 0, window, apart))
        for name, apart in (("mixed", False), ("unmixed", True))
    }


def cost_of_order(whole: Order, lazy: LazyOrder | None) -> str:
    """The peak of memory up to the first batch, and the time for each sample of a pass."""

    def requests() -> Any:
        sampler = TrainSampler(whole, BATCH_SIZE, partial(tuple, (0, 1)), None, lazy)  # pyright: ignore
        sampler.layout = Layout(is_lazy=lazy is not None)
        return iter(sampler)

    tracemalloc.start()
    next(requests())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    each = seconds(lambda: sum(1 for _ in requests()), rounds=1) / len(whole)
    return f"{peak / 1e6:7.1f} MB {each * 1e9:4.0f} ns"


def print_orders(samples: int) -> None:
    print(f"{samples:<13,}{'as it is read':>18}{'window of 256':>21}{'whole':>21}")
    for (name, (whole, lazy)), (_, windowed) in zip(
        orders(samples, None).items(), orders(samples, 256).values(), strict=True
    ):
        # Laid out whole, 100 million weighted draws take several GB.
        fits = name != "balanced" or samples <= STEPS
        cells = [cost_of_order(whole, own) for own in (lazy, windowed, *[None] * fits)]
        print(f"{name:<13}" + " | ".join(cells), flush=True)


def main(folder: Path) -> None:
    os.environ["ROBOFEED_CACHE"] = str(folder / "cache")
    npz, memmap = dppo.write(folder / "train.npz", STEPS), hma.write(folder / "hma", STEPS, side=1)
    views, lengths = dynamo.Views(STEPS // 500, width=2), np.full(STEPS // 500, 500)
    cases = {
        "dppo": (
            {"name": "stitched", "root": npz, "collate": SequenceCollator(4)},
            lambda theirs: theirs.StitchedSequenceDataset.make_indices(None, lengths, 4),
        ),
        "hma": (
            {"name": "memmap", "root": memmap, "collate": MaskGitCollator(12)},
            lambda theirs: quietly(theirs.RawFeatureDataset, memmap, 12, max_traj_num=STEPS),
        ),
        "dynamo": (
            {"name": "trajectory", "dataset": views, "collate": SliceCollator(5, 5)},
            lambda theirs: theirs.TrajectorySlicerDataset(views, 5, 5),
        ),
    }
    for name, (options, build_theirs) in cases.items():
        ours = seconds(lambda options=options: index(**options))
        line = f"{name:<8}{megabytes(**options):6.1f} MB  {ours:6.3f} s"
        if theirs := original(name):
            slow = seconds(lambda build=build_theirs, theirs=theirs: build(theirs))
            line += f"  |  original {slow:.2f} s ({slow / ours:.1f}x)"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["index", "order"])
    parser.add_argument("--samples", type=int, default=10**8, help="in the order")
    arguments = parser.parse_args()
    use_cores(1)
    if arguments.only != "order":
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
    if arguments.only != "index":
        print_orders(arguments.samples)
