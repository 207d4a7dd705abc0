"""One feature of all episodes, gathered a batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..episodes.entries import Entries, Entry
from ..episodes.pins import Pins
from ..episodes.reader import Encoded, Span
from .images import JPEG_START, decode_steps
from .packing import packed, unpacked

# From this row size on, a Python loop of plain copies beats an indexing pass and a second copy.
_COPY_ONE_BY_ONE_BYTES = 8192
_NARROW_BYTES = 128
_MANY_SAMPLES = 128


class Column(ABC):
    channels_first = False
    """Whether frames lie in memory as (3, height, width), and are copied fastest that way."""

    asks_reader = False
    """Whether each batch reads the dataset's files, and not a table."""

    @abstractmethod
    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        """Fill `out[i, k]` with step `steps[i, k]` of episode `episodes[i]`."""

    def encoded(self, episodes: np.ndarray, steps: np.ndarray) -> Encoded | None:
        """The same steps, row after row, as image files. None unless all are stored alike so."""
        return None

    def holds_jpeg(self) -> bool:
        """By the first frame."""
        first = self.encoded(np.zeros(1, np.int64), np.zeros((1, 1), np.int64))
        return first is not None and first.files[0].startswith(JPEG_START)

    def spans(self, episode: int) -> Sequence[Span]:
        """The bytes that it would ask a reader for, as a batch needs them."""
        return ()

    def prepare_reading(self) -> None:  # noqa: B027
        """Called before threads or workers gather batches."""


class MappedFiles:
    """The dataset's own files behind some tables. An edit in place would show through a mapping."""

    def __init__(self, entries: Entries, key: str) -> None:
        places: dict[tuple[Pins, tuple[Path, ...]], int] = {}
        holders, holder_of = entries.holders
        own = ((e.reader.pins, tuple(e.reader.files_of(e.episode, key))) for e in holders)
        self._place_of = np.array([places.setdefault(f, len(places)) for f in own])[holder_of]
        self._files = list(places)
        for pins, paths in self._files:
            for path in paths:
                pins.check(path)

    def check(self, episodes: np.ndarray) -> None:
        for place in set(self._place_of[episodes].tolist()) if len(self._files) > 1 else (0,):
            pins, paths = self._files[place]
            for path in paths:
                pins.check(path, is_mapped=True)


class TableColumn(Column):
    """Episodes that lie end to end in one or more arrays.

    Args:
        tables: For each episode, the array that holds it. One alone may hold them all.
        starts: For each episode, its first row there.
        per_step: False if each episode has one row for all its steps.
        files: Those that the tables lie in, unless they are the cache's.
        table_of: Each episode's place in `tables`, if those are fewer.
    """

    def __init__(
        self,
        tables: Sequence[np.ndarray],
        starts: np.ndarray,
        per_step: bool = True,
        files: MappedFiles | None = None,
        table_of: np.ndarray | slice = slice(None),
    ) -> None:
        self._files = files
        distinct = {id(table): table for table in tables}
        positions = {identity: position for position, identity in enumerate(distinct)}
        self._tables = list(distinct.values())
        self._table_of = np.array([positions[id(table)] for table in tables])[table_of]
        self._starts, self._per_step = starts, per_step
        self._is_plain = all(t.flags.c_contiguous and t.flags.aligned for t in self._tables)
        first = self._tables[0]
        self.channels_first = first.ndim >= 4 and first.strides[-1] > first.strides[-2]

    @property
    def own_table(self) -> np.ndarray | None:
        """The one table, if it is the cache's and so holds just these episodes."""
        return self._tables[0] if len(self._tables) == 1 and not self._files else None

    @classmethod
    def stacked(cls, columns: Sequence[Column]) -> "TableColumn | None":
        """One column of (columns, ...) rows, if these are slices of one array."""
        alike = [column for column in columns if isinstance(column, cls)]
        if len(alike) != len(columns) or len({len(column._tables) for column in alike}) > 1:
            return None
        first = alike[0]
        tables = []
        for own in zip(*(column._tables for column in alike), strict=True):
            if (joint := _side_by_side(own)) is None:
                return None
            tables.append(joint)
        return cls(tables, first._starts, first._per_step, first._files, first._table_of)

    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        # Before as well, since reading past the end of a file that was cut kills the process.
        if self._files:
            self._files.check(episodes)
        self._gather(episodes, steps, out)
        if self._files:
            self._files.check(episodes)

    def _gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        rows = self._starts[episodes][:, None] + (steps if self._per_step else 0 * steps)
        if len(self._tables) == 1:
            _take(self._tables[0], rows, out)
            return
        table_of = self._table_of[episodes]
        if (table_of == table_of[0]).all():
            _take(self._tables[table_of[0]], rows, out)
        elif out[0].nbytes >= _COPY_ONE_BY_ONE_BYTES:
            is_plain = (
                self._is_plain
                and self._tables[0].shape[1:] == out.shape[2:]
                and out[0].flags.c_contiguous
            )
            for sample, position in enumerate(table_of.tolist()):
                if is_plain and (table := self._tables[position]).dtype == out.dtype:
                    table.take(rows[sample], 0, out[sample], "clip")
                else:
                    _take(self._tables[position], rows[sample, None], out[sample, None])
        else:
            for table in np.unique(table_of):
                chosen = table_of == table
                out[chosen] = self._tables[table][rows[chosen]].reshape(-1, *out.shape[1:])


