"""Writing a LeRobot dataset's steps, a run of episodes at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from typing import Any, BinaryIO

import cv2
import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import import_extra
from ...episodes.features import CAMERA_PREFIX, TEXT, Feature
from ...storage.images import swap_red_and_blue
from ...storage.store import BLOCK_BYTES
from ...storage.video_writer import VideoSettings, write_video

FILES_IN_A_CHUNK = 1000
PATHS = {
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
}
COUNTERS = {"timestamp": Feature((), "float32")} | dict.fromkeys(
    ("frame_index", "episode_index", "index", "task_index"), Feature((), "int64")
)
_MOST_AXES = 5

Read = Callable[[str, int, np.ndarray], np.ndarray]
"""A feature's values, for an episode's place in its part and some of its steps."""
Create = Callable[[str], AbstractContextManager[BinaryIO]]


@dataclass(frozen=True)
class Design:
    """What all of a dataset's files share.

    Attributes:
        video: None if cameras are stored as PNG images, as other pictures always are.
        features: All but the `COUNTERS`.
    """

    version: str
    fps: Fraction
    video: VideoSettings | None
    features: Mapping[str, Feature]

    @property
    def videos(self) -> list[str]:
        return [name for name in self.features if self.video and name.startswith(CAMERA_PREFIX)]

    @property
    def columns(self) -> dict[str, Feature]:
        videos = self.videos
        return {name: own for name, own in self.features.items() if name not in videos} | COUNTERS


@dataclass(frozen=True)
class Part:
    """Consecutive episodes. In v3.0 they share their files.

    Attributes:
        task_runs: Through all its steps, each run's `task_index` and its length, as (2, runs).
    """

    number: int
    first_episode: int
    first_step: int
    lengths: np.ndarray
    task_runs: np.ndarray

    @cached
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @cached
    def _task_ends(self) -> np.ndarray:
        return self.task_runs[1].cumsum()

    def counter(self, name: str, fps: Fraction, places: Any, steps: np.ndarray) -> np.ndarray:
        """One of the `COUNTERS`, for steps of one episode or each of its own."""
        rows = self.starts[places] + steps
        if name == "task_index":
            return self.task_runs[0][self._task_ends.searchsorted(rows, "right")]
        if name == "episode_index":
            return self.first_episode + places + 0 * steps
        if name == "timestamp":
            return (steps / float(fps)).astype(np.float32)
        return self.first_step + rows if name == "index" else steps


def can_hold(feature: Feature) -> bool:
    if feature.is_image or feature.dtype == TEXT:
        return len(feature.shape) == 3 * feature.is_image
    is_plain = np.dtype(feature.dtype).kind in "biuf" and np.dtype(feature.dtype).itemsize <= 8
    return is_plain and feature.size > 0 and len(feature.shape) <= _MOST_AXES


def blocks_of(length: int, step_bytes: int) -> Iterator[np.ndarray]:
    """An episode's steps, in runs of a bounded size."""
    rows = max(1, BLOCK_BYTES // step_bytes)
    return (np.arange(start, min(start + rows, length)) for start in range(0, length, rows))


def write_part(design: Design, part: Part, read: Read, create: Create) -> list[str]:
    """Each step of each feature is read once. Gives the names of the files."""
    names, (data_path, video_path) = [], PATHS[design.version]
    places = range(len(part.lengths))
    for where, group in groupby(places, lambda place: _where(design, part, place)):
        own = list(group)
        names.append(data_path.format(**where))
        with create(names[-1]) as file:
            _write_rows(file, design, part, own, read)
        for camera in design.videos:
            assert design.video
            feature = design.features[camera]
            blocks = ((p, s) for p in own for s in blocks_of(part.lengths[p], feature.step_bytes))
            frames = (frame for place, steps in blocks for frame in read(camera, place, steps))
            names.append(video_path.format(video_key=camera, **where))
            with create(names[-1]) as file:
                write_video(file, frames, feature.shape[:2], design.video)
    return names


def file_of(part: Part) -> dict[str, int]:
    """In v3.0."""
    chunk, file = divmod(part.number, FILES_IN_A_CHUNK)
    return {"chunk_index": chunk, "file_index": file}


def _where(design: Design, part: Part, place: int) -> dict[str, int]:
    if design.version == "v3.0":
        return file_of(part)
    episode = part.first_episode + place
    return {"episode_chunk": episode // FILES_IN_A_CHUNK, "episode_index": episode}


def _write_rows(file: BinaryIO, design: Design, part: Part, places: list[int], read: Read) -> None:
    arrow, parquet = import_extra("pyarrow", "lerobot"), import_extra("pyarrow.parquet", "lerobot")
    columns = design.columns

    def table(values: Callable[[str], np.ndarray]) -> Any:
        return arrow.table({n: _column(arrow, values(n), own) for n, own in columns.items()})

    schema = table(lambda name: np.empty((0, *columns[name].shape), columns[name].dtype)).schema
    # A reader of v2.1 learns only from this that a column's bytes are images.
    if images := {name: {"_type": "Image"} for name, own in columns.items() if own.is_image}:
        schema = schema.with_metadata({"huggingface": json.dumps({"info": {"features": images}})})
    step_bytes = sum(feature.step_bytes for feature in columns.values())
    with parquet.ParquetWriter(file, schema) as writer:
        for place in places:
            for steps in blocks_of(part.lengths[place], step_bytes):
                writer.write_table(table(lambda name, at=(place, steps): read(name, *at)))


def _column(arrow: Any, values: np.ndarray, feature: Feature) -> Any:
    if feature.is_image:
        files = (cv2.imencode(".png", swap_red_and_blue(frame))[1].tobytes() for frame in values)
        kind = arrow.struct({"bytes": arrow.binary(), "path": arrow.string()})
        return arrow.array([{"bytes": content, "path": None} for content in files], kind)
    column = arrow.array(values.ravel(), arrow.string() if feature.dtype == TEXT else None)
    if len(feature.shape) == 1:  # LeRobot takes a vector of one only as a plain number.
        width = feature.size
        return column if width == 1 else arrow.FixedSizeListArray.from_arrays(column, width)
    for side in reversed(feature.shape):
        ends = np.arange(0, len(column) + 1, side, dtype=np.int32)
        column = arrow.ListArray.from_arrays(ends, column)
    return column
