"""LeRobot datasets, v2.0 to v3.0, without the lerobot package."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import numpy as np

from ...episodes.bulk import Bulk
from ...episodes.cached import cached
from ...episodes.entries import Episodes
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import (
    ACTION,
    CAMERA_PREFIX,
    DONE,
    REWARD,
    STATE,
    TASK,
    TEXT,
    UNKNOWN_CAMERA,
    Feature,
)
from ...episodes.pictures import channels_of
from ...episodes.reader import Encoded, Episode, KeyMap, Reader, Span, Split, Traits
from ...episodes.scalars import Columns
from ...storage.cache import Cache
from ...storage.files import as_spelled, find_files
from ...storage.images import decode_steps
from ...storage.notes import Notes
from ...storage.video import import_decoder
from ..conventions import (
    cameras_by_name,
    first_stored,
    remark_on_unused,
    robots_own,
    with_fallbacks,
)
from ..voters import votes_of
from .bulk import LeRobotBulk
from .columns import describe_columns
from .hub import fetch_metadata, snapshot_at
from .images import EncodedImages
from .locations import Locations
from .metadata import INFO, Metadata
from .parquet import ParquetColumns, check_column
from .rows import Rows
from .table import EpisodeTable, run_starts
from .tasks import Tasks
from .usual import usual_columns
from .videos import VideoCamera

log = logging.getLogger(__name__)

_CUSTOMARY_KEYS = {
    STATE: (STATE, "state"),
    ACTION: (ACTION, "actions"),
    REWARD: (REWARD, "reward"),
    DONE: (DONE, "done"),
}
_PASSED_BY = ("list_episodes", "describe", "check_array", "read", "seekable", "flat", "files_of")
_CAMERA_PREFIX = re.compile(r"^observation\.(images?\.)?")


class LeRobotReader(Reader):
    """Reads one dataset."""

    landmarks = ("meta", "info.json", ".parquet")

    def __init__(self, root: Path, cache: Cache | None = None) -> None:
        super().__init__(root)
        self._notes, self._snapshot = Notes(root, cache, self.pins), snapshot_at(root)
        self._columns = ParquetColumns(self._notes)
        self._images = EncodedImages(
            root, cache or Cache(), self._notes, self._columns, self._snapshot
        )
        self._features: dict[str, Feature] = {}
        self._tasks: Tasks
        self._wanted: list[str] = []
        self._last_described: tuple[Path | None, dict[str, Feature | None]] = None, {}

    @classmethod
    def without_root(cls, repo_id: str, revision: str | None = None) -> Path:
        return fetch_metadata(repo_id, revision)

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        return as_spelled(root / INFO).is_file()

    @property
    def traits(self) -> Traits:
        return Traits(fps=self._meta.fps)

    def list_episodes(self) -> Mapping[str, Split | None]:
        meta = self._meta
        if meta.unfinished and meta.version == 3:
            self._rows.recover()
        if meta.repeats:
            self.remark(
                "repeats",
                f"episodes that the table lists twice count once: {listing(meta.repeats)}",
            )
        return {str(index): split for index, split in meta.splits().items()}

    def in_bulk(self) -> Bulk | None:
        """None for a subclass that has its own idea of what a bulk would pass by."""
        if any(getattr(type(self), n) is not getattr(LeRobotReader, n) for n in _PASSED_BY):
            return None
        table = self._meta.table
        return LeRobotBulk(self, self._meta, table, self._rows, self._videos) if table else None

    def unlisted_episodes(self) -> Mapping[str, str]:
        folder = self.root / ("videos" if self._meta.version == 3 else "videos/chunk-000")
        stored = (path for path in folder.glob("observation*") if path.is_dir())
        declared = set(map(str.lower, self._meta.kinds))
        if others := sorted(path.name for path in stored if path.name.lower() not in declared):
            self.remark(
                "undeclared", f"left out the videos of {listing(others)}, which {INFO} lacks."
            )
        return self._meta.unfinished | self._rows.unlisted()

    def prepare_episodes(self, episode_ids: Sequence[str]) -> None:
        for fault in self._meta.split_faults():
            self.remark(fault, fault)
        if not self._features:
            self._wanted += episode_ids
        if self._snapshot:
            indices = list(map(int, episode_ids))
            if table := self._meta.table:
                rows = table.indices.searchsorted(indices)
                indices = _telling(table, rows, self._files.of_all(table).of_row)
            files = map(self._files.of_data, indices)
            self._snapshot.fetch(files, self._files.all_names)

    def describe(self, episode_id: str) -> Episode | None:
        if (index := int(episode_id)) in self._meta.faults:
            raise DatasetError(self._meta.faults[index])
        if not (length := self._meta.length(index)) and not self._rows.has_any(index):
            return None
        path = self._rows.file_of(index)
        if not self._features:
            self._features, self._wanted = self._features_in(path), []
        return Episode(episode_id, path, length, self._features)

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        named = first_stored(stored, _CUSTOMARY_KEYS)
        pictures = [key for key in stored if stored[key].is_image or key.startswith(CAMERA_PREFIX)]
        short = {key: _CAMERA_PREFIX.sub("", key) for key in pictures}
        depths = [key for key in pictures if self._is_depth(key, stored[key])]
        named |= cameras_by_name({key: short[key] for key in pictures if key not in depths})
        named |= {f"observation.depth.{short[key].replace('_depth', '')}": [key] for key in depths}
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

    def prepare_arrays(self, episodes: Sequence[Episode], keys: KeyMap) -> None:
        parts = [key for key in self._features if key.startswith(("state.", "states."))]
        remark_on_unused(self, keys, STATE, parts)
        cameras = {key: camera for key, camera in self._videos.items() if [key] in keys.values()}
        if self._snapshot:
            files = (
                c.names(index) for c in cameras.values() for index in self._by_video(episodes, c)
            )
            self._snapshot.fetch(files, self._files.all_names)
        for key, camera in cameras.items():
            if size := camera.size(self._by_video(episodes, camera), self._features[key].shape[:2]):
                self._features[key] = Feature((*size, 3), "uint8", is_image=True)

    def has_files(self, key: str) -> bool:
        if key not in self._videos or self._features[key] != UNKNOWN_CAMERA:
            return True
        camera, table = self._videos[key], self._meta.table
        if not table:
            return camera.has_files(self._meta.episodes)
        return camera.has_files(_telling(table, np.arange(len(table)), camera.files_by_row(table)))

    def check_array(self, episode: Episode, key: str) -> None:
        if key in self._videos:
            self._videos[key].frames(episode)
        elif self._meta.kinds.get(key) == "image":
            first = self._rows.first(episode)
            self._images.check(episode.path, key, range(first, first + episode.length))
            self._check_image_size(episode.path, key, repr(episode.id))
        elif key != TASK:
            check_column(episode.path, self._columns.outline(episode.path).names, key)

    def check_file(self, path: Path, key: str) -> None:
        """Raise if `check_array` would for any episode in a data file. Not for videos."""
        outline = self._columns.outline(path)
        if self._meta.kinds.get(key) == "image":
            self._images.check(path, key, range(outline.rows))
            self._check_image_size(path, key, "its episodes")
        elif key != TASK:
            check_column(path, outline.names, key)

    def task_table(self, key: str) -> Mapping[int, str] | None:
        """What `task_index` stands for, if that is where this key's texts come from."""
        return self._tasks.table if key == TASK and key in self._tasks.features else None

    def episode_values(self, episodes: Sequence[Episode]) -> Columns:
        return self._tasks.episode_values(self._indices(episodes))

    def read_all(self, episodes: Sequence[Episode], key: str) -> np.ndarray:
        files = groupby(episodes, attrgetter("path"))
        return np.concatenate([self._rows.values_of_all(list(own), key) for _, own in files])

    def column_names(self, key: str) -> list[str] | None:
        return self._meta.column_names(key)

    def column_groups(self, key: str) -> Mapping[str, range]:
        with self.pins.unchanged(*(path for path in self._meta_files if path.stem == "modality")):
            return self._meta.column_groups(key)

    def lerobot_kind(self, key: str) -> str | None:
        return self._meta.kinds.get(key, "column")

    def prepare_reading(self, episode: Episode, key: str) -> None:
        if key in self._videos:
            import_decoder()

    def seekable(self, episode: Episode, key: str) -> bool:
        return self._meta.kinds.get(key) in ("video", "image")

    def resizes(self, episode: Episode, key: str) -> bool:
        return self._meta.kinds.get(key) == "image"

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if key in self._videos:
            self._videos[key].read(episode, steps, out)
        elif self._meta.kinds.get(key) == "image":
            encoded = self._images.read(episode.path, key, self._rows.first(episode) + steps)
            decode_steps(encoded, out, True, episode, key, steps)
        elif key in self._tasks.features:
            out[:] = self._tasks.read(episode, key, steps)
        else:
            values, fix = self._rows.values(episode, key)[steps], f"Exclude {episode.id!r}."
            if values.size != out.size:
                raise mismatch(
                    episode.path, repr(key), f"shape {out.shape[1:]}", values.shape[1:], fix
                )
            with np.errstate(invalid="ignore"):
                out[...] = values = values.reshape(out.shape)
            if out.dtype.kind in "iub" and out.dtype != values.dtype and (out != values).any():
                raise mismatch(episode.path, repr(key), out.dtype, values[out != values][0], fix)

    def read_encoded(self, episode: Episode, key: str, steps: np.ndarray) -> Encoded | None:
        if not self.resizes(episode, key):
            return None
        return Encoded(self._images.read(episode.path, key, self._rows.first(episode) + steps))

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        return self.pins.stamps([*self._meta_files, *self._data_files(episodes)])

    def array_fingerprint(self, episodes: Sequence[Episode], key: str) -> object:
        if key in self._videos:
            paths = dict.fromkeys(
                map(self._videos[key].path, self._by_video(episodes, self._videos[key]))
            )
            return self.pins.stamps(filter(None, paths))
        if self._meta.kinds.get(key) == "image":
            return [self._images.fingerprint(path, key) for path in self._data_files(episodes)]
        return None

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        if key in self._videos:
            return (self._videos[key].frames(episode)[0].path,)
        return (episode.path,)

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        if key not in self._videos:
            return ()  # Images are read from the cache's copy.
        video, frames = self._videos[key].frames(episode)
        rows = np.array([0, episode.length - 1])
        return [video.span(*(frames + rows if isinstance(frames, int) else frames[rows]))]

    def close(self) -> None:
        self._columns.close()
        for camera in self._videos.values():
            camera.close()

    @cached
    def _meta_files(self) -> list[Path]:
        return list(find_files(self.root / "meta", (".json", ".jsonl", ".parquet")))

    @cached
    def _meta(self) -> Metadata:
        with self.pins.unchanged(*self._meta_files if (self.root / "meta").is_dir() else ()):
            return Metadata(self.root, self._notes)

    @cached
    def _files(self) -> Locations:
        return Locations(self._meta)

    @cached
    def _rows(self) -> Rows:
        parts = self._meta, self._files, self._columns, self._notes
        return Rows(*parts, self._snapshot, self.remark)

    @cached
    def _videos(self) -> dict[str, VideoCamera]:
        parts = self._meta, self._files, self._rows, self._notes, self.remark
        return {
            k: VideoCamera(k, *parts) for k, kind in self._meta.kinds.items() if kind == "video"
        }

    def _indices(self, episodes: Sequence[Episode]) -> list[int]:
        if isinstance(episodes, Episodes) and (table := self._meta.table):
            return table.indices[episodes.rows].tolist()
        return [int(episode.id) for episode in episodes]

    def _data_files(self, episodes: Sequence[Episode]) -> list[Path]:
        if isinstance(episodes, Episodes) and (table := self._meta.table):
            indices = _telling(table, episodes.rows, self._rows.files)
            return list(dict.fromkeys(map(self._rows.file_of, indices)))
        return list(dict.fromkeys(episode.path for episode in episodes))

    def _by_video(self, episodes: Sequence[Episode], camera: VideoCamera) -> list[int]:
        """The indices of enough of the episodes to name all of their videos, in order."""
        if isinstance(episodes, Episodes) and (table := self._meta.table):
            return _telling(table, episodes.rows, camera.files_by_row(table))
        return self._indices(episodes)

    def _columns_in(self, path: Path) -> dict[str, Feature | None]:
        if self._last_described[0] != path:
            meta, names = self._meta, self._columns.outline(path).names
            images = [
                self._images.fingerprint(path, k) for k in names if meta.kinds.get(k) == "image"
            ]
            topic = ["usual rows", self.pins.stamp(self._info_path), images]
            find = partial(describe_columns, path, meta, self._images)
            self._last_described = path, self._notes.about(path, topic, find)
        return self._last_described[1]

    @cached
    def _info_path(self) -> Path:
        return as_spelled(self.root / INFO)

    def _features_in(self, path: Path) -> dict[str, Feature]:
        """A video's size is found out when its camera is chosen."""
        sample = votes_of(
            self._wanted, lambda name: self._columns_in(self._rows.file_of(int(name)))
        )
        columns = usual_columns(meta := self._meta, self._columns_in(path), sample)
        features = {key: feature for key, feature in columns.items() if feature}
        self._tasks = Tasks(meta, self._rows, features, self.wishes.only_key(TASK), self.remark)
        for key, camera in list(self._videos.items()):
            if camera.is_depth(self._wanted, self._snapshot):
                meta.kinds[key] = "depth"
                del self._videos[key]
        features |= dict.fromkeys(self._videos, UNKNOWN_CAMERA)
        if unread := [key for key in meta.kinds | columns if key not in features]:
            if any(key.startswith(("observation", "action")) for key in unread):
                self.remark(
                    "unread",
                    f"left out {listing(unread)}: depth videos, ragged lists, or not stored.",
                )
            else:
                log.info(
                    "%s: left out %s, which are not stored as arrays.", self.root, listing(unread)
                )
        declared = {key: features[key] for key in meta.kinds if key in features}
        return declared | features | self._tasks.features | {TASK: Feature((), TEXT)}

    def _check_image_size(self, path: Path, key: str, whose: str) -> None:
        found, usual = self._columns_in(path).get(key), self._features[key]
        if found not in (None, usual, UNKNOWN_CAMERA):
            expected, fix = f"{usual}, as in other files", f"Exclude {whose}."
            raise mismatch(path, repr(key), expected, found, fix)

    def _is_depth(self, key: str, stored: Feature) -> bool:
        is_grey = channels_of(stored.shape) == 1 and stored.dtype != "uint8"
        return not stored.is_image and (is_grey or self._meta.is_depth(key))


def _telling(table: EpisodeTable, rows: np.ndarray, files: np.ndarray) -> list[int]:
    """The episodes of those rows whose file is not known to be that of the row before."""
    is_new = (own := files[rows]) < 0
    is_new[run_starts(own)] = True
    return table.indices[rows[is_new]].tolist()
