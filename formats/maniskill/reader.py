"""ManiSkill: HDF5 files with a group for each trajectory, and a JSON file beside each."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import ACTION, DONE, REWARD, STATE, TRUNCATED, Feature
from ...episodes.reader import Episode, KeyMap, Split, Traits
from ...episodes.scalars import Columns, of_rows
from ...storage.files import as_spelled, find_files
from ...storage.hdf5 import HDF5_SUFFIXES, open_hdf5
from ..conventions import cameras_by_name, first_stored, with_fallbacks
from ..groups import GroupReader, without_linked_groups
from .layout import part_of, survey_file, survey_trajectory, trajectories_of
from .record import Record, read_record

_SENSOR = re.compile(r"obs/(?:sensor_data|image)/(.+)/(rgb|depth)")
_CUSTOMARY_KEYS = {
    STATE: ("obs", "obs/state"),
    ACTION: ("actions",),
    REWARD: ("rewards",),
    DONE: ("terminated",),
    TRUNCATED: ("truncated",),
}


@dataclass(frozen=True)
class _Traits(Traits):
    """Roots must agree in every trait, and the control mode says what an action means."""

    control_mode: str | None = None


class ManiSkillReader(GroupReader):
    """Reads one file, or every file with observations under a folder."""

    title = "ManiSkill"
    landmarks = (".hdf5", "traj", "env_states", "terminated")

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        for path in islice(find_files(root, HDF5_SUFFIXES), 5):
            with suppress(DatasetError), open_hdf5(path) as file:
                return any(f"{name}/actions" in file for name in trajectories_of(file)[:5])
        return False

    @cached
    def traits(self) -> Traits:  # pyright: ignore[reportIncompatibleMethodOverride]
        rates = {record.fps for record in self._records.values() if not record.damage}
        modes = (record.modes.get("control_mode") for record in self._records.values())
        mode = next(filter(None, modes), None)
        return _Traits(fps=rates.pop() if len(rates) == 1 else None, control_mode=mode)

    def list_episodes(self) -> Mapping[str, Split | None]:
        ids = []
        for prefix, record in self._records.items():
            names = self._contents(path := self._files[prefix])["trajectories"]
            ids += [prefix + name for name in names]
            if absent := sorted(record.episodes.keys() - set(names)):
                self.remark("absent", f"{path.name} lacks {listing(absent)}, which its JSON lists.")
        return dict.fromkeys(ids)

    def describe(self, episode_id: str) -> Episode:
        path, group = self._locate(episode_id)
        record = self._records[episode_id.removesuffix(group)]
        if fault := record.damage or record.faults.get(group):
            raise DatasetError(fault)
        topic = [self.title, "trajectory", group, 6]
        found = self._notes.about(path, topic, lambda: survey_trajectory(path, group))
        if (steps := self._values(episode_id).get("elapsed_steps")) not in (None, found["length"]):
            claims = f"the JSON gives {episode_id!r} {steps} steps, but it has {found['length']}"
            self.remark("steps", f"{claims} actions. Is it the JSON of another file?")
        return self._episode(episode_id, found)

    def episode_values(self, episodes: Sequence[Episode]) -> Columns:
        columns = of_rows([self._values(episode.id) for episode in episodes])
        return {name: own for name, own in columns.items() if name != "elapsed_steps"}

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        first = self._files[next(iter(self._records))]
        if STATE not in chosen and not any(map(_is_observed, stored)):
            fix = (
                "It must be replayed first: python -m mani_skill.trajectory.replay_trajectory "
                f"--traj-path {first.name} --save-traj --obs-mode rgb (or state). "
                f"Or name arrays of 'env_states' as {STATE!r} in `keys`."
            )
            raise mismatch(first, "observations", "arrays under 'obs'", "none", fix)
        stored = without_linked_groups(stored)
        named, cameras = first_stored(stored, _CUSTOMARY_KEYS), {}
        for key in filter(_is_observed, stored):
            sensor = _SENSOR.fullmatch(key)
            if stored[key].is_image:
                cameras[key] = sensor[1] if sensor else key.removeprefix("obs/").replace("/", ".")
            elif sensor and sensor[2] == "depth":
                named[f"observation.depth.{sensor[1]}"] = [key]
        named = {name: own for name, own in named.items() if own[0] not in cameras}
        parts = {
            name: [key for key in stored if part_of(key) == name and stored[key].is_numeric]
            for name in (STATE, ACTION)
        }
        return with_fallbacks(self.root, named | cameras_by_name(cameras) | chosen, parts)

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        beside = [_json_beside(self._files[prefix]) for prefix in self._records]
        return [super().fingerprint(episodes), self.pins.stamps(p for p in beside if p.exists())]

    def _survey_file(self, path: Path) -> dict[str, Any]:
        return survey_file(path)

    def _values(self, episode_id: str) -> Mapping[str, Any]:
        prefix, slash, name = episode_id.rpartition("/")
        return self._records[prefix + slash].episodes.get(name, {})

    @cached
    def _records(self) -> dict[str, Record]:
        """What the JSON says of each file in use, by the prefix of its episodes' ids."""
        files = self._sound_files
        # A replay is saved beside the download that it was made from.
        used = [p for p, path in files.items() if not self._contents(path)["is_download"]]
        if used and (others := [prefix[:-1] for prefix in files if prefix not in used]):
            self.remark("unreplayed", f"left out {listing(others)}, without observations.")
        records = {}
        for prefix in used or files:
            with self.pins.unchanged(path := _json_beside(files[prefix])):
                records[prefix] = read_record(path, self._contents(files[prefix])["trajectories"])
            if not path.exists():
                self.remark("no JSON", f"{path.name} is missing, and with it the episodes' facts.")
        for option in ("control_mode", "obs_mode"):
            modes = {r.modes[option]: p[:-1] for p, r in records.items() if option in r.modes}
            if len(modes) > 1:
                found = ", ".join(f"{mode!r} in {name}" for mode, name in modes.items())
                raise mismatch(self.root, option, "one", found, "Point `root` at one of the files.")
        return records


def _is_observed(key: str) -> bool:
    return key.partition("/")[0] == "obs"


def _json_beside(path: Path) -> Path:
    return as_spelled(path.with_suffix(".json"))
