"""The cost of ten times the data, and of a cold page cache. Linux only.

It goes on to a million episodes and the order of 100 million samples, which `scale.py` and `index.py`
also measure by themselves. Any arguments, such as `--commit`, are those of `scale.py`.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import aloha
import cv2
import dppo
import h5py
import hma
import index
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scale
from clocks import CORES, ONE_THREAD, cpu_rate, endless, interleaved, rate, ratio, use_cores
from harness import footage, warm_page_cache
from probes import probe

from robofeed.collate import ActCollator, MaskGitCollator, SequenceCollator
from robofeed.datamodules import create
from robofeed.pipeline.findings import Examiner
from robofeed.storage import Cache

STEPS, ROUNDS, CPU_ROUNDS = 50, 3, 11


def write_files(folder: Path, count: int) -> Path:
    """ALOHA episodes with three JPEG cameras of 120x160, so small that overheads show."""
    folder.mkdir()
    rows = [cv2.imencode(".jpg", frame)[1] for frame in footage(STEPS, 0, (120, 160))]
    padded = np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    with h5py.File(first := folder / "episode_0.hdf5", "w") as file:
        for key in ("action", "observations/qpos"):
            file[key] = np.random.default_rng(0).standard_normal((STEPS, 14), np.float32)
        for camera in aloha.CAMERAS:
            file.create_dataset(
                f"observations/images/{camera}", data=padded, chunks=padded[:1].shape
            )
    for number in range(1, count):
        shutil.copyfile(first, folder / f"episode_{number}.hdf5")
    return folder


CASES = {
    "aloha": (write_files, 500, {"collate": ActCollator(20), "batch_size": 16}),
    "stitched": (dppo.write, 10**6, {"collate": SequenceCollator(4), "batch_size": 256}),
    "memmap": (
        partial(hma.write, side=8),
        10**6,
        {"collate": MaskGitCollator(12), "batch_size": 32},
    ),
}


def loader_builder(name: str, root: Path, **options: Any) -> Callable[[], Any]:
    return lambda: create(name, root=root, **CASES[name][2], **options).train_dataloader()


def first_and_later_start(name: str, roots: list[Path], cache: Path) -> list[Any]:
    """For each of the two starts, each root's seconds and MB."""
    shutil.rmtree(cache, ignore_errors=True)
    warm_page_cache(roots[0].parent)
    return [[probe(partial(loader_builder, name, root), cache) for root in roots] for _ in range(2)]


def growth(name: str, folder: Path) -> None:
    write, small, _ = CASES[name]
    roots = [
        write(folder / f"{size}{'.npz' * (name == 'stitched')}", size)
        for size in (small, 10 * small)
    ]
    cache = Path(os.environ["ROBOFEED_CACHE"])
    starts = np.array([first_and_later_start(name, roots, cache) for _ in range(ROUNDS)])
    use_cores(1)
    loaders = [loader_builder(name, root, **ONE_THREAD)() for root in roots]
    warm_page_cache(folder, cache)
    rates = interleaved(dict(enumerate(map(cpu_rate, loaders))), rounds=25)
    use_cores(len(CORES))
    print(f"{name}: time for a batch at ten times the size: {ratio(rates[0], rates[1]):.2f}")
    first, later = np.median(starts[:, :, 1, 0] / starts[:, :, 0, 0], axis=0)
    print(f"  time to the first batch: {first:.1f}, in a later start {later:.1f}")
    for root, loader, first, later in zip(roots, loaders, *np.median(starts, axis=0), strict=True):
        print(
            f"  {root.stem:>8}: first batch after {first[0]:.2f} s, in a later start {later[0]:.2f} s; "
            f"{later[1]:.0f} MB for {len(loader.dataset):,} samples"
        )


def write_lerobot(folder: Path, episodes: int, steps: int = 4 * STEPS) -> Path:
    """v3.0 with one data file, as LeRobot's files of 100 MB hold thousands of episodes."""
    random, rows = np.random.default_rng(0), episodes * steps
    widths = {"observation.state": 8, "action": 8, "joints": 7, "gripper": 1}
    columns = {
        key: pa.FixedSizeListArray.from_arrays(random.random(rows * width, np.float32), width)
        for key, width in widths.items()
    }
    columns["episode_index"], columns["frame_index"] = np.divmod(np.arange(rows), steps)
    table = {"episode_index": range(episodes), "length": [steps] * episodes}
    table |= {key: [0] * episodes for key in ("data/chunk_index", "data/file_index")}
    for name, content in (("data", columns), ("meta/episodes", table)):
        (folder / name / "chunk-000").mkdir(parents=True)
        pq.write_table(pa.table(content), folder / name / "chunk-000/file-000.parquet")
    info = {"codebase_version": "v3.0", "fps": 15, "features": {}}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def set_up(root: Path, cache: Path, **options: Any) -> None:
    next(iter(create("lerobot", root=root, cache_dir=cache, **options).train_dataloader()))


def check(root: Path, cache: Path) -> None:
    list(Examiner(create("lerobot", root=root, cache_dir=cache).feed).findings())


def fill_cache(root: Path, cache: Path) -> None:
    """An entry for each episode, as embedded images make in v2."""
    entries = Cache(cache)
    for episode in range(int(root.name)):
        entries.file(episode, lambda file: file.write(b"frames"))


FIRST_STARTS = {
    "plain": set_up,
    "joined keys": partial(set_up, keys={"observation.state": ["joints", "gripper"]}),
    "skip_broken": partial(set_up, skip_broken=True),
    "check": check,
    "a cache entry each": fill_cache,
}


def episodes_growth(folder: Path, small: int = 1000) -> None:
    roots = [write_lerobot(folder / str(count), count) for count in (small, 10 * small)]
    for name, work in FIRST_STARTS.items():

        def per_cpu_second(root: Path, work: Callable[..., None] = work) -> float:
            with tempfile.TemporaryDirectory(dir=folder) as cache:
                start = time.process_time()
                work(root, Path(cache))
                return 1 / (time.process_time() - start)

        few, many = interleaved({r: partial(per_cpu_second, r) for r in roots}, CPU_ROUNDS).values()
        seconds = f"{1 / np.median(few):.2f} to {1 / np.median(many):.2f} CPU s"
        print(
            f"lerobot, {name}: ten times the episodes cost {ratio(few, many):.1f} times, {seconds}"
        )


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold(name: str, root: Path, options: dict[str, Any], batches: int) -> None:
    """So few batches that hardly a frame is read twice."""
    create(name, root=root, **options).prepare_data()
    found = {}
    for state, prepare in (("cold", drop_from_page_cache), ("warm", warm_page_cache)):
        stream = endless(create(name, root=root, **options).train_dataloader())
        prepare(root)
        found[state] = rate(stream, 0, time.perf_counter, burst=batches)
        del stream
    print(
        f"{root.name}: a cold page cache gives {found['cold'] / found['warm']:.2f} of the warm rate"
    )


def main(folder: Path) -> None:
    os.environ["ROBOFEED_CACHE"] = str(folder / "cache")
    episodes_growth(folder)
    for name in CASES:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            growth(name, Path(scratch))
    options = {
        "collate": ActCollator(aloha.CHUNK),
        "batch_size": aloha.BATCH,
        "image_dtype": "uint8",
    }
    for root, compress in ((folder / "ALOHA raw", False), (folder / "ALOHA JPEG", True)):
        aloha.write(root, compress)
        cold("aloha", root, options, batches=30)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
    scale.main(sys.argv[1:])
    index.print_orders(10**8)
