"""The index of a zarr 3 shard, which says which of its chunks were written."""

import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np

from ...episodes.errors import import_extra
from ...storage.files import unreadable
from .store import FolderStore

_ABSENT, _ENTRY_BYTES, _CHECKSUM_BYTES = 2**64 - 1, 16, 4
# Around a whole shard. Not every codec of numcodecs will do, since some can run code.
_WRAPPERS = {"blosc", "bz2", "gzip", "lz4", "lzma", "shuffle", "zlib", "zstd"}
_WRAPPERS |= {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}

Codec = dict[str, Any]


class DamagedShard(Exception):
    """Says what was found."""


class Sharding(NamedTuple):
    """Row i of `strides` is how far a step along the index's axis i goes in the array."""

    strides: np.ndarray
    counts: list[int]
    index_is_first: bool
    index_codecs: list[Codec]
    wrappers: list[Codec]
    inner: "Sharding | None"

    @property
    def unknown_codecs(self) -> list[str]:
        """Those that hide an index."""
        own = [codec["name"] for codec in self.wrappers if _short_name(codec) not in _WRAPPERS]
        return own + (self.inner.unknown_codecs if self.inner else [])

    def holes(
        self, store: FolderStore, name: str, corner: Sequence[int], shape: Sequence[int]
    ) -> list[list[int]]:
        """The rows of a shard's absent chunks. Those past the array's edge are never written."""
        try:
            with store.stream(name) as file:
                return self._holes(file, 0, store.size(name), np.array(corner), shape)
        except (OSError, zipfile.BadZipFile, zlib.error) as error:
            raise unreadable(store.root / name, "a shard", error) from error

    def _holes(
        self, file: IO[bytes], start: int, size: int, corner: np.ndarray, shape: Sequence[int]
    ) -> list[list[int]]:
        if self.wrappers:
            file.seek(start)
            content = _unwrapped(file.read(size), self.wrappers)
            file, start, size = io.BytesIO(content), 0, len(content)
        index = self._index(file, start, size)
        corners = corner + np.indices(self.counts).reshape(len(shape), -1).T @ self.strides
        is_inside, is_absent = (corners < shape).all(axis=1), index[:, 0] == _ABSENT
        rows = np.unique(corners[is_inside & is_absent, 0]).tolist()
        holes = [[row, row + int(self.strides[:, 0].sum())] for row in rows]
        if self.inner:
            # In the file's order, since a zip member is slow to seek back in.
            for place in sorted(np.flatnonzero(is_inside & ~is_absent), key=lambda p: index[p, 0]):
                offset, length = index[place].tolist()
                holes += self.inner._holes(file, start + offset, length, corners[place], shape)
        return holes

    def _index(self, file: IO[bytes], start: int, size: int) -> np.ndarray:
        """Each chunk's offset and length."""
        entries, declared = math.prod(self.counts), str(self.index_codecs)
        length = entries * _ENTRY_BYTES + _CHECKSUM_BYTES * ("crc32c" in declared)
        if size < length:
            raise DamagedShard(f"{size} bytes, where its index alone takes {length}")
        file.seek(start if self.index_is_first else start + size - length)
        content = file.read(length)
        if len(content) < length:
            raise OSError("it ends early")
        listed, checksum = content[: entries * _ENTRY_BYTES], content[entries * _ENTRY_BYTES :]
        if checksum and int.from_bytes(checksum, "little") != google_crc32c.value(listed):
            raise DamagedShard("an index that fails its checksum")
        index = np.frombuffer(listed, ">u8" if "'big'" in declared else "<u8")
        order = _transposed(range(len(self.counts) + 1), self.index_codecs)
        index = index.reshape([[*self.counts, 2][axis] for axis in order])
        index = index.transpose(np.argsort(order)).reshape(-1, 2)
        if (index[index[:, 0] != _ABSENT].sum(axis=1, dtype=float) > size).any():
            raise DamagedShard(f"{size} bytes, and an index of chunks past those")
        return index


def sharding_of(codecs: list[Codec], shard: Sequence[int], axes: Sequence[int]) -> Sharding | None:
    """`axes` are the array's, in the order in which they reach these codecs."""
    names = [codec["name"] if isinstance(codec, dict) else codec for codec in codecs]
    if "sharding_indexed" not in names:
        return None
    place = names.index("sharding_indexed")
    shard, axes = _transposed(shard, codecs[:place]), _transposed(axes, codecs[:place])
    settings = codecs[place]["configuration"]
    chunk = [max(1, int(side)) for side in settings["chunk_shape"]]
    return Sharding(
        strides=np.diag(chunk)[:, np.argsort(axes)],
        counts=[whole // side for whole, side in zip(shard, chunk, strict=True)],
        index_is_first=settings.get("index_location") == "start",
        index_codecs=settings["index_codecs"],
        wrappers=[c if isinstance(c, dict) else {"name": c} for c in codecs[place + 1 :]],
        inner=sharding_of(settings.get("codecs") or [], chunk, axes),
    )


def _transposed(values: Sequence[int], codecs: list[Codec]) -> list[int]:
    for codec in codecs:
        if isinstance(codec, dict) and codec["name"] == "transpose":
            values = [values[axis] for axis in codec["configuration"]["order"]]
    return list(values)


def _short_name(codec: Codec) -> str:
    return codec["name"].removeprefix("numcodecs.")


def _unwrapped(content: bytes, wrappers: list[Codec]) -> bytes:
    numcodecs = import_extra("numcodecs", "zarr")
    for codec in reversed(wrappers):
        # zarr's own codecs spell their settings otherwise, and need none to decode.
        name = _short_name(codec)
        settings = codec.get("configuration", {}) if name != codec["name"] else {}
        try:
            content = bytes(numcodecs.get_codec(settings | {"id": name}).decode(content))
        except Exception as error:  # Each codec has errors of its own.
            raise DamagedShard(f"bytes that {name} cannot decode: {error!r}") from error
    return content
