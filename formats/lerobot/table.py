"""A tidy v3 episode table, in arrays."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.errors import DatasetError
from ...storage.notes import Notes
from ...storage.packing import packed, unpacked
from ...storage.parquet import opened
from .parquet import as_array

_PLACES = re.compile(r"(data|videos/.+)/(chunk_index|file_index|from_timestamp|to_timestamp)")
_COUNTS = ("episode_index", "length")
_LIMIT = 2**31


class EpisodeTable(Mapping[int, dict[str, Any]]):
    """By episode index, its length and places. A row becomes a dict only when it is asked for.

    Attributes:
        indices: Each row's episode, rising.
        places: The columns that say where an episode lies. NaN stands for a gap.
    """

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self.indices, self.lengths = columns.pop("episode_index"), columns.pop("length")
        self.places = columns
        self._typed = [(name, kind_of_place(name), own) for name, own in columns.items()]
        self._is_dense = self.indices[-1] == len(self.indices) - 1

    @classmethod
    def read(cls, paths: Sequence[Path], notes: Notes) -> "EpisodeTable | None":
        """None if anything in it needs a repair or a word, which is done row by row."""
        try:
            files = [notes.about(p, "tidy table", partial(_tidy_columns, p)) for p in paths]
        except DatasetError:
            return None
        if not files or not all(files) or any(list(own) != list(files[0]) for own in files):
            return None
        columns = {n: np.concatenate([unpacked(own[n]) for own in files]) for n in files[0]}
        return cls(columns) if (np.diff(columns["episode_index"]) > 0).all() else None

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices.tolist())

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.row_of(index)
        found: dict[str, Any] = {"episode_index": index, "length": self.lengths.item(row)}
        for name, kind, column in self._typed:
            value = column.item(row)
            found[name] = None if math.isnan(value) else kind(value)
        return found

    def row_of(self, index: int) -> int:
        row = index if self._is_dense else int(self.indices.searchsorted(index))
        if not 0 <= row < len(self.indices) or self.indices.item(row) != index:
            raise KeyError(index)
        return row


@cache
def is_a_place(column: str) -> bool:
    return bool(_PLACES.fullmatch(column))


def kind_of_place(column: str) -> type:
    return float if column.endswith("timestamp") else int


def run_starts(values: np.ndarray) -> np.ndarray:
    """The places at which a value differs from the one before."""
    is_new = np.ones(len(values), bool)
    is_new[1:] = values[1:] != values[:-1]
    return np.flatnonzero(is_new)


def runs_of(values: np.ndarray) -> Iterator[tuple[Any, slice]]:
    starts = run_starts(values)
    bounds = pairwise([*starts.tolist(), len(values)])
    return zip(values[starts].tolist(), (slice(*own) for own in bounds), strict=True)


def grouped(codes: np.ndarray) -> dict[int, np.ndarray]:
    """The places of each code from 0 up."""
    order = codes.argsort(kind="stable")
    return {code: order[run] for code, run in runs_of(codes[order]) if code >= 0}


def _tidy_columns(path: Path) -> dict[str, Any] | None:
    """As a note, which spares a later start the import of pyarrow."""
    with opened(path) as file:
        names = [name for name in file.schema_arrow.names if name in _COUNTS or is_a_place(name)]
        if not {*_COUNTS} <= {*names} or len({*names}) < len(names) or not file.metadata.num_rows:
            return None
        table = file.read(names, use_threads=False)
    columns = {name: _numbers(name, table.column(name).combine_chunks()) for name in names}
    tidy = {name: packed(own) for name, own in columns.items() if own is not None}
    return tidy if len(tidy) == len(names) else None


def _numbers(name: str, column: Any) -> np.ndarray | None:
    if not re.fullmatch(r"u?int\d+|float|double", str(column.type)):
        return None
    values = as_array(column.cast("float64", safe=False) if column.null_count else column)
    values = np.where(np.isfinite(values), values.astype(np.float64), np.nan)
    is_whole = (values == np.floor(values)) & (values >= 0) & (values < _LIMIT)
    if name in _COUNTS:
        return values.astype(np.int64) if is_whole.all() else None
    return values if kind_of_place(name) is float or (is_whole | np.isnan(values)).all() else None
