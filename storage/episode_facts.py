"""What a dataset stores about each episode as a whole. No image is decoded for it."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from ..episodes.errors import DatasetError
from ..episodes.features import REWARD, TASK, TEXT
from ..episodes.progress import with_progress
from ..episodes.reader import Episode, Reader
from ..episodes.scalars import Columns, as_truths, as_written, of_one_kind
from .store import EpisodeStore

log = logging.getLogger(__name__)

MOST_LETTERS = 2000
_SUCCESS_NAMES = ("success", "is_success", "successful", "is_episode_successful")
_AT_ONCE = 4096

Read = Callable[[Reader, list[Episode]], list[Any]]


class _Incomplete(Exception):
    """Carries a result past the cache, since the fault that left a gap in it may pass."""


def stored_facts(data: EpisodeStore, skips_broken: bool) -> Columns:
    """`task`, `success`, `return` and the format's own scalars, where there are any."""

    def gathered() -> Columns:
        columns = (survey := _Survey(data, skips_broken)).columns()
        if survey.faults:
            log.warning(
                "The table has %d gaps. The first: %s", len(survey.faults), survey.faults[0]
            )
            raise _Incomplete(columns)
        return columns

    sources = [[name, *map(str, data.parts[name])] for name in sorted(data.chosen & {*data.parts})]
    try:
        return data.cache.json(["episode table", data.fingerprint, sources], gathered)
    except _Incomplete as incomplete:
        return incomplete.args[0]


class _Survey:
    def __init__(self, data: EpisodeStore, skips_broken: bool) -> None:
        self._data, self._skips_broken = data, skips_broken
        self.faults: list[str] = []
        self._places = {id(r): data.entries.places_of(r).tolist() for r in data.readers}

    def columns(self) -> Columns:
        data, columns = self._data, _without_case(self._scalars())
        singles = {name: f for name, f in data.features.items() if f.size == 1}
        for name in (name for name, f in singles.items() if not f.per_step and name != TASK):
            columns.setdefault(name.removeprefix("episode_metadata."), self._first_values(name))
        if TASK in data.features and data.features[TASK].dtype == TEXT:
            known = None if TASK in data.chosen else columns.get(TASK)
            columns[TASK] = self._first_values(TASK, known)
        if marked := next(filter(_means_success, columns), None):
            columns["success"] = (
                columns.pop(marked) if marked.lower() == "success" else columns[marked]
            )
        elif marked := next(
            (n for n in singles if _means_success(n) and singles[n].is_numeric), None
        ):
            columns["success"] = self._reduced(marked, np.maximum)
        if REWARD in singles and singles[REWARD].is_numeric and "return" not in columns:
            columns["return"] = self._reduced(REWARD, np.add)
        columns = {name: of_one_kind(values) for name, values in columns.items()}
        if "success" in columns:
            columns["success"] = as_truths(columns["success"])
        return {name: values for name, values in columns.items() if _is_worth_a_column(values)}

    def _scalars(self) -> Columns:
        if len(self._data.by_reader) == 1:
            ((reader, episodes),) = self._data.by_reader
            return {name: list(own) for name, own in reader.episode_values(episodes).items()}
        columns: Columns = {}
        for reader, episodes in self._data.by_reader:
            for name, values in reader.episode_values(episodes).items():
                column = columns.setdefault(name, [None] * len(self._data.ids))
                for place, value in zip(self._places[id(reader)], values, strict=True):
                    column[place] = value
        return columns

    def _first_values(self, name: str, known: list[Any] | None = None) -> list[Any]:
        key = self._data.keys[name][0]

        def first(reader: Reader, episode: Episode) -> Any:
            out = np.empty((1, *episode.arrays[key].shape), episode.arrays[key].dtype)
            with reader.pins.unchanged(*reader.files_of(episode, key)):
                reader.read(episode, key, np.zeros(1, np.int64), out)
            return as_written(out)[0]

        return self._column(key, lambda reader, own: [first(reader, e) for e in own], known)

    def _reduced(self, name: str, how: np.ufunc) -> list[Any]:
        ((key, place, width),) = self._data.columns(name)

        def read(reader: Reader, episodes: list[Episode]) -> list[Any]:
            lengths = np.array([episode.length for episode in episodes])
            files = {path for episode in episodes for path in reader.files_of(episode, key)}
            with reader.pins.unchanged(*files):
                values = reader.read_all(episodes, key).reshape(lengths.sum(), width)[:, place]
            found = how.reduceat(values, lengths.cumsum() - lengths, dtype=np.float64)
            return as_written(found.astype(np.float32) if values.dtype == np.float32 else found)

        return self._column(key, read)

    def _column(self, key: str, read: Read, known: list[Any] | None = None) -> list[Any]:
        """Episodes that lack the array, or are known to have an unsound one, get None."""
        entries, column = self._data.entries, known or [None] * len(self._data.ids)
        has_key = entries.holds(
            lambda e: key in e.episode.arrays and key not in e.episode.unreadable
        )
        for reader, _ in self._data.by_reader:
            places = [p for p in self._places[id(reader)] if column[p] is None and has_key[p]]
            for start in with_progress(range(0, len(places), _AT_ONCE), f"Reading {key}", "block"):
                block = places[start : start + _AT_ONCE]
                values = self._tried(read, reader, [entries[place].episode for place in block])
                for place, value in zip(block, values, strict=True):
                    column[place] = value
        return column

    def _tried(self, read: Read, reader: Reader, episodes: list[Episode]) -> list[Any]:
        try:
            return read(reader, episodes)
        except DatasetError as error:
            if not self._skips_broken:
                raise
            if len(episodes) > 1:
                return [self._tried(read, reader, [episode])[0] for episode in episodes]
            self.faults.append(str(error))
            return [None]


def _without_case(columns: Columns) -> Columns:
    """Names that differ only in letter case are one column, under the first spelling."""
    merged: Columns = {}
    spellings: dict[str, str] = {}
    for name, values in columns.items():
        if (first := spellings.setdefault(name.lower(), name)) != name:
            values = [b if a is None else a for a, b in zip(merged[first], values, strict=True)]
        merged[first] = values
    return merged


def _means_success(name: str) -> bool:
    return name.lower().replace("/", ".").rpartition(".")[2] in _SUCCESS_NAMES


def _is_worth_a_column(values: list[Any]) -> bool:
    """Not if it is empty, or holds whole documents such as a simulator's model."""
    first = next((value for value in values if value is not None), None)
    is_long = type(first) is str and max(map(len, filter(None, values))) > MOST_LETTERS
    return first is not None and not is_long
