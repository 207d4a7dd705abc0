"""Episodes in arrays. A Python object for each would take most of a start's time and memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import ne
from typing import Any, NamedTuple, cast, overload

import numpy as np

from .bulk import Bulk
from .cached import cached
from .errors import mismatch
from .reader import Encoded, Episode, Reader, Split

_MOST_KEPT = 2**14


class Entry(NamedTuple):
    """A chosen episode, under the id that it has in the whole dataset."""

    id: str
    split: Split | None
    reader: Reader
    episode: Episode

    def read(self, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        try:
            given: Any = self.reader.read(self.episode, key, steps, out)
            if isinstance(given, np.ndarray) and not np.may_share_memory(given, out):
                self._check_filled(given, out)
        finally:
            for path in self.reader.files_of(self.episode, key):
                self.reader.pins.check(path)

    def _check_filled(self, given: np.ndarray, out: np.ndarray) -> None:
        if given.astype(out.dtype).tobytes() != out.tobytes():
            where, fix = (
                f"{type(self.reader).__name__}.read",
                "Assign them, as in `out[...] = rows`.",
            )
            raise mismatch(where, "out", "it to be filled", "that rows were returned", fix)

    def read_encoded(self, key: str, steps: np.ndarray) -> Encoded | None:
        with self.reader.pins.unchanged(*self.reader.files_of(self.episode, key)):
            return self.reader.read_encoded(self.episode, key, steps)


class Origin(NamedTuple):
    """A reader, with what is put before its ids."""

    reader: Reader
    prefix: str = ""
    bulk: Bulk | None = None


@dataclass(eq=False, repr=False)
class Entries(Sequence[Entry]):
    """An entry that a `Bulk` has vouched for is made only when it is asked for.

    Attributes:
        owners: Each episode's place in `origins`.
        rows: Its place in its reader's `Bulk`, if there is one.
        splits: Its stored split or None, as objects.
        described: Its entry, or None where a `Bulk` has vouched for it.
    """

    origins: list[Origin]
    ids: list[str]
    owners: np.ndarray
    rows: np.ndarray
    splits: np.ndarray
    lengths: np.ndarray
    described: list[Entry | None]

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Entries":
        if isinstance(entries, Entries):
            return entries
        readers = {id(entry.reader): entry.reader for entry in entries}
        places = {identity: place for place, identity in enumerate(readers)}
        return cls(
            list(map(Origin, readers.values())),
            [entry.id for entry in entries],
            np.array([places[id(entry.reader)] for entry in entries], np.int32),
            np.zeros(len(entries), np.int64),
            np.array([entry.split for entry in entries], object),
            np.array([entry.episode.length for entry in entries], np.int64),
            list(entries),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Entry]:
        if None not in self.described:
            return iter(cast(list[Entry], self.described))
        return (entry or self._made(place) for place, entry in enumerate(self.described))

    @overload
    def __getitem__(self, place: int) -> Entry: ...
    @overload
    def __getitem__(self, place: slice) -> "Entries": ...
    def __getitem__(self, place: int | slice) -> "Entry | Entries":
        if isinstance(place, slice):
            return self.take(np.arange(len(self))[place])
        return self.described[place] or self._made(place)

    def take(self, places: np.ndarray) -> "Entries":
        if len(places) == len(self) and (places[1:] > places[:-1]).all():
            return replace(self)
        arrays = (own[places] for own in (self.owners, self.rows, self.splits, self.lengths))
        owners, rows, splits, lengths = arrays
        ids, described = taken(self.ids, places), taken(self.described, places)
        return Entries(self.origins, ids, owners, rows, splits, lengths, described)

    @cached
    def is_vouched(self) -> np.ndarray:
        if not any(self.described):
            return np.ones(len(self), bool)
        return ~np.fromiter(map(bool, self.described), bool, len(self))

    @cached
    def kinds(self) -> list[tuple[int, Entry, int]]:
        """In order, each episode that may be like no other: its place, and how many it stands for."""
        counts = dict.fromkeys(np.flatnonzero(~self.is_vouched).tolist(), 1)
        for owner in range(len(self.origins)) if len(counts) < len(self) else ():
            if len(alike := np.flatnonzero(self.is_vouched & (self.owners == owner))):
                counts[int(alike[0])] = len(alike)
        return [(place, self[place], counts[place]) for place in sorted(counts)]

    @cached
    def holders(self) -> tuple[list[Entry], np.ndarray]:
        """An entry for all episodes that lie in the same arrays, and each episode's place among those."""
        owns = [(e.reader, e.episode.path) if e.reader.shares_arrays else e.id for e in self]
        is_first = np.array([True, *map(ne, owns[1:], owns)])
        return [self[place] for place in np.flatnonzero(is_first).tolist()], is_first.cumsum() - 1

    def holds(self, test: Callable[[Entry], bool]) -> np.ndarray:
        """For each episode, what `test` says of the one in `kinds` that stands for it."""
        found = np.zeros(len(self), bool)
        for place, entry, count in self.kinds:
            alike = self.is_vouched & (self.owners == self.owners[place]) if count > 1 else place
            found[alike] = test(entry)
        return found

    def runs(self, places: range | None = None) -> Iterator[tuple[Bulk | None, range]]:
        """The places in runs, each with the `Bulk` that has vouched for all of it, if one has."""
        start, stop = (0, len(self)) if places is None else (places.start, places.stop)
        vouchers = np.where(self.is_vouched[start:stop], self.owners[start:stop], -1)
        cuts = (np.flatnonzero(vouchers[1:] != vouchers[:-1]) + 1).tolist()
        for first, end in pairwise([0, *cuts, len(vouchers)] if len(vouchers) else []):
            bulk = self.origins[vouchers[first]].bulk if vouchers[first] >= 0 else None
            yield bulk, range(start + first, start + end)

    def unchecked(self, key: str) -> np.ndarray:
        """The places of the episodes that `check_array` has to be asked about."""
        passes = np.zeros(len(self), bool)
        for owner, (reader, _, bulk) in enumerate(self.origins):
            if type(reader).check_array is Reader.check_array:
                passes[self.owners == owner] = True
            elif bulk and (own := self.is_vouched & (self.owners == owner)).any():
                passes[own] = bulk.passes(self.rows[own], key)
        return np.flatnonzero(~passes)

    def places_of(self, reader: Reader) -> np.ndarray:
        owners = (place for place, origin in enumerate(self.origins) if origin.reader is reader)
        return np.flatnonzero(self.owners == next(owners, -1))

    def episodes_of(self, reader: Reader) -> Sequence[Episode]:
        own = self.take(self.places_of(reader))
        return Episodes(own) if None in own.described else [entry.episode for entry in own]

    def local_ids(self, places: np.ndarray) -> list[str]:
        """Of some episodes of one reader, as it knows them."""
        ids, skipped = taken(self.ids, places), len(self.origins[self.owners[places[0]]].prefix)
        return [name[skipped:] for name in ids] if skipped else ids

    @cached
    def _kept(self) -> dict[int, Entry]:
        return {}

    def _made(self, place: int) -> Entry:
        if (entry := self._kept.get(place)) is None:
            name, (reader, prefix, _) = self.ids[place], self.origins[self.owners[place]]
            episode = reader.describe(name[len(prefix) :])
            assert episode is not None
            entry = Entry(name, self.splits.item(place), reader, episode)
            if len(self._kept) < _MOST_KEPT:
                self._kept[place] = entry
        return entry


class Episodes(Sequence[Episode]):
    """Those of one reader that has a `Bulk`. It may take their `rows` in place of a look at each."""

    def __init__(self, entries: Entries) -> None:
        self._entries, self.rows = entries, entries.rows

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Episode]:
        return (entry.episode for entry in self._entries)

    def __getitem__(self, place: Any) -> Any:
        found = self._entries[place]
        return Episodes(found) if isinstance(found, Entries) else found.episode


def taken(values: list[Any], places: np.ndarray) -> list[Any]:
    if len(places) and (np.diff(places) == 1).all():
        return values[places[0] : places[-1] + 1]
    return list(map(values.__getitem__, places.tolist()))
