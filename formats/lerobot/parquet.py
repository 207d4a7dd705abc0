"""Columns of parquet files as arrays."""

import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import import_extra, listing, mismatch
from ...storage.notes import Notes
from ...storage.packing import packed, unpacked
from ...storage.parquet import opened

_NUMBERS = {"halffloat": "float16", "float": "float32", "double": "float64"}
_NUMBERS |= {name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}
_TIMED_ROWS = 4096


def check_column(path: Path, names: Collection[str], key: str) -> None:
    if key not in names:
        found = f"only {listing(names)}"
        raise mismatch(path, repr(key), "this column", found, "Exclude its episodes.")


def as_array(column: Any) -> np.ndarray:
    """Nested lists as further axes. Raises ValueError for gaps, ragged lists and structs."""
    shape = [len(column)]
    if hasattr(column, "storage"):  # An extension type, such as those of `datasets`.
        if hasattr(column, "to_numpy_ndarray") and not column.null_count:
            return column.to_numpy_ndarray()
        return as_array(column.storage)
    while hasattr(column.type, "value_type") and not hasattr(column.type, "index_type"):
        if column.null_count:
            raise ValueError(f"null in {column.null_count} places")
        lengths = _as_numpy(column.value_lengths())
        if (lengths != lengths[0]).any():
            raise ValueError(f"lists of unequal length at row {np.argmax(lengths != lengths[0])}")
        shape.append(int(lengths[0]))
        column = getattr(flat := column.flatten(), "storage", flat)
    values = _as_numpy(column)
    is_text = "string" in str(column.type) and not column.type.num_fields
    is_whole = values.dtype.kind in "iub" and not column.null_count
    if not (is_text or is_whole or values.dtype.kind == "f"):
        raise ValueError(f"{column.type} with {column.null_count} nulls")
    return values.reshape(shape)


def _as_numpy(column: Any) -> np.ndarray:
    """pyarrow's own conversion imports pandas if it is there, which takes a third of a second."""
    if not (dtype := _NUMBERS.get(str(column.type))) or column.null_count or not len(column):
        return column.to_numpy(zero_copy_only=False)
    return np.frombuffer(column.buffers()[1], dtype, column.offset + len(column))[column.offset :]


