"""The base of readers whose HDF5 files hold a group for each episode."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import TEXT, Feature
from ...episodes.progress import with_progress
from ...episodes.reader import Episode, Reader, Span
from ...episodes.scalars import Columns, of_rows
from ...storage.cache import Cache
from ...storage.files import find_files, read_spans
from ...storage.hdf5 import (
    HDF5_SUFFIXES,
    MOST_OPEN_FILES,
    Hdf5Rows,
    load_filters,
    open_hdf5,
    own_item,
    scalars_of,
)
from ...storage.notes import Notes
from ...storage.remote import is_remote
from ..conventions import remark_on_links
from .layout import is_unknown


class GroupReader(Reader):
    """Reads one file, or every file under a folder. Wide rows are read in place."""

    title: ClassVar[str]
    """The format's name in messages."""

    parent_group: ClassVar[str] = ""
    """What comes before an episode's name inside its file."""

    def __init__(self, root: Path, cache: Cache | None = None) -> None:
        super().__init__(root)
        self._notes = Notes(root, cache, self.pins)
        self._layouts: dict[tuple[object, ...], dict[str, Feature]] = {}
        self._mapped: dict[Path, np.ndarray] = {}
        self._unopened: dict[str, str] = {}
        self._rows: dict[tuple[str, str], Hdf5Rows] = {}
        self._starts: dict[str, dict[str, tuple[int, Feature]]] = {}
        self._filters: dict[tuple[str, str], list[int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped": {}}

    def unlisted_episodes(self) -> Mapping[str, str]:
        return self._unopened

    def episode_values(self, episodes: Sequence[Episode]) -> Columns:
        rows = []
        for path, own in groupby(with_progress(episodes, "Reading attributes"), attrgetter("path")):
            with self.pins.unchanged(path), open_hdf5(path) as file:
                rows += [scalars_of(own_item(file, self._locate(e.id)[1])) for e in own]
        return of_rows(rows)

    def check_array(self, episode: Episode, key: str) -> None:
        load_filters(episode.path, key, self._filters.get((episode.id, key), ()))

    def flat(self, episode: Episode, key: str) -> np.ndarray | None:
        # A mapping holds a descriptor, so a suite of many files is read by offset instead.
        rows, feature = self._rows.get((episode.id, key)), episode.arrays[key]
        is_frames = rows and feature.is_image and rows.row_shape == feature.shape
        offset = rows.plain_offset if rows and is_frames else None
        if offset is None or is_remote(self.root) or len(self._files) > MOST_OPEN_FILES // 2:
            return None
        if episode.path not in self._mapped:
            self._mapped[episode.path] = np.asarray(np.memmap(episode.path, np.uint8, "r"))
        size = feature.rows(episode.length) * feature.size
        return self._mapped[episode.path][offset : offset + size].reshape(-1, *feature.shape)

    def seekable(self, episode: Episode, key: str) -> bool:
        return (episode.id, key) in self._rows

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if rows := self._rows.get((episode.id, key)):
            rows.read_into(steps, out)
        elif len(steps):
            steps = steps * episode.arrays[key].per_step
            first = int(steps.min())
            out[...] = self._read_run(episode, key, first, int(steps.max()) + 1)[steps - first]

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        return self.pins.stamps(sorted({episode.path for episode in episodes}))

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        if rows := self._rows.get((episode.id, key)):
            return rows.spans()
        return super().spans_of(episode, key)

    def close(self) -> None:
        for rows in self._rows.values():
            rows.close()

    @abstractmethod
    def _survey_file(self, path: Path) -> dict[str, Any]:
        """What `_contents` remembers about a file."""

    def _contents(self, path: Path) -> dict[str, Any]:
        topic = [self.title, "contents", 2]
        return self._notes.about(path, topic, lambda: self._survey_file(path))

    def _episode(self, episode_id: str, found: Mapping[str, Any]) -> Episode:
        """From what `survey_arrays` has found."""
        (path, group), arrays = self._locate(episode_id), found["arrays"]
        for key, rows in found["rows"].items():
            self._rows[episode_id, key] = Hdf5Rows(path, f"{group}/{key}", rows)
        self._filters |= {(episode_id, key): own for key, own in found["filters"].items()}
        links = [key for key in found["faults"] if is_unknown(arrays[key])]
        remark_on_links(self, episode_id, links, found["faults"])
        if unread := found.get("unread"):
            self.remark("unread", f"left out {listing(unread)}, which are no rows of numbers.")
        # With the features as stored, since a subclass may describe them otherwise.
        starts = found.get("starts", {}).items()
        self._starts[episode_id] = {key: (start, arrays[key]) for key, start in starts}
        arrays = self._layouts.setdefault(tuple(arrays.items()), arrays)
        return Episode(episode_id, path, found["length"], arrays, unreadable=found["faults"])

    def _read_run(self, episode: Episode, key: str, first: int, stop: int) -> np.ndarray:
        # Opening the file with HDF5 takes many times as long as reading a narrow array.
        if key in (starts := self._starts.get(episode.id, {})):
            start, stored = starts[key]
            span = [start + row * stored.step_bytes for row in (first, stop)]
            (run,) = read_spans(episode.path, [span])
            return np.frombuffer(run, stored.dtype).reshape(stop - first, *stored.shape)
        with open_hdf5(episode.path) as file:
            dataset = own_item(file, f"{self._locate(episode.id)[1]}/{key}")
            is_text = episode.arrays[key].dtype == TEXT
            return (dataset.asstr("utf-8", "replace") if is_text else dataset)[first:stop]

    def _locate(self, episode_id: str) -> tuple[Path, str]:
        prefix, slash, name = episode_id.rpartition("/")
        return self._files[prefix + slash], self.parent_group + name

    @cached
    def _files(self) -> dict[str, Path]:
        """Each file by the prefix of its episodes' ids."""
        if not (paths := list(find_files(self.root, HDF5_SUFFIXES))):
            fix = "Point `root` at the file, or at a folder of them."
            raise mismatch(self.root, f"{self.title} data", ".hdf5 or .h5 files", "none", fix)
        return {
            f"{p.relative_to(self.root).as_posix()}/" if self.root.is_dir() else "": p
            for p in paths
        }

    @cached
    def _sound_files(self) -> dict[str, Path]:
        for prefix, path in self._files.items():
            try:
                self._contents(path)
            except DatasetError as error:
                self._unopened[f"{prefix}demos"] = str(error)
        sound = {p: path for p, path in self._files.items() if f"{p}demos" not in self._unopened}
        if not sound:
            raise DatasetError(next(iter(self._unopened.values())))
        if self._unopened:
            self.remark("unopened", f"cannot list {listing(self._unopened)}.")
        return sound
