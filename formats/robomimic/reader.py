"""robomimic, MimicGen, LIBERO and Isaac Lab: HDF5 files with many demos each."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, check_choice, listing, mismatch
from ...episodes.features import ACTION, DONE, REWARD, STATE, TASK, TEXT, Feature, camera_feature
from ...episodes.progress import with_progress
from ...episodes.reader import Episode, KeyMap, Reader, Span, Split, Traits
from ...episodes.scalars import Columns, of_rows
from ...storage.cache import Cache
from ...storage.files import find_files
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
from ..conventions import first_stored, robots_own, with_fallbacks
from ..stored_splits import SPLIT_NAMES
from .layout import demos_of, survey_demo, survey_file

Orientation = Literal["none", "flip", "rotate"]

_TURNS = {"none": None, "flip": "flip_vertical", "rotate": "rotate_180"}
_CUSTOMARY_KEYS = {
    STATE: ("obs/state", "obs/proprio"),
    ACTION: ("actions",),
    REWARD: ("rewards",),
    DONE: ("dones",),
}


class RobomimicReader(Reader):
    """Reads one file, or every file under a folder. `mask` keeps only the demos that it names."""

    key_prefixes = ("obs/",)
    landmarks = (".hdf5", "data", "demo", "actions", "obs")

    def __init__(
        self,
        root: Path,
        mask: str | None = None,
        cache: Cache | None = None,
        orientation: Orientation = "none",
    ) -> None:
        super().__init__(root)
        self._turn = _TURNS[orientation]
        self._mask, self._notes = mask, Notes(root, cache, self.pins)
        self._layouts: dict[tuple[object, ...], dict[str, Feature]] = {}
        self._mapped: dict[Path, np.ndarray] = {}
        self._unopened: dict[str, str] = {}
        self._tasks: dict[str, str] = {}
        self._rows: dict[tuple[str, str], Hdf5Rows] = {}
        self._filters: dict[tuple[str, str], list[int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped": {}}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        for path in islice(find_files(root, HDF5_SUFFIXES), 5):
            with suppress(DatasetError), open_hdf5(path) as file:
                return bool(demos_of(file))
        return False

    @property
    def traits(self) -> Traits:
        return Traits(
            fps=self._contents(next(iter(self._sound_files.values())))["fps"],
            orientation=self._turn,
        )

    def list_episodes(self) -> Mapping[str, Split | None]:
        return {
            prefix + demo: split
            for prefix, path in self._sound_files.items()
            for demo, split in self._splits(path).items()
        }

    def unlisted_episodes(self) -> Mapping[str, str]:
        return self._unopened

    def hidden_episodes(self) -> Sequence[str]:
        files, listed = self._sound_files.items(), self.list_episodes()
        ids = (prefix + demo for prefix, path in files for demo in self._contents(path)["demos"])
        return [episode_id for episode_id in ids if episode_id not in listed]

    def episode_values(self, episodes: Sequence[Episode]) -> Columns:
        rows = []
        for path, own in groupby(with_progress(episodes, "Reading attributes"), attrgetter("path")):
            with self.pins.unchanged(path), open_hdf5(path) as file:
                rows += [scalars_of(own_item(file, self._locate(e.id)[1])) for e in own]
        return of_rows(rows)

    def describe(self, episode_id: str) -> Episode:
        path, group = self._locate(episode_id)
        found = self._notes.about(path, group, lambda: survey_demo(path, group))
        arrays = found["arrays"]
        for key, rows in found["rows"].items():
            self._rows[episode_id, key] = Hdf5Rows(path, f"{group}/{key}", rows)
        self._filters |= {(episode_id, key): own for key, own in found["filters"].items()}
        if found["declared"] not in (None, found["length"]):
            claims = f"num_samples is {found['declared']}, but there are {found['length']} actions"
            self.remark("num_samples", f"{claims}, first in {episode_id!r}. The actions count.")
        if found["unread"]:
            self.remark(
                "unread", f"left out {listing(found['unread'])}, which are no rows of numbers."
            )
        if found["task"]:
            arrays[TASK] = Feature((), TEXT, per_step=False)
            self._tasks[episode_id] = found["task"]
        arrays = self._layouts.setdefault(tuple(arrays.items()), arrays)
        return Episode(episode_id, path, found["length"], arrays, unreadable=found["faults"])

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        observed = [key for key in stored if key.startswith("obs/")]
        if not observed and not chosen:
            fix = "A raw demo file needs its simulator to rebuild observations; or name arrays in `keys`."
            raise mismatch(self.root, "observations", "the group 'obs'", listing(stored), fix)
        named = first_stored(stored, _CUSTOMARY_KEYS)
        named |= {
            camera_feature(key[4:].replace("/", ".")): [key]
            for key in observed
            if stored[key].is_image
        }
        # LIBERO stores the end effector twice: joined, and in parts.
        repeated = ("obs/ee_pos", "obs/ee_ori") if "obs/ee_states" in stored else ()
        own = [key for key in robots_own(stored, observed) if key not in repeated]
        return with_fallbacks(self.root, named | chosen, {STATE: own})

    def check_array(self, episode: Episode, key: str) -> None:
        load_filters(episode.path, key, self._filters.get((episode.id, key), ()))

    def flat(self, episode: Episode, key: str) -> np.ndarray | None:
        # A mapping holds a descriptor, so a suite of many files is read by offset instead.
        rows, feature = self._rows.get((episode.id, key)), episode.arrays[key]
        offset = rows.plain_offset if rows and feature.is_image else None
        if offset is None or is_remote(self.root) or len(self._files) > MOST_OPEN_FILES // 2:
            return None
        if episode.path not in self._mapped:
            self._mapped[episode.path] = np.asarray(np.memmap(episode.path, np.uint8, "r"))
        stored = self._mapped[episode.path][offset : offset + episode.length * feature.size]
        return stored.reshape(episode.length, *feature.shape)

    def seekable(self, episode: Episode, key: str) -> bool:
        return (episode.id, key) in self._rows

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if rows := self._rows.get((episode.id, key)):
            rows.read_into(steps, out)
        elif key == TASK:
            out[:] = self._tasks[episode.id]
        else:
            with open_hdf5(episode.path) as file:
                values = own_item(file, f"{self._locate(episode.id)[1]}/{key}")[()]
            out[...] = values[steps] if episode.arrays[key].per_step else values

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        return self.pins.stamps(sorted({episode.path for episode in episodes}))

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        return self._rows[episode.id, key].spans()

    def close(self) -> None:
        for rows in self._rows.values():
            rows.close()

    @cached
    def _files(self) -> dict[str, Path]:
        """Each file by the prefix of its episodes' ids."""
        if not (paths := list(find_files(self.root, HDF5_SUFFIXES))):
            fix = "Point `root` at the file, or at a folder of them."
            raise mismatch(self.root, "robomimic data", ".hdf5 or .h5 files", "none", fix)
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

    def _locate(self, episode_id: str) -> tuple[Path, str]:
        prefix, slash, demo = episode_id.rpartition("/")
        return self._files[prefix + slash], f"data/{demo}"

    def _contents(self, path: Path) -> dict[str, Any]:
        return self._notes.about(path, "robomimic", lambda: survey_file(path))

    def _splits(self, path: Path) -> dict[str, Split | None]:
        contents = self._contents(path)
        demos, masks = contents["demos"], {k: set(v) for k, v in contents["masks"].items()}
        if others := contents["others"]:
            self.remark(
                "others",
                f"left out {listing(others)} of {path.name}, which are not named demo_<i>.",
            )
        if contents["total"] not in (None, len(demos)):
            self.remark(
                "total", f"{path.name} counts {contents['total']} demos, but holds {len(demos)}."
            )
        if absent := sorted(set().union(*masks.values()).difference(demos)):
            self.remark(
                "masks", f"the masks of {path.name} name demos that it lacks: {listing(absent)}"
            )
        if self._mask is not None:
            check_choice(f"{path}: mask", self._mask, masks)
            demos = [demo for demo in demos if demo in masks[self._mask]]
        # A subset may come with a split of its own, such as `20_percent_train`.
        prefix = f"{self._mask}_" if f"{self._mask}_train" in masks else ""
        stored: dict[str, Split | None] = {
            demo: split
            for name, split in SPLIT_NAMES.items()
            for demo in masks.get(prefix + name, ())
        }
        if len({stored.get(demo) for demo in demos} - {None}) < 2:
            return dict.fromkeys(demos)
        if unassigned := [demo for demo in demos if demo not in stored]:
            message = f"left out {len(unassigned)} demos that no split names: {listing(unassigned)}"
            self.remark(f"split of {path}", f"{path.name}: {message}")
        return {demo: stored[demo] for demo in demos if demo in stored}
