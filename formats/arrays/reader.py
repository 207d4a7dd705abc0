"""One HDF5 or .npz file for each episode, in any tree of folders, with any names."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import ACTION, CAMERA_PREFIX, DONE, TASK, TEXT, TRUNCATED, Feature
from ...episodes.pictures import as_camera
from ...episodes.progress import with_progress
from ...episodes.reader import Encoded, Episode, KeyMap, Reader, Span, Split, Traits
from ...episodes.scalars import Columns, of_rows
from ...storage.cache import Cache
from ...storage.files import find_files
from ...storage.hdf5 import load_filters, open_hdf5, scalars_of
from ...storage.images import decode_steps
from ...storage.notes import Notes
from ...storage.npz import is_npz
from ..conventions import remark_on_tasks, usual_rows
from ..frame_rows import swap_colours
from ..stored_splits import SPLIT_NAMES, splits_by_folder
from ..texts import not_utf8, text_of
from .beside import Listings, instruction_in
from .contents import SUFFIXES, shapes_in
from .file import EpisodeFile, Settings
from .names import METADATA, by_custom, named_in
from .videos import usual_feature

ChannelOrder = Literal["standard", "rgb", "bgr"]

_MOST_FILES_TRIED = 10
# An array that gives a layout away, and the shipped config that knows its traps.
_CONFIGS = {
    "joint_action/left_arm": "robotwin",
    "state/left_arm_joint_states": "robotwin_xpolicy",
    "observation/controller_info/movement_enabled": "droid_raw",
}


class ArraysReader(Reader):
    """Reads every such file under a folder. `ArraysDataModule` explains the options."""

    def __init__(
        self,
        root: Path,
        channel_order: ChannelOrder = "standard",
        videos: dict[str, str] | None = None,
        metadata: str | None = None,
        keep_rows: str | None = None,
        drop_last: int = 0,
        raw_sizes: Sequence[Sequence[int]] | None = None,
        fps: float | None = None,
        cache: Cache | None = None,
    ) -> None:
        super().__init__(root)
        if fps is not None and not 0 < fps < np.inf:
            raise DatasetError(f"fps: expected a rate above 0, found {fps!r}.")
        self._settings = Settings(videos or {}, metadata, keep_rows, drop_last, raw_sizes or ())
        self._order, self._fps, self._cache = channel_order, fps, cache or Cache()
        self._notes = Notes(root, cache, self.pins)
        self._folder = root if root.is_dir() else root.parent
        self._listings = Listings()
        self._files: dict[str, EpisodeFile] = {}
        self._layouts: dict[tuple[object, ...], dict[str, Feature]] = {}
        self._cameras: set[str] = set()
        self._unpacking: tuple[str, str, np.ndarray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unpacking": None}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        """It takes two files that are alike, since a lone one may as well hold many episodes."""
        seen: list[set[str]] = []
        for path in islice(find_files(root, SUFFIXES), _MOST_FILES_TRIED):
            with suppress(DatasetError):
                if path.stem.lower() not in SPLIT_NAMES and (timed := _timed(shapes_in(path))):
                    if any(timed & other for other in seen):
                        return True
                    seen.append(timed)
        return False

    @property
    def traits(self) -> Traits:
        return Traits(fps=self._fps)

    def list_episodes(self) -> Mapping[str, Split | None]:
        if not (paths := list(find_files(self.root, SUFFIXES))):
            fix = "Point `root` at the folder that holds the episode files."
            raise mismatch(self.root, "episodes", ".hdf5, .h5 or .npz files", "none", fix)
        return splits_by_folder(path.relative_to(self._folder).as_posix() for path in paths)

    def describe(self, episode_id: str) -> Episode:
        path = self._folder / episode_id
        file = EpisodeFile(
            path, self._settings, self.wishes.keys, self._notes, self._cache, self._listings
        )
        if file.metadata and not file.metadata.is_file():
            self.remark("metadata", f"some episodes have no metadata, such as {file.metadata}.")
        if file.links:
            # What lies behind a link is unknown, so no default name would ever ask for it.
            self.remark("links", f"left out {listing(file.links)}. {file.links[min(file.links)]}")
        file.features = self._layouts.setdefault(tuple(file.features.items()), file.features)
        self._files[episode_id] = file
        return Episode(episode_id, path, file.length, file.features, unreadable=file.faults)

    def episode_values(self, episodes: Sequence[Episode]) -> Columns:
        rows = []
        for episode in with_progress(episodes, "Reading attributes"):
            rows.append(self._files[episode.id].fields())
            if not is_npz(episode.path):
                with self.pins.unchanged(episode.path), open_hdf5(episode.path) as file:
                    rows[-1] |= {n: v for n, v in scalars_of(file).items() if n in file.attrs}
        return of_rows(rows)

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        for name, (key, *_) in chosen.items():
            is_bytes = stored[key].dtype in (TEXT, "uint8") and len(stored[key].shape) < 2
            if name.startswith(CAMERA_PREFIX) and is_bytes:
                fix = "If each row is one frame's pixels, give its size in `raw_sizes`."
                raise mismatch(self.root, repr(key), "JPEG, PNG or frames", "other bytes", fix)
        config = next((config for key, config in _CONFIGS.items() if key in stored), None)
        if config and self._order == "standard" and self._settings == Settings():
            self.remark("layout", f"the config {config!r} has the options that this layout needs.")
        named = by_custom(stored) | chosen
        if ACTION not in named and ACTION not in self.wishes.keys:
            self.remark("action", "no array is named as an action. Say in `keys` which it is.")
        return named

    def prepare_arrays(self, episodes: Sequence[Episode], keys: KeyMap) -> None:
        self._cameras = {parts[0] for name, parts in keys.items() if name.startswith(CAMERA_PREFIX)}
        files = [self._files[episode.id] for episode in episodes]
        lacking = (e for e in episodes if TASK in keys and keys[TASK][0] not in e.arrays)
        others = {e.id: key for e in lacking for key in by_custom(e.arrays).get(TASK, ())}
        remark_on_tasks(self, keys.get(TASK, ()), others)
        for key in {key for parts in keys.values() for key in parts}:
            if videos := [file.videos[key] for file in files if key in file.videos]:
                feature = usual_feature(videos)
                for arrays in self._layouts.values():
                    arrays[key] = feature

    def check_array(self, episode: Episode, key: str) -> None:
        file = self._files[episode.id]
        if key in file.videos:
            file.videos[key].check(episode.arrays[key], int(file.rows_at(np.zeros(1, int))[0]))
        load_filters(episode.path, key, file.filters.get(key, ()))

    def seekable(self, episode: Episode, key: str) -> bool:
        file = self._files[episode.id]
        return key in file.rows or key in file.videos

    def resizes(self, episode: Episode, key: str) -> bool:
        return key in self._files[episode.id].encoded and episode.arrays[key].is_image

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if key in episode.unreadable:
            raise DatasetError(episode.unreadable[key])
        file, feature = self._files[episode.id], episode.arrays[key]
        rows = file.rows_at(steps)
        if key in file.videos:
            self.check_array(episode, key)
            file.videos[key].video.read_into(rows, out)
        elif key in file.encoded:
            files = self._bytes(episode, key, rows)
            decode_steps(files, out, not self._is_swapped(file, key), episode, key, steps)
        elif feature.dtype == TEXT:
            out[:] = self._texts(file, key, rows if feature.per_step else 0 * rows)
        else:
            self._read_numbers(episode, key, rows, out)
            is_camera = feature.is_image or (key in self._cameras and as_camera(feature))
            if is_camera and self._order == "bgr":
                swap_colours(out)

    def read_encoded(self, episode: Episode, key: str, steps: np.ndarray) -> Encoded | None:
        if not self.resizes(episode, key):
            return None
        file = self._files[episode.id]
        return Encoded(self._bytes(episode, key, file.rows_at(steps)), self._is_swapped(file, key))

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        files = [self._files[episode.id] for episode in episodes]
        paths = [path for file in files for path in (file.path, file.metadata) if path]
        flags = [named_in(self.wishes.keys, name) for name in (DONE, TRUNCATED)]
        return [self._order, vars(self._settings), flags, self.pins.stamps(paths)]

    def array_fingerprint(self, episodes: Sequence[Episode], key: str) -> object:
        videos = (self._files[episode.id].videos.get(key) for episode in episodes)
        return self.pins.stamps(side.video.path for side in videos if side)

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        file = self._files[episode.id]
        if key in file.videos:
            return (file.videos[key].video.path,)
        return (file.metadata if key.startswith(METADATA) and file.metadata else file.path,)

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        rows = self._files[episode.id].rows.get(key)
        return rows.spans() if rows else super().spans_of(episode, key)

    def close(self) -> None:
        self._unpacking = None
        for file in self._files.values():
            file.close()

    def _is_swapped(self, file: EpisodeFile, key: str) -> bool:
        """Whether an image viewer would show these image files wrongly."""
        return self._order == "rgb" and not file.encoded[key]

    def _read_numbers(self, episode: Episode, key: str, rows: np.ndarray, out: np.ndarray) -> None:
        file = self._files[episode.id]
        if key in file.flat:
            for place, row in enumerate(self._bytes(episode, key, rows)):
                if len(row) != out[place].size:
                    what, expected = f"{key!r}, row {rows[place]}", f"{out[place].size} bytes"
                    raise mismatch(file.path, what, expected, len(row), "Store one size.")
                out[place] = np.frombuffer(row, np.uint8).reshape(out.shape[1:])
        elif key in file.rows:
            file.rows[key].read_into(rows, out)
        else:
            values = self._whole(episode, key)
            out[...] = values[rows] if episode.arrays[key].per_step else values

    def _bytes(self, episode: Episode, key: str, rows: np.ndarray) -> list[bytearray]:
        if seekable := self._files[episode.id].rows.get(key):
            found = seekable.read_bytes(rows)
            # NumPy cuts the zeros off the end of a fixed-width string.
            width = seekable.dtype.itemsize * (seekable.dtype.kind == "S")
            return [row if len(row) >= width else row.ljust(width, b"\0") for row in found]
        values = self._whole(episode, key)
        return [bytearray(values[row : row + 1].tobytes()) for row in rows.tolist()]

    def _whole(self, episode: Episode, key: str) -> np.ndarray:
        """The latest is kept, since a large array is unpacked in many reads."""
        self.pins.check(episode.path)  # A mapping of a cut file kills the process.
        if (latest := self._unpacking) is None or latest[:2] != (episode.id, key):
            latest = self._unpacking = episode.id, key, self._files[episode.id].load(key)
        return latest[2]

    def _texts(self, file: EpisodeFile, key: str, rows: np.ndarray) -> list[str]:
        stored = np.atleast_1d(
            np.array(file.texts[key], object) if key in file.texts else file.load(key)
        )
        texts = list(map(text_of, stored.reshape(len(stored), -1)[rows, 0]))
        for text in set(texts):
            if fault := not_utf8(file.path, repr(key), text):
                raise fault
        return list(map(instruction_in, texts))


def _timed(shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
    """The arrays with a row for each step. Empty unless most are such, as in an episode."""
    counts = {key: shape[0] for key, shape in shapes.items() if shape and 0 not in shape}
    rows = usual_rows(shapes.values())
    timed = {key for key, count in counts.items() if abs(count - rows) <= 1}
    return timed if 2 * len(timed) > len(counts) else set()
