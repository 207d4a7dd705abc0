"""A cache entry in parts, which any process may compute, and which outlast a killed run."""

import json
import math
import re
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import IO, Any, NoReturn

import google_crc32c
import numpy as np

from ..episodes.errors import DatasetError
from .cache import Cache, digest
from .eviction import FREE_SOME_SPACE, PARTS
from .files import atomic_write

Blocks = Callable[[], Iterable[np.ndarray]]
Bounds = tuple[int, int]

# Enough to keep many workers busy to the end. It must not follow from their number, so that
# another run finds the same parts.
_USUAL_COUNT = 64
# A block of frames is larger, and so is written without a copy.
_BUFFER_BYTES = 2**17
_HEADER = struct.Struct("<IQI")
_NAME = re.compile(r"(\d+)-(\d+)")


@dataclass(frozen=True, eq=False)
class Parts:
    """Blocks that follow from `facts`, cut at `bounds`, which count rows, episodes or columns.

    Attributes:
        compute: Gives the blocks from one bound up to a later one.
    """

    cache: Cache
    facts: object
    bounds: np.ndarray
    compute: Callable[[int, int], Iterable[np.ndarray]]

    @property
    def folder(self) -> Path:
        self.cache.hold(name := digest(self.facts))
        return self.cache.folder / PARTS / name

    def missing(self) -> list[Bounds]:
        finished = self._finished()
        return [part for part in pairwise(self.bounds.tolist()) if part not in finished]

    @property
    def are_begun(self) -> bool:
        return bool(self._finished())

    def write(self, start: int, stop: int) -> None:
        # An executor may run a task again whose worker was lost just after it had finished.
        if (path := self.folder / f"{start}-{stop}").exists():
            return
        try:
            # Most parts are joined and removed before the system would write them to the disk.
            with atomic_write(path, None, self.cache.room.admit, math.inf, _BUFFER_BYTES) as file:
                _write_blocks(file, self.compute(start, stop))
        except OSError as error:
            # Another run may have joined the parts, and taken their folder away.
            if not isinstance(error, FileNotFoundError):
                raise DatasetError(
                    f"{path}: cannot write this part ({error}). {FREE_SOME_SPACE}"
                ) from error

    def blocks(self) -> Iterator[np.ndarray]:
        """All in order: those of finished parts from their files, and the others computed now."""
        finished, parts = self._finished(), pairwise(self.bounds.tolist())
        for is_finished, run in groupby(parts, finished.__contains__):
            run = list(run)
            if is_finished:
                yield from chain.from_iterable(self._read(*part) for part in run)
            else:
                yield from self.compute(run[0][0], run[-1][1])

    def arriving(self, wait_for: Callable[[Bounds], None]) -> Iterator[np.ndarray]:
        """The same, while others are still writing them."""
        for part in pairwise(self.bounds.tolist()):
            wait_for(part)
            yield from self._read(*part)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _finished(self) -> set[Bounds]:
        with suppress(OSError):
            names = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.iterdir()))
            return {(int(name[1]), int(name[2])) for name in names}
        return set()

    def _read(self, start: int, stop: int) -> Iterator[np.ndarray]:
        given = 0
        with suppress(OSError), (self.folder / f"{start}-{stop}").open("rb") as file:
            for block in _read_blocks(file):
                yield block
                given += 1
            return
        yield from islice(self.compute(start, stop), given, None)  # It is damaged, or gone.


@dataclass(frozen=True)
class Work:
    """Parts, and the cache entry that they become.

    Attributes:
        build: Gives the entry. It asks for the blocks only if the cache lacks it.
        size: About how many bytes that takes.
        announce: Called before the work begins.
    """

    parts: Parts
    build: Callable[[Blocks], Any]
    size: int
    announce: Callable[[], None] | None = None

    def is_built(self) -> bool:
        return is_built(self.build)

    def begin(self) -> None:
        if self.announce and not self.parts.are_begun:
            self.announce()

    def built(self, wait_for: Callable[[Bounds], None] | None = None) -> Any:
        def blocks() -> Iterator[np.ndarray]:
            self.begin()
            return self.parts.arriving(wait_for) if wait_for else self.parts.blocks()

        entry = self.build(blocks)
        # Only now, so that a kill while they are joined loses none.
        self.parts.discard()
        return entry


class _Absent(Exception):
    """Stops the cache from building what was only looked for."""


def is_built(build: Callable[[Callable[[], Any]], Any]) -> bool:
    """Whether `build` gets by without the function that computes its cache entry."""

    def refuse() -> NoReturn:
        raise _Absent

    try:
        build(refuse)
    except _Absent:
        return False
    return True


def part_size(total: int, most: int, least: int = 1) -> int:
    return max(least, min(most, total // _USUAL_COUNT))


def even_bounds(total: int, size: int) -> np.ndarray:
    return np.append(np.arange(0, total, size), total)


def episode_bounds(lengths: np.ndarray, size: int, longest: int | None = None) -> np.ndarray:
    """Rows about `size` apart, at episodes' ends. An episode is cut only after `longest` rows."""
    ends = np.cumsum(lengths)
    wanted = even_bounds(int(ends[-1]), size)[1:]
    rows = ends[episodes := ends.searchsorted(wanted)]
    if longest:
        starts = rows - lengths[episodes]
        rows = np.minimum(rows, starts - (starts - wanted) // longest * longest)
    return np.unique(np.append(0, rows))


def held(blocks: Iterable[np.ndarray], most_bytes: int, folder: Path) -> Iterator[np.ndarray]:
    """Compute the blocks now, for later. Those beyond `most_bytes` wait in a nameless file."""
    kept, blocks = [], iter(blocks)
    for block in blocks:
        if (most_bytes := most_bytes - block.nbytes) < 0:
            file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            _write_blocks(file, chain([block], blocks))
            return chain(kept, _read_and_close(file))
        kept.append(block)
    return iter(kept)


def _read_and_close(file: IO[bytes]) -> Iterator[np.ndarray]:
    with file:
        yield from _read_blocks(file)


def _checksum(kind: bytes, content: Any) -> int:
    return google_crc32c.extend(google_crc32c.value(kind), content)


def _write_blocks(file: IO[bytes], blocks: Iterable[np.ndarray]) -> None:
    for block in blocks:
        kind = json.dumps([block.dtype.str, block.shape]).encode()
        content = block.ravel().view(np.uint8)
        file.write(_HEADER.pack(len(kind), len(content), _checksum(kind, content)))
        file.write(kind)
        file.write(content.data)
    file.write(bytes(_HEADER.size))


def _read_blocks(file: IO[bytes]) -> Iterator[np.ndarray]:
    """Raises OSError at the first block that is cut or damaged."""
    size = file.seek(0, 2)
    file.seek(0)
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        if not any(header) and file.tell() == size:
            return
        kind_bytes, content_bytes, checksum = _HEADER.unpack(header)
        if not kind_bytes or file.tell() + kind_bytes + content_bytes > size:
            break
        kind, content = file.read(kind_bytes), file.read(content_bytes)
        if _checksum(kind, content) != checksum:
            break
        dtype, shape = json.loads(kind)
        yield np.frombuffer(content, dtype).reshape(shape)
    raise OSError("a damaged part")