def _side_by_side(tables: Sequence[np.ndarray]) -> np.ndarray | None:
    """The tables as one of (rows, tables, ...), if their rows take turns in memory."""
    first, row_bytes = tables[0], tables[0][0].nbytes
    if len(tables) == 1:
        return first[:, None]
    for position, table in enumerate(tables):
        is_alike = (table.shape, table.strides) == (first.shape, first.strides)
        if not is_alike or table.ctypes.data != first.ctypes.data + position * row_bytes:
            return None
    shape, strides = (len(first), len(tables), *first.shape[1:]), first.strides
    return as_strided(first, shape, (strides[0], row_bytes, *strides[1:]), writeable=False)


def _take(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    row_bytes = table[0].nbytes
    if (
        table.ndim >= 4
        and table.strides[-1] > table.strides[-2]
        and table.shape[1:] == out.shape[2:]
    ):
        table, out = np.moveaxis(table, -1, -3), np.moveaxis(out, -1, -3)
    is_small = row_bytes < _COPY_ONE_BY_ONE_BYTES
    if table.flags.c_contiguous and row_bytes and (out.flags.c_contiguous or is_small):
        is_direct = table.dtype == out.dtype and out.flags.c_contiguous
        taken = out if is_direct else np.empty(out.shape, table.dtype)
        # As bytes, since `take` would first copy all of a table that an archive left unaligned.
        source = table.reshape(len(table), -1).view(np.uint8)
        _take_bytes(source, rows, taken.reshape(*rows.shape, -1).view(np.uint8))
        if not is_direct:
            out[...] = taken
    elif not is_small and table.shape[1:] == out.shape[2:]:
        for sample, sample_rows in zip(out, rows.tolist(), strict=True):
            for position, row in enumerate(sample_rows):
                sample[position] = table[row]
    else:
        out[...] = table[rows].reshape(out.shape)


def _take_bytes(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    (count, width), steps = table.shape, rows.shape[1]
    if 1 < steps <= count and width <= _NARROW_BYTES and len(rows) >= _MANY_SAMPLES:
        # Narrow rows cost more to find than to copy, so a run of them is copied as one record.
        broken = np.flatnonzero((rows[:, 0] + np.arange(steps)[:, None] != rows.T).any(axis=0))
        if 4 * len(broken) < len(rows):
            records = np.ndarray(count - steps + 1, f"V{steps * width}", table, strides=(width,))
            out[...] = (
                records[np.minimum(rows[:, 0], count - steps)].view(np.uint8).reshape(out.shape)
            )
            out[broken] = table[rows[broken]]
            return
    # The default mode would gather into a temporary array first.
    table.take(rows, axis=0, out=out, mode="clip")


class TextColumn(Column):
    """Strings, kept as runs of equal ones through all episodes."""

    def __init__(self, runs: Sequence[Any], starts: np.ndarray) -> None:
        """`runs` is what `packed_runs` gives."""
        texts, codes, counts = runs
        self._texts = np.array(texts, object)[unpacked(codes)]
        self._ends, self._starts = unpacked(counts).cumsum(), starts

    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        out[...] = self._texts[
            self._ends.searchsorted(self._starts[episodes][:, None] + steps, "right")
        ]


def packed_runs(runs: Iterable[tuple[str, int]]) -> list[Any]:
    """JSON data for texts that each last some steps. It holds each text once."""
    places: dict[str, int] = {}
    pairs = ((places.setdefault(text, len(places)), count) for text, count in runs)
    codes, counts = np.fromiter(pairs, np.dtype((np.int64, 2))).T
    return [list(places), packed(codes), packed(counts)]


class ReaderColumn(Column):
    """Steps that the reader fetches from its files as they are needed."""

    asks_reader = True

    def __init__(self, entries: Sequence[Entry], key: str) -> None:
        self._entries, self._key = entries, key

    def prepare_reading(self) -> None:
        _, _, reader, episode = self._entries[0]
        reader.prepare_reading(episode, self._key)

    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        entries, key = [self._entries[index] for index in episodes.tolist()], self._key
        try:
            # All files first: between two decodings, Python runs from cold caches and takes twice as long.
            stored = [
                reader.read_encoded(episode, key, own) if episode.arrays[key].is_image else None
                for (_, _, reader, episode), own in zip(entries, steps, strict=True)
            ]
            for entry, images, own, frames in zip(entries, stored, steps, out, strict=True):
                if images is None:
                    entry.reader.read(entry.episode, key, own, frames)
                else:
                    decode_steps(images.files, frames, not images.is_bgr, entry.episode, key, own)
        finally:
            # Once for each file, since a look at one costs as much as reading a small frame.
            files = {(e.reader.pins, p) for e in entries for p in e.reader.files_of(e.episode, key)}
            for pins, path in files:
                pins.check(path)

    def encoded(self, episodes: np.ndarray, steps: np.ndarray) -> Encoded | None:
        files, is_bgr = [], False
        for sample, index in enumerate(episodes.tolist()):
            if (own := self._entries[index].read_encoded(self._key, steps[sample])) is None:
                return None
            if files and own.is_bgr != is_bgr:
                return None
            files += own.files
            is_bgr = own.is_bgr
        return Encoded(files, is_bgr)

    def spans(self, episode: int) -> Sequence[Span]:
        entry = self._entries[episode]
        return entry.reader.spans_of(entry.episode, self._key)
