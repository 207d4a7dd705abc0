"""LeRobot v3.0: 100k steps of states, and 800 steps of two 480x640 AV1 videos with its defaults."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import ONE_THREAD, OURS, Workload, first_samples, footage, peer, shuffled

from robofeed.collate import LeRobotCollator
from robofeed.datamodules import LeRobotDataModule

FPS, CAMERAS = 30, ["observation.images.top", "observation.images.wrist"]


def write_video(path: Path, frames: Iterator[np.ndarray]) -> None:
    path.parent.mkdir(parents=True)
    os.environ["SVT_LOG"] = "1"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width = 480, 640
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def write(root: Path, episodes: int, length: int, cameras: list[str]) -> Path:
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
        write_video(root / f"videos/{camera}/chunk-000/file-000.mp4", footage(len(index), seed))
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
    return root


def workloads(folder: Path) -> Iterator[Workload]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    lerobot = peer("lerobot.datasets.lerobot_dataset")
    states, videos = (
        write(folder / "states", 200, 500, []),
        write(folder / "videos", 4, 200, CAMERAS),
    )
    deltas = {"action": [step / FPS for step in range(50)]}
    for name, root, batch, cached, target in [
        ("state and 50 actions", states, 256, False, 300),
        ("two videos, uint8", videos, 16, False, 1.25),
        ("two videos, uint8, cache_frames", videos, 16, True, 25),
    ]:
        options = {
            "collate": LeRobotCollator(deltas),
            "image_dtype": "uint8",
            "cache_frames": cached,
        }
        module = LeRobotDataModule(root, batch_size=batch, **options, **ONE_THREAD)
        contenders = {OURS: module.train_dataloader()}
        if lerobot:
            dataset = lerobot.LeRobotDataset(
                "local/data", root, delta_timestamps=deltas, return_uint8=True
            )
            found, expected = next(iter(module.predict_dataloader())), first_samples(dataset, batch)
            del found["task"], expected["task"]
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            contenders["LeRobotDataset"] = shuffled(dataset, batch)
        yield Workload(f"LeRobot {name}", batch, contenders, {"LeRobotDataset": target})
