"""Members of .npz archives, mapped where they are stored plain and unpacked once where not."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ..episodes.errors import DatasetError, mismatch
from ..episodes.locks import process_lock
from ..episodes.pins import Pins
from ..episodes.progress import with_progress
from .cache import Cache
from .files import for_library, read_spans, unreadable
from .remote import is_remote
from .rows import mapped

_BLOCK_BYTES = 2**23
_MOST_PLACEHOLDER_BYTES = 200
_WHOLE = "a whole .npz archive"
_LOCAL_HEADER = struct.Struct("<26xHH")


class Member(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran: bool
    header_bytes: int
    info: zipfile.ZipInfo

    @property
    def is_placeholder(self) -> bool:
        """One pickled object that is too small to hold steps, such as None."""
        is_small = self.info.file_size - self.header_bytes < _MOST_PLACEHOLDER_BYTES
        return self.dtype.hasobject and not self.shape and is_small


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def parsing_header() -> AbstractContextManager[object]:
    """NumPy does so with `ast`, which can fail on two threads at once before Python 3.11.8."""
    return process_lock("ast")


@contextmanager
def open_zip(path: Path, expected: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(for_library(path)) as archive:
            yield archive
    except DatasetError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        # zipfile turns an error of the disk into "not a zip file".
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise unreadable(path, expected, cause) from cause


def array_names(path: Path) -> list[str]:
    """By the archive's directory alone."""
    with open_zip(path, _WHOLE) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def member_start(path: Path, info: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin. Its local header may differ from the directory's entry."""
    end = info.header_offset + _LOCAL_HEADER.size
    (header,) = read_spans(path, [(info.header_offset, end)])
    name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
    return end + name_bytes + extra_bytes


class Npz:
    """An archive's arrays of some dtype kinds, by default numbers. Opening it reads headers only.

    Attributes:
        others: The dtypes of its arrays of other kinds.
    """

    def __init__(self, path: Path, cache: Cache, pins: Pins, kinds: str = "fiub") -> None:
        self.path, self._cache, self._pins = path, cache, pins
        self.members: dict[str, Member] = {}
        self.others: dict[str, str] = {}
        with pins.unchanged(path), open_zip(path, _WHOLE) as archive:
            for info in archive.infolist():
                if info.filename.endswith(".npy"):
                    with archive.open(info) as stream:
                        member = _read_header(stream, info)
                    key = info.filename.removesuffix(".npy")
                    if member.dtype.kind in kinds:
                        self.members[key] = member
                    elif not member.is_placeholder:
                        self.others[key] = str(member.dtype)

    def load(self, key: str) -> np.ndarray:
        shape, dtype, is_fortran, header_bytes, info = self.members[key]
        size = math.prod(shape) * dtype.itemsize
        if size != info.file_size - header_bytes:
            found = f"{info.file_size - header_bytes} bytes"
            raise mismatch(self.path, repr(key), f"{dtype} {shape}", found, "Save it again.")
        if not size:
            return np.empty(shape, dtype)
        is_plain = info.compress_type == zipfile.ZIP_STORED
        if is_plain and is_remote(self.path) and len(shape) > 2 and not is_fortran:
            return mapped(self.path, dtype, shape, member_start(self.path, info) + header_bytes)
        if is_plain and not is_remote(self.path):
            with self._pins.unchanged(self.path):
                raw = self._mapped_bytes(info, header_bytes, size)
        elif size <= _BLOCK_BYTES:
            raw = np.concatenate(list(self._inflate(key)))
        else:
            facts = ["npz", self._pins.stamp(self.path), key]
            raw = self._cache.array(facts, (size,), "uint8", lambda: self._inflate(key))
        return raw.view(dtype).reshape(shape, order="F" if is_fortran else "C")

    def _mapped_bytes(self, info: zipfile.ZipInfo, skipped: int, size: int) -> np.ndarray:
        try:
            start = member_start(self.path, info) + skipped
            return np.asarray(np.memmap(self.path, np.uint8, "r", start, (size,)))
        except OSError as error:
            raise unreadable(self.path, _WHOLE, error) from error

    def _inflate(self, key: str) -> Iterator[np.ndarray]:
        member = self.members[key]
        with (
            self._pins.unchanged(self.path),
            open_zip(self.path, _WHOLE) as archive,
            archive.open(member.info) as stream,
        ):
            stream.read(member.header_bytes)
            starts = range(member.header_bytes, member.info.file_size, _BLOCK_BYTES)
            for start in with_progress(starts, f"Unpacking {key}", "block"):
                size = min(_BLOCK_BYTES, member.info.file_size - start)
                yield np.frombuffer(stream.read(size), np.uint8, size)


def _read_header(stream: IO[bytes], info: zipfile.ZipInfo) -> Member:
    formats = np.lib.format
    is_first_version = formats.read_magic(stream) == (1, 0)
    read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    with parsing_header():
        shape, is_fortran, dtype = read(stream)
    return Member(shape, dtype, is_fortran, stream.tell(), info)
