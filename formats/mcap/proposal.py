"""Which topics are the state, the action and the cameras, as far as their names tell."""

import re
from collections.abc import Iterable, Mapping

from ...episodes.features import ACTION, STATE, TASK
from ...episodes.reader import KeyMap
from ..conventions import cameras_by_name
from .topics import Field

_POSITIONS = (".position", ".positions", ".points.0.positions", ".data")
# For each feature: words of the topic's name, and the fields to take, best first.
_ROLES = {
    ACTION: ("actions?|commands?|cmd|targets?|leader|master|trajectory", (*_POSITIONS, "")),
    STATE: ("states?|joints?|qpos|follower", _POSITIONS),
    TASK: ("task|instruction|prompt", (".data", ".text")),
}
_SAYS_NOTHING = re.compile(r"images?(_\w+)?|compressed|color|rgb|video|h264|cameras?|observation")


def roles_of(fields: Mapping[str, Field]) -> dict[str, str]:
    """By stored key, the feature that it goes into. Cameras are left to `cameras_of`."""
    roles = {}
    for topic in dict.fromkeys(field.topic.strip("/") for field in fields.values()):
        words = re.split("[^a-z]+", topic.lower())
        for role, (pattern, paths) in _ROLES.items():
            own = (fields[topic + path] for path in paths if topic + path in fields)
            fitting = [f for f in own if not f.is_picture and f.is_text == (role == TASK)]
            if fitting and any(re.fullmatch(pattern, word) for word in words):
                if role != TASK or TASK not in roles.values():
                    roles[fitting[0].key] = role
                break
    return roles


def cameras_of(keys: Iterable[str]) -> KeyMap:
    """`camera/wrist/color/image_raw` is `wrist`."""

    def name(key: str) -> str:
        parts = key.split("/")
        return ".".join(part for part in parts if not _SAYS_NOTHING.fullmatch(part)) or parts[0]

    return cameras_by_name({key: name(key) for key in sorted(keys)})


def proposed(roles: Mapping[str, str], cameras: Iterable[str]) -> KeyMap:
    own = {role: sorted(k for k in roles if roles[k] == role) for role in (STATE, ACTION, TASK)}
    return {role: keys for role, keys in own.items() if keys} | cameras_of(cameras)
