"""The fetched bytes of one version of an object, as files that a node's processes share."""

import io
import os
import uuid
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from ...episodes.errors import mismatch
from ...episodes.outages import outage
from ..eviction import Room, lease_name, spelled, touch
from ..leases import Lease, Tenant

BLOCK_BYTES = 2**16
LABEL = "url"
_MOST_AHEAD_BYTES = 2**23
_LOCKS = 1024


class Origin(Protocol):
    """Where an object's bytes come from."""

    @property
    def serves_ranges(self) -> bool: ...

    def chunks(self, start: int, stop: int) -> Iterator[bytes]: ...


class Pieces:
    """Each file is named by its first byte and the one after its last, and appears whole.

    Any of them may be evicted at any time, and is then fetched again.
    """

    def __init__(self, folder: Path, size: int, origin: Origin, room: Room, label: str) -> None:
        self._folder, self.size, self._origin, self._room = folder, size, origin, room
        self._label = label
        self._known: list[tuple[int, int, str]] = []
        self._last_miss = 0, 0

    def read(self, start: int, stop: int) -> bytes:
        parts, stop = [], min(stop, self.size)
        while start < stop:
            parts.append(self._stored(start, stop) or self._missed(start, stop))
            start += len(parts[-1])
        return b"".join(parts)

    def fetch(self, start: int, stop: int) -> Lease | None:
        """Keep these bytes on the disk for as long as the result lives. None if there is no room."""
        self._look()
        if not self._origin.serves_ranges:
            start, stop = 0, self.size
        around = (piece[:2] for piece in self._known if piece[0] <= start and stop <= piece[1])
        start, stop = next(around, (start, stop))
        lease = Lease(self._room.cache, [lease_name(path := self._folder / f"{start}-{stop}")])
        with self._turn(start):
            if (start, stop, str(path)) in self._known:
                touch(path)
            elif not self._keep(start, stop, self._from_disk_or_origin(start, stop)):
                return None
        return lease

    def whole(self) -> tuple[Path, Lease]:
        """One file with all of it."""
        if (lease := self.fetch(0, self.size)) is None:
            expected = f"room for a file of {spelled(self.size)}, beside what is in use"
            found = spelled(self._room.limit or 0)
            raise outage(str(mismatch(self._label, "cache_limit", expected, found, "Raise it.")))
        return self._folder / f"0-{self.size}", lease

    def _from_disk_or_origin(self, start: int, stop: int) -> Iterator[bytes]:
        while start < stop:
            stored = self._stored(start, min(stop, start + _MOST_AHEAD_BYTES))
            gap = start, self._gap_end(start, stop)
            for chunk in [stored] if stored else self._origin.chunks(*gap):
                yield chunk
                start += len(chunk)

    def _stored(self, start: int, stop: int) -> bytes:
        """As much from `start` as one piece has."""
        if (piece := self._holding(start)) is None:
            return b""
        first, end, name = piece
        try:
            with io.FileIO(name) as file:
                file.seek(start - first)
                return file.read(min(stop, end) - start)
        except OSError:
            return b""

    def _missed(self, start: int, stop: int) -> bytes:
        self._look()
        if content := self._stored(start, stop):
            return content
        if not self._origin.serves_ranges and self.fetch(0, self.size):
            return self._stored(start, stop) or b"".join(self._origin.chunks(start, stop))
        first = max([start - start % BLOCK_BYTES, *(e for _, e, _ in self._known if e <= start)])
        # Reading on from the last miss doubles what is taken, as a scan of the file wants.
        then, ahead = self._last_miss
        ahead = min(2 * ahead, _MOST_AHEAD_BYTES) if first == then > 0 else BLOCK_BYTES
        end = min(max(stop + -stop % BLOCK_BYTES, first + ahead), first + 2 * _MOST_AHEAD_BYTES)
        with self._turn(first):
            if content := self._stored(start, stop):
                return content
            end = self._gap_end(start, min(end, self.size))
            self._last_miss = end, ahead
            content = b"".join(self._origin.chunks(first, end))
            if not self._keep(first, end, [content]):
                found = "All of the cache is in use, so what is fetched cannot be kept."
                warnings.warn(f"{found} Raise cache_limit, or lower shuffle_window.", stacklevel=1)
        return content[start - first : stop - first]

    def _holding(self, start: int) -> tuple[int, int, str] | None:
        return next((piece for piece in self._known if piece[0] <= start < piece[1]), None)

    def _gap_end(self, start: int, stop: int) -> int:
        return min([stop, *(first for first, *_ in self._known if first > start)])

    def _look(self) -> None:
        """See what is there now, the largest first. A piece of another size was damaged."""
        known = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError, ValueError):
                    start, stop = map(int, entry.name.split("-"))
                    known += [(start, stop, entry.path)] * (entry.stat().st_size == stop - start)
        self._known = sorted(known, key=lambda piece: piece[0] - piece[1])

    @contextmanager
    def _turn(self, start: int) -> Iterator[None]:
        """Whoever else wants these bytes waits, and then finds them."""
        number = zlib.crc32(f"{self._folder.name} {start}".encode()) % _LOCKS
        folder = self._folder.parent.with_name("locks")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / f"{number}.lock").acquire(poll_interval=0.005):
                self._look()
                yield
        except OSError as error:
            fix = "Free some space, or set `cache_limit` or another `cache_dir`."
            raise outage(f"{folder.parent}: cannot keep fetched data ({error}). {fix}") from error

    def _keep(self, start: int, stop: int, chunks: Iterable[bytes]) -> bool:
        """Whether there was room."""
        tenant = Tenant.of(self._room.cache)
        partial, path = (
            tenant.folder / f"{uuid.uuid4().hex}.partial",
            self._folder / f"{start}-{stop}",
        )
        try:
            with partial.open("wb") as file:
                with self._room.locked():
                    if not self._room.make(stop - start):
                        return False
                    file.truncate(stop - start)  # From now on, it counts in full.
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            with self._room.locked():
                self._folder.mkdir(parents=True, exist_ok=True)
                partial.replace(path)
                if not (label := self._folder.with_name(LABEL)).exists():
                    label.write_bytes(self._label.encode())
        finally:
            partial.unlink(missing_ok=True)
        self._known = [(start, stop, str(path)), *self._known]
        return True
