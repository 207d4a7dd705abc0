"""Writing a LeRobot dataset's `meta/` folder."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ...episodes.errors import import_extra
from ...episodes.features import CAMERA_PREFIX, TEXT, Feature
from ...episodes.scalars import Columns
from ...storage.video_writer import pixel_format
from .metadata import INFO, LAYOUT_COLUMNS
from .writer import COUNTERS, FILES_IN_A_CHUNK, PATHS, Create, Design, Part, file_of

Stats = dict[str, dict[str, list[Any]]]
"""By feature, each statistic in the shape that LeRobot expects."""

_TASK_KEYS = ("human.task_description", "human.action.task_description")
# LeRobot looks a task up in the index of a pandas frame.
_TASK_AS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": n, "field_name": n, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for n, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


@dataclass(frozen=True)
class Contents:
    """What is known about a dataset before its steps are written.

    Attributes:
        labels: Further columns for the episode table.
        groups: Named runs of the columns of the `state` and the `action`, for GR00T.
    """

    design: Design
    parts: Sequence[Part]
    tasks: Sequence[str]
    labels: Columns
    groups: Mapping[str, Mapping[str, range]]

    @property
    def episodes(self) -> int:
        return sum(len(part.lengths) for part in self.parts)

    @property
    def steps(self) -> int:
        return sum(int(part.lengths.sum()) for part in self.parts)


def write_meta(
    contents: Contents, stats: Stats, stats_in: Callable[[Part], list[Stats]], create: Create
) -> None:
    """`stats_in` gives those of each of a part's episodes. Only one part's are held at a time."""
    write_tables = _write_v3_tables if contents.design.version == "v3.0" else _write_v2_tables
    write_tables(contents, stats_in, create)
    files = {"meta/stats.json": stats, "meta/modality.json": _modality(contents)}
    for name, content in (files | {INFO: _info(contents)}).items():
        if content:
            with create(name) as file:
                file.write(json.dumps(content, indent=4).encode())


def _rows(contents: Contents, part: Part) -> Iterator[dict[str, Any]]:
    indices, ends = part.task_runs[0], part.task_runs[1].cumsum()
    firsts, lasts = (
        ends.searchsorted(part.starts + step, "right") for step in (0, part.lengths - 1)
    )
    labels = [n for n in contents.labels if n != "tasks" and not LAYOUT_COLUMNS.fullmatch(n)]
    for place, length in enumerate(part.lengths.tolist()):
        episode = part.first_episode + place
        own = dict.fromkeys(indices[firsts[place] : lasts[place] + 1].tolist())
        tasks = [contents.tasks[index] for index in own]
        row = {"episode_index": episode, "tasks": tasks, "length": length}
        yield row | {name: contents.labels[name][episode] for name in labels}


def _write_v2_tables(
    contents: Contents, stats_in: Callable[[Part], list[Stats]], create: Create
) -> None:
    stats = (own for part in contents.parts for own in stats_in(part))
    tables: dict[str, Iterable[Any]] = {
        "tasks": ({"task_index": i, "task": task} for i, task in enumerate(contents.tasks)),
        "episodes": (row for part in contents.parts for row in _rows(contents, part)),
        "episodes_stats": ({"episode_index": i, "stats": own} for i, own in enumerate(stats)),
    }
    for name, rows in tables.items():
        with create(f"meta/{name}.jsonl") as file:
            file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)


def _write_v3_tables(
    contents: Contents, stats_in: Callable[[Part], list[Stats]], create: Create
) -> None:
    arrow, parquet = import_extra("pyarrow", "lerobot"), import_extra("pyarrow.parquet", "lerobot")
    tasks = {"task_index": np.arange(len(contents.tasks)), "task": contents.tasks}
    with create("meta/tasks.parquet") as file:
        table = arrow.table(tasks, metadata={"pandas": json.dumps(_TASK_AS_INDEX)})
        parquet.write_table(table, file)

    def rows_of(part: Part) -> list[dict[str, Any]]:
        rows = zip(_rows(contents, part), part.starts.tolist(), stats_in(part), strict=True)
        return [_v3_row(contents.design, part, *own) for own in rows]

    # The first part may have no value of a label that later ones have.
    labels = {name: arrow.array(values).type for name, values in contents.labels.items()}
    first = arrow.Table.from_pylist(rows_of(contents.parts[0])).schema
    is_open = arrow.types.is_null
    schema = arrow.schema([f.with_type(labels[f.name]) if is_open(f.type) else f for f in first])
    path = "meta/episodes/chunk-000/file-000.parquet"
    with create(path) as file, parquet.ParquetWriter(file, schema) as writer:
        for part in contents.parts:
            writer.write_table(arrow.Table.from_pylist(rows_of(part), schema))


def _v3_row(
    design: Design, part: Part, row: dict[str, Any], start: int, stats: Stats
) -> dict[str, Any]:
    stop, file = start + row["length"], file_of(part)
    row |= {f"data/{name}": value for name, value in file.items()}
    row |= {"dataset_from_index": part.first_step + start}
    row |= {"dataset_to_index": part.first_step + stop}
    span = {"from_timestamp": float(start / design.fps), "to_timestamp": float(stop / design.fps)}
    row |= {f"videos/{c}/{name}": v for c in design.videos for name, v in (file | span).items()}
    row |= {f"stats/{name}/{kind}": v for name, own in stats.items() for kind, v in own.items()}
    return row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}


def _info(contents: Contents) -> dict[str, Any]:
    design, episodes = contents.design, contents.episodes
    data_path, video_path = PATHS[design.version]
    own = {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}
    if design.version == "v2.1":
        chunks = -(-episodes // FILES_IN_A_CHUNK)
        own = {"total_videos": episodes * len(design.videos), "total_chunks": chunks}
    features = {**design.features, **COUNTERS}
    return {
        "codebase_version": design.version,
        "robot_type": None,
        "total_episodes": episodes,
        "total_frames": contents.steps,
        "total_tasks": len(contents.tasks),
        "chunks_size": FILES_IN_A_CHUNK,
        **own,
        "fps": _plain(design.fps),
        "splits": {"train": f"0:{episodes}"},
        "data_path": data_path,
        "video_path": video_path if design.videos else None,
        "features": {name: _declared(design, name, own) for name, own in features.items()},
    }


def _declared(design: Design, name: str, feature: Feature) -> dict[str, Any]:
    if not feature.is_image:
        dtype = "string" if feature.dtype == TEXT else feature.dtype
        return {"dtype": dtype, "shape": feature.shape or [1], "names": feature.names}
    image = {"dtype": "image", "shape": feature.shape, "names": ["height", "width", "channels"]}
    if not (design.video and name in design.videos):
        return image
    info = dict(zip(image["names"], feature.shape, strict=True))
    info |= {"codec": design.video.codec, "pix_fmt": pixel_format(feature.shape)}
    info |= {"is_depth_map": False, "fps": _plain(design.fps)}
    info = {f"video.{key}": value for key, value in info.items()} | {"has_audio": False}
    return image | {"dtype": "video", "info": info}


def _modality(contents: Contents) -> dict[str, Any] | None:
    if not any(contents.groups.values()):
        return None
    groups = {
        kind: {name: {"start": run.start, "end": run.stop} for name, run in own.items()}
        for kind, own in contents.groups.items()
    }
    videos = {c.removeprefix(CAMERA_PREFIX): {"original_key": c} for c in contents.design.videos}
    tasks = {key: {"original_key": "task_index"} for key in _TASK_KEYS}
    return groups | {"video": videos, "annotation": tasks}


def _plain(fps: Fraction) -> int | float:
    return int(fps) if fps.denominator == 1 else float(fps)
