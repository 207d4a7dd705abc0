"""Minari: a group for each episode in one HDF5 file, or a folder with a table for each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import (
    ACTION,
    CAMERA_PREFIX,
    DONE,
    REWARD,
    STATE,
    TASK,
    TEXT,
    TRUNCATED,
    Feature,
)
from ...episodes.pictures import as_camera, channels_of
from ...episodes.reader import Encoded, Episode, KeyMap, Span, Split
from ...episodes.scalars import Columns, of_rows
from ...storage.cache import Cache, digest
from ...storage.files import as_spelled, files_in, is_there, read_json
from ...storage.hdf5 import Hdf5Rows, open_hdf5
from ...storage.images import decode_steps
from ..conventions import cameras_by_name, first_stored, with_fallbacks
from ..groups import GroupReader, episode_group, survey_transitions, without_linked_groups
from .metadata import (
    LANDMARKS,
    MAIN_FILE,
    METADATA,
    dataset_below,
    find_folder,
    hold_to_spaces,
    metadata_file,
    read_metadata,
    steps_in,
)
from .tables import OBSERVED, CachedFiles, read_run, survey_table

_EPISODE = re.compile(r"episode_\d+")
_CUSTOMARY_KEYS = {REWARD: ("rewards",), DONE: ("terminations",), TRUNCATED: ("truncations",)}
# Minari's own rule. Smaller grids of bytes are usually symbols.
_SMALLEST_CONVERTED_CAMERA = 32


class MinariReader(GroupReader):
    """Reads one dataset. Its ids are `episode_<i>` in every storage."""

    title = "Minari"
    landmarks = LANDMARKS

    def __init__(self, root: Path, cache: Cache | None = None) -> None:
        super().__init__(root, cache)
        self._cache = cache or Cache()
        self._fields: dict[str, list[str]] = {}
        self._tables: dict[str, Path] = {}
        self._lengths: dict[str, int] = {}
        self._encoded: dict[tuple[str, str], Hdf5Rows | CachedFiles] = {}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        """A folder of datasets counts, so that opening it says which ones to point at."""
        return bool(find_folder(root) or (root.is_dir() and dataset_below(root)))

    def list_episodes(self) -> Mapping[str, Split | None]:
        if self._is_hdf5:
            ids = self._contents(self._files[""])["episodes"]
        else:
            ids = [f"episode_{path.name}" for path in self._folder.iterdir() if path.name.isdigit()]
        if len(ids) != (total := self._metadata["total"]):
            self.remark("total", f"its metadata counts {total} episodes, but it holds {len(ids)}.")
        return dict.fromkeys(ids)

    def describe(self, episode_id: str) -> Episode:
        path, group = self._locate(episode_id)
        topic = [self.title, group, self._spaces_id, 6]
        found = self._notes.about(path, topic, lambda: self._survey(path, group))
        episode = self._episode(episode_id, found)
        self._compare_steps(
            episode, found["steps"] if self._is_hdf5 else self._steps_beside(episode)
        )
        self._fields |= found.get("fields", {})
        for key, feature in episode.arrays.items():
            if key in found.get("encoded", ()):
                where = path, self._fields[key], feature.rows(episode.length)
                self._encoded[episode_id, key] = CachedFiles(*where, self._cache, self.pins)
            elif (rows := self._rows.get((episode_id, key))) and rows.row_shape != feature.shape:
                self._encoded[episode_id, key] = rows
        return episode

    def episode_values(self, episodes: Sequence[Episode]) -> Columns:
        if self._is_hdf5:
            columns = super().episode_values(episodes)
        else:
            columns = of_rows([self._own_metadata(episode) for episode in episodes])
        return {name: own for name, own in columns.items() if name not in ("id", "total_steps")}

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        stored = without_linked_groups(stored)
        keys = [key for key in dict.fromkeys([*self._metadata["spaces"], *stored]) if key in stored]
        observed, actions = (
            [key for key in keys if key.partition("/")[0] == top]
            for top in ("observations", "actions")
        )
        cameras = {
            key: key.partition("/")[2].replace("/", ".") or "0"
            for key in observed
            if _is_camera(stored[key])
        }
        named = first_stored(stored, _CUSTOMARY_KEYS) | cameras_by_name(cameras)
        if len(texts := [key for key in observed if stored[key].dtype == TEXT]) == 1:
            named[TASK] = texts
        pictures = [own[0] for name, own in chosen.items() if name.startswith(CAMERA_PREFIX)]
        parts = {
            name: [k for k in own if stored[k].is_numeric and k not in (*cameras, *pictures)]
            for name, own in {STATE: observed, ACTION: actions}.items()
        }
        named |= {name: own for name, own in parts.items() if len(own) == 1}
        return with_fallbacks(self.root, named | chosen, parts)

    def check_array(self, episode: Episode, key: str) -> None:
        super().check_array(episode, key)
        if isinstance(files := self._encoded.get((episode.id, key)), CachedFiles):
            _ = files.path

    def seekable(self, episode: Episode, key: str) -> bool:
        return (episode.id, key) in self._encoded or super().seekable(episode, key)

    def resizes(self, episode: Episode, key: str) -> bool:
        return (episode.id, key) in self._encoded and episode.arrays[key].is_image

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if files := self._encoded.get((episode.id, key)):
            decode_steps(files.read_bytes(steps), out, True, episode, key, steps)
        else:
            super().read(episode, key, steps, out)

    def read_encoded(self, episode: Episode, key: str, steps: np.ndarray) -> Encoded | None:
        if not self.resizes(episode, key):
            return None
        return Encoded(self._encoded[episode.id, key].read_bytes(steps))

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        return super().spans_of(episode, key) if self._is_hdf5 else ()

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        beside = [] if self._is_hdf5 else [_metadata_beside(episode) for episode in episodes]
        beside = self.pins.stamps(path for path in beside if path.exists())
        return [super().fingerprint(episodes), self._spaces_id, beside]

    def _survey_file(self, path: Path) -> dict[str, Any]:
        with open_hdf5(path) as file:
            return {"episodes": list(filter(_EPISODE.fullmatch, map(str, file)))}

    def _survey(self, path: Path, group: str) -> dict[str, Any]:
        spaces = self._metadata["spaces"]
        if not self._is_hdf5:
            return hold_to_spaces(path, group, survey_table(path, spaces), spaces)
        pictures = {key: tuple(own["shape"]) for key, own in spaces.items() if own["is_picture"]}
        with open_hdf5(path) as file:
            own = episode_group(path, file, group)
            found = survey_transitions(path, group, own, OBSERVED, pictures)
            found["steps"] = steps_in(own.attrs)
        return hold_to_spaces(path, group, found, spaces)

    def _compare_steps(self, episode: Episode, declared: int | None) -> None:
        """The dataset's count can be judged only once all of its episodes are known."""
        if declared not in (None, episode.length):
            claims = f"total_steps of {episode.id!r} is {declared}, but it holds {episode.length}"
            self.remark("steps", f"{claims}. The stored steps count.")
        is_new, self._lengths[episode.id] = episode.id not in self._lengths, episode.length
        if is_new and len(self._lengths) == self._metadata["total"] and "total" not in self.remarks:
            total, stored = self._metadata["steps"], sum(self._lengths.values())
            if total not in (None, stored):
                self.remark("steps", f"its metadata counts {total} steps, but it holds {stored}.")

    def _steps_beside(self, episode: Episode) -> int | None:
        path = _metadata_beside(episode)
        with self._table_only():
            return self._notes.about(path, "steps", lambda: steps_in(_values_in(path)))
        return None

    def _read_run(self, episode: Episode, key: str, first: int, stop: int) -> np.ndarray:
        if self._is_hdf5:
            return super()._read_run(episode, key, first, stop)
        values = read_run(episode.path, self._fields[key], first, stop)
        return values.reshape(stop - first, *episode.arrays[key].shape)

    def _locate(self, episode_id: str) -> tuple[Path, str]:
        if self._is_hdf5:
            return super()._locate(episode_id)
        if episode_id not in self._tables:
            folder = self._folder / episode_id.removeprefix("episode_")
            pattern = f"*.{self._metadata['storage']}"
            if len(paths := files_in(folder, pattern)) != 1:
                found = listing(path.name for path in paths)
                fix = f"Copy it again, or exclude {episode_id!r}."
                raise mismatch(folder, "table", f"one file {pattern}", found, fix)
            self._tables[episode_id] = paths[0]
        return self._tables[episode_id], episode_id

    def _own_metadata(self, episode: Episode) -> dict[str, Any]:
        with self.pins.unchanged(path := _metadata_beside(episode)), self._table_only():
            return _values_in(path)
        return {}

    @contextmanager
    def _table_only(self) -> Iterator[None]:
        """Around a read of an episode's own metadata, which its steps do not depend on."""
        try:
            yield
        except DatasetError as error:
            self.remark("own metadata", f"the episode table lacks an episode's metadata. {error}")

    @cached
    def _files(self) -> dict[str, Path]:
        return {"": as_spelled(self._folder / MAIN_FILE)}

    @cached
    def _folder(self) -> Path:
        if folder := find_folder(self.root):
            return folder
        if (path := as_spelled(self.root / "data" / METADATA)).exists():
            return path.parent  # Reading it will say what is wrong.
        example = dataset_below(self.root) or "~/.minari/datasets/D4RL/door/human-v2"
        fix = f"Point `root` at one dataset, such as {example}, or at a list of them."
        raise mismatch(self.root, "Minari data", f"data/{METADATA}", "none", fix)

    @cached
    def _metadata(self) -> dict[str, Any]:
        path = metadata_file(self._folder)
        return self._notes.about(path, "Minari spaces and counts", lambda: read_metadata(path))

    @cached
    def _spaces_id(self) -> str:
        return digest(list(self._metadata["spaces"].items()))

    @property
    def _is_hdf5(self) -> bool:
        return self._metadata["storage"] == "hdf5"


def _is_camera(stored: Feature) -> bool:
    """RGB, or large enough and grey or with its channels first. Four channels may be four frames."""
    if stored.is_image or not (camera := as_camera(stored)):
        return stored.is_image
    return min(camera.shape[:2]) >= _SMALLEST_CONVERTED_CAMERA and channels_of(stored.shape) < 4


def _metadata_beside(episode: Episode) -> Path:
    return as_spelled(episode.path.with_name(METADATA))


def _values_in(path: Path) -> dict[str, Any]:
    content = read_json(path) if is_there(path) else {}
    return _flattened(content) if isinstance(content, dict) else {}


def _flattened(content: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Plain values under the names that HDF5's attributes have."""
    found = {}
    for name, value in content.items():
        if isinstance(value, dict):
            found |= _flattened(value, f"{prefix}{name}/")
        elif not isinstance(value, list):
            found[prefix + name] = value
    return found
