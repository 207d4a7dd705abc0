"""The JSON file beside a trajectory file."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...episodes.errors import DatasetError, mismatch
from ...storage.files import read_json


class Record(NamedTuple):
    """Each episode's plain values by its group's name, and how the environment was set up.

    Attributes:
        faults: By group, an error about entries that contradict each other.
        damage: An error about the whole file, if it cannot be read.
    """

    episodes: dict[str, dict[str, Any]]
    modes: dict[str, str]
    fps: float | None = None
    faults: Mapping[str, str] = {}
    damage: str | None = None


def read_record(path: Path, stored: Collection[str]) -> Record:
    """`stored` names the groups that the trajectory file has."""
    try:
        return _parsed(path, stored) if path.exists() else Record({}, {})
    except DatasetError as error:
        return Record({}, {}, damage=f"{error} The episodes are also read if it is removed.")


def _parsed(path: Path, stored: Collection[str]) -> Record:
    content = read_json(path)
    try:
        environment = content["env_info"] or {}  # It is null for an unregistered environment.
        options = environment.get("env_kwargs") or {}
        shared = {"env_id": environment.get("env_id")}
        episodes, faults = {}, {}
        for entry in content["episodes"]:
            name = f"traj_{entry['episode_id']}"
            own = shared | {key: v for key, v in entry.items() if not isinstance(v, dict | list)}
            if (first := episodes.setdefault(name, own)) != own:
                differing = [key for key in first | own if first.get(key) != own.get(key)]
                found = " and ".join(
                    str({k: one.get(k) for k in differing}) for one in (first, own)
                )
                fix = "Remove the wrong entry, or exclude that episode."
                faults[name] = str(mismatch(path, repr(name), "one entry", found, fix))
        used = {name: mode for name, own in episodes.items() if (mode := own.get("control_mode"))}
        for usual, _ in Counter(used[name] for name in stored if name in used).most_common(1):
            # An environment's default mode is not among its options.
            options = options | {"control_mode": options.get("control_mode") or usual}
            for name in (name for name in used if used[name] != usual):
                expected, found = f"{usual!r}, as in most episodes", repr(used[name])
                faults[name] = str(
                    mismatch(path, f"control mode of {name!r}", expected, found, "Exclude it.")
                )
        modes = {n: str(options[n]) for n in ("control_mode", "obs_mode") if options.get(n)}
        rate = (options.get("sim_config") or {}).get("control_freq")
        return Record(episodes, modes, float(rate) if rate else None, faults)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        expected, fix = "'env_info', and 'episodes' with an 'episode_id' each", "Copy it again."
        raise mismatch(path, "ManiSkill's JSON", expected, repr(error), fix) from error
