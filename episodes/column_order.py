"""Lines up the columns of roots that name them in different orders."""

import re
from collections.abc import Collection, Mapping, Sequence

from .errors import listing, mismatch
from .features import Feature
from .reader import Reader

_FIX = "Give them the same names, or put the datasets in a MixtureDataModule."

_Groups = dict[str, list[int]]


class _Stated:
    """What a reader says of its columns, without its files or the keys to their storage."""

    def __init__(self, reader: "Reader | _Stated", keys: Collection[str]) -> None:
        self.root = str(reader.root)
        self.column_names = {key: reader.column_names(key) for key in keys}.get
        self._groups = {key: reader.column_groups(key) for key in keys}

    def column_groups(self, key: str) -> Mapping[str, range]:
        return self._groups.get(key, {})

    def remark(self, topic: str, message: str) -> None:
        """The reader has done so."""


_Root = Reader | _Stated


class _Names(dict[str, list[str]]):
    """With the roots that decided them, whose groups and repeated names other roots follow too."""

    roots: Sequence[_Root] = ()
    vectors: Sequence[str] = ()

    def __getstate__(self) -> Mapping[str, object]:
        return vars(self) | {"roots": [_Stated(root, self.vectors) for root in self.roots]}


class ColumnOrder:
    """The first root that names an array's columns decides their order."""

    def __init__(
        self,
        readers: Sequence[Reader],
        stored: Mapping[str, Feature],
        names: Mapping[str, list[str]] | None = None,
    ) -> None:
        self._readers, self._names = readers, dict(names or {})
        self._roots = [*(names.roots if isinstance(names, _Names) else ()), *readers]
        self._orders: dict[str, list[list[int] | None]] = {}
        self._widths = {key: f.shape[0] for key, f in stored.items() if len(f.shape) == 1}
        for reader in readers:
            for key in self._widths.keys() - self._names.keys():
                self._names |= {key: own} if (own := self._own_names(reader, key)) else {}

    @property
    def names(self) -> Mapping[str, list[str]]:
        """By stored key, the columns as they are served."""
        names = _Names(self._names)
        names.roots, names.vectors = self._roots, list(self._widths)
        return names

    def of(self, key: str) -> list[list[int] | None]:
        """For each reader, where it keeps the served columns. None if they are in place."""
        if key not in self._orders:
            orders = self._all_orders(key)
            self._orders[key] = [orders[reader] for reader in self._readers]
        return self._orders[key]

    def groups(self, key: str) -> dict[str, list[int]]:
        """Named groups of the served columns, on which all roots that have them agree."""
        found: dict[str, list[int]] = {}
        for reader, order in zip(self._readers, self.of(key), strict=True):
            for group, places in self._own_groups(reader, key, order).items():
                if sorted(first := found.setdefault(group, places)) != sorted(places):
                    fix = "Put the datasets in a MixtureDataModule."
                    raise mismatch(reader.root, f"group {group!r} of {key!r}", first, places, fix)
        return found

    def _stored_names(self, reader: _Root, key: str) -> list[str] | None:
        own = reader.column_names(key) if key in self._widths else None
        return own if own and len(own) == self._widths[key] else None

    def _own_names(self, reader: _Root, key: str) -> list[str] | None:
        """Only names that tell the columns apart."""
        own = self._stored_names(reader, key)
        return own if own and len(set(own)) == len(own) else None

    def _own_groups(self, reader: _Root, key: str, order: list[int] | None = None) -> _Groups:
        return {
            group: [order.index(place) if order else place for place in own]
            for group, own in reader.column_groups(key).items()
            if 0 <= own.start < own.stop <= self._widths.get(key, 0)
        }

    def _all_orders(self, key: str) -> dict[_Root, list[int] | None]:
        readers = self._roots
        orders: dict[_Root, list[int] | None]
        orders = {reader: self._by_names(reader, key) for reader in self._readers}
        if len(readers) == 1:
            return orders
        stored = (self._stored_names(reader, key) for reader in readers)
        served = self._names.get(key) or next(filter(None, stored), None)
        named = [reader for reader in readers if self._own_names(reader, key)]
        others = [
            reader
            for reader in readers
            if reader not in named or _only_count(self._own_names(reader, key), served)
        ]
        if not others:
            return orders
        usual: _Groups = {}
        # The roots whose names are served stay as they are, so their groups come first.
        for reader in dict.fromkeys([*named, *readers]):
            if reader in others:
                orders[reader] = self._by_groups(reader, key, served, usual)
            elif reader not in orders:
                orders[reader] = self._by_names(reader, key)
            usual = usual or self._own_groups(reader, key, orders[reader])
        return orders

    def _by_names(self, reader: _Root, key: str) -> list[int] | None:
        own, served = self._own_names(reader, key), self._names.get(key)
        if not own or not served or own == served or len(own) != len(served):
            return None
        if set(own) == set(served):
            reader.remark(f"columns of {key}", f"put the columns of {key!r} in the order {served}.")
            return [own.index(name) for name in served]
        _take_by_places(reader, key, own, served)
        return None

    def _by_groups(
        self, reader: _Root, key: str, served: list[str] | None, usual: _Groups
    ) -> list[int] | None:
        """For columns whose names are absent, repeat or only count."""
        names, groups = self._stored_names(reader, key), self._own_groups(reader, key)
        names = (
            None if _only_count(names, served) or len(served or ()) != len(names or ()) else names
        )
        places, what = list(range(self._widths.get(key, 0))), f"columns of {key!r}"
        shared, order = [group for group in usual if group in groups], places.copy()
        for group in shared:
            own = groups[group]
            if names and served and len(by_name := {names[p]: p for p in own}) == len(own):
                wanted = [served[place] for place in usual[group]]
                own = [by_name[name] for name in wanted] if set(wanted) == set(by_name) else own
            for place, source in zip(usual[group], own, strict=False):
                order[place] = source
        moved = {group: sorted(order[place] for place in usual[group]) for group in shared}
        if sorted(order) != places or any(moved[group] != groups[group] for group in shared):
            if any(usual[group][0] != groups[group][0] for group in shared):
                raise mismatch(reader.root, f"groups of the {what}", usual, groups, _FIX)
            order = places  # Only their ends differ, which `groups` refuses if one is used.
        if names and served and (in_order := [names[place] for place in order]) != served:
            _take_by_places(reader, key, in_order, served)
        if order != places:
            message = f"put the {what} in the order of the groups {listing(shared)}."
            reader.remark(f"columns of {key}", message)
            return order
        if usual and groups and not shared:
            message = f"the {what} form {listing(groups)}, and are taken for {listing(usual)}"
            reader.remark(f"columns of {key}", f"{message} by their places.")
        return None


def _take_by_places(reader: _Root, key: str, own: list[str], served: list[str]) -> None:
    """Names that differ are no sign of another order, unless one stands in two places."""
    if any(name in served and served[place] != name for place, name in enumerate(own)):
        raise mismatch(reader.root, f"columns of {key!r}", listing(served), listing(own), _FIX)
    message = f"the columns of {key!r} are {own}, and are taken for {served} by their places."
    reader.remark(f"columns of {key}", message)


def _only_count(own: list[str] | None, served: list[str] | None) -> bool:
    """Names such as motor_0 and motor_1 in both say nothing but the place."""
    return own == served and len({re.sub(r"\d+", "", name) for name in own or ()}) == 1
