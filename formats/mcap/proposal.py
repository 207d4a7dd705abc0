"""Which topics are the state, the action and the cameras, as far as their names tell."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice

from ...episodes.features import ACTION, STATE, TASK
from ...episodes.reader import KeyMap
from ..conventions import cameras_by_name
from .topics import Field

_POSITIONS = (".position", ".positions", ".joints.position", ".points.0.positions", ".data")
# For each feature: words of the topic's name, and the fields to take, best first.
_ROLES = {
    ACTION: ("actions?|commands?|cmd|targets?|leader|master|trajectory", (*_POSITIONS, "")),
    STATE: ("states?|joints?|qpos|follower", _POSITIONS),
    TASK: ("task|instruction|prompt", (".data", ".text")),
}
_REPORT = re.compile("status|state|result|feedback", re.I)
_SAYS_NOTHING = re.compile(r"images?(_\w+)?|compressed|color|rgb|video|h264|cameras?|observation")


def roles_in(topic: str) -> list[str]:
    """The features that its name suggests, best first."""
    words = re.split("[^a-z]+", topic.lower())
    return [r for r, (pattern, _) in _ROLES.items() if any(re.fullmatch(pattern, w) for w in words)]


def guessed(fields: Mapping[str, Field]) -> KeyMap:
    """The state, the action and the task. Of the first two, all topics that fit are joined."""
    found: KeyMap = {STATE: [], ACTION: [], TASK: []}
    for topic in sorted({field.topic.strip("/") for field in fields.values()}):
        fitting = (
            (role, field.key)
            for role in roles_in(topic)
            for path in _ROLES[role][1]
            if (field := fields.get(topic + path))
            and not field.is_picture
            and field.is_text == (role == TASK)
        )
        for role, key in islice(fitting, 1):
            found[role].append(key)
    found[TASK] = sorted(found[TASK], key=lambda key: bool(_REPORT.search(key)))[:1]
    return {role: sorted(keys) for role, keys in found.items() if keys}


def cameras_of(keys: Iterable[str]) -> KeyMap:
    """`camera/wrist/color/image_raw` is `wrist`."""

    def name(key: str) -> str:
        parts = key.split("/")
        return ".".join(part for part in parts if not _SAYS_NOTHING.fullmatch(part)) or parts[0]

    return cameras_by_name({key: name(key) for key in sorted(keys)})
