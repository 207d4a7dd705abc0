"""LeRobot datasets of either layout."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .steps import episodes, png
from .videos import write_video

# In v3.0: the table of episodes, and the first two files of rows.
TABLE, FIRST, SECOND = (
    "meta/episodes/chunk-000/file-000.parquet",
    "data/chunk-000/file-000.parquet",
    "data/chunk-000/file-001.parquet",
)


def write_lerobot(root, data=None, version="v3.0", video=None, per_file=5, info=(), drop=()):
    """`video` holds `write_video`'s options. Without it, images go into the parquet files."""
    data, is_v3, first, rows, tables = data or episodes(), version == "v3.0", 0, [], {}
    cameras = [f"observation.images.{camera}" for camera in range(len(data[0].frames))]
    clips = {}
    for number, episode in enumerate(data):
        steps, file = np.arange(len(episode)), number // per_file
        name = f"file-{file:03d}" if is_v3 else f"episode_{number:06d}"
        columns = {"observation.state": list(episode.states), "action": list(episode.actions)}
        columns |= {
            "timestamp": (steps / 30).astype("f4"),
            "frame_index": steps,
            "index": first + steps,
        }
        columns |= {"episode_index": 0 * steps + number, "task_index": (number + steps // 4) % 2}
        row = {"episode_index": number, "length": len(episode), "tasks": [f"task {number % 2}"]}
        row |= {"data/chunk_index": 0, "data/file_index": file} if is_v3 else {}
        for camera, frames in zip(cameras, episode.frames, strict=True):
            if video is None:
                columns[camera] = [{"bytes": png(image), "path": None} for image in frames]
                continue
            clip = clips.setdefault(
                f"{camera}/chunk-000/{name}" if is_v3 else f"chunk-000/{camera}/{name}", []
            )
            place = {"chunk_index": 0, "file_index": file, "from_timestamp": len(clip) / 30}
            row |= {f"videos/{camera}/{key}": value for key, value in place.items() if is_v3}
            clip += list(frames)
        tables.setdefault(name, []).append(
            pa.table({k: v for k, v in columns.items() if k not in drop})
        )
        rows.append({key: value for key, value in row.items() if not key.startswith(tuple(drop))})
        first += len(episode)
    for folder in ("data/chunk-000", "meta/episodes/chunk-000" if is_v3 else "meta"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name, parts in tables.items():
        pq.write_table(pa.concat_tables(parts), root / f"data/chunk-000/{name}.parquet")
    for name, frames in clips.items():
        write_video(root / f"videos/{name}.mp4", frames, **video)
    tasks = [{"task_index": index, "task": f"task {index}"} for index in (1, 0)]
    for name, table in (
        ("episodes/chunk-000/file-000" if is_v3 else "episodes", rows),
        ("tasks", tasks),
    ):
        if is_v3:
            pq.write_table(pa.Table.from_pylist(table), root / f"meta/{name}.parquet")
        else:
            (root / f"meta/{name}.jsonl").write_text(
                "".join(json.dumps(row) + "\n" for row in table)
            )
    features = {camera: {"dtype": "image" if video is None else "video"} for camera in cameras}
    content = {"codebase_version": version, "fps": 30, "features": features} | dict(info)
    (root / "meta/info.json").write_text(json.dumps(content))
    return root
