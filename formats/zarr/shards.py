"""The index of a zarr 3 shard, which says which of its chunks were written."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...episodes.errors import mismatch
from ...storage.files import unreadable
from .store import FolderStore

_ABSENT, _ENTRY_BYTES, _CHECKSUM_BYTES = 2**64 - 1, 16, 4


class Sharding(NamedTuple):
    chunk: list[int]
    counts: list[int]
    index_is_first: bool
    has_checksum: bool

    def holes(
        self, store: FolderStore, name: str, corner: Sequence[int], shape: Sequence[int]
    ) -> list[list[int]]:
        """The rows of a shard's absent chunks. Those past the array's edge are never written."""
        entries = math.prod(self.counts)
        size = entries * _ENTRY_BYTES + _CHECKSUM_BYTES * self.has_checksum
        try:
            if (whole := store.size(name)) < size:
                fix = "Copy the store again."
                raise mismatch(store.root / name, "shard", f"an index of {size} bytes", whole, fix)
            with store.stream(name) as file:
                file.seek(0 if self.index_is_first else whole - size)
                index = np.frombuffer(file.read(size), np.uint64, 2 * entries)
        except OSError as error:
            raise unreadable(store.root / name, "a shard", error) from error
        starts = corner + np.argwhere(index[::2].reshape(self.counts) == _ABSENT) * self.chunk
        rows = np.unique(starts[(starts < shape).all(axis=1), 0]).tolist()
        return [[row, row + self.chunk[0]] for row in rows]


def sharding_of(metadata: dict[str, Any], shard: Sequence[int]) -> Sharding | None:
    codecs = metadata.get("codecs") or []
    if (
        len(codecs) != 1
        or not isinstance(codecs[0], dict)
        or codecs[0]["name"] != "sharding_indexed"
    ):
        return None
    settings = codecs[0]["configuration"]
    chunk = [max(1, int(side)) for side in settings["chunk_shape"]]
    counts = [whole // side for whole, side in zip(shard, chunk, strict=True)]
    is_first = settings.get("index_location") == "start"
    return Sharding(chunk, counts, is_first, "crc32c" in str(settings["index_codecs"]))
