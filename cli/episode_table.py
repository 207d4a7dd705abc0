"""`inspect --episodes`: the episode table, printed or saved."""

import json
from pathlib import Path
from typing import Any

from ..episodes.errors import import_extra
from ..storage.files import atomic_write, expand
from ..storage.labels import PARQUET_SUFFIXES
from ..storage.spreadsheets import write_csv
from .errors import UsageError
from .printing import print_table
from .tools import datasets_of


def show(module: Any, out: str | None, as_json: bool) -> None:
    path = None if out is None else _checked(expand(out), module)
    columns = module.feed.plain_table().plain()
    rows = list(zip(*columns.values(), strict=True))
    if path is not None:
        (_write_parquet if path.suffix.lower() in PARQUET_SUFFIXES else write_csv)(path, columns)
    if as_json:
        print(json.dumps([dict(zip(columns, row, strict=True)) for row in rows], indent=1))
    elif path is not None:
        print(f"Saved {len(rows):,} episodes to {path}")
    else:
        print_table([list(columns), *(list(map(_cell, row)) for row in rows)])


def _checked(path: Path, module: Any) -> Path:
    if path.suffix.lower() not in (".csv", *PARQUET_SUFFIXES):
        raise UsageError(
            f"--out: expected a name that ends in .csv or .parquet, found {path.name!r}."
        )
    datasets = list(datasets_of(module).values())
    for root in (reader.root for dataset in datasets for reader in dataset.data.readers):
        if path.resolve().is_relative_to(root.resolve()):
            raise UsageError(f"--out: expected a file outside the dataset {root}, found {path}.")
    for labels in filter(None, (each.feed.options.labels for each in [module, *datasets])):
        if expand(labels).resolve() == path.resolve():
            raise UsageError(
                f"--out: {path} holds the labels, and would lose rows. Name another file."
            )
    return path


def _write_parquet(path: Path, columns: dict[str, list[Any]]) -> None:
    arrow, parquet = import_extra("pyarrow", "table"), import_extra("pyarrow.parquet", "table")
    with atomic_write(path) as file:
        parquet.write_table(arrow.table(columns), sink := arrow.BufferOutputStream())
        file.write(sink.getvalue())


def _cell(value: Any) -> Any:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else value
