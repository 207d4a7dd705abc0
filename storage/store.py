"""A catalog with fast, checked access to its steps."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np

from ..episodes.bulk import Bulk
from ..episodes.catalog import Catalog
from ..episodes.errors import mismatch
from ..episodes.features import TEXT
from ..episodes.naming import Cameras, Keys
from ..episodes.progress import with_progress
from ..episodes.reader import Reader
from ..episodes.selection import Entry, Opened, Selection
from .cache import Cache, digest
from .columns import Column, MappedFiles, ReaderColumn, TableColumn, TextColumn, packed_runs
from .images import resize
from .packing import hashed

BLOCK_BYTES = 8 * 2**20
# Narrower features are searched for NaN once; wider ones would take too long, so each batch is.
SCANNED_STEP_BYTES = 4096


class EpisodeStore(Catalog):
    """Gathers batches of steps, each feature in the fastest way that its format allows.

    A feature is read in place if its reader has it as a flat array or can seek in it. Otherwise
    it is unpacked into the cache once, where all processes share it.

    Attributes:
        fingerprint: Changes with the files, the chosen episodes and the readers' options.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        selection: Selection | Opened | None = None,
        keys: Keys | None = None,
        cameras: Cameras | None = None,
        cache: Cache | None = None,
        column_names: Mapping[str, list[str]] | None = None,
    ) -> None:
        super().__init__(readers, selection, keys, cameras, column_names)
        self.cache = cache or Cache()
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._columns: dict[str, Column] = {}
        self._scanned: set[str] = set()
        self._sizes: dict[str, list[tuple[int, ...]]] = {}
        self._facts: dict[str, list[object]] = {}
        # Taken at once, so that it is of the files that the episodes were found in.
        files = [[type(r).__name__, r.fingerprint(own)] for r, own in self.by_reader]
        self.fingerprint = digest([files, hashed(self.ids, self.lengths)])

    def __getstate__(self) -> dict[str, Any]:
        # A mapped array would be pickled in full; the other process maps it again.
        return self.__dict__ | {"_columns": {}}

    @property
    def recorded(self) -> "EpisodeStore":
        """The data before anything was derived from it or cut off it."""
        return self

    def facts(self, name: str) -> list[object]:
        """What a feature's values follow from, as a cache key."""
        if name not in self._facts:
            keys, dtype = self.keys[name], self.features[name].dtype
            own = [r.array_fingerprint(episodes, k) for r, episodes in self.by_reader for k in keys]
            own += [self.features[name].shape, *map(self.column_order.of, keys)]
            self._facts[name] = [
                self.fingerprint,
                list(map(str, self.parts[name])),
                dtype,
                digest(own),
            ]
        return self._facts[name]

    def column(self, name: str) -> Column:
        """Check a feature and make it ready for gathering."""
        if name not in self._columns:
            self.check(name)
            self._sizes[name] = list(self.frame_sizes(name)) if self.features[name].is_image else []
            self._columns[name] = self._open_column(name)
            if self._is_narrow(name) and name not in self._scanned:
                try:
                    self.cache.json(["finite", self.facts(name)], lambda: self._scan(name))
                except BaseException:
                    del self._columns[name]
                    raise
                self._scanned.add(name)
        return self._columns[name]

    def gather(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Steps (batch, k) of episodes (batch,), as (batch, k, ...). Frames resize to `out`."""
        column, feature = self.column(name), self.features[name]
        if out is None:
            out = np.empty(steps.shape + feature.shape, feature.dtype)
        if feature.is_image and self._sizes[name] != [out.shape[-3:-1]]:
            self._gather_resized(name, episodes, steps, out)
        else:
            column.gather(episodes, steps, out)
        if name not in self._scanned:
            self._check_finite(name, episodes, steps, out)
        return out

    def stacked(self, cameras: Sequence[str]) -> Column | None:
        """A column that gathers all these cameras in one copy, if they are stored that way."""
        key = "\n".join(["", *cameras])
        if key not in self._columns:
            if not (column := TableColumn.stacked([self.column(camera) for camera in cameras])):
                return None
            self._columns[key] = column
        return self._columns[key]

    def blocks(
        self, name: str, episodes: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """All steps of some episodes in order, as bounded blocks of (episodes, steps, values)."""
        episodes = np.arange(len(self.ids)) if episodes is None else episodes
        ends = np.cumsum(self.lengths[episodes])
        # Each step also takes a few index words.
        rows = max(1, BLOCK_BYTES // (self.feature(name).step_bytes + 32))
        starts = range(0, int(self.lengths[episodes].sum()), rows)
        for start in with_progress(starts, f"Reading {name}", "block"):
            indices = np.arange(start, min(start + rows, ends[-1]))
            first, last = ends.searchsorted(indices[[0, -1]], side="right")
            counts = np.diff(ends[first:last], prepend=start, append=start + len(indices))
            own = episodes[first : last + 1]
            owners = own.repeat(counts)
            steps = indices - (ends[first : last + 1] - self.lengths[own]).repeat(counts)
            yield owners, steps, self.gather(name, owners, steps[:, None])[:, 0]

    def is_unpacked(self, name: str) -> bool:
        """Whether `column` would copy this stored feature into a table in the cache."""
        self.check(name)
        return self.features[name].dtype != TEXT and self._column_in_place(name) is None

    def unpacked_rows(self, name: str, episodes: range) -> Iterator[np.ndarray]:
        """That table's rows for a run of episodes, in bounded blocks."""
        return self._unpack(name, episodes)

    def table(self, name: str, blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
        """That table. If the cache lacks it, `blocks` gives the rows of all episodes in order."""
        return self._table(name, blocks)

    def text_runs(
        self, name: str, read: Callable[[int], Iterable[str]] | None = None
    ) -> Iterator[tuple[str, int]]:
        """A stored text through all episodes, as each string with the number of steps it lasts.

        `read` takes the place of the store's own for episodes that are read one by one.
        """
        key, read = self.keys[name][0], read or partial(self.read, name)
        for bulk, group in self._groups(name, range(len(self.lengths)), f"Unpacking {name}"):
            rows = self.entries.rows[group.start : group.stop]
            if bulk and (runs := bulk.text_runs(rows, key)) is not None:
                yield from runs
                continue
            texts = chain.from_iterable(map(read, group))
            yield from ((text, sum(1 for _ in run)) for text, run in groupby(texts))

    def finite_in_bulk(self, name: str, among: np.ndarray) -> np.ndarray:
        """For each episode, True if a look at many at once finds its stored numbers sound."""
        found = np.zeros(len(self.lengths), bool)
        episodes = range(len(found) if self.entries.is_vouched.any() else 0)
        for bulk, group in self._groups(name, episodes, f"Reading {name}"):
            if not (bulk and among[group.start : group.stop].all()):
                continue
            if (block := self.read_in_bulk(name, bulk, group)) is not None:
                rows = np.isfinite(block).reshape(len(block), -1).all(axis=1)
                starts = self.starts[group.start : group.stop] - self.starts[group.start]
                found[group.start : group.stop] = np.logical_and.reduceat(rows, starts)
        return found

    def _open_column(self, name: str) -> Column:
        if self.features[name].dtype == TEXT:
            facts = ["text runs", self.facts(name)]
            runs = self.cache.json(facts, lambda: packed_runs(self.text_runs(name)))
            return TextColumn(runs, self.starts)
        if column := self._column_in_place(name):
            return column
        episodes = range(len(self.lengths))
        return self._cached_column(name, lambda: self._unpack(name, episodes, f"Unpacking {name}"))

    def _column_in_place(self, name: str) -> Column | None:
        if not self.is_as_stored(name):
            return None
        feature, key = self.features[name], self.keys[name][0]
        if column := self._flat_column(key):
            return column
        seeks = any(entry.reader.seekable(entry.episode, key) for _, entry, _ in self.entries.kinds)
        is_same = replace(self._stored[key], is_image=feature.is_image) == feature
        sizes_differ = feature.is_image and len(self.frame_sizes(name)) > 1
        return ReaderColumn(self.entries, key) if sizes_differ or (seeks and is_same) else None

    def _flat_column(self, key: str) -> Column | None:
        def flat(entry: Entry) -> np.ndarray | None:
            try:
                return entry.reader.flat(entry.episode, key)
            except (OSError, ValueError):
                MappedFiles(self.entries, key)  # It says so if a file has changed.
                raise

        # The first is asked alone, since `holders` makes an object of every episode.
        if flat(self.entries[0]) is None:
            return None
        holders, holder_of = self.entries.holders
        tables = [table for table in map(flat, holders) if table is not None]
        if len(tables) < len(holders):
            return None
        starts = np.array([entry.episode.start for entry in self.entries])
        return TableColumn(tables, starts, True, MappedFiles(self.entries, key), holder_of)

    def _cached_column(self, name: str, blocks: Callable[[], Iterable[np.ndarray]]) -> Column:
        rows = self.rows_of(name)
        tables = [self._table(name, blocks)]
        return TableColumn(tables, np.cumsum(rows) - rows, self.features[name].per_step)

    def _table(self, name: str, blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
        feature = self.features[name]
        shape = (int(self.rows_of(name).sum()), *feature.shape)
        return self.cache.array(self.facts(name), shape, feature.dtype, blocks)

    def _unpack(self, name: str, episodes: range, doing: str = "") -> Iterator[np.ndarray]:
        rows, lengths = self._rows_in_block(name), self.rows_of(name)
        for bulk, group in self._groups(name, episodes, doing):
            if bulk and (block := self.read_in_bulk(name, bulk, group)) is not None:
                yield block
                continue
            for episode in group:
                length = int(lengths[episode])
                for start in range(0, length, rows):
                    yield self.read(name, episode, np.arange(start, min(start + rows, length)))
        for _, _, bulk in self.entries.origins if episodes.stop == len(lengths) else ():
            if bulk:
                bulk.release()

    def _groups(
        self, name: str, episodes: range, doing: str = ""
    ) -> Iterable[tuple[Bulk | None, range]]:
        """Runs of episodes that fill a block at most and may be read in bulk, and single others."""
        rows, ends = self._rows_in_block(name), self.starts + self.lengths
        groups: list[tuple[Bulk | None, range]] = []
        has_step_rows = self.features[name].per_step and not self.features[name].has_final
        for bulk, run in self.entries.runs(episodes):
            first, bulk = run.start, bulk if has_step_rows else None
            while first < run.stop:
                stop = int(ends.searchsorted(self.starts[first] + rows, "right")) if bulk else first
                group = range(first, min(max(stop, first + 1), run.stop))
                groups.append((bulk if stop > first else None, group))
                first = group.stop
        return with_progress(groups, doing, "block") if doing else groups

    def _rows_in_block(self, name: str) -> int:
        """A few columns may be taken from a wide array, which is read whole."""
        stored = sum(self._stored[key].step_bytes for key in self.keys[name])
        return max(1, BLOCK_BYTES // max(1, stored, self.features[name].step_bytes))

    def _gather_resized(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray
    ) -> None:
        (key,), column, sizes = self.keys[name], self._columns[name], self._sizes[name]
        for sample, episode in enumerate(episodes.tolist()):
            _, _, reader, described = entry = self.entries[episode]
            if isinstance(column, ReaderColumn) and reader.resizes(described, key):
                entry.read(key, steps[sample], out[sample])
                continue
            shape = (described.arrays[key] if len(sizes) > 1 else self.features[name]).shape
            stored = np.empty((1, steps.shape[1], *shape), out.dtype)
            column.gather(episodes[sample, None], steps[sample, None], stored)
            for frame in np.ndindex(stored.shape[1:-3]):
                out[sample][frame] = resize(stored[0][frame], out.shape[-3:-1])

    def _is_narrow(self, name: str) -> bool:
        feature = self.features[name]
        is_float = feature.dtype.startswith("float") and not feature.is_image
        return is_float and feature.step_bytes <= SCANNED_STEP_BYTES

    def _scan(self, name: str) -> int:
        """Read every step, which checks it, and count them."""
        column, rows = self._columns[name], BLOCK_BYTES // max(1, self.features[name].step_bytes)
        if isinstance(column, TableColumn) and (table := column.own_table) is not None:
            blocks = (table[start : start + rows] for start in range(0, len(table), rows))
            if all(map(_all_finite, with_progress(blocks, f"Reading {name}", "block"))):
                return int(self.lengths.sum())
        if self.features[name].has_final:
            self.gather(name, np.arange(len(self.lengths)), self.lengths[:, None])
        return sum(len(steps) for _, steps, _ in self.blocks(name))

    def _check_finite(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, values: np.ndarray
    ) -> None:
        if values.dtype.kind != "f" or _all_finite(values):
            return
        sample, position, *column = np.argwhere(~np.isfinite(values))[0].tolist()
        entry = self.entries[int(episodes[sample])]
        names = self.features[name].names
        raise mismatch(
            entry.episode.path,
            f"episode {entry.id!r}, feature {name!r}, step {steps[sample, position]}",
            "finite numbers",
            f"{values[(sample, position, *column)]} at index {column}"
            + (f" ({names[column[0]]})" if names else ""),
            f"Repair the episode, or exclude {entry.id!r}.",
        )


def _all_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:
        # NumPy has no fast half floats. These are the bit patterns with a full exponent.
        return bool(values.view(np.int16).max() < 0x7C00 and values.view(np.uint16).max() < 0xFC00)
    return bool(np.isfinite(values).all())
