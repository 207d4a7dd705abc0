"""What opening a file revealed, kept in the cache so that a later start need not open it."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..episodes.cached import cached
from ..episodes.features import Feature
from ..episodes.pins import Pins
from .cache import Cache, digest

_FEATURE = "\0feature"

Line = tuple[Path, bytes]
"""A note, and the file that it belongs in."""

_collector: ContextVar[list[Line] | None] = ContextVar("collector", default=None)


class Notes:
    """One dataset's notes: a file of lines, which any process may append to without a lock.

    A line that was cut or damaged fails its checksum, and what it held is found again.
    """

    def __init__(self, root: Path, cache: Cache | None = None, pins: Pins | None = None) -> None:
        self._root, self._cache, self.pins = root, cache or Cache(), pins or Pins()
        self._known: dict[bytes, bytes] = {}
        self._read_up_to = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Notes, (self._root, self._cache, self.pins)

    def about(self, path: Path, topic: object, find: Callable[[], Any]) -> Any:
        """What `find` gives, as JSON data that may hold a `Feature`, until the file changes."""
        if (stamp := self.pins.stamp(path)) is None:
            return find()  # It knows best what to say about a file that is not there.
        if (key := digest([stamp, topic]).encode()) not in self._known:
            self._read_on()
        if key not in self._known:
            with self.pins.unchanged(path):
                found = find()
            self._known[key] = json.dumps(found, default=_plain, separators=(",", ":")).encode()
            self._append(b"%b %b" % (key, self._known[key]))
        return _DECODER.decode(self._known[key].decode())

    @cached
    def _path(self) -> Path:
        return self._cache.folder / f"{digest(str(self._root))}.notes"

    def _read_on(self) -> None:
        """Another process may have found it since."""
        with suppress(OSError), self._path.open("rb") as lines:
            place = lines.seek(self._read_up_to)
            for line in lines:
                checksum, _, note = line.rstrip(b"\n").partition(b" ")
                if checksum == b"%x" % zlib.crc32(note):
                    key, _, self._known[key] = note.partition(b" ")
                # The last line may be only half written, so it is read again.
                self._read_up_to, place = place, place + len(line)

    def _append(self, note: bytes) -> None:
        line = self._path, b"\n%x %b" % (zlib.crc32(note), note)
        if (collector := _collector.get()) is None:
            append_lines([line])
        else:
            collector.append(line)


@contextmanager
def collecting_lines() -> Iterator[list[Line]]:
    """New notes go into a list, for one process to append. On NFS, several would overwrite each other."""
    token = _collector.set(lines := [])
    try:
        yield lines
    finally:
        _collector.reset(token)


def append_lines(lines: Iterable[Line]) -> None:
    for path, line in lines:
        # A note only saves time, so a full or read-only cache is no error.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab", buffering=0) as file:
                file.write(line)


def _plain(feature: Feature) -> dict[str, Any]:
    own = [feature.shape, feature.dtype, feature.is_image, feature.per_step]
    return {_FEATURE: own} | ({"has_final": True} if feature.has_final else {})


def _revived(content: dict[str, Any]) -> Any:
    if _FEATURE not in content:
        return content
    shape, *others = content[_FEATURE]
    return Feature(tuple(shape), *others, has_final="has_final" in content)


_DECODER = json.JSONDecoder(object_hook=_revived)
