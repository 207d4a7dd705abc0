"""LeRobot datasets, v2.0 to v3.0, without the lerobot package."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, import_extra, mismatch
from ...episodes.features import ACTION, DONE, REWARD, STATE, TASK, TEXT, Feature, camera_feature
from ...episodes.reader import Episode, KeyMap, Reader, Split, Traits
from ...storage.cache import Cache
from ...storage.files import as_spelled, find_files
from ...storage.images import decode_steps, peek
from ...storage.notes import Notes
from ...storage.video import Video
from ..conventions import first_stored, robots_own, with_fallbacks
from .metadata import INFO, Metadata
from .parquet import ParquetColumns, as_array, first_row

_CUSTOMARY_KEYS = {
    STATE: (STATE, "state"),
    ACTION: (ACTION, "actions"),
    REWARD: (REWARD, "reward"),
    DONE: (DONE, "done"),
}
_CAMERA_PREFIX = re.compile(r"^observation\.(images?\.)?")
_UNKNOWN_CAMERA = Feature((0, 0, 3), "uint8", is_image=True)


class LeRobotReader(Reader):
    """Reads one dataset. Rows and frames are found by counting, never by their timestamps."""

    def __init__(self, root: Path, cache: Cache | None = None) -> None:
        super().__init__(root)
        self._notes = Notes(root, cache, self.pins)
        self._columns = ParquetColumns(root, cache or Cache(), self._notes)
        self._videos: dict[Path, Video] = {}
        self._places: dict[tuple[str, str | None], tuple[Path, int]] = {}

    @classmethod
    def without_root(cls, repo_id: str, revision: str | None = None) -> Path:
        hub = import_extra("huggingface_hub", "lerobot")
        try:
            return Path(hub.snapshot_download(repo_id, repo_type="dataset", revision=revision))
        except Exception as error:  # The HTTP library's own errors pass through the Hub's.
            raise DatasetError(
                f"repo_id: expected the dataset {repo_id!r} on the Hub or in its cache, found "
                f"{' '.join(str(error).split())} Check the name, the connection and your access."
            ) from error

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        return as_spelled(root / INFO).is_file()

    @property
    def traits(self) -> Traits:
        return Traits(fps=self._meta.fps)

    def list_episodes(self) -> Mapping[str, Split | None]:
        return {str(index): split for index, split in self._meta.splits().items()}

    def describe(self, episode_id: str) -> Episode:
        index, faults = int(episode_id), {}
        path = self._meta.data_file(index)
        if not path.exists():
            fix = f"Copy the dataset in full, or exclude {episode_id!r}."
            raise mismatch(path, f"episode {episode_id}", "its data file", "no such file", fix)
        for key in self._video_keys:
            video, _ = self._places[episode_id, key] = self._meta.video_file(index, key)
            if fault := self._video(video).fault:
                faults[key] = fault
        length = self._meta.episodes[index]["length"]
        return Episode(
            episode_id, path, length, self._features, unreadable=faults | self._broken_videos
        )

    def has_files(self, key: str) -> bool:
        return key not in self._video_keys or self._first_videos[key] is not None

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        named = first_stored(stored, _CUSTOMARY_KEYS)
        named |= {
            camera_feature(_CAMERA_PREFIX.sub("", k)): [k] for k in stored if stored[k].is_image
        }
        numbers = sorted(key for key in stored if stored[key].is_numeric)
        observed = {
            key: f"/{key.replace('.', '_')}" for key in numbers if key.startswith("observation.")
        }
        own = robots_own({alias: stored[key] for key, alias in observed.items()}, observed.values())
        fallbacks = {
            STATE: [key for key in observed if key.startswith(f"{STATE}.")]
            or [
                key for key, alias in observed.items() if alias in own and "environment" not in key
            ],
            ACTION: [key for key in numbers if key.startswith((f"{ACTION}.", "actions."))],
        }
        return with_fallbacks(self.root, named | chosen, fallbacks)

    def lerobot_kind(self, key: str) -> str | None:
        return self._meta.kinds.get(key, "column")

    def seekable(self, episode: Episode, key: str) -> bool:
        return self._meta.kinds.get(key) in ("video", "image")

    def resizes(self, episode: Episode, key: str) -> bool:
        return self._meta.kinds.get(key) == "image"

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        kind = self._meta.kinds.get(key)
        if kind == "video":
            path, first = self._places[episode.id, key]
            self._video(path).read_into(first + steps, out)
        elif kind == "image":
            encoded = self._columns.encoded(episode.path, key, self._first_row(episode) + steps)
            decode_steps(encoded, out, True, episode, key, steps)
        elif key == TASK and TASK not in self._columns_found:
            out[:] = self._tasks(episode, steps)
        else:
            rows = self._first_row(episode) + steps
            values = self._columns.values(episode.path, key)[rows]
            if values.size != out.size:
                fix = f"Exclude {episode.id!r}."
                raise mismatch(
                    episode.path, repr(key), f"shape {out.shape[1:]}", values.shape[1:], fix
                )
            out[...] = values.reshape(out.shape)

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        paths = {episode.path for episode in episodes} | {path for path, _ in self._places.values()}
        paths |= set(find_files(self.root / "meta", (".json", ".jsonl", ".parquet")))
        return self.pins.stamps(sorted(filter(Path.exists, paths)))

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        return (self._places[episode.id, key][0] if key in self._video_keys else episode.path,)

    def close(self) -> None:
        for video in self._videos.values():
            video.close()

    @cached
    def _meta(self) -> Metadata:
        return Metadata(self.root, self._columns)

    @cached
    def _video_keys(self) -> list[str]:
        return [key for key, kind in self._meta.kinds.items() if kind == "video"]

    @cached
    def _first_videos(self) -> dict[str, Path | None]:
        def paths(key: str) -> Iterator[Path]:
            return (self._meta.video_file(index, key)[0] for index in self._meta.episodes)

        return {key: next(filter(Path.exists, paths(key)), None) for key in self._video_keys}

    @cached
    def _broken_videos(self) -> dict[str, str]:
        """Cameras whose size is unknown, because their first file does not open."""
        faults = {}
        for key, path in self._first_videos.items():
            try:
                _ = path and self._video(path).size
            except DatasetError as error:
                faults[key] = str(error)
        return faults

    @cached
    def _columns_found(self) -> dict[str, Feature]:
        """By the first data file's own first row, since declared shapes and dtypes are often wrong."""
        path = next(filter(Path.exists, map(self._meta.data_file, self._meta.episodes)))
        return self._notes.about(path, self._meta.kinds, lambda: self._describe_columns(path))

    def _describe_columns(self, path: Path) -> dict[str, Feature]:
        row, features = first_row(path), {}
        for key in row.schema.names:
            with suppress(ValueError):  # Such as the language columns, which are lists of structs.
                if self._meta.kinds.get(key) == "image":
                    shape, dtype = peek(self._columns.image_bytes(row.column(key)[0].as_py()))
                    features[key] = Feature(shape, dtype, is_image=len(shape) == 3)
                elif (values := as_array(row.column(key))).dtype != object or values.ndim == 1:
                    features[key] = Feature(values.shape[1:], values.dtype.name)
            if self._meta.kinds.get(key) == "image":
                features.setdefault(key, _UNKNOWN_CAMERA)
        return features

    @cached
    def _features(self) -> dict[str, Feature]:
        features = dict(self._columns_found)
        for key, path in self._first_videos.items():
            is_known = path is not None and key not in self._broken_videos
            features[key] = (
                Feature((*self._video(path).size, 3), "uint8", True)
                if path and is_known
                else _UNKNOWN_CAMERA
            )
        declared = {key: features[key] for key in self._meta.kinds if key in features}
        return declared | features | {TASK: Feature((), TEXT)}

    def _video(self, path: Path) -> Video:
        return (
            self._videos[path]
            if path in self._videos
            else self._videos.setdefault(path, Video(path, self._notes))
        )

    def _first_row(self, episode: Episode) -> int:
        if (episode.id, None) not in self._places:
            if self._meta.version == 2:
                first, stop = 0, self._columns.row_count(episode.path)
            else:
                first, stop = self._columns.episode_rows(episode.path).get(int(episode.id), (0, 0))
            if stop - first != episode.length:
                expected, fix = f"{episode.length} rows, as meta/ says", f"Exclude {episode.id!r}."
                raise mismatch(episode.path, f"episode {episode.id}", expected, stop - first, fix)
            self._places[episode.id, None] = episode.path, first
        return self._places[episode.id, None][1]

    def _tasks(self, episode: Episode, steps: np.ndarray) -> list[str]:
        if "task_index" not in self._columns_found or not self._meta.tasks:
            listed = self._meta.episodes[int(episode.id)].get("tasks") or [""]
            return [listed if isinstance(listed, str) else listed[0]] * len(steps)
        rows = self._first_row(episode) + steps
        indices = self._columns.values(episode.path, "task_index")[rows].ravel().tolist()
        if unknown := set(indices) - self._meta.tasks.keys():
            raise mismatch(
                episode.path, "'task_index'", "a task of meta/", unknown, "Correct the tasks."
            )
        return [self._meta.tasks[index] for index in indices]
