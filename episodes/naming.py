"""From a format's stored keys to our feature names."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from .column_order import ColumnOrder
from .errors import DatasetError, listing, mismatch, suggestion
from .features import ACTION, CAMERA_PREFIX, LATENT, STATE, Feature, camera_feature
from .pictures import NO_COLOUR, as_camera, channels_of, picture_size
from .reader import KeyMap, Reader
from .selectors import SELECTOR, Part, selected

log = logging.getLogger(__name__)

Keys = Mapping[str, str | Sequence[str]]
Cameras = Sequence[str | int]

_OTHER_STEP = re.compile("next|goal|extra")


def chosen_parts(
    readers: Sequence[Reader],
    stored: Mapping[str, Feature],
    keys: Keys,
    column_names: Mapping[str, list[str]] | None,
) -> dict[str, list[Part]]:
    """What the user's `keys` stand for."""

    def parts_of(text: object) -> list[Part]:
        if not isinstance(text, str):
            fix = 'In YAML, quote a selector: "qpos[0:7]".'
            raise mismatch("keys", "a stored key", "text", repr(text), fix)
        if _stored_key(reader, stored, text) or not (match := SELECTOR.fullmatch(text)):
            return list(map(Part, _find_keys(reader, stored, text)))
        order = ColumnOrder(readers, stored, column_names)
        return selected(reader.root, text, _find_keys(reader, stored, match[1]), stored, order)

    reader, chosen = readers[0], {}
    for name, given in keys.items():
        if not given:
            raise DatasetError(f"keys: expected at least one stored key for {name!r}, found none.")
        texts = given if isinstance(given, list | tuple) else [given]
        chosen[name] = [part for text in texts for part in parts_of(text)]
    return chosen


def name_features(
    reader: Reader,
    stored: Mapping[str, Feature],
    parts: Mapping[str, list[Part]],
    cameras: Cameras | None,
) -> KeyMap:
    """Every feature that the dataset serves, with the chosen cameras in their order."""
    chosen = {name: [part.key for part in own] for name, own in parts.items()}
    named = reader.name_features(stored, chosen)
    # A camera that the user renamed is not served a second time under its stored name.
    named = {
        name: own
        for name, own in named.items()
        if name in chosen or not (name.startswith(CAMERA_PREFIX) and own in chosen.values())
    }
    in_part = {name for name, own in parts.items() if own[0].columns}
    served = {own[0] for name, own in named.items() if len(own) == 1 and name not in in_part}
    plain: KeyMap = {}
    for key in (key for key in stored if key not in served):
        short = _shorten(reader, key).replace("/", ".")
        plain[key.replace("/", ".") if short in plain else short] = [key]
    named |= {name: own for name, own in plain.items() if name not in named}
    if cameras is not None:
        return _keep_cameras(reader, named, cameras)
    if unused := [
        n for n, own in named.items() if n not in chosen and _is_a_view(n, stored[own[0]])
    ]:
        fix = f"For one view of uint8, set keys={{'{CAMERA_PREFIX}NAME': {named[unused[0]][0]!r}}}."
        message = f"{listing(unused)} look like pictures, but are no cameras. {fix}"
        reader.remark("pictures that are no cameras", message)
    return named


def without_absent_cameras(
    readers: Sequence[Reader], named: KeyMap, chosen: Collection[str]
) -> KeyMap:
    absent = [
        name
        for name, parts in named.items()
        if name not in chosen and not any(reader.has_files(parts[0]) for reader in readers)
    ]
    if absent:
        log.warning("%s: left out cameras that have no files: %s", readers[0].root, listing(absent))
    return {name: parts for name, parts in named.items() if name not in absent}


def joined_feature(
    where: object, name: str, parts: Sequence[Part], stored: Mapping[str, Feature], is_chosen: bool
) -> Feature:
    """What a feature looks like once its stored parts are flattened and joined."""
    (key, columns), *others = parts
    first = replace(stored[key], shape=(len(columns),)) if columns else stored[key]
    found = ", ".join(f"{part.key!r} ({stored[part.key]})" for part in parts)
    if name.startswith(CAMERA_PREFIX):
        if others or not (camera := as_camera(first)):
            fix = "Correct `keys`, or leave it out of `cameras`."
            raise mismatch(where, repr(name), "one array of RGB frames", found, fix)
        return camera
    if not others and name not in (STATE, ACTION):
        return first
    if not all(stored[part.key].is_numeric for part in parts):
        raise mismatch(where, repr(name), "arrays of numbers", found, "Correct `keys`.")
    if not others and first.shape and not is_chosen:
        return Feature(first.shape, "float32")
    return Feature((sum(len(part.places(stored)) for part in parts),), "float32")


def _is_a_view(name: str, stored: Feature) -> bool:
    """Whether a feature that is no camera seems to show the scene at each step."""
    if name.startswith(CAMERA_PREFIX) or name in (STATE, LATENT) or _OTHER_STEP.search(name):
        return False
    if not (stored.per_step and picture_size(stored.shape)):
        return stored.per_step and stored.dtype == "uint8" and _has_several_views(stored.shape)
    if channels_of(stored.shape) == 1:
        return stored.dtype == "uint8" and not NO_COLOUR.search(name)
    return stored.dtype == "uint8" or (channels_of(stored.shape) == 3 and "float" in stored.dtype)


def _has_several_views(shape: tuple[int, ...]) -> bool:
    """Along an axis of their own, or as further channels."""
    one = shape[-3:] if len(shape) > 3 else shape[:2] if shape[2:] in ((6,), (9,)) else ()
    return picture_size(one) is not None


def _shorten(reader: Reader, key: str) -> str:
    for prefix in reader.key_prefixes:
        key = key.removeprefix(prefix)
    return key


def _stored_key(reader: Reader, stored: Mapping[str, Feature], key: str) -> str | None:
    if (key := key.strip("/")) in stored:
        return key
    matches = [other for other in stored if _shorten(reader, other) == _shorten(reader, key)]
    return matches[0] if len(matches) == 1 else None


def _find_keys(reader: Reader, stored: Mapping[str, Feature], key: str) -> list[str]:
    """A stored key, or those that a feature of that name has by default."""
    if found := _stored_key(reader, stored, key):
        return [found]
    with suppress(DatasetError, KeyError):
        return reader.name_features(stored, {})[key]
    key = key.strip("/")
    short_keys = [_shorten(reader, other) for other in stored]
    fix = "Correct `keys`." + suggestion(_shorten(reader, key), short_keys)
    raise mismatch(reader.root, "keys", f"a stored array {key!r}", listing(stored), fix)


def _keep_cameras(reader: Reader, named: KeyMap, cameras: Cameras) -> KeyMap:
    kept = {name: parts for name, parts in named.items() if not name.startswith(CAMERA_PREFIX)}
    available = [name.removeprefix(CAMERA_PREFIX) for name in named if name not in kept]
    for camera in [cameras] if isinstance(cameras, str) else cameras:
        name = camera_feature(camera)
        if name not in named:
            fix = "Correct `cameras`." + suggestion(camera, available)
            raise mismatch(reader.root, "cameras", repr(camera), listing(available), fix)
        if name in kept:
            raise DatasetError(f"cameras: expected each camera once, found {camera!r} twice.")
        kept[name] = named[name]
    return kept
