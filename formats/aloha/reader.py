"""ALOHA and ACT recordings: one HDF5 file per episode."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

import h5py
import numpy as np

from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import ACTION, CAMERA_PREFIX, STATE, TASK, TEXT, Feature
from ...episodes.pictures import as_camera
from ...episodes.progress import with_progress
from ...episodes.reader import Encoded, Episode, KeyMap, Reader, Span, Split
from ...episodes.scalars import Columns, of_rows
from ...storage.cache import Cache
from ...storage.files import find_files
from ...storage.hdf5 import HDF5_SUFFIXES, Hdf5Rows, load_filters, open_hdf5, own_item, scalars_of
from ...storage.images import decode_steps
from ...storage.notes import Notes
from ..base_action import Smoothing, preprocess_base_action
from ..conventions import cameras_by_name, remark_on_links
from ..frame_rows import swap_colours
from ..stored_splits import splits_by_folder
from . import layout
from .layout import ACTION_KEY, BASE_KEY, STATE_KEY

BaseAction = Literal["auto", "always", "never"]
ChannelOrder = Literal["rgb", "bgr"]

_MIRROR_PREFIX = "mirror_"
_NAMES = {
    STATE_KEY: STATE,
    ACTION_KEY: ACTION,
    "observations/qvel": "observation.velocity",
    "observations/effort": "observation.effort",
}


class AlohaReader(Reader):
    """Reads every episode file under a folder. `AlohaDataModule` explains the options."""

    key_prefixes = ("observations/", "images/")
    landmarks = (".hdf5", "action", "observations", "qpos")

    def __init__(
        self,
        root: Path,
        base_action: BaseAction = "auto",
        base_smoothing: Smoothing = "zero_padded",
        base_calibration: float = 0.0,
        channel_order: ChannelOrder = "rgb",
        skip_mirrored_data: bool = False,
        cache: Cache | None = None,
    ) -> None:
        super().__init__(root)
        self._notes = Notes(root, cache, self.pins)
        self._base_action = base_action
        self._smoothing: Smoothing = base_smoothing
        self._calibration = base_calibration
        self._is_bgr = channel_order == "bgr"
        self._skips_mirrored = skip_mirrored_data
        self._folder = root if root.is_dir() else root.parent
        self._layouts: dict[tuple[object, ...], dict[str, Feature]] = {}
        self._languages: dict[str, str | list[str] | Path] = {}
        self._language_files: dict[Path, Path | None] = {}
        self._rows: dict[tuple[str, str], Hdf5Rows] = {}
        self._filters: dict[tuple[str, str], list[int]] = {}
        self._cameras: set[str] = set()
        self._hidden: list[str] = []

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        for path in islice(find_files(root, HDF5_SUFFIXES), 50):
            try:
                with open_hdf5(path) as file:
                    if "features" not in file or len(file) > 1:
                        return isinstance(file.get("observations"), h5py.Group)
            except DatasetError:
                continue
        return False

    def list_episodes(self) -> Mapping[str, Split | None]:
        paths = list(find_files(self.root, HDF5_SUFFIXES))
        if not paths:
            fix = "Point `root` at the folder that holds the episode files."
            raise mismatch(self.root, "ALOHA episodes", ".hdf5 or .h5 files", "none", fix)
        ids = {path: path.relative_to(self._folder).as_posix() for path in paths}
        skips = self._skips_mirrored
        self._hidden = [ids.pop(path) for path in paths if skips and _MIRROR_PREFIX in path.name]
        return splits_by_folder(ids.values())

    def hidden_episodes(self) -> Sequence[str]:
        return self._hidden

    def episode_values(self, episodes: Sequence[Episode]) -> Columns:
        rows = []
        for episode in with_progress(episodes, "Reading attributes"):
            with self.pins.unchanged(episode.path), open_hdf5(episode.path) as file:
                rows.append(scalars_of(file))
        return of_rows(rows)

    def describe(self, episode_id: str) -> Episode | None:
        path = self._folder / episode_id
        found = self._notes.about(path, ["aloha episode", 9], lambda: layout.survey(path))
        if found is None:
            return None
        arrays, faults = found["arrays"], found["faults"]
        remark_on_links(self, episode_id, found["links"], faults)
        for key, rows in found["rows"].items():
            self._rows[episode_id, key] = Hdf5Rows(path, key, rows)
        self._filters |= {(episode_id, key): own for key, own in found["filters"].items()}
        language = found["language"]
        if language is None:
            if (folder := path.parent) not in self._language_files:
                self._language_files[folder] = layout.language_file(folder)
            language = self._language_files[folder]
        if language is not None:
            self._languages[episode_id] = language
            arrays[TASK] = Feature((), TEXT, per_step=isinstance(language, list))
        if BASE_KEY in arrays and arrays[BASE_KEY].shape != (2,):
            fix = "Set base_action='never'."
            fault = mismatch(path, repr(BASE_KEY), "2 columns", arrays[BASE_KEY], fix)
            faults.setdefault(BASE_KEY, str(fault))
        elif BASE_KEY in arrays or self._base_action == "always":
            arrays[BASE_KEY] = Feature((2,), "float32")
        else:
            fix = "Set base_action='always' to put zeros there, or 'never' to drop the base."
            faults[BASE_KEY] = str(
                mismatch(path, repr(BASE_KEY), "it, as in other files", "none", fix)
            )
        folder, slash, name = episode_id.rpartition("/")
        source = folder + slash + name.replace(_MIRROR_PREFIX, "")
        return Episode(
            episode_id,
            path,
            found["length"],
            self._layouts.setdefault(tuple(arrays.items()), arrays),
            source=source if source != episode_id else None,
            real_robot=not found["is_sim"],
            unreadable=faults,
        )

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        named = {name: [key] for key, name in _NAMES.items() if key in stored}
        if not chosen and not any(
            key.partition("/")[0] in ("observations", ACTION_KEY) for key in stored
        ):
            fix = "If each file is one episode, say in `keys` which arrays are the state and the action."
            raise mismatch(
                self.root, "ALOHA episodes", "'action' or 'observations'", listing(stored), fix
            )
        cameras = [key for key in stored if layout.is_camera(key) and as_camera(stored[key])]
        named |= cameras_by_name({key: layout.camera_of(key) or key for key in cameras})
        for key in (key for key in stored if layout.holds_depth(key, stored[key])):
            camera = re.sub("[_.]depth", "", layout.camera_of(key) or "")
            named[f"observation.depth.{camera}"] = [key]
        named |= chosen
        wants_base = self._base_action != "never" and BASE_KEY in stored
        if wants_base and ACTION in named and BASE_KEY not in named[ACTION]:
            named[ACTION] = [*named[ACTION], BASE_KEY]
        return named

    def prepare_arrays(self, episodes: Sequence[Episode], keys: KeyMap) -> None:
        self._cameras = {parts[0] for name, parts in keys.items() if name.startswith(CAMERA_PREFIX)}

    def check_array(self, episode: Episode, key: str) -> None:
        load_filters(episode.path, key, self._filters.get((episode.id, key), ()))

    def seekable(self, episode: Episode, key: str) -> bool:
        return len(episode.arrays[key].shape) > 1

    def resizes(self, episode: Episode, key: str) -> bool:
        return len(self._rows[episode.id, key].row_shape) < 2

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if not episode.arrays[key].is_numeric and key == TASK:
            language = self._languages[episode.id]
            if isinstance(language, list):
                out[:] = [language[step] for step in steps.tolist()]
            else:
                out[:] = (
                    language if isinstance(language, str) else layout.read_instruction(language)
                )
        elif self.seekable(episode, key) and episode.arrays[key].per_step:
            self._read_frames(episode, key, steps, out)
        else:
            values = self._read_whole(episode, key)
            out[:] = values[steps] if episode.arrays[key].per_step else values

    def read_encoded(self, episode: Episode, key: str, steps: np.ndarray) -> Encoded | None:
        if not self.resizes(episode, key):
            return None
        return Encoded(self._rows[episode.id, key].read_bytes(steps), is_bgr=not self._is_bgr)

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        options = [self._base_action, self._smoothing, self._calibration, self._is_bgr]
        beside = {path for path in self._languages.values() if not isinstance(path, str | list)}
        return [
            options,
            self.pins.stamps([*(episode.path for episode in episodes), *sorted(beside)]),
        ]

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        language = self._languages.get(episode.id) if key == TASK else None
        return (episode.path if isinstance(language, str | list | None) else language,)

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        return self._rows[episode.id, key].spans()

    def close(self) -> None:
        for rows in self._rows.values():
            rows.close()

    def _read_whole(self, episode: Episode, key: str) -> np.ndarray:
        with open_hdf5(episode.path) as file:
            if key == BASE_KEY and key not in file:
                return np.zeros((episode.length, 2), np.float32)
            values = own_item(file, key)[()]
        # Smoothing would spread a NaN, and hide the step that the error has to name.
        if key == BASE_KEY and np.isfinite(values).all():
            return preprocess_base_action(values, self._smoothing, self._calibration)
        return values

    def _read_frames(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if key in episode.unreadable:
            raise DatasetError(episode.unreadable[key])
        rows = self._rows[episode.id, key]
        swaps = self._is_bgr and (episode.arrays[key].is_image or key in self._cameras)
        if len(rows.row_shape) > 1:
            rows.read_into(steps, out)
            if swaps:
                swap_colours(out)
            return
        decode_steps(rows.read_bytes(steps), out, swaps, episode, key, steps)
