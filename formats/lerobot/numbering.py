"""Whether a v3 table's `dataset_from_index` and the rows' `episode_index` name the same rows."""

from functools import partial
from pathlib import Path

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import mismatch
from ...storage.cache import digest
from ...storage.files import as_spelled
from ...storage.notes import Notes
from ...storage.parquet import opened
from .locations import Locations, Names
from .metadata import INFO, Metadata
from .parquet import ParquetColumns, numbers_in
from .table import grouped


class Numbering:
    """Either count may be stale or restart in each file, and then it proves nothing.

    So `dataset_from_index` is heard only where it leads each episode that the table puts into a
    file to rows of its own, of its length.
    """

    def __init__(
        self, meta: Metadata, files: Locations, columns: ParquetColumns, notes: Notes
    ) -> None:
        self._meta, self._files, self._columns, self._notes = meta, files, columns, notes
        self._disputed: dict[Names, dict[int, list[int]]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {name: own for name, own in vars(self).items() if name != "_listed"}

    def disputed(self, names: Names) -> dict[int, list[int]]:
        """By episode of a data file: its `dataset_from_index`, and whose rows begin there."""
        if names not in self._disputed:
            find = partial(self._compare, names, path := self._files.find(names))
            found = self._notes.about(path, ["from index", self._declared, names], find)
            self._disputed[names] = {index: own for index, *own in found}
        return self._disputed[names]

    def check(self, names: Names, index: int) -> None:
        if claims := self.disputed(names).get(index):
            what = f"episode {index}, whose dataset_from_index is {claims[0]}"
            expected = f"episode_index {index} in the row with that index"
            fix = f"Renumber the rows as the table is numbered, or exclude '{index}'."
            raise mismatch(self._files.find(names), what, expected, claims[1], fix)

    def _compare(self, names: Names, path: Path) -> list[list[int]]:
        outline = self._columns.outline(path)
        if "index" not in outline.names or names not in self._listed:
            return []
        (own, starts), (owners, firsts, stops) = self._listed[names], outline.pieces
        # The usual case, in which `index` need not be read.
        if np.isnan(starts).any() or np.array_equal(own[starts.argsort(kind="stable")], owners):
            return []
        column = self._columns.whole(path, "index")
        if not isinstance(column, np.ndarray) or column.size != outline.rows:
            return []
        piece_at = {start: piece for piece, start in enumerate(column.ravel()[firsts].tolist())}
        pieces = [piece_at[start] for start in starts.tolist() if start in piece_at]
        if len(piece_at) < len(owners) or len(set(pieces)) < len(own):
            return []
        if (stops - firsts)[pieces].tolist() != list(map(self._meta.length, own.tolist())):
            return []
        return np.c_[own, starts.astype(np.int64), owners[pieces]][own != owners[pieces]].tolist()

    @cached
    def _declared(self) -> str:
        paths = [as_spelled(self._meta.root / INFO), *self._meta.table_paths]
        return digest([self._notes.pins.stamps(paths), list(self._meta.unfinished)])

    @cached
    def _listed(self) -> dict[Names, tuple[np.ndarray, np.ndarray]]:
        """By data file, the episodes that the table puts there and their `dataset_from_index`."""
        starts = self._column("dataset_from_index")
        if table := self._meta.table:
            names, of_row = self._files.of_all(table)
            return {
                names[f]: (table.indices[own], starts[own]) for f, own in grouped(of_row).items()
            }
        start_of = dict(zip(self._column("episode_index").tolist(), starts.tolist(), strict=True))
        listed: dict[Names, list[int]] = {}
        for index in self._meta.episodes:
            listed.setdefault(self._files.of_data(index), []).append(index)
        return {
            names: (np.array(own), np.array([start_of.get(index, np.nan) for index in own]))
            for names, own in listed.items()
        }

    def _column(self, name: str) -> np.ndarray:
        """One of the table. NaN stands for anything but a number."""
        parts = [np.empty(0)]
        for path in self._meta.table_paths:
            with self._notes.pins.unchanged(path), opened(path) as file:
                found = numbers_in(file, name)
                parts.append(np.full(file.metadata.num_rows, np.nan) if found is None else found)
        return np.concatenate(parts)
