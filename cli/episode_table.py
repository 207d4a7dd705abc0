"""`inspect --episodes`: the episode table, printed or saved."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..episodes.errors import DatasetError, import_extra, listing
from ..storage.files import atomic_write
from ..storage.labels import PARQUET_SUFFIXES, Labels
from ..storage.spreadsheets import write_csv
from .errors import UsageError
from .outputs import checked_out
from .printing import counted, print_table


def show(module: Any, out: str | None, as_json: bool) -> None:
    path = None if out is None else checked_out(out, module)
    columns = module.feed.plain_table().plain()
    rows = list(zip(*columns.values(), strict=True))
    if path is not None:
        _check_file(path, columns)
        (_write_parquet if path.suffix.lower() in PARQUET_SUFFIXES else write_csv)(path, columns)
    if as_json:
        print(json.dumps([dict(zip(columns, row, strict=True)) for row in rows], indent=1))
    elif path is not None:
        print(f"Saved {counted(len(rows), 'episode')} to {path}")
    else:
        print_table([list(columns), *(list(map(_cell, row)) for row in rows)])


def _check_file(path: Path, names: Collection[str]) -> None:
    if path.suffix.lower() not in (".csv", *PARQUET_SUFFIXES):
        raise UsageError(
            f"--out: expected a name that ends in .csv or .parquet, found {path.name!r}."
        )
    labels = _labels_in(path) if path.exists() else []
    # A file without `length` is no saved table, so its values are a user's own.
    ours = {name.strip().lower() for name in names} if "length" in labels else ()
    if lost := [n for n in labels if n not in ours]:
        raise UsageError(f"--out: {path} would lose {listing(lost)}. Name another file.")


def _labels_in(path: Path) -> list[str]:
    with suppress(DatasetError):
        return [name for name, values in Labels.read(path).columns.items() if values]
    return []


def _write_parquet(path: Path, columns: dict[str, list[Any]]) -> None:
    arrow, parquet = import_extra("pyarrow", "table"), import_extra("pyarrow.parquet", "table")
    with atomic_write(path) as file:
        parquet.write_table(arrow.table(columns), sink := arrow.BufferOutputStream())
        file.write(sink.getvalue())


def _cell(value: Any) -> Any:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else value
