"""robomimic, MimicGen, LIBERO and Isaac Lab: HDF5 files with many demos each."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, cast

import h5py
import numpy as np

from ..episodes.errors import DatasetError, check_choice, listing, mismatch
from ..episodes.features import ACTION, DONE, REWARD, STATE, TASK, TEXT, Feature, camera_feature
from ..episodes.reader import Episode, KeyMap, Reader, Split, Traits
from ..storage.files import find_files, stamps
from ..storage.hdf5 import (
    HDF5_SUFFIXES,
    MOST_OPEN_FILES,
    Hdf5Rows,
    datasets_under,
    open_hdf5,
    plain_offset,
    unwritten,
)
from .conventions import first_stored, robots_own, with_fallbacks
from .stored_splits import SPLIT_NAMES

log = logging.getLogger(__name__)

_CUSTOMARY_KEYS = {
    STATE: ("obs/state", "obs/proprio"),
    ACTION: ("actions",),
    REWARD: ("rewards",),
    DONE: ("dones",),
}
_DEMO = re.compile(r"demo_?\d+")
_SEEKS_FROM_BYTES = 4096


class RobomimicReader(Reader):
    """Reads one file, or every file under a folder. `mask` keeps only the demos that it names."""

    key_prefixes = ("obs/",)

    def __init__(self, root: Path, mask: str | None = None) -> None:
        super().__init__(root)
        self._mask = mask
        self._layouts: dict[tuple[object, ...], dict[str, Feature]] = {}
        self._offsets: dict[tuple[str, str], int | None] = {}
        self._mapped: dict[Path, np.ndarray] = {}
        self._tasks: dict[str, str] = {}
        self._rows: dict[tuple[str, str], Hdf5Rows] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped": {}}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        for path in islice(find_files(root, HDF5_SUFFIXES), 5):
            with suppress(DatasetError), open_hdf5(path) as file:
                return bool(_demos(file))
        return False

    @property
    def traits(self) -> Traits:
        with open_hdf5(next(iter(self._files.values()))) as file:
            options = _json_attribute(file["data"], "env_args").get("env_kwargs")
        rate = options.get("control_freq") if isinstance(options, dict) else None
        return Traits(fps=float(rate) if isinstance(rate, int | float) else None)

    def list_episodes(self) -> Mapping[str, Split | None]:
        listed = {}
        for prefix, path in self._files.items():
            with open_hdf5(path) as file:
                if not (demos := _demos(file)):
                    fix = "Point `root` at robomimic files only."
                    raise mismatch(path, "demos", "groups data/demo_<i>", listing(file), fix)
                listed |= {
                    prefix + demo: split for demo, split in self._splits(path, file, demos).items()
                }
        return listed

    def describe(self, episode_id: str) -> Episode:
        path, group_key = self._locate(episode_id)
        with open_hdf5(path) as file:
            group = cast(h5py.Group, file[group_key])
            datasets = {
                k: d for k, d in datasets_under(group).items() if d.shape and d.dtype.kind in "fiub"
            }
            length = (
                len(datasets["actions"])
                if "actions" in datasets
                else int(group.attrs.get("num_samples", 0))
            )
            arrays, faults = {}, {}
            for key, dataset in datasets.items():
                rows, *shape = dataset.shape
                is_image = len(shape) == 3 and shape[2] == 3 and dataset.dtype == np.uint8
                per_step = not key.startswith("initial_state")
                arrays[key] = Feature(tuple(shape), dataset.dtype.name, is_image, per_step)
                if key == "actions" and (fault := unwritten(path, f"{group_key}/{key}", dataset)):
                    faults[key] = str(fault)
                if is_image and per_step:
                    self._offsets[episode_id, key] = plain_offset(dataset)
                if rows != (length if per_step else 1):
                    what, fix = f"'{group_key}/{key}'", "Do without this array."
                    faults[key] = str(
                        mismatch(path, what, f"{length} rows, one per action", rows, fix)
                    )
            task = _json_attribute(group, "ep_meta").get("lang")
            task = task or _json_attribute(file["data"], "problem_info").get("language_instruction")
        if task:
            arrays[TASK] = Feature((), TEXT, per_step=False)
            self._tasks[episode_id] = "".join(task).strip('"')
        return Episode(
            episode_id,
            path,
            length,
            self._layouts.setdefault(tuple(arrays.items()), arrays),
            unreadable=faults,
        )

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

    def flat(self, episode: Episode, key: str) -> np.ndarray | None:
        # A mapping holds a descriptor, so a suite of many files is read by offset instead.
        offset, feature = self._offsets.get((episode.id, key)), episode.arrays[key]
        if offset is None or len(self._files) > MOST_OPEN_FILES // 2:
            return None
        if episode.path not in self._mapped:
            self._mapped[episode.path] = np.asarray(np.memmap(episode.path, np.uint8, "r"))
        stored = self._mapped[episode.path][offset : offset + episode.length * feature.size]
        return stored.reshape(episode.length, *feature.shape)

    def seekable(self, episode: Episode, key: str) -> bool:
        feature = episode.arrays[key]
        return feature.per_step and (feature.is_image or feature.step_bytes >= _SEEKS_FROM_BYTES)

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if rows := self._rows.get((episode.id, key)):
            rows.read_into(steps, out)
        elif key == TASK:
            out[:] = self._tasks[episode.id]
        elif self.seekable(episode, key):
            self._rows[episode.id, key] = Hdf5Rows(
                episode.path, f"{self._locate(episode.id)[1]}/{key}"
            )
            self.read(episode, key, steps, out)
        else:
            with open_hdf5(episode.path) as file:
                values = cast(h5py.Dataset, file[f"{self._locate(episode.id)[1]}/{key}"])[()]
            out[...] = values[steps] if episode.arrays[key].per_step else values

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        return stamps(sorted({episode.path for episode in episodes}))

    def close(self) -> None:
        self._rows.clear()

    @cached_property
    def _files(self) -> dict[str, Path]:
        """Each file by the prefix of its episodes' ids."""
        if not (paths := list(find_files(self.root, HDF5_SUFFIXES))):
            fix = "Point `root` at the file, or at a folder of them."
            raise mismatch(self.root, "robomimic data", ".hdf5 or .h5 files", "none", fix)
        return {
            f"{p.relative_to(self.root).as_posix()}/" if self.root.is_dir() else "": p
            for p in paths
        }

    def _locate(self, episode_id: str) -> tuple[Path, str]:
        prefix, slash, demo = episode_id.rpartition("/")
        return self._files[prefix + slash], f"data/{demo}"

    def _splits(self, path: Path, file: h5py.File, demos: list[str]) -> dict[str, Split | None]:
        group = file.get("mask")
        masks = {
            name: {item.decode() if isinstance(item, bytes) else str(item) for item in dataset[()]}
            for name, dataset in (
                datasets_under(group) if isinstance(group, h5py.Group) else {}
            ).items()
        }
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
            log.warning(
                "%s: left out %d demos that no split names: %s",
                path,
                len(unassigned),
                listing(unassigned),
            )
        return {demo: stored[demo] for demo in demos if demo in stored}


def _demos(file: h5py.File) -> list[str]:
    data = file.get("data")
    return (
        [str(name) for name in data if _DEMO.fullmatch(str(name))]
        if isinstance(data, h5py.Group)
        else []
    )


def _json_attribute(item: Any, name: str) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        if isinstance(content := json.loads(item.attrs.get(name)), dict):
            return content
    return {}
