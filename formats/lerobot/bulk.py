"""A LeRobot v3 dataset's episodes, a file at a time."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from ...episodes.bulk import DOUBTFUL, Bulk
from ...episodes.errors import DatasetError
from ...episodes.features import Feature
from ...episodes.reader import Episode
from .metadata import Metadata
from .rows import Rows
from .table import EpisodeTable, run_starts, runs_of
from .videos import VideoCamera

_MOST_TRIES = 16


class Owner(Protocol):
    """What the reader knows of a dataset's arrays."""

    def describe(self, episode_id: str) -> Episode | None: ...

    def check_file(self, path: Path, key: str) -> None: ...

    def task_table(self, key: str) -> Mapping[int, str] | None: ...


class LeRobotBulk(Bulk):
    def __init__(
        self,
        reader: Owner,
        meta: Metadata,
        table: EpisodeTable,
        rows: Rows,
        videos: Mapping[str, VideoCamera],
    ) -> None:
        self._reader, self._table, self._rows, self._videos = reader, table, rows, videos
        self._meta = meta
        self._arrays: Mapping[str, Feature] = {}

    @property
    def splits(self) -> np.ndarray:
        indices, splits = self._table.indices, np.full(len(self._table), None, object)
        for chosen, split in self._meta.split_ranges():
            splits[(indices >= chosen.start) & (indices < chosen.stop)] = split
        return splits

    @property
    def ids(self) -> list[str]:
        return list(map(str, self._table.indices.tolist()))

    def describe(self, rows: np.ndarray) -> np.ndarray:
        is_sound = self._rows.place_all(self._table, rows)
        # The first episode that opens decides the arrays of all.
        for tried, index in enumerate(self._table.indices[rows[:_MOST_TRIES]].tolist()):
            with suppress(DatasetError):
                if episode := self._reader.describe(str(index)):
                    self._arrays = episode.arrays
                    is_sound[:tried] = False
                    return np.where(is_sound, self._table.lengths[rows], DOUBTFUL)
        return np.full(len(rows), DOUBTFUL)

    def passes(self, rows: np.ndarray, key: str) -> np.ndarray:
        if key in self._videos:
            return self._videos[key].match_all(self._table, rows, self._arrays[key].shape[:2])
        files, passes = self._rows.files[rows], np.zeros(len(self._rows.paths), bool)
        for file in dict.fromkeys(files[run_starts(files)].tolist()):
            with suppress(DatasetError):
                self._reader.check_file(self._rows.paths[file], key)
                passes[file] = True
        return passes[files]

    def read(self, rows: np.ndarray, key: str) -> np.ndarray | None:
        if self._meta.kinds.get(key) in ("video", "image"):
            return None
        feature, parts = self._arrays[key], []
        for values in self._stored(rows, key):
            if values is None or values.dtype.kind not in "iubf":
                return None
            if values.size != len(values) * feature.size:
                return None
            with np.errstate(invalid="ignore"):
                own = values.astype(feature.dtype, copy=False)
            if own.dtype.kind in "iub" and own.dtype != values.dtype and (own != values).any():
                return None
            parts.append(own.reshape(len(values), *feature.shape))
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def text_runs(self, rows: np.ndarray, key: str) -> list[tuple[str, int]] | None:
        tasks, runs = self._reader.task_table(key), []
        for values in self._stored(rows, key if tasks is None else "task_index"):
            if values is None or values.shape[1:] not in ([()] if tasks is None else [(), (1,)]):
                return None
            starts = run_starts(values := values.ravel())
            texts = values[starts].tolist()
            texts = texts if tasks is None else list(map(tasks.get, texts))
            if not all(type(text) is str for text in texts):
                return None
            runs += zip(texts, np.diff(starts, append=len(values)).tolist(), strict=True)
        return runs

    def release(self) -> None:
        self._rows.release()

    def _stored(self, rows: np.ndarray, key: str) -> Iterator[np.ndarray | None]:
        """A column's values in these episodes, file by file."""
        for file, run in runs_of(self._rows.files[rows]):
            yield self._rows.values_in(file, rows[run], self._table.lengths[rows[run]], key)
