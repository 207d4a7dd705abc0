"""Opening parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..episodes.errors import import_extra
from ..episodes.scalars import as_written
from .files import for_library, unreadable


@contextmanager
def opened(path: Path, extra: str = "lerobot") -> Iterator[Any]:
    arrow, parquet = import_extra("pyarrow", extra), import_extra("pyarrow.parquet", extra)
    try:
        with parquet.ParquetFile(for_library(path)) as file:
            yield file
    except (OSError, arrow.ArrowException) as error:
        raise unreadable(path, "a parquet file", error) from error


def read_table(path: Path, skip: str = "\0") -> Any:
    """All columns whose names do not start with `skip`."""
    with opened(path) as file:
        return file.read(
            [n for n in file.schema_arrow.names if not n.startswith(skip)], use_threads=False
        )


def plain_values(column: Any) -> list[Any]:
    """As Python's own. Decimals and durations become floats, and dates and times text."""
    kind = str(column.type)
    if kind in ("float", "halffloat"):
        return as_written(column.to_numpy(zero_copy_only=False))
    if kind.startswith("decimal"):
        return column.cast("float64").to_pylist()
    values = column.to_pylist()
    if kind.startswith("duration"):
        return [None if value is None else value.total_seconds() for value in values]
    if kind.startswith(("date", "time")):  # A day without its midnight compares as people expect.
        return [None if value is None else str(value).removesuffix(" 00:00:00") for value in values]
    return values
