"""CSV files as spreadsheets write them, and as they may safely open them."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..episodes.errors import DatasetError, mismatch
from ..episodes.scalars import TRUTHS, Columns
from .files import atomic_write, read_metadata, unreadable

MOST_TITLE_LINES = 100

_MOST_DIGITS = 100
_FORMULA = re.compile(r"'*\s*[=+\-@\t\r＝＋－＠]")  # noqa: RUF001
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_SPACES = {0xA0: " ", 0x202F: " "}
_LOOK_ALIKES = _SPACES | {0x2212: "-"}
_LOOK_ALIKES |= {ord(letter) + 0xFEE0: letter for letter in "0123456789.+-"}
_GROUPING = "[ ']"
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?:(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:(?:{_GROUPING}|[{other}])\d{{3}})+)"
        rf"(?:[{mark}]\d+)?|[{mark}]\d+)(?:[eE][-+]?\d+)?(?: ?%)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


def read_csv(path: Path, key: str) -> Columns:
    return parsed_csv(path, read_metadata(path), key)


def parsed_csv(path: Path, content: bytes, key: str, prose: Collection[str] = ()) -> Columns:
    """The columns under the first row that has a cell `key`. That one and `prose` stay text."""
    try:
        text = content.decode(json.detect_encoding(content))
        separator, above = _find_header(path, text, key)
        rows = islice(_strict_rows(path, text, separator, above), above, None)
        names = _names(next(rows))
        cells, lines = _body(path, rows, names, above + 2)
    except (UnicodeDecodeError, csv.Error) as error:
        raise unreadable(path, "CSV in UTF-8", error, "Save it as 'CSV UTF-8'.") from error
    texts: dict[str, Sequence[str]] = {}
    for place, name in enumerate(names):
        column = cells[place :: len(names)]
        if name in texts:
            raise mismatch(path, "header", "each name once", f"{name!r} twice", "Rename one.")
        if name:
            texts[name] = column
        elif place > names.index(key) and any(map(str.strip, column)):
            row = next(row for row, cell in enumerate(column) if cell.strip())
            raise _stray(path, lines[row], place, column[row])
    ids = list(map(str.strip, texts.pop(key)))
    ids = list(map(_unescaped, ids)) if "'" in text else ids
    if "" in ids:
        row = f"row {lines[ids.index('')]}"
        raise mismatch(path, row, f"a value for {key!r}", "none", "Add it, or remove the row.")
    texts = {
        n: _plainly_typed(c, _SPACES if n in prose else _LOOK_ALIKES) for n, c in texts.items()
    }
    mark = _decimal_mark(path, separator, {n: c for n, c in texts.items() if n not in prose}, lines)
    typed = {n: _as_text(c) if n in prose else _typed(c, mark) for n, c in texts.items()}
    return {key: ids} | typed


def edited_csv(
    path: Path,
    content: bytes,
    key: str,
    cells: Mapping[str, str | None],
    as_key: Callable[[str], str],
) -> bytes:
    """Content that `parsed_csv` accepts, with `cells` in the row whose key is theirs by `as_key`.

    A row or column that is absent is added, and None leaves a cell as it is. All other cells keep
    their text, and the file its encoding, separator, line ends and title.
    """
    encoding = json.detect_encoding(content)
    separator, above = _find_header(path, text := content.decode(encoding), key)
    rows = list(_strict_rows(path, text, separator, above))
    names = _names(header := rows[above])
    headers = [row for row in rows[above:] if len(row) >= len(names) and _is_header(row, names)]
    for name in (name for name in cells if name not in names):
        for row in headers:
            row[len(names) : len(names) + 1] = [name]
        names.append(name)
    body, place = [row for row in rows[above + 1 :] if row], names.index(key)
    for row in body:
        row += [""] * (len(header) - len(row))
    matching = (row for row in body if as_key(_unescaped(row[place])) == cells[key])
    if (own := next(matching, None)) is None:
        rows.append(own := [""] * len(header))
    for name, cell in cells.items():
        if cell is not None and not (name == key and own[place]):
            own[names.index(name)] = _escaped(cell)
    return _written(rows, separator, "\r\n" if "\r" in text else "\n").encode(encoding)


def write_csv(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    """Text that would be taken for a formula gets an apostrophe, which `read_csv` takes off."""
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    with atomic_write(path) as file:
        file.write(_written(map(_escaped, row) for row in rows).encode("utf-8-sig"))


def _written(rows: Iterable[Iterable[Any]], separator: str = ",", line_end: str = "\r\n") -> str:
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=line_end).writerows(rows)
    return text.getvalue()


def _names(header: list[str]) -> list[str]:
    names = [_unescaped(cell).lower() for cell in header]
    while not names[-1]:
        names.pop()
    return names


def _is_header(row: list[str], names: list[str]) -> bool:
    """Files that were joined have theirs more than once."""
    return _unescaped(row[len(names) - 1]).lower() == names[-1] and _names(row) == names


def _escaped(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescaped(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def _rows(lines: Iterable[str], separator: str, is_strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=is_strict)


def _strict_rows(path: Path, text: str, separator: str, above: int) -> Iterator[list[str]]:
    """The title's rows may hold any quotes."""
    lines, count = io.StringIO(text, newline=""), above
    yield from islice(_rows(lines, separator), above)
    try:
        for row in _rows(lines, separator, is_strict=True):
            yield row
            count += 1
    except csv.Error as error:
        expected, fix = "quotes only around a whole cell", "Remove them, or double those inside."
        raise mismatch(path, f"row {count + 1}", expected, error, fix) from error


