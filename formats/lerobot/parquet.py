"""Columns of parquet files as arrays, and encoded images in them with random access."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...episodes.errors import import_extra, listing, mismatch
from ...storage.cache import Cache
from ...storage.files import inside, read_spans, unreadable
from ...storage.notes import Notes


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow, parquet = import_extra("pyarrow", "lerobot"), import_extra("pyarrow.parquet", "lerobot")
    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except (OSError, arrow.ArrowException) as error:
        raise unreadable(path, "a whole parquet file", error) from error


def read_table(path: Path, skip: str = "\0") -> Any:
    """All columns whose names do not start with `skip`."""
    with _opened(path) as file:
        return file.read(
            [n for n in file.schema_arrow.names if not n.startswith(skip)], use_threads=False
        )


def first_row(path: Path) -> Any:
    with _opened(path) as file:
        row = next(file.iter_batches(1, use_threads=False), None)
    if row is None:
        raise mismatch(path, "rows", "at least one", "none", "Copy it again.")
    return row


def as_array(column: Any) -> np.ndarray:
    """Nested lists as further axes. Raises ValueError for gaps, ragged lists and structs."""
    shape = [len(column)]
    while hasattr(column.type, "value_type") and not hasattr(column.type, "index_type"):
        lengths = column.value_lengths().to_numpy(zero_copy_only=False)
        if column.null_count or (lengths != lengths[0]).any():
            raise ValueError(f"lists of unequal length at row {np.argmax(lengths != lengths[0])}")
        shape.append(int(lengths[0]))
        column = column.flatten()
    values = column.to_numpy(zero_copy_only=False)
    is_text = "string" in str(column.type) and not column.type.num_fields
    if not (
        is_text
        or values.dtype.kind == "f"
        or (values.dtype.kind in "iub" and not column.null_count)
    ):
        raise ValueError(f"{column.type} with {column.null_count} nulls")
    return values.reshape(shape)


class ParquetColumns:
    """Reads in order cost one pass over each file's column."""

    def __init__(self, root: Path, cache: Cache, notes: Notes) -> None:
        self._root, self._cache, self._notes = root, cache, notes
        self._last: tuple[Path, str, np.ndarray] | None = None
        self._episode_rows: dict[Path, dict[int, tuple[int, int]]] = {}
        self._unpacked: dict[tuple[Path, str], tuple[Path, np.ndarray]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": None}

    def values(self, path: Path, key: str) -> np.ndarray:
        last = self._last
        if last is None or last[:2] != (path, key):
            with _opened(path) as file:
                self._check_column(path, file, key)
                column = file.read([key], use_threads=False).column(key).combine_chunks()
            try:
                last = self._last = path, key, as_array(column)
            except (ValueError, IndexError) as found:
                raise mismatch(
                    path, repr(key), "values of one shape", found, "Repair the file."
                ) from None
        return last[2]

    def row_count(self, path: Path) -> int:
        def count() -> int:
            with _opened(path) as file:
                return file.metadata.num_rows

        return self._notes.about(path, "rows", count)

    def episode_rows(self, path: Path) -> dict[int, tuple[int, int]]:
        """Each episode's first row and the row after its last."""

        def find() -> list[tuple[int, int, int]]:
            owners = self.values(path, "episode_index").ravel()
            bounds = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(owners)]
            return [(int(owners[a]), a, b) for a, b in pairwise(bounds)]

        if path not in self._episode_rows:
            found = self._notes.about(path, "episodes", find)
            self._episode_rows[path] = {episode: (a, b) for episode, a, b in found}
        return self._episode_rows[path]

    def encoded(self, path: Path, key: str, rows: np.ndarray) -> list[bytes]:
        """Images, still encoded. Parquet compresses whole pages, so they are copied out once."""
        if (path, key) not in self._unpacked:
            unpacked = self._cache.file(
                ["images", self._notes.pins.stamp(path), key], partial(self._unpack, path, key)
            )
            count = self.row_count(path) + 1
            offsets = np.fromfile(
                unpacked, "<i8", count, offset=unpacked.stat().st_size - 8 * count
            )
            self._unpacked[path, key] = unpacked, offsets
        unpacked, offsets = self._unpacked[path, key]
        return read_spans(
            unpacked, zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
        )

    def image_bytes(self, cell: dict[str, Any] | None) -> bytes:
        if cell and not cell.get("bytes") and cell.get("path"):
            path = inside(self._root, cell["path"])
            try:
                return path.read_bytes()
            except OSError as error:
                raise unreadable(path, "an image", error) from error
        return (cell or {}).get("bytes") or b""

    def _unpack(self, path: Path, key: str, out: BinaryIO) -> None:
        """The images end to end, and then their offsets."""
        offsets = [0]
        with self._notes.pins.unchanged(path), _opened(path) as file:
            self._check_column(path, file, key)
            for batch in file.iter_batches(64, columns=[key], use_threads=False):
                for cell in batch.column(key).to_pylist():
                    offsets.append(offsets[-1] + out.write(self.image_bytes(cell)))
        out.write(np.array(offsets, "<i8").tobytes())

    def _check_column(self, path: Path, file: Any, key: str) -> None:
        if key not in file.schema_arrow.names:
            found = f"only {listing(file.schema_arrow.names)}"
            raise mismatch(path, repr(key), "this column", found, "Exclude its episodes.")
