"""What a ManiSkill file and each of its trajectories hold, short of their steps."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import h5py

from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import ACTION, STATE, UNKNOWN_ARRAY, UNKNOWN_CAMERA
from ...storage.hdf5 import contents_of, open_hdf5
from ..groups import episode_group, survey_transitions

_TRAJECTORY = re.compile(r"traj_\d+")
_PART_OF = {STATE: ("obs/agent/", "obs/extra/"), ACTION: ("actions/",)}


def trajectories_of(file: h5py.File) -> list[str]:
    return list(filter(_TRAJECTORY.fullmatch, map(str, file)))


def part_of(key: str) -> str | None:
    """The feature that ManiSkill would flatten a stored key into."""
    return next((name for name, groups in _PART_OF.items() if f"{key}/".startswith(groups)), None)


def survey_file(path: Path) -> dict[str, Any]:
    """Its trajectories, and whether it is a download, which has observations in none of them."""
    with open_hdf5(path) as file:
        if not (names := trajectories_of(file)):
            fix = "Point `root` at ManiSkill's files only."
            raise mismatch(path, "trajectories", "groups traj_<i>", listing(file), fix)
        is_download = False
        for name in names:
            with suppress(DatasetError):  # It is raised again if that episode is chosen.
                if not (is_download := not _has_observations(episode_group(path, file, name))):
                    break
    return {"trajectories": names, "is_download": is_download}


def survey_trajectory(path: Path, name: str) -> dict[str, Any]:
    """The parts come last among its arrays, in the order of writing, as ManiSkill flattens them."""
    with open_hdf5(path) as file:
        group = episode_group(path, file, name)
        found = survey_transitions(path, name, group, ("obs", "env_states"))

        @cache
        def members(parent: str) -> dict[Any, int]:
            return {member: place for place, member in enumerate(group[parent or "."])}  # pyright: ignore

        def places(key: str) -> list[int]:
            parent, _, last = key.rpartition("/")
            return [*places(parent), members(parent).get(last, -1)] if key else []

        arrays = found["arrays"]
        for key in sorted(filter(part_of, arrays), key=places):
            feature = arrays.pop(key)
            # A link called `camera_pose` is no camera here.
            arrays[key] = UNKNOWN_ARRAY if feature == UNKNOWN_CAMERA else feature
    return found


def _has_observations(group: h5py.Group) -> bool:
    link = group.get("obs", getlink=True)
    if isinstance(link, h5py.HardLink) and isinstance(observed := group["obs"], h5py.Group):
        return any(contents_of(observed))
    return link is not None
