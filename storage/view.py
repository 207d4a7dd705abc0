"""The base of stores that wrap another."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, groupby

import numpy as np

from ..episodes.errors import DatasetError
from ..episodes.selection import Entry
from .columns import Column
from .store import EpisodeStore


class StoreView(EpisodeStore):
    """The episodes of `source`. Every way to read them asks `source`, unless a subclass steps in."""

    def __init__(self, source: EpisodeStore) -> None:
        self.source, self.cache = source, source.cache
        self.readers, self.entries, self.ids = source.readers, source.entries, source.ids
        self.where, self.name, self.traits = source.where, source.name, source.traits
        self.keys, self.chosen, self.skipped = source.keys, source.chosen, source.skipped
        self.features, self.cameras, self.parts = source.features, source.cameras, source.parts
        self.lengths, self.starts = source.lengths, source.starts
        self.fingerprint = source.fingerprint
        self._columns, self._scanned, self._sizes = {}, set(), {}

    @property
    def recorded(self) -> EpisodeStore:
        return self.source.recorded

    def facts(self, name: str) -> list[object]:
        return self.source.facts(name)

    def check(self, name: str) -> None:
        self.feature(name)
        self.source.check(name)

    def fault(self, name: str, entry: Entry) -> DatasetError | None:
        return self.source.fault(name, entry)

    def frame_sizes(self, name: str) -> dict[tuple[int, ...], str]:
        return self.source.frame_sizes(name)

    def column(self, name: str) -> Column:
        self.feature(name)
        return self.source.column(name)

    def text_runs(
        self, name: str, read: Callable[[int], Iterable[str]] | None = None
    ) -> Iterator[tuple[str, int]]:
        read = read or partial(self.read, name)
        for text, run in groupby(chain.from_iterable(map(read, range(len(self.lengths))))):
            yield text, sum(1 for _ in run)

    def finite_in_bulk(self, name: str, among: np.ndarray) -> np.ndarray:
        """A view's values may differ from the stored ones."""
        return np.zeros(len(self.lengths), bool)

    def is_unpacked(self, name: str) -> bool:
        """A feature that a view adds or replaces is no stored one."""
        is_sources = self.feature(name) is self.source.features.get(name)
        return is_sources and self.source.is_unpacked(name)

    def unpacked_rows(self, name: str, episodes: range) -> Iterator[np.ndarray]:
        return self.source.unpacked_rows(name, episodes)

    def table(self, name: str, blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
        return self.source.table(name, blocks)

    def gather(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        self.feature(name)
        return self.source.gather(name, episodes, steps, out)

    def read(self, name: str, episode: int, steps: np.ndarray | None = None) -> np.ndarray:
        self.feature(name)
        return self.source.read(name, episode, steps)
