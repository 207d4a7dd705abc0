"""An array that lies in a file as it would in memory."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ..episodes.reader import Span
from .files import read_spans
from .remote import is_remote


def mapped(path: Path, dtype: Any, shape: tuple[int, ...], offset: int = 0) -> Any:
    """A mapping or, for an object in a store, `FetchedRows`."""
    if is_remote(path):
        return FetchedRows(path, np.dtype(dtype), shape, offset)
    return np.asarray(np.memmap(path, dtype, "r", offset, shape))


class FetchedRows:
    """Takes an index along its first axis only, and reads just those rows."""

    def __init__(self, path: Path, dtype: np.dtype, shape: tuple[int, ...], offset: int) -> None:
        self.dtype, self.shape, self._path, self._offset = dtype, shape, path, offset

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        rows = np.asarray(index if isinstance(index, np.ndarray) else range(len(self))[index])
        runs = np.split(flat := rows.ravel(), np.flatnonzero(np.diff(flat) != 1) + 1)
        spans = (self.span(int(run[0]), int(run[-1]) + 1)[1:] for run in runs if len(run))
        content = b"".join(read_spans(self._path, spans))
        return np.frombuffer(content, self.dtype).reshape(*rows.shape, *self.shape[1:])

    def span(self, first: int, stop: int) -> Span:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        return Span(self._path, self._offset + first * size, self._offset + stop * size)
