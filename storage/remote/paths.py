"""Objects and their folders, with the methods of `pathlib` that read."""

import errno
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import total_ordering
from pathlib import Path, PurePath, PurePosixPath
from stat import S_IFDIR, S_IFREG
from typing import Any, cast

from ...episodes.errors import mismatch
from ...episodes.pins import SelfPinned, Stamp
from ..cache import Cache
from ..eviction import Room
from ..files import existing
from .bucket import Bucket
from .pieces import Pieces
from .secrets import is_url, refuse_secrets_in


def located(
    root: str | Path,
    option: str,
    options: Mapping[str, Any] | None = None,
    cache: Cache | None = None,
) -> Path:
    """What a user's path or URL points at, which must be there. Readers take either for a `Path`."""
    text = os.path.expandvars(root) if isinstance(root, str) else None
    if text is None or not is_url(text):
        return existing(root, option)
    if text.lower().startswith("file://"):
        return existing(text[len("file://") :], option)
    refuse_secrets_in(text, option)
    bucket = Bucket(text, options or {}, cache or Cache())
    return existing(cast(Path, RemotePath(bucket, bucket.root)), option)


def is_remote(path: object) -> bool:
    return isinstance(path, RemotePath)


@contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    """A file on a disk. An object is fetched whole, and may be evicted afterwards."""
    if not (isinstance(path, RemotePath) and path.is_file()):
        yield path
        return
    file, lease = path.pieces.whole()
    try:
        yield file
    finally:
        lease.release()


@total_ordering
class RemotePath(SelfPinned):
    """`open` fetches just what is read. A library that takes it for a file's name gets a whole copy."""

    def __init__(self, bucket: Bucket, name: str) -> None:
        self.bucket, self._name = bucket, name

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self.bucket, self._name)

    def __str__(self) -> str:
        return self.bucket.origin + self._name + self.bucket.within

    as_posix = __repr__ = __str__

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __lt__(self, other: "RemotePath") -> bool:
        return self.parts < other.parts

    def __truediv__(self, relative: str | PurePath) -> "RemotePath":
        return self.joinpath(relative)

    def __fspath__(self) -> str:
        if self.is_dir():
            fix = "Let the reader use the path's own `glob` and `open`."
            raise mismatch(self, "path", "a file to copy to the disk", "a folder in a store", fix)
        file, self.bucket.kept[self._name] = self.pieces.whole()
        return str(file)

    @property
    def parts(self) -> tuple[str, ...]:
        names = f"{self.bucket.within.lstrip(':')}/{self._name}".split("/")
        return self.bucket.origin, *filter(None, names)

    @property
    def name(self) -> str:
        return self._name.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.bucket, self._name.rpartition("/")[0])

    def joinpath(self, *parts: str | PurePath) -> "RemotePath":
        texts = (part if isinstance(part, str) else part.as_posix() for part in parts)
        names = [name for text in texts for name in text.split("/") if name not in ("", ".")]
        return RemotePath(self.bucket, "/".join([self._name] * bool(self._name) + names))

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.stem + suffix)

    def resolve(self) -> "RemotePath":
        return self

    def is_relative_to(self, other: Any) -> bool:
        return self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: Any) -> PurePosixPath:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not under {other}")
        return PurePosixPath(*self.parts[len(other.parts) :])

    def is_file(self) -> bool:
        return self.bucket.version(self._name) is not None

    def is_dir(self) -> bool:
        return self.bucket.is_folder(self._name)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> os.stat_result:
        mode, size = (S_IFDIR, 0) if self.is_dir() else (S_IFREG, self._version.size)
        return os.stat_result((mode | 0o444, 0, 0, 1, 0, 0, size, 0, 0, 0))

    def stamp(self) -> Stamp | None:
        version = self.bucket.version(self._name)
        return version and (f"{self} {version.tag}", version.size, 0, 0, 0)

    def iterdir(self) -> Iterator["RemotePath"]:
        return map(self.joinpath, self.bucket.names_in(self._name))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        first, _, rest = pattern.partition("/")
        if first == "**":
            yield from self.glob(rest) if rest else [self]
            for folder in (path for path in self.iterdir() if path.is_dir()):
                yield from folder.glob(pattern)
            return
        for path in (path for path in self.iterdir() if fnmatchcase(path.name, first)):
            yield from path.glob(rest) if rest else [path]

    def rglob(self, pattern: str) -> Iterator["RemotePath"]:
        return self.glob(f"**/{pattern}")

    def open(self, mode: str = "r", buffering: int = -1, **how: Any) -> Any:
        if set(mode) - set("rbt"):
            raise PermissionError(errno.EROFS, "A dataset is never written to", str(self))
        raw = _File(self.pieces, str(self))
        if "b" in mode and not buffering:
            return raw
        return (
            io.BufferedReader(raw)
            if "b" in mode
            else io.TextIOWrapper(io.BufferedReader(raw), **how)
        )

    def read_bytes(self) -> bytes:
        return self.pieces.read(0, self.pieces.size)

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    @property
    def room(self) -> Room:
        return self.bucket.cache.room

    @property
    def pieces(self) -> Pieces:
        return self.bucket.pieces(self._name, self._version)

    @property
    def _version(self) -> Any:
        if (version := self.bucket.version(self._name)) is None:
            code = errno.EISDIR if self.is_dir() else errno.ENOENT
            raise OSError(code, os.strerror(code), str(self))
        return version


class _File(io.RawIOBase):
    """It holds no descriptor."""

    def __init__(self, pieces: Pieces, url: str) -> None:
        self._pieces, self._url, self._position = pieces, url, 0

    def __repr__(self) -> str:
        return self._url  # h5py names the file so.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := int(offset) + (0, self._position, self._pieces.size)[whence]) < 0:
            raise OSError(errno.EINVAL, "A place before the start", self._url)
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._pieces.size if size is None or size < 0 else self._position + int(size)
        content = self._pieces.read(self._position, stop)
        self._position += len(content)
        return content

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)
