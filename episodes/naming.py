"""From a format's stored keys to our feature names."""

import logging
from collections.abc import Mapping, Sequence

from .errors import DatasetError, listing, mismatch, suggestion
from .features import ACTION, CAMERA_PREFIX, STATE, Feature, camera_feature
from .reader import KeyMap, Reader

log = logging.getLogger(__name__)

Keys = Mapping[str, str | Sequence[str]]
Cameras = Sequence[str | int]


def name_features(
    reader: Reader, stored: Mapping[str, Feature], keys: Keys | None, cameras: Cameras | None
) -> KeyMap:
    """Every feature that the dataset serves, with the chosen cameras in their order."""
    chosen = {
        name: [
            _find_key(reader, stored, key) for key in ([parts] if isinstance(parts, str) else parts)
        ]
        for name, parts in (keys or {}).items()
    }
    for name, parts in chosen.items():
        if not parts:
            raise DatasetError(f"keys: expected at least one stored key for {name!r}, found none.")
    named = reader.name_features(stored, chosen)
    # A camera that the user renamed is not served a second time under its stored name.
    named = {
        name: parts
        for name, parts in named.items()
        if name in chosen or not (name.startswith(CAMERA_PREFIX) and parts in chosen.values())
    }
    served = {parts[0] for parts in named.values() if len(parts) == 1}
    for key in stored:
        if key not in served:
            named.setdefault(_shorten(reader, key).replace("/", "."), [key])
    if cameras is not None:
        return _keep_cameras(reader, named, cameras)
    if absent := [
        n for n, parts in named.items() if n not in chosen and not reader.has_files(parts[0])
    ]:
        log.info("%s: left out cameras that have no files: %s", reader.root, listing(absent))
    return {name: parts for name, parts in named.items() if name not in absent}


def joined_feature(
    where: object, name: str, parts: Mapping[str, Feature], is_chosen: bool
) -> Feature:
    """What a feature looks like once its stored parts are flattened and joined."""
    first = next(iter(parts.values()))
    is_vector = name in (STATE, ACTION)
    found = ", ".join(f"{key!r} ({part})" for key, part in parts.items())
    if name.startswith(CAMERA_PREFIX) and not (len(parts) == 1 and first.is_image):
        raise mismatch(where, repr(name), "one array of RGB frames", found, "Correct `keys`.")
    if len(parts) == 1 and not is_vector:
        return first
    if not all(part.is_numeric for part in parts.values()):
        raise mismatch(where, repr(name), "arrays of numbers", found, "Correct `keys`.")
    if len(parts) == 1 and first.shape and not is_chosen:
        return Feature(first.shape, "float32")
    return Feature((sum(part.size for part in parts.values()),), "float32")


def _shorten(reader: Reader, key: str) -> str:
    for prefix in reader.key_prefixes:
        key = key.removeprefix(prefix)
    return key


def _find_key(reader: Reader, stored: Mapping[str, Feature], key: str) -> str:
    key = key.strip("/")
    if key in stored:
        return key
    matches = [other for other in stored if _shorten(reader, other) == _shorten(reader, key)]
    if len(matches) == 1:
        return matches[0]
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
