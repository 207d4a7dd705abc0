"""The episodes that a split must keep together: copies with their source, and groups."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .entries import Entries, Entry
from .errors import listing, mismatch
from .reader import Split


@dataclass(frozen=True)
class Marks:
    """What the episode table says about the split. Each sequence has a value for each episode.

    Attributes:
        named: For `val` and `test`, whether an episode is to be there.
        groups: Episodes with one value stay together.
        strata: Each value is to get its share.
        known_groups: The sides that other datasets have given to values of `groups`, by `as_key`.
    """

    named: Mapping[Split, np.ndarray] = field(default_factory=dict)
    groups: Sequence[Any] | None = None
    strata: Sequence[Any] | None = None
    known_groups: Mapping[Any, Split] = field(default_factory=dict)


class Units:
    """Episodes that go to one side together: a source with its copies, or a whole group.

    Attributes:
        of_episode: For each episode, the index of its unit's first source.
        sizes: For each unit in order, its number of sources.
    """

    def __init__(self, entries: Entries, sources: list[int], marks: Marks, where: str) -> None:
        self._entries, self._marks, self.where = entries, marks, where
        self._sources, self.of_episode = sorted(set(sources)), sources
        self.are_marked = marks.groups is not None or marks.strata is not None
        for option, values in (("group_by", marks.groups), ("stratify_by", marks.strata)):
            if empty := values and [entries.ids[i] for i in self._sources if values[i] is None]:
                fix = "Label them, or leave them out with `where`."
                raise mismatch(where, option, "a value", f"none for {listing(empty)}", fix)
        if (groups := marks.groups) is not None:
            first = {groups[index]: index for index in reversed(self._sources)}
            self.of_episode = [first[groups[source]] for source in sources]
        self.sizes = Counter(map(self.of_episode.__getitem__, self._sources))

    def name(self, unit: int) -> object:
        """The same whichever episodes there are beside it."""
        if self._marks.groups is not None:
            value = self._marks.groups[unit]
            return int(value) if isinstance(value, float) and value.is_integer() else value
        if (entry := self._entries.described[unit]) is None:
            return self._entries.ids[unit]
        name, _, _, episode = entry
        return name.removesuffix(episode.id) + episode.source if episode.source else name

    def sides(self, settled: Mapping[int, Split]) -> dict[int, Split]:
        if (cut := self._first_mixed(settled.get)) is not None:
            found = f"{self.name(cut)!r} only partly held out by the stored split or a condition"
            fix = "Hold out whole groups, or set val_fraction and test_fraction."
            raise mismatch(self.where, "group_by", "each group on one side", found, fix)
        return {self.of_episode[index]: side for index, side in settled.items()}

    def pinned(self, by_id: Mapping[str, Split]) -> dict[int, Split]:
        sides: dict[int, Split] = {}
        for name, unit in zip(self._entries.ids, self.of_episode, strict=True) if by_id else ():
            if (side := by_id.get(name)) is None:
                continue
            if self._marks.groups is not None and sides.get(unit, side) != side:
                found = f"{self.name(unit)!r} in {sides[unit]} and {side}, where its episodes were"
                fix = "Undo the change of labels, or start a new run."
                raise mismatch(self.where, "group_by", "each group on one side", found, fix)
            sides[unit] = side
        return sides

    def by_stratum(self, units: list[int]) -> list[list[int]]:
        if (strata := self._marks.strata) is None:
            return [units]
        if (cut := self._first_mixed(strata.__getitem__)) is not None:
            expected, found = "one value in each group", f"several in {self.name(cut)!r}"
            raise mismatch(self.where, "stratify_by", expected, found, "Drop it, or `group_by`.")
        piles: dict[Any, list[int]] = {}
        for unit in units:
            piles.setdefault(strata[unit], []).append(unit)
        return list(piles.values())

    def _first_mixed(self, value_of: Callable[[int], Any]) -> int | None:
        """A group whose sources differ in something."""
        sources = self._sources if self._marks.groups is not None else ()
        pairs = ((self.of_episode[index], index) for index in sources)
        return next((unit for unit, index in pairs if value_of(unit) != value_of(index)), None)


def copies_in(entries: Entries) -> list[tuple[int, Entry]]:
    return [(index, e) for index, e, _ in entries.kinds if e.episode.source is not None]


def sources_of(entries: Entries) -> list[int]:
    """For each episode, the index of the one that it is a copy of, or its own."""
    sources = list(range(len(entries)))
    if not (copies := copies_in(entries)):
        return sources
    by_id = {name: index for index, name in enumerate(entries.ids)}
    by_file_name: dict[str, list[int]] = {}
    for episode_id, index in by_id.items():
        by_file_name.setdefault(episode_id.rpartition("/")[2], []).append(index)
    for index, entry in copies:
        source = f"{entry.id.removesuffix(entry.episode.id)}{entry.episode.source}"
        # A copy that was moved away from its source is tied to every episode that may be it.
        namesakes = by_file_name.get(source.rpartition("/")[2], [])
        tied = [by_id[source]] if source in by_id else namesakes
        for member in [*tied, index] if tied else []:
            sources[_original(sources, member)] = _original(sources, tied[0])
    return [_original(sources, index) for index in range(len(entries))]


def _original(sources: list[int], index: int) -> int:
    while sources[index] != index:
        index = sources[index]
    return index
