"""A dataset whose episodes are cut at both ends."""

import numpy as np

from ..episodes.reader import Encoded
from .cache import digest
from .columns import Column
from .store import EpisodeStore
from .view import StoreView


class TrimmedStore(StoreView):
    """Steps `first[e]` up to `stop[e]` of each episode of `source`, counted from 0."""

    def __init__(self, source: EpisodeStore, first: np.ndarray, stop: np.ndarray) -> None:
        super().__init__(source)
        self._first, self.lengths = first, stop - first
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._cuts = digest([first.tolist(), stop.tolist()])

    def facts(self, name: str) -> list[object]:
        return [*super().facts(name), self._cuts]

    def column(self, name: str) -> Column:
        return _Shifted(super().column(name), self._first)

    def gather(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        return super().gather(name, episodes, steps + self._first[episodes][:, None], out)

    def read(self, name: str, episode: int, steps: np.ndarray | None = None) -> np.ndarray:
        steps = np.arange(self.lengths[episode]) if steps is None else steps
        return super().read(name, episode, steps + self._first[episode])


class _Shifted(Column):
    def __init__(self, column: Column, first: np.ndarray) -> None:
        self._column, self._first, self.channels_first = column, first, column.channels_first

    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        self._column.gather(episodes, steps + self._first[episodes][:, None], out)

    def encoded(self, episodes: np.ndarray, steps: np.ndarray) -> Encoded | None:
        return self._column.encoded(episodes, steps + self._first[episodes][:, None])