def _find_header(path: Path, text: str, key: str) -> tuple[str, int]:
    """The separator, and how many rows stand above the header."""
    found = [
        (sum(map(bool, row)) > 1, -above, separator)
        for separator in ",;\t|"
        for above, row in enumerate(
            islice(_rows(io.StringIO(text[: 2**17], newline=""), separator), MOST_TITLE_LINES)
        )
        if key in (cell.strip().lower() for cell in row)
    ]
    if not found:
        expected = f"a column {key!r} within {MOST_TITLE_LINES} rows"
        first = next((line for line in text[:200].splitlines() if line.strip()), "")
        raise mismatch(path, "header", expected, f"{first!r} at the top", "Add that column.")
    _, above, separator = max(found, key=lambda each: each[:2])
    return separator, -above


def _body(
    path: Path, rows: Iterator[list[str]], names: list[str], first_line: int
) -> tuple[list[str], list[int]]:
    """The cells of all rows that hold values, end to end, and those rows' numbers."""
    cells, lines, width = [], [], len(names)
    for line, row in enumerate(rows, first_line):
        if len(row) != width:
            for place in (place for place in range(width, len(row)) if row[place].strip()):
                raise _stray(path, line, place, row[place])
            row = (row + [""] * width)[:width]
        if "".join(row).strip() and not _is_header(row, names):
            cells += row
            lines.append(line)
    return cells, lines


def _stray(path: Path, line: int, place: int, cell: str) -> DatasetError:
    found = f"{cell!r} in column {place + 1}, which has no name"
    fix = "Name that column, or put quotes around text that holds the separator."
    return mismatch(path, f"row {line}", "values under the header", found, fix)


def _plainly_typed(column: Sequence[str], look_alikes: dict[int, str]) -> Sequence[str]:
    """Without the look-alikes of spaces, digits and signs that editors and keyboards put in."""
    return column if "".join(column).isascii() else [c.translate(look_alikes) for c in column]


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


def _number(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _typed(column: Sequence[str], mark: str) -> list[Any]:
    values = _values_in(column)
    if values and all(value.lower() in TRUTHS for value in values):
        meanings: dict[str, Any] = {value: TRUTHS[value.lower()] for value in values}
    elif values and all(map(_NUMBERS[mark].fullmatch, values)):
        grouping = re.compile(f"{_GROUPING}|[{'.,'.replace(mark, '')}]")
        plain = {value: grouping.sub("", value).replace(mark, ".") for value in values}
        is_whole = all(
            len(text) < _MOST_DIGITS and text.lstrip("+-").isdigit() for text in plain.values()
        )
        meanings = {value: (int if is_whole else _number)(text) for value, text in plain.items()}
    else:
        return [None if text == "#N/A" else text for text in _as_text(column)]
    return list(map(meanings.get, map(str.strip, column)))


def _as_text(column: Sequence[str]) -> list[str | None]:
    return list(map({cell: _unescaped(cell) or None for cell in set(column)}.get, column))
