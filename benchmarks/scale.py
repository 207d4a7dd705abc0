"""Starting on very many LeRobot v3 episodes, beside another commit. Linux only."""

import argparse
import importlib
import json
import os
import re
import select
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from robofeed.collate import WindowCollator
from robofeed.datamodules import create

FPS, TASKS = 15, 1000
HEADER = """\
| Data | Code | First start | Later start | Memory: first | Later | First save | Later save | Load | State |
|---|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


class Kind(NamedTuple):
    episodes: int
    steps: int
    per_file: int
    cameras: tuple[str, ...] = ()


KINDS = {
    "droid": Kind(90_000, 300, 300, ("exterior_1", "exterior_2", "wrist")),
    "short": Kind(1_000_000, 20, 20_000),
}


def write_video(path: Path, frames: int) -> None:
    """Tiny, since a start reads only a video's tables."""
    picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8)).reformat(format="yuv420p")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"g": "2", "preset": "ultrafast"})
        stream.height = stream.width = 32
        for number in range(frames):
            picture.pts = number
            container.mux(stream.encode(picture))
        container.mux(stream.encode())


def write_table(root: Path, name: str, columns: dict[str, Any]) -> None:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), root / name)


def write(root: Path, kind: Kind, files: int) -> None:
    """Each file has the same lengths in another order, so that one video serves for all."""
    random, cameras = np.random.default_rng(0), [f"observation.images.{c}" for c in kind.cameras]
    usual = random.integers(kind.steps // 2, 3 * kind.steps // 2 + 1, kind.per_file)
    rows, tables = int(usual.sum()), []
    root.mkdir(parents=True)
    if cameras:
        write_video(root / "video.mp4", rows)
    for file in range(files):
        lengths, (chunk, number) = random.permutation(usual), divmod(file, 1000)
        episodes, firsts = file * len(usual) + np.arange(len(usual)), lengths.cumsum() - lengths
        steps = np.arange(rows) - firsts.repeat(lengths)
        name = f"chunk-{chunk:03d}/file-{number:03d}"
        columns = {
            key: pa.FixedSizeListArray.from_arrays(random.random(8 * rows, np.float32), 8)
            for key in ("observation.state", "action")
        }
        columns |= {"timestamp": (steps / FPS).astype(np.float32), "frame_index": steps}
        columns |= {"episode_index": episodes.repeat(lengths)}
        columns |= {"task_index": (episodes % TASKS).repeat(lengths)}
        write_table(root, f"data/{name}.parquet", columns)
        table = {"episode_index": episodes, "length": lengths}
        table["tasks"] = [[f"Do task {episode % TASKS}."] for episode in episodes.tolist()]
        for prefix in ("data", *(f"videos/{camera}" for camera in cameras)):
            table[f"{prefix}/chunk_index"] = np.full(len(usual), chunk)
            table[f"{prefix}/file_index"] = np.full(len(usual), number)
        for camera in cameras:
            table[f"videos/{camera}/from_timestamp"] = firsts / FPS
            table[f"videos/{camera}/to_timestamp"] = (firsts + lengths) / FPS
            (video := root / f"videos/{camera}/{name}.mp4").parent.mkdir(0o777, True, True)
            video.hardlink_to(root / "video.mp4")
        tables.append(pa.table(table))
    write_table(root, "meta/episodes/chunk-000/file-000.parquet", pa.concat_tables(tables))
    tasks = {"task_index": range(TASKS), "task": [f"Do task {task}." for task in range(TASKS)]}
    write_table(root, "meta/tasks.parquet", tasks)
    features = {camera: {"dtype": "video"} for camera in cameras}
    info = {"codebase_version": "v3.0", "fps": FPS, "features": features}
    info |= {"total_episodes": files * len(usual), "total_frames": files * rows}
    (root / "meta/info.json").write_text(json.dumps(info))


def module_of(root: str) -> Any:
    collate = WindowCollator(action_steps=8)
    return create("lerobot", root=root, collate=collate, batch_size=32, num_workers=0)


def serve(root: str, saves: str) -> None:
    """In a new process: prints when it is ready, at the first batch, and after the state."""
    importlib.import_module("pyarrow.compute")
    print(flush=True)
    sys.stdin.readline()
    clock = time.process_time
    start, module = clock(), module_of(root)
    next(iter(module.train_dataloader()))
    print(clock() - start, flush=True)
    if not saves:
        return
    seconds = []
    for _ in range(2):
        start = clock()
        torch.save(module.state_dict(), saves)
        seconds.append(clock() - start)
    module = module_of(root)
    next(iter(module.train_dataloader()))
    # A restored loader compares the state with the data as it gives its first batch.
    start = clock()
    module.load_state_dict(torch.load(saves, weights_only=True))
    next(iter(module.train_dataloader()))
    print(json.dumps([*seconds, clock() - start]), flush=True)


def megabytes(process: int) -> float:
    """Without mapped files, which the kernel can drop."""
    with suppress(OSError):
        status = Path(f"/proc/{process}/status").read_text()
        return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))) * 1024 / 1e6
    return 0


