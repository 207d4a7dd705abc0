"""What arrays are taken for if `keys` does not say."""

import re
from collections.abc import Collection, Mapping

from ...episodes.features import (
    ACTION,
    CAMERA_PREFIX,
    DONE,
    REWARD,
    STATE,
    TASK,
    TEXT,
    TRUNCATED,
    Feature,
)
from ...episodes.naming import Keys
from ...episodes.pictures import NO_COLOUR, as_camera, channels_of
from ...episodes.reader import KeyMap
from ...episodes.selectors import SELECTOR
from ..conventions import cameras_by_name, first_stored

ATTRIBUTES, METADATA, VIDEOS = "attrs/", "metadata/", "videos/"
WORDINGS = re.compile(r"\b(instructions|seen)$")

ENDED = "done and not truncated"
"""The key of a flag that is made from two stored ones."""

FLAT_ENDS = {"terminals", "timeouts"}
"""The flags that part episodes in D4RL's and OGBench's files, a folder of which looks like ours."""

RESETS = {*FLAT_ENDS, "truncated", "truncations"}
"""Not `terminated` or `done`, which some simulators set and clear as a goal is met and lost."""

_EITHER_END = ("done", "dones")
_CUSTOMARY = {
    ACTION: ("action", "actions"),
    STATE: (STATE, "state", "states", "qpos", "observations/qpos", "observations", "obs"),
    REWARD: (REWARD, "reward", "rewards"),
    DONE: (DONE, "terminated", "terminations", "terminals", ENDED, *_EITHER_END),
    TRUNCATED: (TRUNCATED, "truncated", "truncations", "timeouts"),
}
_INSTRUCTIONS = "task language_instruction instruction instructions language_raw language prompt"
TASK_KEYS = tuple(
    place + name
    for name in (*_INSTRUCTIONS.split(), "seen", "current_task")
    for place in ("", METADATA, ATTRIBUTES)
)
_OTHER_STEP = re.compile("next|goal", re.I)
_NO_NAME = re.compile(r"obs(ervations?)?|vision|videos|cameras|(rgb_)?images?|rgb|colou?rs?", re.I)


def by_custom(stored: Mapping[str, Feature]) -> KeyMap:
    numbers = {key: f for key, f in stored.items() if f.is_numeric and f.size}
    texts = {key: f for key, f in stored.items() if f.dtype == TEXT}
    cameras = {key: _short(key) for key, f in stored.items() if _is_camera(key, f)}
    named = first_stored({k: f for k, f in numbers.items() if k not in cameras}, _CUSTOMARY)
    # Under its own key, such an array would count as a camera.
    dotted = {key: key.replace("/", ".") for key in stored if NO_COLOUR.search(key)}
    named |= {
        name.replace(CAMERA_PREFIX, "observation.", 1): [key]
        for key, name in dotted.items()
        if name.startswith(CAMERA_PREFIX)
    }
    return named | cameras_by_name(cameras) | first_stored(texts, {TASK: TASK_KEYS})


def named_in(keys: Keys, name: str) -> list[str]:
    """What the user wrote for a feature, without selectors. The catalog reports mistakes."""
    given = keys.get(name) or []
    texts = given if isinstance(given, list | tuple) else [given]
    matches = ((SELECTOR.fullmatch(text), text) for text in texts if isinstance(text, str))
    return [(match[1] if match else text).strip("/") for match, text in matches]


def sources_of(keys: Keys, stored: Collection[str]) -> KeyMap:
    """The stored keys of the features that need a row for each step."""
    customary = {n: [key for key in own if key in stored][:1] for n, own in _CUSTOMARY.items()}
    return {
        name: [
            key
            for text in named_in(keys, name) or own
            for key in ([text] if text in stored else customary.get(text, []))
        ]
        for name, own in customary.items()
    }


def flags_to_part(sources: KeyMap) -> list[str]:
    """Beside `truncated`, many recorders set `done` at a timeout too. Both keys, if so."""
    both = [*sources[DONE], *sources[TRUNCATED]]
    return both if len(both) == 2 and both[0] in _EITHER_END else []


def _is_camera(key: str, feature: Feature) -> bool:
    if key.startswith(VIDEOS) and feature.is_image:
        return True
    is_colour = as_camera(feature) is not None and channels_of(feature.shape) > 1
    return is_colour and feature.per_step and not (NO_COLOUR.search(key) or _OTHER_STEP.search(key))


def _short(key: str) -> str:
    """`observation/head/rgb` is the camera `head`."""
    words = re.split("[/.]", key)
    return ".".join(word for word in words if not _NO_NAME.fullmatch(word)) or words[-1]