class Outline:
    """A data file.

    Attributes:
        disordered: The episodes whose rows repeat or go back.
        period: The usual seconds between the first rows' timestamps, or 0 if they do not tell.
    """

    def __init__(
        self,
        rows: int,
        names: list[str],
        pieces: Any,
        disordered: list[int],
        period: float,
        tasks: Any,
    ) -> None:
        self.rows, self.names, self._pieces = rows, list(map(sys.intern, names)), pieces
        self.disordered, self.period, self._tasks = set(disordered), period, tasks

    @property
    def pieces(self) -> list[np.ndarray]:
        """For each run of one episode's rows: the episode, its first row, the row after its last."""
        return list(map(unpacked, self._pieces))

    @cached
    def runs(self) -> dict[int, list[tuple[int, int]]]:
        """The same by episode."""
        runs: dict[int, list[tuple[int, int]]] = {}
        for episode, first, stop in zip(*(own.tolist() for own in self.pieces), strict=True):
            runs.setdefault(episode, []).append((first, stop))
        return runs

    def tasks_at(self, firsts: np.ndarray | int) -> np.ndarray:
        """The `task_index` in these first rows of episodes, or -1."""
        rows, numbers = self._task_changes
        return numbers[rows.searchsorted(firsts, "right") - 1]

    @cached
    def _task_changes(self) -> list[np.ndarray]:
        return list(map(unpacked, self._tasks))

    def firsts(self, episodes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The first row of each episode that lies here in one orderly piece of its length, else -1."""
        owners, firsts, stops = self.pieces
        if not len(owners):
            return np.full(len(episodes), -1)
        order = owners.argsort(kind="stable")
        rising = np.append(owners[order], -1)
        places = rising[:-1].searchsorted(episodes).clip(max=len(owners) - 1)
        is_sound = (rising[places] == episodes) & (rising[places + 1] != episodes)
        is_sound &= (stops - firsts)[order[places]] == lengths
        if self.disordered:
            is_sound &= ~np.isin(episodes, list(self.disordered))
        return np.where(is_sound, firsts[order[places]], -1)


class ParquetColumns:
    """Reads in order cost one pass over each file's column, however many columns take turns."""

    def __init__(self, notes: Notes) -> None:
        self._notes, self.pins = notes, notes.pins
        self._last: dict[str, tuple[Path, Any]] = {}
        self._outlines: dict[Path, Outline] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": {}}

    def whole(self, path: Path, key: str) -> Any:
        """An array, or pyarrow's column if some of its rows make none."""
        last = self._last.get(key)
        if last is None or last[0] != path:
            check_column(path, self.outline(path).names, key)
            with self.pins.unchanged(path), opened(path) as file:
                column = file.read([key], use_threads=False).column(key).combine_chunks()
            # A fault in some rows is only that of their episode.
            with suppress(ValueError, IndexError):
                column = as_array(column)
            last = self._last[key] = path, column
        return last[1]

    def values(self, path: Path, key: str, first: int, count: int) -> np.ndarray:
        own = self.whole(path, key)[first : first + count]
        try:
            return own if isinstance(own, np.ndarray) else as_array(own)
        except (ValueError, IndexError) as found:
            what, fix = f"{key!r}, from row {first}", "Repair the file, or exclude that episode."
            raise mismatch(path, what, "values of one shape", found, fix) from None

    def outline(self, path: Path) -> Outline:
        if path not in self._outlines:
            self._outlines[path] = Outline(
                *self._notes.about(path, "outline 2", lambda: _survey(path))
            )
        return self._outlines[path]

    def close(self) -> None:
        if self._last:
            self._last.clear()
            import_extra("pyarrow", "lerobot").default_memory_pool().release_unused()


def numbers_in(file: Any, key: str) -> np.ndarray | None:
    """A column of an open file, if it has one number in each row. NaN stands for a null."""
    with suppress(ValueError, IndexError):
        if key in file.schema_arrow.names:
            column = file.read([key], use_threads=False).column(0).combine_chunks()
            return as_array(column).astype(np.float64).reshape(file.metadata.num_rows)
    return None


def _survey(path: Path) -> list[Any]:
    with opened(path) as file:
        rows, names = file.metadata.num_rows, file.schema_arrow.names

        def numbers(key: str) -> np.ndarray | None:
            if (values := numbers_in(file, key)) is not None:
                values[~np.isfinite(values)] = -1
            return values

        owners, steps = numbers("episode_index"), numbers("frame_index")
        owners = np.full(rows, -1) if owners is None else owners.astype(np.int64)
        goes_on = owners[1:] == owners[:-1]
        goes_back = goes_on & (np.diff(steps) <= 0 if steps is not None else False)
        # Some writers fill frame_index with anything.
        if (steps is None or goes_back.any()) and (seconds := numbers("timestamp")) is not None:
            gaps = np.diff(seconds)
            goes_back = goes_on & (gaps < 0) if steps is None else goes_back & (gaps <= 0)
        period, tasks = _period(file, goes_on), numbers("task_index")
    bounds = np.r_[0, np.flatnonzero(~goes_on) + 1, rows][: None if rows else 0]
    tasks = np.full(len(bounds[:-1]), -1) if tasks is None else tasks[bounds[:-1]]
    tasks = tasks.clip(-1, 2**53).astype(np.int64)
    is_new = np.diff(tasks, prepend=tasks[:1] - 1) != 0
    changes = [packed(bounds[:-1][is_new]), packed(tasks[is_new])]
    is_owned = owners[bounds[:-1]] >= 0
    pieces = [packed(own[is_owned]) for own in (owners[bounds[:-1]], bounds[:-1], bounds[1:])]
    return [rows, names, pieces, sorted(set(owners[1:][goes_back].tolist())), period, changes]


def _period(file: Any, goes_on: np.ndarray) -> float:
    with suppress(ValueError, IndexError, StopIteration):
        if "timestamp" in file.schema_arrow.names:
            batch = next(file.iter_batches(_TIMED_ROWS, columns=["timestamp"], use_threads=False))
            seconds = as_array(batch.column(0)).astype(np.float64).reshape(len(batch))
            gaps = np.diff(np.where(np.isfinite(seconds), seconds, np.nan))
            gaps = np.sort(gaps[goes_on[: len(gaps)] & np.isfinite(gaps)])
            return float(gaps[(len(gaps) - 1) // 2])
    return 0.0
