"""A user's own columns about episodes, from a CSV or parquet file."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..episodes.errors import listing, mismatch, suggestion
from ..episodes.scalars import Columns, of_one_kind
from .files import PathLike, existing, read_metadata
from .parquet import opened, plain_values
from .spreadsheets import parsed_csv

PARQUET_SUFFIXES = (".parquet", ".pq")
NOTE = "note"
"""The column of free text, in which a number or a `yes` is text too."""
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+ ?%?")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_LOCAL_DATE = re.compile(
    rf"(?!\d{{4}}-\d\d-\d\d)(\d\d?[./ -](\d\d?|[a-z]{{3,9}})[./ -](19|20)\d\d"
    rf"|\d\d?[/-](\d\d?|{_MONTH})[/-]\d\d|20\d\d[/-]\d\d?[/-]\d\d?|{_MONTH} \d\d?, 20\d\d)\b",
    re.IGNORECASE,
)
_ROW_IN_A_CELL = re.compile(r"(?:[\r\n]|^(?=(?s:.*)[,;|]$))([^,;\t|\r\n]+)[,;\t|]")


@dataclass(frozen=True)
class Labels:
    """For each column, the values by id. An empty cell is absent."""

    path: Path
    ids: list[str]
    columns: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, path: PathLike) -> "Labels":
        path = existing(path, "labels")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
            raise mismatch(
                path, "labels", "CSV or parquet", "a workbook", "Save it as 'CSV UTF-8'."
            )
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return cls._of(path, _read_parquet(path))
        return cls.of_csv(path, read_metadata(path))

    @classmethod
    def of_csv(cls, path: Path, content: bytes) -> "Labels":
        return cls._of(path, parsed_csv(path, content, "id", prose=[NOTE]))

    @classmethod
    def _of(cls, path: Path, columns: Columns) -> "Labels":
        ids = [as_id(value) for value in columns.pop("id")]
        if len(set(ids)) < len(ids):
            repeated = listing(name for name, count in Counter(ids).items() if count > 1)
            raise mismatch(path, "id", "each once", f"{repeated} repeated", "Keep one row of each.")
        for name in (name for name in columns if name != NOTE):
            _warn_of_odd_text(f"{path}: {name!r}", columns[name])
        return cls(path, ids, {name: _by_id(ids, values) for name, values in columns.items()})

    def under(self, prefix: str) -> "Labels":
        """The rows whose ids start with `prefix`, without it."""
        own = {name: name.removeprefix(prefix) for name in self.ids if name.startswith(prefix)}
        columns = {
            name: {own[i]: value for i, value in values.items() if i in own}
            for name, values in self.columns.items()
        }
        return Labels(self.path, list(own.values()), columns)

    def check_ids(self, chosen: Collection[str], all_ids: Callable[[], Collection[str]]) -> None:
        """An id may be of an episode that is left out, but not of none."""
        self._warn_of_swallowed_rows(chosen)
        if others := set(self.ids).difference(chosen):
            known = all_ids()
            if unknown := [name for name in self.ids if name in others and name not in known]:
                near = suggestion(unknown[0], list(known)[:5000])
                found, fix = f"unknown ones: {listing(unknown)}", f"Correct or remove them.{near}"
                raise mismatch(self.path, "id", "episodes' ids", found, fix)

    def _warn_of_swallowed_rows(self, chosen: Collection[str]) -> None:
        """A stray quote makes one cell of all that lies before the next."""
        for name, values in self.columns.items():
            texts = [value for value in set(values.values()) if isinstance(value, str)]
            starts = {as_id(i) for text in texts for i in _ROW_IN_A_CELL.findall(text)}
            if starts and (lost := starts.difference(self.ids).intersection(chosen)):
                found = (
                    f"a cell of {name!r} holds what look like the rows of {listing(sorted(lost))}"
                )
                warnings.warn(f"{self.path}: {found}. Is there a stray quote?", stacklevel=2)


def _read_parquet(path: Path) -> Columns:
    with opened(path, "table") as file:
        table = file.read(use_threads=False)
    names = [name.strip().lower() for name in table.column_names]
    if "id" not in names or len(set(names)) < len(names):
        expected = "a column 'id', and each name once"
        raise mismatch(path, "columns", expected, listing(table.column_names), "Rename them.")
    columns = dict(zip(names, map(plain_values, table.columns), strict=True))
    if nested := [field.name for field in table.schema if field.type.num_fields]:
        warnings.warn(
            f"{path}: {listing(nested)} hold no single values, and stay empty.", stacklevel=2
        )
    if None in columns["id"]:
        row = f"row {columns['id'].index(None) + 1}"
        raise mismatch(path, row, "a value for 'id'", "none", "Add it, or remove the row.")
    return {name: of_one_kind(own) for name, own in columns.items() if name[:8] != "__index_"}


def _warn_of_odd_text(where: str, values: Sequence[Any]) -> None:
    """Such text is kept as it is, and would be grouped or compared in another way than was meant."""
    texts = sorted(value for value in set(values) if isinstance(value, str))
    spellings = Counter(map(_bare, texts))
    if alike := [text for text in texts if spellings[_bare(text)] > 1]:
        warnings.warn(f"{where}: {listing(alike)} count as different values.", stacklevel=2)
    words = [text for text in texts if not _NUMBER.fullmatch(text)]
    if 0 < len(words) <= len(texts) / 2:
        warnings.warn(f"{where}: its numbers stay text, because of {listing(words)}.", stacklevel=2)
    if dates := list(filter(_LOCAL_DATE.match, texts)):
        fix = "Write them as 2026-01-31 to compare them by time."
        warnings.warn(f"{where}: dates such as {dates[0]!r} stay text. {fix}", stacklevel=2)


def _bare(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def as_id(value: Any) -> str:
    """pandas makes 7.0 of a number beside an empty cell, and Windows turns a path's slashes."""
    text = str(value).strip().replace("\\", "/")
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def _by_id(ids: list[str], values: Sequence[Any]) -> dict[str, Any]:
    return {name: value for name, value in zip(ids, values, strict=True) if value is not None}
