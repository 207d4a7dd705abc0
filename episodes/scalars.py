"""Columns that hold one plain value, or None, for each episode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Columns = dict[str, list[Any]]

TRUTHS = dict.fromkeys(["true", "yes", "wahr", "vrai", "verdadero", "vero"], True)
TRUTHS |= dict.fromkeys(["false", "no", "falsch", "faux", "falso"], False)


def of_rows(rows: Sequence[Mapping[str, Any]]) -> Columns:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def as_written(values: np.ndarray) -> list[Any]:
    """Flat, as Python's own. A float32 0.7 must not become 0.699999988, which fails `>= 0.7`."""
    if values.dtype.kind != "f" or values.dtype.itemsize >= 8:
        return values.ravel().tolist()
    narrow = values.ravel()
    wide = exact = narrow.astype(float)
    with np.errstate(all="ignore"):
        for places in range(12, -1, -1):  # The shortest that fits comes last.
            rounded = exact.round(places)
            wide = np.where(rounded.astype(narrow.dtype) == narrow, rounded, wide)
    return wide.tolist()


def of_one_kind(values: Sequence[Any]) -> list[Any]:
    """Truth values, whole numbers, numbers or text. NaN, empty text and all else become None.

    Whole numbers that a table cannot hold exactly, such as random seeds, become text.
    """
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int} and max(map(abs, filter(None, values)), default=0) >= 2**63:
        return [None if value is None else str(value) for value in values]
    if kinds <= {bool} or kinds == {int} or (kinds == {str} and "" not in values):
        return list(values)
    plain = (bool, int, float, str)
    values = [v if type(v) in plain and v == v and v != "" else None for v in values]
    if len(kinds := set(map(type, values)) - {type(None)}) < 2:
        return values
    kind = next(kind for kind in reversed(plain) if kind in kinds)
    return [None if value is None else kind(value) for value in values]


def as_truths(values: list[Any]) -> list[Any]:
    """Truth values, if the column holds nothing but 0, 1 and such words."""
    known = {v: TRUTHS.get(v.strip().lower()) if type(v) is str else None for v in set(values)}
    known |= {0: False, 1: True, "0": False, "1": True}
    is_truths = all(truth is not None for value, truth in known.items() if value is not None)
    return [known[value] for value in values] if is_truths else values


def as_key(value: Any) -> str:
    """One for 2, 2.0 and "2", since a column may be of another kind in each dataset."""
    is_whole = isinstance(value, bool | float) and float(value).is_integer()
    return str(int(value) if is_whole else value)
