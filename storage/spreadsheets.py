"""CSV files as spreadsheets write them, and as they may safely open them."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..episodes.errors import mismatch
from ..episodes.scalars import TRUTHS, Columns
from .files import atomic_write, read_metadata, unreadable

MOST_TITLE_LINES = 100

_FORMULA = re.compile(r"'*\s*[=+\-@\t\r＝＋－＠]")  # noqa: RUF001
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_GROUPING = r"[ '\u00a0\u202f]"
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?:(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:(?:{_GROUPING}|[{other}])\d{{3}})+)"
        rf"(?:[{mark}]\d+)?|[{mark}]\d+)(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


def read_csv(path: Path, key: str) -> Columns:
    """The columns under the first row that has a cell `key`. That one stays text."""
    content = read_metadata(path)
    try:
        text = content.decode(json.detect_encoding(content))
        separator, above = _find_header(path, text, key)
        header, *rows = islice(_rows(text, separator, is_strict=True), above, None)
    except (UnicodeDecodeError, csv.Error) as error:
        raise unreadable(path, "CSV in UTF-8", error, "Save it as 'CSV UTF-8'.") from error
    names = [_unescaped(cell).lower() for cell in header]
    lines = [
        n for n, row in enumerate(rows, above + 2) if row != header and any(map(str.strip, row))
    ]
    rows = [rows[line - above - 2] for line in lines]
    width = max(map(len, [header, *rows]))
    padded = (row if len(row) == width else row + [""] * (width - len(row)) for row in rows)
    cells = list(zip(*padded, strict=True)) or [()] * width
    texts: dict[str, Sequence[str]] = {}
    for place, (name, column) in enumerate(zip(names + [""] * width, cells, strict=False), 1):
        if name in texts:
            raise mismatch(path, "header", "each name once", f"{name!r} twice", "Rename one.")
        if name:
            texts[name] = column
        elif place > names.index(key) and (stray := _first_filled(column)) is not None:
            found = f"{column[stray]!r} in column {place}, which has no name"
            fix = f"Name that column, or put quotes around text that holds {separator!r}."
            raise mismatch(path, f"row {lines[stray]}", "values under the header", found, fix)
    ids = list(map(_unescaped, texts.pop(key)))
    if "" in ids:
        row = f"row {lines[ids.index('')]}"
        raise mismatch(path, row, f"a value for {key!r}", "none", "Add it, or remove the row.")
    mark = _decimal_mark(path, separator, texts, lines)
    return {key: ids} | {name: _typed(column, mark) for name, column in texts.items()}


def write_csv(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    """Text that would be taken for a formula gets an apostrophe, which `read_csv` takes off."""
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(text := io.StringIO()).writerows([_escaped(cell) for cell in row] for row in rows)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode("utf-8-sig"))


def _escaped(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescaped(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def _rows(text: str, separator: str, is_strict: bool = False) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=is_strict)


def _find_header(path: Path, text: str, key: str) -> tuple[str, int]:
    """The separator, and how many rows stand above the header."""
    found = [
        (sum(map(bool, row)) > 1, -above, separator)
        for separator in ",;\t|"
        for above, row in enumerate(islice(_rows(text[: 2**17], separator), MOST_TITLE_LINES))
        if key in (cell.strip().lower() for cell in row)
    ]
    if not found:
        expected = f"a column {key!r} within {MOST_TITLE_LINES} rows"
        first = next((line for line in text[:200].splitlines() if line.strip()), "")
        raise mismatch(path, "header", expected, f"{first!r} at the top", "Add that column.")
    _, above, separator = max(found, key=lambda each: each[:2])
    return separator, -above


def _first_filled(column: Sequence[str]) -> int | None:
    return next((row for row, cell in enumerate(column) if cell.strip()), None)


def _values_in(column: Sequence[str]) -> set[str]:
    return {cell for cell in map(str.strip, set(column)) if cell.lower() not in _MISSING}


def _decimal_mark(
    path: Path, separator: str, texts: Mapping[str, Sequence[str]], lines: list[int]
) -> str:
    """The one that all the file's columns of numbers can be read with."""
    marks, doubtful = {".", ","}, {}
    for name, column in texts.items():
        values = _values_in(column)
        marked = {value for value in values if "." in value or "," in value}
        fits = {
            m for m, number in _NUMBERS.items() if marked and all(map(number.fullmatch, marked))
        }
        if not marked or not all(_NUMBERS["."].fullmatch(value) for value in values - marked):
            continue
        if fits & marks:
            marks &= fits
            doubtful |= dict.fromkeys(marked, name)
        elif all(any(number.fullmatch(v) for number in _NUMBERS.values()) for v in marked):
            found = f"both, as in {sorted(marked)[:4]}"
            raise mismatch(path, repr(name), "decimal points or commas", found, "Use one of them.")
    usual = "," if separator == ";" else "."
    if len(marks) == 2 and (odd := [value for value in sorted(doubtful) if usual not in value]):
        name = doubtful[odd[0]]
        line = lines[[cell.strip() for cell in texts[name]].index(odd[0])]
        found = f"{odd[0]!r}, which may have decimals or thousands"
        fix = "Write it without a mark for thousands, or with another decimal place."
        raise mismatch(path, f"row {line}, {name!r}", "a plain number", found, fix)
    return usual if usual in marks else marks.pop()


def _typed(column: Sequence[str], mark: str) -> list[Any]:
    values = _values_in(column)
    if values and all(value.lower() in TRUTHS for value in values):
        meanings: dict[str, Any] = {value: TRUTHS[value.lower()] for value in values}
    elif values and all(map(_NUMBERS[mark].fullmatch, values)):
        grouping = re.compile(f"{_GROUPING}|[{'.,'.replace(mark, '')}]")
        plain = {value: grouping.sub("", value).replace(mark, ".") for value in values}
        is_whole = all(len(text) < 19 and text.lstrip("+-").isdigit() for text in plain.values())
        meanings = {value: (int if is_whole else float)(text) for value, text in plain.items()}
    else:
        meanings = {cell.strip(): _unescaped(cell) or None for cell in set(column)}
    return [meanings.get(cell.strip()) for cell in column]
