"""Derived files: built once under a lock, and never seen half written."""

import atexit
import hashlib
import json
import math
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from ..episodes.cached import cached
from ..episodes.errors import DatasetError, mismatch
from ..episodes.outages import outages_raised
from .eviction import FREE_SOME_SPACE, UNFINISHED, Room, bytes_in, touch
from .files import PathLike, atomic_write, on_disk
from .leases import Lease

FORMAT_VERSION = 1
# A mapping is shared by all processes, but holds a descriptor.
_IN_MEMORY_BYTES = 2 * 2**20
_SEALED_BLOCKS, _SEALED_BLOCK_BYTES = 64, 2**20
# A seal covers all of a smaller file, so it also shows what a power cut has lost.
_SYNCED_FROM = _SEALED_BLOCKS * _SEALED_BLOCK_BYTES
_IN_ORDER = json.JSONEncoder(sort_keys=True)

Loaded = TypeVar("Loaded")


def digest(facts: object) -> str:
    """A short name for any JSON data."""
    return hashlib.sha256(_IN_ORDER.encode(facts).encode()).hexdigest()[:32]


def _default_folder() -> Path:
    """The user's cache folder or, where the home folder is read-only, a private temporary one."""
    usual = user_cache_path("robofeed")
    with suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
        if os.access(usual, os.W_OK):
            return usual
    user = os.getuid() if hasattr(os, "getuid") else 0
    spare = Path(tempfile.gettempdir(), f"robofeed-{user}")
    spare.mkdir(mode=0o700, exist_ok=True)
    if spare.lstat().st_uid != user:
        raise mismatch(spare, "cache", "a folder of your own", "another user's", FREE_SOME_SPACE)
    return spare


def _seal(path: Path) -> bytes:
    """A file's size and checksum. Of a large file, only blocks spread through it count."""
    size, checksum = path.stat().st_size, 0
    starts = range(0, size, max(_SEALED_BLOCK_BYTES, size // _SEALED_BLOCKS))
    with path.open("rb", buffering=0) as file:
        for start in (*starts, max(0, size - _SEALED_BLOCK_BYTES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_SEALED_BLOCK_BYTES), checksum)
    return f"{size} {checksum}".encode()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class Cache:
    """A folder of entries, each named by the facts that its content follows from."""

    def __init__(self, folder: PathLike | None = None, limit: int | str | None = None) -> None:
        self._chosen = folder or os.environ.get("ROBOFEED_CACHE")
        self._limit = None if limit is None else bytes_in(limit)
        self._outer: Cache | None = None
        self._leases: dict[str, Lease] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_leases": {}}

    @cached
    def folder(self) -> Path:
        folder = on_disk(self._chosen, "cache_dir") if self._chosen else _default_folder()
        return folder / f"v{FORMAT_VERSION}"

    @cached
    def room(self) -> Room:
        return self._outer.room if self._outer else Room(self.folder, self._limit)

    def hold(self, name: str) -> None:
        """Keep an entry, or all in a folder of this name, from eviction while this object lives."""
        if name not in self._leases:
            self._leases[name] = Lease(self.room.cache, [name])

    def json(self, facts: object, compute: Callable[[], Any]) -> Any:
        """JSON data, computed if it is not stored yet."""

        def write(file: BinaryIO) -> None:
            content = json.dumps(compute()).encode()
            file.write(b"%x %b" % (zlib.crc32(content), content))

        def load(path: Path) -> Any:
            checksum, _, content = path.read_bytes().partition(b" ")
            if checksum != b"%x" % zlib.crc32(content):
                raise ValueError("damaged")
            return json.loads(content)

        return self._entry(f"{digest(facts)}.data", write, load)

    def array(
        self,
        facts: object,
        shape: tuple[int, ...],
        dtype: str,
        blocks: Callable[[], Iterable[np.ndarray]],
    ) -> np.ndarray:
        """An array that is written block by block. It is mapped unless it is small."""
        size = math.prod(shape) * np.dtype(dtype).itemsize

        def write(file: BinaryIO) -> None:
            self.require_space(size)
            for block in blocks():
                file.write(np.ascontiguousarray(block, dtype).data)

        path = self.file([facts, shape, dtype], write, is_read_once=size <= _IN_MEMORY_BYTES)
        if size <= _IN_MEMORY_BYTES:
            return np.fromfile(path, dtype).reshape(shape)
        return np.asarray(np.memmap(path, dtype, "r", shape=shape))

    def file(
        self, facts: object, write: Callable[[BinaryIO], None], is_read_once: bool = False
    ) -> Path:
        """A file in any format. A seal is kept beside it, so that a damaged one is rebuilt.

        It counts as in use from now on, unless the caller takes it into memory.
        """
        name = digest(facts)
        # A small start notices the cost of a lease. Under a limit, the next write may evict it.
        if not is_read_once or self.room.limit is not None:
            self.hold(name)
        seal_path, is_new = self.folder / f"{name}.seal", False

        def write_sealed(file: BinaryIO) -> None:
            nonlocal is_new
            write(file)
            file.flush()
            with atomic_write(seal_path, self._unfinished, synced_from=_SYNCED_FROM) as seal:
                seal.write(_seal(Path(file.name)))
            is_new = True

        def load(path: Path) -> Path:
            if not is_new and _seal(path) != seal_path.read_bytes():
                raise ValueError(f"{path} is damaged")
            touch(path)
            touch(seal_path)
            return path

        return self._entry(f"{name}.bin", write_sealed, load)

    def for_this_run(self) -> "Cache":
        """A cache inside this one, for what cannot be identified. It goes when the process ends."""
        scratch = self._inner(name := f"run-{uuid.uuid4().hex}")
        scratch.hold(name)
        atexit.register(_remove, scratch.folder.parent, os.getpid())
        return scratch

    def for_code(self, identity: object) -> "Cache":
        """A cache inside this one, for all that follows from a user's code."""
        return self._inner(f"code-{digest(identity)}") if identity else self.for_this_run()

    def require_space(self, size: int) -> None:
        with self.room.admit(size):
            free = shutil.disk_usage(self.folder).free
        if size > free:
            raise mismatch(
                self.folder,
                "cache",
                f"{size / 1e9:.1f} GB free",
                f"{free / 1e9:.1f} GB",
                FREE_SOME_SPACE,
            )

    def _inner(self, name: str) -> "Cache":
        (inner := Cache(self.folder / name))._outer = self
        return inner

    @property
    def _unfinished(self) -> Path:
        """Apart from the entries, so that looking through it stays quick however many they are."""
        return self.folder / UNFINISHED

    def _entry(
        self, name: str, write: Callable[[BinaryIO], None], load: Callable[[Path], Loaded]
    ) -> Loaded:
        path = self.folder / name
        absent_or_damaged = (OSError, ValueError, KeyError, TypeError)
        try:
            return load(path)
        except absent_or_damaged:
            pass
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                try:
                    return load(path)  # Another process built it while we waited.
                except absent_or_damaged:
                    pass
                for left_by_a_kill in self._unfinished.glob(f"{name}.*.partial"):
                    left_by_a_kill.unlink(missing_ok=True)
                with (
                    atomic_write(path, self._unfinished, self.room.admit, _SYNCED_FROM) as file,
                    outages_raised(),
                ):
                    write(file)
                return load(path)
        except OSError as error:
            raise DatasetError(
                f"{path}: cannot build this cache file ({error}). {FREE_SOME_SPACE}"
            ) from error
