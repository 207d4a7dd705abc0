"""What a cache holds, and keeping it under a limit that all its processes share."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ..episodes.errors import DatasetError
from .leases import names_in_use

FETCHED, UNFINISHED = "fetched", "unfinished"

_UNITS = {"": 1} | {u: 1000**n for n, u in enumerate("kmgt", 1)}
_UNITS |= {f"{u}i": 1024**n for n, u in enumerate("kmgt", 1)}
_ENTRY = re.compile(r"([0-9a-f]{32})\.(bin|seal|data|notes)(\.[0-9a-f]{32}\.partial)?")
_PIECE = re.compile(r"(\d+)-(\d+)")
# Looking through the cache is slow, so each look frees some more than is needed.
_FILLED_AFTER_EVICTION = 0.9
_RETRY_SECONDS = 1.0


def bytes_in(size: object, option: str = "cache_limit") -> int:
    """From a number, or from text such as `200GB`, `1.5 TiB` or `500m`."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) ?((?:[kmgt]i?)?)b?", str(size).strip().lower())
    if not match:
        raise DatasetError(
            f"{option}: expected bytes, or a size such as '200GB' or '1.5TiB' with a decimal point "
            f"and no mark for thousands, found {size!r}."
        )
    return int(float(match[1]) * _UNITS[match[2]])


def spelled(size: float) -> str:
    unit = next((unit for unit in "tgmk" if size >= _UNITS[unit]), "")
    return f"{size / _UNITS[unit]:.4g} {unit.upper().replace('K', 'k')}B"


def span_name(object_name: str, start: int, stop: int) -> str:
    """The name to lease for some bytes of a fetched object."""
    return f"{object_name}_{start}_{stop}"


class Item(NamedTuple):
    """A file of the cache.

    Attributes:
        kind: `fetched` bytes, a `derived` table, an `index` of facts, or `other` for what is ours
            to count but not to remove.
    """

    path: Path
    kind: str
    size: int
    last_used: float
    is_in_use: bool


def survey(cache: Path) -> list[Item]:
    in_use, items = names_in_use(cache), []
    spans: dict[str, list[tuple[int, int]]] = {}
    for name, start, stop in (name.split("_") for name in in_use if name.count("_") == 2):
        spans.setdefault(name, []).append((int(start), int(stop)))
    for folder, _, names in os.walk(cache):
        inside = Path(folder).relative_to(cache).parts
        for path in (Path(folder, name) for name in names):
            if FETCHED in inside and (piece := _PIECE.fullmatch(path.name)):
                kind, start, stop = "fetched", int(piece[1]), int(piece[2])
                is_held = any(a < stop and start < b for a, b in spans.get(inside[-1], ()))
            elif entry := _ENTRY.fullmatch(path.name):
                kind = "derived" if entry[2] == "bin" else "index"
                is_held = entry[1] in in_use or (bool(entry[3]) and _is_being_written(path))
            else:
                kind, is_held = "other", True
            with suppress(FileNotFoundError):
                status = path.stat()
                used, is_held = (
                    max(status.st_atime, status.st_mtime),
                    is_held or bool(in_use & {*inside}),
                )
                items.append(Item(path, kind, status.st_size, used, is_held))
    return items


def touch(path: Path) -> None:
    """Note that it was used, which few mounts do by themselves."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


class Room:
    """A cache's limit. A count of its bytes, kept in a file, says when to evict."""

    def __init__(self, cache: Path, limit: int | None) -> None:
        self.cache, self.limit = cache, limit
        self._has_counted, self._full_at = False, -_RETRY_SECONDS

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No eviction runs meanwhile."""
        self.cache.mkdir(parents=True, exist_ok=True)
        with FileLock(self.cache / "room.lock").acquire(poll_interval=0.002):
            yield

    def make(self, size: int) -> bool:
        """Under the lock: whether so many more bytes fit, once what is not in use has gone."""
        if self.limit is None:
            return True
        # Runs without a limit do not count what they add.
        used = self._count() if self._has_counted else None
        if used is None or used + size > self.limit:
            if size > self.limit or time.monotonic() - self._full_at < _RETRY_SECONDS:
                return False
            items, self._has_counted = survey(self.cache), True
            if (used := sum(item.size for item in items)) + size > self.limit:
                used = _evict(items, self.limit * _FILLED_AFTER_EVICTION - size)
        if not (fits := used + size <= self.limit):
            self._full_at = time.monotonic()
        (self.cache / "used").write_text(str(used + size * fits))
        return fits

    def prune(self, keep: int, before: float = float("inf")) -> None:
        """Remove what was last used before a time, the oldest first, until `keep` bytes are left."""
        with self.locked():
            items = [
                i._replace(is_in_use=i.is_in_use or i.last_used >= before)
                for i in survey(self.cache)
            ]
            (self.cache / "used").write_text(str(_evict(items, keep)))

    def _count(self) -> int | None:
        with suppress(OSError, ValueError):
            return int((self.cache / "used").read_text())
        return None


def _evict(items: list[Item], keep: float) -> int:
    """The bytes that are left. Indexes go last, since they are small and slow to make."""
    used = sum(item.size for item in items)
    for item in sorted(items, key=lambda item: (item.kind == "index", item.last_used)):
        if used > keep and not item.is_in_use:
            with suppress(OSError):
                item.path.unlink()
                used -= item.size
                if item.kind == "fetched":
                    item.path.parent.rmdir()
    return used


def _is_being_written(partial: Path) -> bool:
    entry = partial.name.rsplit(".", 2)[0].replace(".seal", ".bin")
    try:
        with FileLock(partial.parent.parent / f"{entry}.lock").acquire(blocking=False):
            return False
    except Timeout:
        return True
