"""What is taken for the state, the action, a camera or the length where a format does not say."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ..episodes.errors import listing
from ..episodes.features import CAMERA_PREFIX, STATE, Feature, camera_feature
from ..episodes.reader import KeyMap, Reader

log = logging.getLogger(__name__)

_OWN = re.compile(
    r"robot\d*|gripper|joints?|eef|ee|effector|tcp|hand|proprio|q(pos|vel)|states?|cartesian"
)
_NOT_OWN = {"action", "actions", "object", "demo", "target", "goal", "commanded"}
_NEXT = re.compile(r"(^|[/_])next[/_]")


def usual_rows(shapes: Iterable[Sequence[int]]) -> int:
    """The number of rows that most arrays have."""
    counts = Counter(shape[0] for shape in shapes if shape and math.prod(shape))
    return max(counts, key=lambda rows: (rows > 1, counts[rows]), default=0)


def robots_own(stored: Mapping[str, Feature], keys: Iterable[str]) -> list[str]:
    """Those of `keys` that are low-dimensional and, by their name, describe the robot itself."""

    def is_own(key: str) -> bool:
        words, feature = key.rpartition("/")[2].lower().split("_"), stored[key]
        is_vector = feature.is_numeric and feature.per_step and len(feature.shape) <= 1
        return is_vector and any(map(_OWN.fullmatch, words)) and not _NOT_OWN.intersection(words)

    return sorted(filter(is_own, keys))


def first_stored(stored: Mapping[str, Feature], customary: Mapping[str, Iterable[str]]) -> KeyMap:
    """For each name, the first of its customary keys that is there."""
    found = {name: [key for key in keys if key in stored][:1] for name, keys in customary.items()}
    return {name: keys for name, keys in found.items() if keys}


def cameras_by_name(names: Mapping[str, str]) -> KeyMap:
    """From each stored key's short name. Of keys that share one, all but the last use their whole."""
    keys = sorted(names, key=lambda key: key == camera_feature(names[key]))
    owners = {names[key]: key for key in keys}
    return {
        camera_feature(name if owners[name] == key else key.replace("/", ".")): [key]
        for key, name in names.items()
    }


def with_fallbacks(where: object, named: KeyMap, fallbacks: KeyMap) -> KeyMap:
    """Add joined keys for the names that have none yet, and log that choice."""
    for name, keys in fallbacks.items():
        if keys and name not in named:
            chosen = listing(keys) + (", joined" if len(keys) > 1 else "")
            log.info("%s: %r is %s. `keys` overrides that.", where, name, chosen)
            named = named | {name: keys}
    return named


def remark_on_links(
    reader: Reader, episode_id: str, links: Sequence[str], faults: Mapping[str, str]
) -> None:
    """One that is not followed may hide a camera."""
    if links:
        message = f"cannot read {listing(links)}, first in {episode_id!r}."
        reader.remark(f"links {links}", f"{message} {faults[links[0]]}")


def remark_on_unused(reader: Reader, keys: KeyMap, name: str, likely: Sequence[str]) -> None:
    """Where stored keys look like a feature that the data seems to lack."""
    if likely and name not in keys:
        reader.remark(
            f"unused {name}", f"there is no {name!r}. `keys` can make it of {listing(likely)}."
        )


def remark_on_the_future(reader: Reader, keys: KeyMap) -> None:
    """Converters for reinforcement learning store each step's successor beside it."""
    by_default = keys.keys() - reader.wishes.keys.keys()
    observed = (
        n
        for n in by_default
        if n == STATE or (n.startswith(CAMERA_PREFIX) and reader.wishes.cameras is None)
    )
    if later := sorted(key for name in observed for key in keys[name] if _NEXT.search(key)):
        fix = "If they are the next step's, choose others in `cameras` or `keys`."
        reader.remark("next", f"the observations include {listing(later)}. {fix}")


def remark_on_tasks(reader: Reader, usual: Sequence[str], by_episode: Mapping[str, str]) -> None:
    """`default_task` would otherwise replace an instruction that is stored under another key."""
    if usual and (odd := {i: key for i, key in by_episode.items() if key not in usual}):
        keys, fix = listing(dict.fromkeys(odd.values())), "Store it under one name."
        found = f"the task is read from {usual[0]!r}, but {listing(odd)} have theirs in {keys}"
        reader.remark("tasks", f"{found}. {fix}")