def start(code: Path, root: Path, cache: Path, saves: Path | None = None) -> list[float]:
    """CPU seconds to the first batch and the MB added at the peak, and then the state's seconds."""
    settings = {"PYTHONPATH": str(code), "ROBOFEED_CACHE": str(cache)}
    command = [sys.executable, "-W", "ignore", __file__, "--serve", str(root), str(saves or "")]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | settings, bufsize=0, **pipes) as child:
        assert child.stdin and child.stdout
        child.stdout.readline()
        before = peak = megabytes(child.pid)
        child.stdin.write(b"\n")
        while not select.select([child.stdout], [], [], 0.01)[0]:
            peak = max(peak, megabytes(child.pid))
        found = [float(child.stdout.readline()), peak - before]
        return found + (json.loads(child.stdout.readline()) if saves else [])


def compare(root: Path, sides: dict[str, Path], scratch: Path) -> None:
    found, cache, saves = [], scratch / "cache", scratch / "state.pt"
    for name, code in sides.items():
        first, first_memory = start(code, root, cache)
        later, later_memory, *state = start(code, root, cache, saves)
        shutil.rmtree(cache)
        found.append(np.array([first, later, first_memory, later_memory]))
        cells = [f"{first:.2f} s", f"{later:.2f} s", f"{first_memory:.0f} MB"]
        cells += [f"{later_memory:.0f} MB", *(f"{seconds:.2f} s" for seconds in state)]
        cells.append(f"{saves.stat().st_size / 1e6:.1f} MB")
        print(f"| {root.name} | {name} | {' | '.join(cells)} |", flush=True)
    if len(found) == 2:
        ratios = " | ".join(f"{ratio:.1f}" for ratio in found[0] / found[1])
        print(f"| {root.name} | ratio | {ratios} | | | | |", flush=True)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="the code to run beside this checkout")
    parser.add_argument("--data", type=Path, help="a folder that keeps the generated data")
    parser.add_argument("--share", type=float, default=1, help="of the episodes, for a quick run")
    parser.add_argument("--sets", nargs="+", default=list(KINDS), choices=list(KINDS))
    options, project = parser.parse_args(arguments), Path(__file__).resolve().parents[1]
    with tempfile.TemporaryDirectory() as folder:
        scratch, sides = Path(folder), {}
        if options.commit:
            (old := scratch / "then/robofeed").mkdir(parents=True)
            archive = subprocess.check_output(["git", "archive", options.commit], cwd=project)
            subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
            sides[options.commit] = old.parent
        (scratch / "now").mkdir()
        (scratch / "now/robofeed").symlink_to(project)
        sides["now"] = scratch / "now"
        print(HEADER)
        for name in options.sets:
            kind = KINDS[name]
            files = max(1, round(options.share * kind.episodes / kind.per_file))
            root = (options.data or scratch) / f"{name}-{files * kind.per_file}"
            if not (root / "meta/info.json").exists():
                shutil.rmtree(root, ignore_errors=True)
                write(root, kind, files)
            compare(root, sides, scratch)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main(sys.argv[1:])
