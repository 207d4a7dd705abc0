"""What the episode table and a filter add to a start, on 100,000 LeRobot v3 episodes. Linux only."""

import argparse
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from growth import write_lerobot
from probes import in_new_process

from robofeed.datamodules import create

STEPS = 50


def write(folder: Path, episodes: int) -> None:
    """With a reward for each step, three columns for each episode, and two in a file of labels."""
    root, numbers = write_lerobot(folder / "data", episodes, STEPS), np.arange(episodes)
    more = {
        "data": {"next.reward": np.ones(episodes * STEPS, np.float32)},
        "meta/episodes": {
            "tasks": [[f"task {number % 50}"] for number in numbers],
            "success": numbers % 100 > 0,
            "operator": [f"operator {number % 7}" for number in numbers],
        },
    }
    for name, columns in more.items():
        table = pq.read_table(path := root / name / "chunk-000/file-000.parquet")
        pq.write_table(pa.table(dict(zip(table.column_names, table, strict=True)) | columns), path)
    rows = (f"{number},TRUE,{number % 997 / 8}\n" for number in numbers)
    (folder / "labels.csv").write_text("id,keep,score\n" + "".join(rows))


def start(folder: Path, **options: Any) -> float:
    """CPU seconds up to the split and, with options, the table. What follows is the same work."""
    began = time.process_time()
    data = create("lerobot", root=folder / "data", cache_dir=folder / "cache", **options)
    assert data.train_episodes
    assert not options or len(data.table)
    return time.process_time() - began


def first_and_later(folder: Path, options: dict[str, Any]) -> list[float]:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return [in_new_process(partial(start, folder, **options)) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write(folder := Path(scratch), options.episodes)
        cases = {
            "plain": {},
            "table and where": {"where": "success AND length > 10"},
            "the same with labels": {"where": "success AND keep", "labels": folder / "labels.csv"},
        }
        rounds = [
            [first_and_later(folder, own) for own in cases.values()] for _ in range(options.rounds)
        ]
    seconds = dict(zip(cases, np.swapaxes(rounds, 0, 1), strict=True))
    for name, own in seconds.items():
        first, later = np.median(own, axis=0)
        added = " and ".join(f"{each:+.2f}" for each in np.median(own - seconds["plain"], axis=0))
        print(f"{name}: first start {first:.2f} CPU s, later start {later:.2f} ({added})")


if __name__ == "__main__":
    main()
