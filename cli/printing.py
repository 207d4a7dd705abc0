"""Prints tables, JSON, and text that came from a dataset."""

import json
from collections.abc import Iterable, Sequence
from typing import Any


def printable(text: str) -> str:
    """Text from a dataset with its control characters spelled out, so that a terminal only shows it."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def print_json(reports: dict[str, Any]) -> None:
    print(json.dumps(reports.get("", reports), indent=1))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
