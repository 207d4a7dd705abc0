"""The episode table, as plain columns. pandas is imported only for those who ask for a frame."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...episodes.errors import import_extra, listing, mismatch, suggestion
from ...episodes.scalars import Columns, as_truths, of_one_kind
from ...storage import EpisodeStore

_LEADING = ("id", "dataset", "length", "split", "task", "seconds", "success", "return")


@dataclass(frozen=True)
class Table:
    """A row for each episode. Names are told apart without regard to case, as in SQL."""

    where: str
    columns: Columns

    @classmethod
    def of(
        cls,
        data: EpisodeStore,
        steps_lost: int,
        stored: Columns,
        labels: Mapping[str, Mapping[str, Any]],
    ) -> "Table":
        lengths = data.lengths - steps_lost
        own: Columns = {"id": data.ids, "length": lengths.tolist()}
        if data.traits.fps:
            own["seconds"] = (lengths / data.traits.fps).tolist()
        splits = data.entries.splits.tolist()
        others = {"stored_split": splits} if {"val", "test"}.intersection(splits) else {}
        others |= {_beside_ours(name, "stored", own): values for name, values in stored.items()}
        return cls(data.where, own | others).labelled(labels, list(own))

    def labelled(self, labels: Mapping[str, Mapping[str, Any]], ours: Sequence[str]) -> "Table":
        """A label takes the place of a stored value, but never of one of our own columns."""
        own = {name: self.columns[name] for name in ours if name in self.columns}
        others = {name: values for name, values in self.columns.items() if name not in own}
        for name, by_id in labels.items():
            values = list(map(by_id.get, self.ids))
            if name in own and all(v in (None, w) for v, w in zip(values, own[name], strict=True)):
                continue
            values = as_truths(values) if name == "success" else values
            name = _beside_ours(name, "label", own)
            name = _spelled_as(name, others) or name
            both = zip(values, others.get(name, values), strict=True)
            others[name] = of_one_kind([old if _stays(old, new) else new for new, old in both])
        return Table(self.where, own | others)

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        names = {name.lower(): name for table in tables for name in table.columns}.values()
        columns = {n: of_one_kind([v for table in tables for v in table.get(n)]) for n in names}
        return cls(", ".join(table.where for table in tables), columns)

    @property
    def ids(self) -> list[str]:
        return self.columns["id"]

    def get(self, name: str) -> list[Any]:
        return self.columns.get(_spelled_as(name, self.columns) or "") or [None] * len(self.ids)

    def column(self, option: str, name: str) -> list[Any]:
        if not (found := _spelled_as(name, self.columns)):
            fix = f"Correct it, or add the column with `labels`.{suggestion(name, self.columns)}"
            raise mismatch(self.where, option, f"one of {self.listed}", repr(name), fix)
        return self.columns[found]

    def filled(self, option: str, name: str) -> list[Any]:
        """A column that has a value in every row."""
        if None in (values := self.column(option, name)):
            empty = listing(i for i, value in zip(self.ids, values, strict=True) if value is None)
            fix = f'Label them, or leave them out with where="{name} IS NOT NULL".'
            raise mismatch(self.where, option, f"a value of {name!r}", f"none for {empty}", fix)
        return values

    @property
    def listed(self) -> str:
        return "the columns " + ", ".join(map(repr, self._in_order()))

    def rows(self, places: Sequence[int] | np.ndarray) -> "Table":
        places = np.asarray(places).tolist()
        columns = {name: list(map(own.__getitem__, places)) for name, own in self.columns.items()}
        return Table(self.where, columns)

    def adding(self, **columns: list[Any]) -> "Table":
        return Table(self.where, self.columns | columns)

    def in_mixture(self, dataset: str) -> "Table":
        ours = {"id": [f"{dataset}/{i}" for i in self.ids], "dataset": [dataset] * len(self.ids)}
        columns = dict(self.columns)
        name = _spelled_as("dataset", columns)
        if name and set(own := columns.pop(name)) - {dataset, None}:
            columns[f"stored_{name}"] = own
        return Table(self.where, columns | ours)

    def plain(self) -> Columns:
        return {name: self.columns[name] for name in self._in_order()}

    def frame(self) -> Any:
        """A new DataFrame. A column with gaps gets one of pandas' types that allow them."""
        pandas = import_extra("pandas", "table")
        return pandas.DataFrame({name: _array(pandas, own) for name, own in self.plain().items()})

    def _in_order(self) -> list[str]:
        return list(dict.fromkeys([*filter(self.columns.__contains__, _LEADING), *self.columns]))


def _spelled_as(name: str, known: Mapping[str, Any]) -> str | None:
    wanted = name.strip().lower()
    return name if name in known else next((own for own in known if own.lower() == wanted), None)


def _stays(stored: Any, label: Any) -> bool:
    """Also text such as the version `1.10`, which a saved table gives back as a number."""
    if type(stored) is str and type(label) in (int, float):
        with suppress(ValueError):
            return type(label)(stored) == label
    return label is None


def _beside_ours(name: str, prefix: str, own: Columns) -> str:
    is_taken = name.lower() in own or name.lower() == "split"
    return f"{prefix}_{name}" if is_taken else name


def _array(pandas: Any, values: list[Any]) -> Any:
    kind = type(next((value for value in values if value is not None), 0.0))
    if kind is str:
        return values
    if kind is float or None not in values:
        return np.array(values, float if kind is float else None)
    return pandas.array(values, "boolean" if kind is bool else None)
