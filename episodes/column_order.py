"""Lines up the columns of roots that name them in different orders."""

from collections.abc import Mapping, Sequence

from .errors import listing, mismatch
from .features import Feature
from .reader import Reader


class ColumnOrder:
    """The first root that names an array's columns decides their order.

    Attributes:
        names: By stored key, the columns as they are served.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        stored: Mapping[str, Feature],
        names: Mapping[str, list[str]] | None = None,
    ) -> None:
        self._readers, self.names = readers, dict(names or {})
        self._orders: dict[str, list[list[int] | None]] = {}
        self._widths = {key: f.shape[0] for key, f in stored.items() if len(f.shape) == 1}
        for reader in readers:
            for key in self._widths.keys() - self.names.keys():
                self.names |= {key: own} if (own := self._own_names(reader, key)) else {}

    def of(self, key: str) -> list[list[int] | None]:
        """For each reader, where it keeps the served columns. None if they are in place."""
        if key not in self._orders:
            self._orders[key] = [self._order(reader, key) for reader in self._readers]
        return self._orders[key]

    def groups(self, key: str) -> dict[str, list[int]]:
        """Named groups of the served columns, on which all roots that have them agree."""
        found: dict[str, list[int]] = {}
        for reader, order in zip(self._readers, self.of(key), strict=True):
            for group, own in reader.column_groups(key).items():
                if key not in self._widths or not 0 <= own.start < own.stop <= self._widths[key]:
                    continue
                places = [order.index(place) if order else place for place in own]
                if sorted(first := found.setdefault(group, places)) != sorted(places):
                    fix = "Put the datasets in a MixtureDataModule."
                    raise mismatch(reader.root, f"group {group!r} of {key!r}", first, places, fix)
        return found

    def _own_names(self, reader: Reader, key: str) -> list[str] | None:
        own = reader.column_names(key) if key in self._widths else None
        return own if own and len(set(own)) == len(own) == self._widths[key] else None

    def _order(self, reader: Reader, key: str) -> list[int] | None:
        own, served = self._own_names(reader, key), self.names.get(key)
        if not own or not served or own == served or len(own) != len(served):
            return None
        if set(own) == set(served):
            reader.remark(f"columns of {key}", f"put the columns of {key!r} in the order {served}.")
            return [own.index(name) for name in served]
        if any(name in served and served[place] != name for place, name in enumerate(own)):
            fix = "Give them the same names, or put the datasets in a MixtureDataModule."
            raise mismatch(reader.root, f"columns of {key!r}", listing(served), listing(own), fix)
        message = f"the columns of {key!r} are {own}, and are taken for {served} by their places."
        reader.remark(f"columns of {key}", message)
        return None
