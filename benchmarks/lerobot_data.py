"""LeRobot v3.0: 100k steps of states, and 800 steps of two 480x640 videos.

Each sample has the state and 50 actions. AV1 with a keyframe every 2 frames is its default.
"""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import floors
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Peer, Workload, footage, frames_of, installed, once

from robofeed.collate import LeRobotCollator
from robofeed.datamodules import LeRobotDataModule
from robofeed.storage.video_writer import scheduling_kept

FPS, CAMERAS = 30, ["observation.images.top", "observation.images.wrist"]
CODECS = {
    "AV1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "H.264": ("libx264", {"g": "2", "crf": "30"}),
    "H.264 with rare keyframes": ("libx264", {"g": "250", "crf": "30"}),
}


def video_file(root: Path, camera: str) -> Path:
    return root / f"videos/{camera}/chunk-000/file-000.mp4"


def write_video(path: Path, frames: Iterator[np.ndarray], codec: str) -> None:
    path.parent.mkdir(parents=True)
    os.environ["SVT_LOG"] = "1"
    with scheduling_kept(), av.open(str(path), "w") as container:
        stream = container.add_stream(CODECS[codec][0], FPS, dict(CODECS[codec][1]))
        stream.height, stream.width = 480, 640
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def write(root: Path, episodes: int, length: int, cameras: list[str], codec: str = "") -> None:
    index, numbers = np.arange(episodes * length), np.arange(episodes)
    vectors = np.random.default_rng(0).standard_normal((2, len(index) * 14), np.float32)
    rows = {
        k: pa.FixedSizeListArray.from_arrays(v, 14)
        for k, v in zip(("observation.state", "action"), vectors, strict=True)
    }
    features = {key: {"dtype": "float32", "shape": [14]} for key in rows}
    counters = {"timestamp": (index % length / FPS).astype("f4"), "frame_index": index % length}
    counters |= {"episode_index": index // length, "index": index, "task_index": 0 * index}
    features |= {
        key: {"dtype": values.dtype.name, "shape": [1]} for key, values in counters.items()
    }
    table = {
        "episode_index": numbers,
        "length": 0 * numbers + length,
        "tasks": [["task"]] * episodes,
    }
    table |= {"dataset_from_index": numbers * length, "dataset_to_index": (numbers + 1) * length}
    for prefix in ["data", "meta/episodes", *(f"videos/{camera}" for camera in cameras)]:
        table |= {f"{prefix}/chunk_index": 0 * numbers, f"{prefix}/file_index": 0 * numbers}
    for seed, camera in enumerate(cameras):
        write_video(video_file(root, camera), footage(len(index), seed), codec)
        features[camera] = {
            "dtype": "video",
            "shape": [480, 640, 3],
            "names": ["height", "width", "channels"],
        }
        table[f"videos/{camera}/from_timestamp"] = numbers * length / FPS
        table[f"videos/{camera}/to_timestamp"] = (numbers + 1) * length / FPS
    for folder, columns in (("data", rows | counters), ("meta/episodes", table)):
        (root / folder / "chunk-000").mkdir(parents=True)
        pq.write_table(pa.table(columns), root / folder / "chunk-000/file-000.parquet", length)
    pq.write_table(pa.table({"task_index": [0], "task": ["task"]}), root / "meta/tasks.parquet")
    info = {"codebase_version": "v3.0", "fps": FPS, "features": features, "total_tasks": 1}
    info |= {"total_episodes": episodes, "total_frames": len(index)}
    (root / "meta/info.json").write_text(json.dumps(info))


def states_floor(root: Path) -> floors.Floor:
    table = pq.read_table(root / "data/chunk-000/file-000.parquet")
    states, actions = (np.stack(table[key].to_numpy()) for key in ("observation.state", "action"))
    return floors.copying((states, [0]), (actions, range(50)))


def video_floor(root: Path, offsets: list[int], dtype: str, is_cached: bool) -> floors.Floor:
    floor = floors.seeking([video_file(root, camera) for camera in CAMERAS], offsets)
    if is_cached:
        frames = np.array([f.to_ndarray(format="rgb24") for f in floor(np.arange(floor.samples))])
        return floors.copying(*((table, offsets) for table in np.split(frames, len(CAMERAS))))
    frames_in_batch = 16 * len(CAMERAS) * len(offsets)
    return floor if dtype == "uint8" else floors.then_scaling(floor, frames_in_batch)


def video_frames(is_cached: bool, batch: Any) -> Any:
    cameras = [frames_of(batch[camera]) for camera in CAMERAS]
    return [c[:, None] for c in cameras] if is_cached else [f for c in cameras for f in c]


def theirs(root: Path, deltas: Any, dtype: str, name: str = "LeRobot") -> Peer | None:
    if (lerobot := installed("lerobot.datasets.lerobot_dataset")) is None:
        return None

    def comparable(*batches: Any) -> tuple[Any, ...]:
        return tuple({k: v for k, v in batch.items() if k != "task"} for batch in batches)

    options = {"delta_timestamps": deltas, "return_uint8": dtype == "uint8"}
    dataset = partial(lerobot.LeRobotDataset, "local/data", root, **options)
    # Workers would share the file positions of the decoders that this process has opened.
    decoders = installed("lerobot.datasets.video_utils")._default_decoder_cache
    return Peer(name, dataset, comparable, start_worker=lambda _: decoders.clear())


def workloads(folder: Path) -> Iterator[Workload]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    states, actions = (
        once(write, folder / "states", 200, 500, []),
        [step / FPS for step in range(50)],
    )
    yield Workload(
        "LeRobot states",
        256,
        partial(LeRobotDataModule, states, collate=LeRobotCollator({"action": actions})),
        partial(states_floor, states),
        lambda batch: [batch["observation.state"][:, None], batch["action"]],
        theirs(states, {"action": actions}, "uint8"),
        {"peer": 300},
    )
    for codec, offsets, dtype, is_cached, targets in [
        ("AV1", [0], "uint8", False, {"peer": 1.25, "floor": 0.85}),
        ("AV1", [0], "float32", False, {}),
        ("AV1", [-1, 0], "uint8", False, {"floor": 0.85}),
        ("AV1", [-1, 0], "float32", False, {}),
        ("H.264", [0], "uint8", False, {"floor": 0.85}),
        ("H.264 with rare keyframes", [0], "uint8", False, {"floor": 0.85}),
        ("AV1", [0], "uint8", True, {"peer": 25, "floor": 0.7}),
    ]:
        root, deltas = once(write, folder / codec, 4, 200, CAMERAS, codec), {"action": actions}
        if len(offsets) > 1:
            deltas |= {camera: [offset / FPS for offset in offsets] for camera in CAMERAS}
        options = {"image_dtype": dtype, "cache_frames": is_cached}
        kind = ", cache_frames" * is_cached + ", 2 frames" * (len(offsets) > 1)
        yield Workload(
            f"LeRobot {codec}{kind}, {dtype}",
            16,
            partial(LeRobotDataModule, root, collate=LeRobotCollator(deltas), **options),
            partial(video_floor, root, offsets, dtype, is_cached),
            partial(video_frames, is_cached),
            theirs(root, deltas, dtype, "LeRobot (no cache)" if is_cached else "LeRobot"),
            targets,
        )
