"""robomimic, MimicGen, LIBERO and Isaac Lab: HDF5 files with many demos each."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...episodes.errors import DatasetError, check_choice, listing, mismatch
from ...episodes.features import ACTION, DONE, REWARD, STATE, TASK, TEXT, Feature, camera_feature
from ...episodes.reader import Episode, KeyMap, Split, Traits
from ...storage.cache import Cache
from ...storage.files import find_files
from ...storage.hdf5 import HDF5_SUFFIXES, open_hdf5
from ..conventions import first_stored, robots_own, with_fallbacks
from ..groups import GroupReader, without_linked_groups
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


class RobomimicReader(GroupReader):
    """Reads one file, or every file under a folder. `mask` keeps only the demos that it names."""

    title, parent_group = "robomimic", "data/"
    key_prefixes = ("obs/",)
    landmarks = (".hdf5", "data", "demo", "actions", "obs")

    def __init__(
        self,
        root: Path,
        mask: str | None = None,
        cache: Cache | None = None,
        orientation: Orientation = "none",
    ) -> None:
        super().__init__(root, cache)
        self._turn, self._mask = _TURNS[orientation], mask
        self._tasks: dict[str, str] = {}
        self._encoded: set[str] = set()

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

    def hidden_episodes(self) -> Sequence[str]:
        files, listed = self._sound_files.items(), self.list_episodes()
        ids = (prefix + demo for prefix, path in files for demo in self._contents(path)["demos"])
        return [episode_id for episode_id in ids if episode_id not in listed]

    def describe(self, episode_id: str) -> Episode:
        path, group = self._locate(episode_id)
        found = self._notes.about(path, [self.title, group, 6], lambda: survey_demo(path, group))
        if found["declared"] not in (None, found["length"]):
            claims = f"num_samples is {found['declared']}, but there are {found['length']} actions"
            self.remark("num_samples", f"{claims}, first in {episode_id!r}. The actions count.")
        if encoded := found["encoded"]:
            self._encoded.update(encoded)
            fix = "To use them as cameras, store their frames as uint8 (steps, height, width, 3)."
            self.remark("encoded", f"the image files in {listing(encoded)} are not decoded. {fix}")
        if found["task"]:
            found["arrays"][TASK] = Feature((), TEXT, per_step=False)
            self._tasks[episode_id] = found["task"]
        return self._episode(episode_id, found)

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        stored = without_linked_groups(stored)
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
        own = [
            key for key in robots_own(stored, observed) if key not in {*repeated, *self._encoded}
        ]
        return with_fallbacks(self.root, named | chosen, {STATE: own})

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if key == TASK and episode.id in self._tasks:
            out[:] = self._tasks[episode.id]
        else:
            super().read(episode, key, steps, out)

    def _survey_file(self, path: Path) -> dict[str, Any]:
        return survey_file(path)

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
        for name, fault in contents["links"].items():
            if self._mask and name in (self._mask, *(f"{self._mask}_{n}" for n in SPLIT_NAMES)):
                raise DatasetError(fault)
            self.remark(f"mask {name}", f"left out the mask {name!r}. {fault}")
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
            self._remark_lone_mask(path, demos, masks, prefix)
            return dict.fromkeys(demos)
        shared = {
            demo
            for name, split in SPLIT_NAMES.items()
            for demo in masks.get(prefix + name, ())
            if stored[demo] != split
        }
        for side in ("val", "test"):
            if own := [demo for demo in demos if demo in shared and stored[demo] == side]:
                message = (
                    f"the masks put {listing(own)} in several splits. They go to {side!r} only."
                )
                self.remark(f"{side} of {path}", f"{path.name}: {message}")
        if unassigned := [demo for demo in demos if demo not in stored]:
            message = f"left out {len(unassigned)} demos that no split names: {listing(unassigned)}"
            self.remark(f"split of {path}", f"{path.name}: {message}")
        return {demo: stored[demo] for demo in demos if demo in stored}

    def _remark_lone_mask(
        self, path: Path, demos: Sequence[str], masks: Mapping[str, set[str]], prefix: str
    ) -> None:
        """One side alone is no split, so what it would hold out may train."""
        if self._mask and self._mask.rpartition("_")[2] in SPLIT_NAMES:
            return  # That side was asked for.
        for name, split in SPLIT_NAMES.items():
            own = masks.get(prefix + name, set()).intersection(demos)
            if own and (split != "train" or len(own) < len(demos)):
                fix = (
                    f"Set mask={prefix + name!r} to use only its demos."
                    if split == "train"
                    else f"Hold its demos out with `{split}_where`, or add the mask '{prefix}train'."
                )
                found = f"only the mask {prefix + name!r} of {path.name} names a split"
                self.remark("lone mask", f"{found}, so it is ignored and any demo may train. {fix}")
