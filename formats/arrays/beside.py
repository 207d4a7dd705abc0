"""Files that belong to an episode and lie near its own: its JSON, and its videos."""

import glob
import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...episodes.errors import listing, mismatch, suggestion
from ...storage.files import as_spelled, read_json

_FIELD = re.compile(r"\{([^{}]*)\}")
_SERIAL = re.compile(r"\d{8,}")
_WILD = re.compile(r"[][*?]")


class Listings:
    """Lists a folder once, and searches it by how names start or end, as it may hold all episodes."""

    def __init__(self) -> None:
        self._known: dict[Path, list[list[tuple[str, str]]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Listings, ()

    def matches(self, folder: Path, pattern: str) -> list[Path]:
        """What a glob finds, with its suffix in any case. Hidden names are litter."""
        if folder not in self._known:
            own = [(_lower_suffix(p.name), p.name) for p in folder.glob("*") if p.name[0] != "."]
            self._known[folder] = [sorted(own), sorted((text[::-1], name) for text, name in own)]
        forwards, backwards = self._known[folder]
        plain = _WILD.split(pattern := _lower_suffix(pattern))
        near = [
            (names, bisect_left(names, (text,)), bisect_left(names, (text + "\U0010ffff",)))
            for names, text in ((forwards, plain[0]), (backwards, plain[-1][::-1]))
        ]
        names, start, stop = min(near, key=lambda own: own[2] - own[1])
        found = (name for _, name in names[start:stop] if fnmatchcase(_lower_suffix(name), pattern))
        return sorted(folder / name for name in found)


def _lower_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem + dot + suffix.lower() if dot and suffix.isalnum() else name


def find(
    episode: Path, option: str, template: str, fields: Mapping[str, Any], listings: Listings
) -> Path:
    """Where a template leads from an episode's folder. Nothing need be there."""
    folder = episode.parent
    known = {**fields, "stem": episode.stem, "folder": folder.name, "parent": folder.parent.name}

    def value(match: re.Match[str]) -> str:
        if known.get(name := match[1]) is None:
            fix = "Correct it, or `metadata`." + suggestion(name, known)
            raise mismatch(episode, option, f"a value for {match[0]}", listing(known), fix)
        # What a dataset says must not lead to other folders.
        if (text := str(known[name])) == ".." or re.search(r"[/\\\0]", text):
            raise mismatch(episode, option, f"a name for {match[0]}", repr(text), "Use another.")
        return text

    *folders, name = template.split("/")
    for part in folders:
        folder = folder.parent if part == ".." else folder / _FIELD.sub(value, part)
    path = folder / _FIELD.sub(value, name)
    if "*" not in name:
        return as_spelled(path)
    found = listings.matches(folder, _FIELD.sub(lambda match: glob.escape(value(match)), name))
    if len(found) > 1:
        names = listing(each.name for each in found)
        raise mismatch(path, option, "one file", names, "Make the pattern narrower.")
    return found[0] if found else path


def serials_of(videos: Mapping[str, str], fields: Mapping[str, Any]) -> dict[str, str]:
    """For each serial number that leads to a video, its camera."""
    values = ((camera, fields.get(n)) for camera in videos for n in _FIELD.findall(videos[camera]))
    found = [(str(value), str(camera)) for camera, value in values if _SERIAL.fullmatch(str(value))]
    counts = Counter(serial for serial, _ in found)
    return {serial: camera for serial, camera in found if counts[serial] == 1}


def with_roles(key: str, serials: Mapping[str, str]) -> str:
    """DROID names arrays by serial number, which would make them others in each lab."""
    return _SERIAL.sub(lambda match: serials.get(match[0], match[0]), key)


def read_fields(path: Path) -> dict[str, Any]:
    """A JSON object's single values. Of a list of texts, the first."""
    if not isinstance(content := read_json(path), dict):
        found, fix = repr(content)[:80], "Correct the file, or `metadata`."
        raise mismatch(path, "metadata", "a JSON object", found, fix)
    firsts = {name: _first_text(value) for name, value in content.items()}
    return {name: value for name, value in firsts.items() if not isinstance(value, list | dict)}


def instruction_in(text: str) -> str:
    """RoboTwin stores several wordings in one text, as a JSON list."""
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            return first if isinstance(first := _first_text(json.loads(text)), str) else text
    return text


def _first_text(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value and isinstance(value[0], str) else value
