"""Which of a recording's fields are read, and what it offers to someone who has yet to choose."""

from pathlib import Path

from ...episodes.errors import DatasetError, listing, mismatch, suggestion
from ...episodes.features import ACTION, CAMERA_PREFIX, STATE, camera_feature
from ...episodes.reader import KeyMap
from ...episodes.selectors import SELECTOR
from ...episodes.wishes import Overview, Wishes
from .proposal import cameras_of, guessed
from .recording import Survey
from .topics import Field

_SEE = "`robofeed inspect` lists the topics and their fields."


def fields_in_use(where: Path, survey: Survey, wishes: Wishes) -> dict[str, Field]:
    """Those that `keys` names, and the proposed ones of the features that it does not name."""
    usual = _proposed(survey)
    given = {n: own if isinstance(own, list | tuple) else [own] for n, own in wishes.keys.items()}
    renamed = {text.strip("/") for own in given.values() for text in own if isinstance(text, str)}
    named = {
        name: own
        for name, own in usual.items()
        if not (name.startswith(CAMERA_PREFIX) and own[0] in renamed)
    } | given
    if (cameras := wishes.cameras) is not None:
        chosen = set(map(camera_feature, [cameras] if isinstance(cameras, str) else cameras))
        named = {
            n: own for n, own in named.items() if n in chosen or not n.startswith(CAMERA_PREFIX)
        }
    keys: KeyMap = {name: [] for name in named}
    selectors: dict[str, list[tuple[str, ...]]] = {}
    for name, text in ((n, t) for n, own in named.items() for t in own if isinstance(t, str)):
        for key in _keys_of(where, survey, usual, text):
            keys[name].append(key)
            selectors.setdefault(key, []).append(_terms_of(text))
    # A teleoperator's joints look like a state, and would let the state give the action away.
    state, action = (set(keys.get(name, ())) for name in (STATE, ACTION))
    if STATE not in given and state & action and state - action:
        found, fix = listing(sorted(state & action)), f"Name {STATE!r} in `keys` too."
        raise mismatch(where, "topics that look like the state", "no action among them", found, fix)
    fields = {key: _narrowed(survey.fields[key], own) for key, own in selectors.items()}
    if all(field.is_text for field in fields.values()):
        fix = f"Name them in `keys`. {_SEE}"
        raise mismatch(where, "topics", "a state, action or camera", listing(survey.topics), fix)
    return fields


def listed_columns(wishes: Wishes) -> list[tuple[str, ...]]:
    """What each selector in `keys` lists."""
    given = (own if isinstance(own, list | tuple) else [own] for own in wishes.keys.values())
    return [_terms_of(text) for own in given for text in own if isinstance(text, str)]


def overview_of(survey: Survey) -> Overview:
    keys, rows = _proposed(survey), []
    for name, topic in survey.topics.items():
        own = [field for field in survey.fields.values() if field.topic == name]
        # A pose stands for its position and each of its numbers too.
        wholes = tuple(f"{field.path}." for field in own if field.names)
        shown = (f for f in own if not f.path.startswith(wholes))
        fields = ", ".join(f"{field.path} {field.feature}".strip() for field in shown)
        rows.append(
            {
                "topic": name,
                "type": topic.type,
                "messages": topic.messages,
                "Hz": round(1 / topic.mean_gap, 1) if topic.mean_gap else None,
                "longest gap, s": round(topic.longest_gap, 3),
                "fields": f"not readable: {topic.fault}" if topic.fault else fields,
            }
        )
    fields = {name: [survey.fields[key] for key in own] for name, own in keys.items()}
    spelled = {name: [field.topic + field.path for field in own] for name, own in fields.items()}
    options: dict[str, object] = {
        "keys": {n: k[0] if len(k) == 1 else k for n, k in spelled.items()}
    }
    topics = (field.topic for own in fields.values() for field in own if not field.is_text)
    if slowest := max((survey.topics[topic].mean_gap for topic in topics), default=0):
        options["fps"] = max(1, round(1 / slowest))
    return Overview("Topics", rows, options)


def _proposed(survey: Survey) -> KeyMap:
    cameras = (key for key, field in survey.fields.items() if field.feature.is_image)
    return guessed(survey.fields) | cameras_of(cameras)


def _keys_of(where: Path, survey: Survey, usual: KeyMap, text: str) -> list[str]:
    match = None if text.strip("/") in survey.fields else SELECTOR.fullmatch(text)
    name = match[1] if match else text
    if name.strip("/") in survey.fields:
        return [name.strip("/")]
    if name in usual:
        return usual[name]
    raise _absent(where, survey, name)


def _narrowed(field: Field, selectors: list[tuple[str, ...]]) -> Field:
    """Without other nodes' joints, if all that is taken from it is taken by name."""
    wanted = set().union(*selectors)
    if field.holds != "joints" or not (all(selectors) and wanted <= set(field.names)):
        return field
    lanes = [lane for lane in field.lanes if wanted.intersection(lane.names)]
    return field._replace(shape=[sum(len(lane.names) for lane in lanes)], lanes=lanes)


def _terms_of(text: str) -> tuple[str, ...]:
    match = SELECTOR.fullmatch(text)
    return tuple(dict.fromkeys(map(str.strip, match[2].split(",")))) if match else ()


def _absent(where: Path, survey: Survey, name: str) -> DatasetError:
    spelled = {field.topic + field.path: field.topic for field in survey.fields.values()}
    for topic, summary in survey.topics.items():
        if f"{name.strip('/')}.".startswith(f"{topic.strip('/')}."):
            if summary.fault:
                expected, fix = "ROS or protobuf messages that decode", "Leave it out of `keys`."
                return mismatch(where, repr(topic), expected, summary.fault, fix)
            own = [key for key in spelled if spelled[key] == topic]
            fix = f"Correct `keys`.{suggestion(name, own)}"
            return mismatch(where, "keys", f"the field {name!r}", listing(own), fix)
    fix = f"Correct `keys`, or exclude the episode.{suggestion(name, spelled)} {_SEE}"
    return mismatch(where, "keys", f"the topic of {name!r}", listing(survey.topics), fix)
