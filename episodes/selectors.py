"""The columns that `qpos[0:7]`, `action[left_*]` or `action[right_arm]` stand for."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import NamedTuple

from .column_order import ColumnOrder
from .errors import DatasetError, listing, mismatch, suggestion
from .features import Feature

SELECTOR = re.compile(r"([^\[]+?)\s*\[(.*)\]\s*", re.S)
_NUMBER = r"\s*(-?\d{1,9})?\s*"
_SLICE = re.compile(f"{_NUMBER}:{_NUMBER}(?::{_NUMBER})?")


class Part(NamedTuple):
    """A stored array that goes into a feature: whole, or some columns in this order."""

    key: str
    columns: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return self.key if self.columns is None else f"{self.key}{list(self.columns)}"

    def places(self, stored: Mapping[str, Feature]) -> Sequence[int]:
        return range(stored[self.key].size) if self.columns is None else self.columns


def names_of(
    parts: Sequence[Part], stored: Mapping[str, Feature], order: ColumnOrder
) -> tuple[str, ...] | None:
    """The names of joined columns, unless no part has any."""
    if not any(part.key in order.names for part in parts):
        return None
    return tuple(
        order.names[part.key][place] if part.key in order.names else f"{part.key}[{place}]"
        for part in parts
        for place in part.places(stored)
    )


def selected(
    where: object, text: str, keys: Sequence[str], stored: Mapping[str, Feature], order: ColumnOrder
) -> list[Part]:
    """What the selector in `text` takes from these arrays, side by side."""
    for key in keys:
        if not stored[key].is_numeric or len(stored[key].shape) > 1:
            raise mismatch(where, f"keys: {text!r}", "a vector", stored[key], "Drop the selector.")
    columns = [(key, place) for key in keys for place in range(stored[key].size)]
    names = names_of(list(map(Part, keys)), stored, order) or ()
    groups = {
        group: [columns.index((key, place)) for place in places]
        for key in keys
        for group, places in order.groups(key).items()
    }
    chosen, terms = [], [own.strip() for own in text.partition("[")[2].rstrip()[:-1].split(",")]
    if terms[0] in (":", "...") and terms[1:]:
        found, fix = "NumPy's axis of steps too", f"Drop the `{terms[0]},`."
        raise mismatch(where, f"keys: {text!r}", "columns alone", found, fix)
    for term in terms:
        if not (found := _places(term, len(columns), names, groups)):
            raise _no_such_columns(
                f"{where}: keys: {text!r}", term, len(columns), [*groups, *names]
            )
        chosen += [columns[place] for place in found]
    runs = groupby(chosen, lambda column: column[0])
    return [Part(key, tuple(place for _, place in run)) for key, run in runs]


def _places(
    term: str, width: int, names: Sequence[str], groups: Mapping[str, list[int]]
) -> list[int]:
    if re.fullmatch(r"-?\d{1,9}", term):
        return [int(term) % width] if -width <= int(term) < width else []
    if match := _SLICE.fullmatch(term):
        start, stop, step = (int(bound) if bound else None for bound in match.groups())
        # Python would cut a slice that is too long in silence.
        fits = step != 0 and all(abs(bound or 0) <= width for bound in (start, stop))
        return list(range(width)[start:stop:step]) if fits else []
    if term in groups:
        return groups[term]
    if term in names:
        return [names.index(term)]
    matched = {place for place, name in enumerate(names) if fnmatchcase(name, term)}
    return sorted(matched.union(*(own for name, own in groups.items() if fnmatchcase(name, term))))


def _no_such_columns(where: str, term: str, width: int, known: list[str]) -> DatasetError:
    by_name = f", or some of {listing(known)}" if known else " (no names are stored)"
    return DatasetError(
        f"{where}: expected columns within 0:{width}{by_name}, found {term!r}. "
        f"Correct `keys`.{suggestion(term, known)}"
    )
