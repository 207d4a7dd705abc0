"""The index of 10 million steps: time and memory to build it, beside the original loaders."""

import gc
import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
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
from robofeed.pipeline.stream import Shuffled

STEPS = 10**7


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
    _order = Shuffled(int(0.95 * len(anchors)), 0).of_pass(0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held / 1e6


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
    use_cores(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
