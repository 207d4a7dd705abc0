"""Encoded images in parquet rows, or in files that the rows name, with random access."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...episodes.errors import mismatch
from ...storage.cache import Cache, digest
from ...storage.files import inside, stamps, unreadable
from ...storage.joined_files import JoinedFiles, write_joined
from ...storage.notes import Notes
from ...storage.parquet import opened
from .hub import Snapshot
from .parquet import ParquetColumns, check_column


class EncodedImages:
    """Parquet compresses whole pages, so a file's images are copied into the cache once."""

    def __init__(
        self,
        root: Path,
        cache: Cache,
        notes: Notes,
        columns: ParquetColumns,
        snapshot: Snapshot | None,
    ) -> None:
        self._root, self._cache, self._notes = root, cache, notes
        self._columns, self._snapshot = columns, snapshot
        self._linked: dict[tuple[Path, str], tuple[str, dict[int, Path]]] = {}
        self._unpacked: dict[tuple[Path, str], JoinedFiles] = {}

    def read(self, path: Path, key: str, rows: np.ndarray) -> list[bytes]:
        if (path, key) not in self._unpacked:
            facts = ["images", self._notes.pins.stamp(path), key, self.fingerprint(path, key)]
            unpacked = self._cache.file(facts, partial(self._unpack, path, key))
            self._unpacked[path, key] = JoinedFiles(unpacked, self._columns.outline(path).rows)
        return self._unpacked[path, key].read(rows)

    def check(self, path: Path, key: str, rows: range) -> None:
        check_column(path, self._columns.outline(path).names, key)
        absent = self._first_look(path, key)[1]
        for row in filter(absent.__contains__, rows if absent else ()):
            fix = "Copy it, or exclude the episode."
            raise mismatch(absent[row], f"{key!r}, row {row}", "an image", "none", fix)

    def fingerprint(self, path: Path, key: str) -> str:
        """Of the files that the rows name, as this run first saw them."""
        return self._first_look(path, key)[0]

    def first(self, path: Path, key: str, cell: Any) -> bytes:
        """A file's first image that is there. `cell` is its first row's."""
        if not (absent := self._first_look(path, key)[1]):
            return self._bytes_of(cell)
        present = (cell for row, cell in enumerate(self._cells(path, key)) if row not in absent)
        return self._bytes_of(next(present, None))

    def _bytes_of(self, cell: Any) -> bytes:
        if not isinstance(cell, dict):
            return cell if isinstance(cell, bytes) else b""
        if cell.get("bytes") or not cell.get("path"):
            return cell.get("bytes") or b""
        try:
            return inside(self._root, cell["path"]).read_bytes()
        except OSError as error:
            raise unreadable(inside(self._root, cell["path"]), "an image", error) from error

    def _first_look(self, path: Path, key: str) -> tuple[str, dict[int, Path]]:
        if (path, key) not in self._linked:
            self._linked[path, key] = self._look(path, key)
        return self._linked[path, key]

    def _look(self, path: Path, key: str) -> tuple[str, dict[int, Path]]:
        """A digest of the files that rows name, and by row, where images are absent."""
        if self._notes.about(path, ["embeds", key], lambda: _embeds_all(path, key)):
            return "", {}
        facts = ["image paths", self._notes.pins.stamp(path), key]
        named = self._cache.json(facts, lambda: self._named(path, key))
        if self._snapshot:
            self._snapshot.fetch([name] for _, name in named if name)
        files = {row: inside(self._root, name) for row, name in named if name}
        found = dict(zip(files, stamps(files.values()), strict=True))
        return digest(found), {row: files.get(row, path) for row, _ in named if not found.get(row)}

    def _named(self, path: Path, key: str) -> list[tuple[int, str | None]]:
        cells = (c if isinstance(c, dict) else {"bytes": c} for c in self._cells(path, key))
        return [(row, cell.get("path")) for row, cell in enumerate(cells) if not cell.get("bytes")]

    def _cells(self, path: Path, key: str) -> Iterator[Any]:
        check_column(path, self._columns.outline(path).names, key)
        with self._notes.pins.unchanged(path), opened(path) as file:
            for batch in file.iter_batches(64, columns=[key], use_threads=False):
                yield from batch.column(key).to_pylist()

    def _unpack(self, path: Path, key: str, out: BinaryIO) -> None:
        (then, absent), cells = self._first_look(path, key), enumerate(self._cells(path, key))
        write_joined(out, (b"" if row in absent else self._bytes_of(cell) for row, cell in cells))
        if self._look(path, key)[0] != then:
            expected, fix = "the images that this run started with", "Start again."
            raise mismatch(path, repr(key), expected, "some edited, replaced or removed", fix)


def _embeds_all(path: Path, key: str) -> bool:
    """By the file's statistics, which spare a pass over the images."""
    with opened(path) as file:
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        chunks = (group.column(place) for group in groups for place in range(group.num_columns))
        found = [chunk.statistics for chunk in chunks if chunk.path_in_schema == f"{key}.bytes"]
    return bool(found) and all(
        each is not None and each.has_null_count and not each.null_count and each.min != b""
        for each in found
    )
