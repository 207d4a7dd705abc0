"""Many small files, such as a camera's images, end to end in one cache entry."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .files import read_spans


def write_joined(out: BinaryIO, files: Iterable[Any]) -> None:
    """They are followed by each one's offset and the one after the last, aligned for a mapping."""
    offsets = np.append(0, np.fromiter(map(out.write, files), np.int64).cumsum())
    out.write(bytes(-out.tell() % 8) + offsets.astype("<i8").tobytes())


class JoinedFiles:
    """The `count` files that `write_joined` has written. It holds no descriptor."""

    def __init__(self, path: Path, count: int) -> None:
        start = path.stat().st_size - 8 * (count + 1)
        self._path, self._offsets = path, np.fromfile(path, "<i8", count + 1, offset=start)

    def read(self, numbers: np.ndarray) -> list[bytes]:
        starts, stops = self._offsets[numbers].tolist(), self._offsets[numbers + 1].tolist()
        return read_spans(self._path, zip(starts, stops, strict=True))
