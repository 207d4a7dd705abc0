"""What a cache holds, and keeping it under a limit that all its processes share."""

import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ..episodes.errors import DatasetError, mismatch
from .leases import is_leased, names_in_use

FETCHED, PARTS, UNFINISHED = "fetched", "parts", "unfinished"

FREE_SOME_SPACE = "Free some space, or point `cache_dir` or ROBOFEED_CACHE at another folder."

_UNITS = {"": 1} | {u: 1000**n for n, u in enumerate("kmgt", 1)}
_UNITS |= {f"{u}i": 1024**n for n, u in enumerate("kmgt", 1)}
_ENTRY = re.compile(r"([0-9a-f]{32})\.(bin|seal|data|notes)(\.[0-9a-f]{32}\.partial)?")
_PIECE = re.compile(r"\d+-\d+")
# Looking through the cache is slow, so each look frees some more than is needed.
_FILLED_AFTER_EVICTION = 0.9
# While all of it is in use, looks take at most this share of the time.
_SHARE_OF_TIME = 0.2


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


def lease_name(piece: Path) -> str:
    """For a file of fetched bytes."""
    return f"{piece.parent.name}_{piece.name}"


class Item(NamedTuple):
    """A file of the cache.

    Attributes:
        kind: `fetched` bytes, a `derived` table, its `parts`, an `index` of facts, or `other` for
            what is ours to count but not to remove.
    """

    path: Path
    kind: str
    size: int
    last_used: float
    is_in_use: bool
    name: str
    """That by which a lease would hold it."""


def survey(cache: Path) -> list[Item]:
    in_use, items = names_in_use(cache), []
    for folder, _, names in os.walk(cache):
        inside = Path(folder).relative_to(cache).parts
        for path in (Path(folder, name) for name in names if not name.endswith(".lock")):
            kind, name, is_held = "other", path.name, True
            if FETCHED in inside and _PIECE.fullmatch(path.name):
                kind, name, is_held = "fetched", lease_name(path), False
            elif PARTS in inside and _PIECE.match(path.name):
                kind, name, is_held = "parts", inside[-1], False
            elif entry := _ENTRY.fullmatch(path.name):
                kind, name = "derived" if entry[2] == "bin" else "index", entry[1]
                is_held = bool(entry[3]) and _is_being_written(path)
            is_held |= not in_use.isdisjoint([name, *inside])
            with suppress(FileNotFoundError):
                status = path.stat()
                last_used = max(status.st_atime, status.st_mtime)
                items.append(Item(path, kind, status.st_size, last_used, is_held, name))
    return items


def touch(path: Path) -> None:
    """Note that it was used, which few mounts do by themselves."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


class Room:
    """A cache's limit. A count of its bytes, kept in a file, says when to evict."""

    def __init__(self, cache: Path, limit: int | None) -> None:
        self.cache, self.limit = cache, limit
        self._has_counted, self._full_until = False, 0.0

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
        if (used := self._count()) + size > self.limit:
            if size > self.limit or (began := time.monotonic()) < self._full_until:
                return False
            if (used := self._cleared_for(size, self.limit)) + size > self.limit:
                self._full_until = began + (time.monotonic() - began) / _SHARE_OF_TIME
        fits = used + size <= self.limit
        self._set_count(used + size * fits)
        return fits

    def require(self, size: int) -> None:
        """Under the lock."""
        self._full_until = 0.0
        if not self.make(size):
            expected = f"room for {spelled(size)} more, beside what is in use"
            raise mismatch(
                self.cache, "cache_limit", expected, spelled(self.limit or 0), "Raise it."
            )

    @contextmanager
    def admit(self, size: int) -> Iterator[None]:
        """Around a write to a file whose size is not known before."""
        with nullcontext() if self.limit is None else self.locked():
            self.require(size)
            yield

    def capacity(self, wanted: float) -> float:
        """The room for fetched bytes. Without a limit, as far as tells whether `wanted` fits the disk."""
        free = shutil.disk_usage(self.cache).free
        if self.limit is None and wanted <= free:
            return free
        items = survey(self.cache)
        taken = sum(item.size for item in items if item.is_in_use and item.kind == "derived")
        return max(0, min(self.limit or math.inf, free + sum(item.size for item in items)) - taken)

    def report_crowding(self) -> None:
        """Tell all that share the cache that bytes which were due found no room."""
        with suppress(OSError):
            (self.cache / "crowded.lock").touch()

    def crowded_at(self) -> int:
        with suppress(OSError):
            return (self.cache / "crowded.lock").stat().st_mtime_ns
        return 0

    def prune(self, keep: int, before: float = float("inf")) -> None:
        """Remove what was last used before a time, the oldest first, until `keep` bytes are left."""
        with self.locked():
            items = [
                i._replace(is_in_use=i.is_in_use or i.last_used >= before)
                for i in survey(self.cache)
            ]
            self._set_count(self._evict(items, keep))

    def _count(self) -> float:
        """At first it is unknown, since runs without a limit do not count what they add."""
        with suppress(OSError, ValueError):
            return int((self.cache / "used").read_text()) if self._has_counted else math.inf
        return math.inf

    def _set_count(self, used: float) -> None:
        (self.cache / "used").write_text(str(int(used)))

    def _cleared_for(self, size: int, limit: int) -> int:
        items, self._has_counted = survey(self.cache), True
        fits = sum(item.size for item in items) + size <= limit
        return self._evict(items, limit if fits else limit * _FILLED_AFTER_EVICTION - size)

    def _evict(self, items: list[Item], keep: float) -> int:
        """The bytes that are left. Indexes go last, since they are small and slow to make."""
        used = sum(item.size for item in items)
        for item in sorted(items, key=lambda item: (item.kind == "index", item.last_used)):
            # A lease may have been taken since the survey.
            if used > keep and not (item.is_in_use or is_leased(self.cache, item.name)):
                with suppress(OSError):
                    item.path.unlink()
                    used -= item.size
                    if item.kind in ("fetched", "parts"):
                        item.path.parent.rmdir()
        return used


def _is_being_written(partial: Path) -> bool:
    entry = partial.name.rsplit(".", 2)[0].replace(".seal", ".bin")
    try:
        with FileLock(partial.parent.parent / f"{entry}.lock").acquire(blocking=False):
            return False
    except Timeout:
        return True
