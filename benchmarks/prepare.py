"""How much faster a frame cache fills on two cores than on one thread.

The data is LeRobot video of 480x640, with its index already in the cache. `prepare` also writes
parts that outlast a kill, so it is compared both with itself and with a first start on one thread.
The processes' start is included.
"""

import argparse
import logging
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from clocks import CORES, ratio, use_cores, verdict
from lerobot_data import CAMERAS, write

from robofeed.pipeline import Feed

TARGET = 1.7
# Each way's cores, and the same way on one thread.
WAYS = {
    "first start, one thread": (1, "first start, one thread"),
    "first start": (2, "first start, one thread"),
    "prepare, one thread": (1, "prepare, one thread"),
    "prepare, threads": (2, "prepare, one thread"),
    "prepare, processes": (2, "prepare, one thread"),
}
KINDS = {"raw": True, "JPEG": "jpeg"}


def cpu_seconds() -> float:
    own = psutil.Process().cpu_times()
    return own.user + own.system + own.children_user + own.children_system


def fill(way: str, root: Path, indexed: Path, options: dict[str, Any]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time."""
    use_cores(WAYS[way][0])
    cache = shutil.copytree(indexed, indexed.with_name("cache"))
    feed = Feed("lerobot", root, cache_dir=cache, **options)
    wall, cpu = time.perf_counter(), cpu_seconds()
    if way == "prepare, processes":
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as executor:
            feed.prepare(executor)
    elif way.startswith("prepare"):
        feed.prepare()
    else:
        feed.fill_cache()
    taken = time.perf_counter() - wall, cpu_seconds() - cpu
    feed.close()
    shutil.rmtree(cache)
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=96, help="of 25 steps")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if len(CORES) < 2:
        parser.error("this needs two cores")
    logging.getLogger("robofeed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        root, indexed = Path(folder, "data"), Path(folder, "indexed")
        write(root, arguments.episodes, 25, CAMERAS, "H.264")
        Feed("lerobot", root, cache_dir=indexed).prepare()
        print(
            "| Cache of 224x224 | Way | Seconds | CPU seconds | To one thread | To a first start's |"
        )
        print("|---|---|--:|--:|--:|--:|")
        for kind, cache_frames in KINDS.items():
            options = {"cache_frames": cache_frames, "image_size": (224, 224)}
            rounds = range(arguments.rounds)
            taken = np.array([[fill(way, root, indexed, options) for way in WAYS] for _ in rounds])
            walls = dict(zip(WAYS, taken[:, :, 0].T, strict=True))
            for (way, (cores, alone)), cpu in zip(WAYS.items(), taken[:, :, 1].T, strict=True):
                wall = walls[way]
                gain = verdict(ratio(walls[alone], wall), TARGET if cores > 1 else None)
                times = f"{np.median(wall):.2f} | {np.median(cpu):.2f}"
                print(f"| {kind} | {way} | {times} | {gain} | {ratio(taken[:, 0, 0], wall):.2f} |")


if __name__ == "__main__":
    main()
