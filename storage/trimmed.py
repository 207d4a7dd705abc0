"""A dataset whose episodes are cut at both ends."""

import numpy as np

from .cache import digest
from .columns import Column
from .store import EpisodeStore


class TrimmedStore(EpisodeStore):
    """Steps `first[e]` up to `stop[e]` of each episode of `source`, counted from 0."""

    def __init__(self, source: EpisodeStore, first: np.ndarray, stop: np.ndarray) -> None:
        vars(self).update(vars(source), _columns={}, _derived={})
        self.source = self._whole = source
        self._first, self.lengths = first, stop - first
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._cuts = digest([first.tolist(), stop.tolist()])

    def check(self, name: str) -> None:
        self._whole.check(name)

    def frame_sizes(self, name: str) -> dict[tuple[int, ...], str]:
        return self._whole.frame_sizes(name)

    def facts(self, name: str) -> list[object]:
        return [*self._whole.facts(name), self._cuts]

    def column(self, name: str) -> Column:
        return _Shifted(self._whole.column(name), self._first)

    def gather(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        return self._whole.gather(name, episodes, steps + self._first[episodes][:, None], out)


class _Shifted(Column):
    def __init__(self, column: Column, first: np.ndarray) -> None:
        self._column, self._first, self.channels_first = column, first, column.channels_first

    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        self._column.gather(episodes, steps + self._first[episodes][:, None], out)
