"""A dataset whose episodes are cut at both ends."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..episodes.features import TEXT
from ..episodes.reader import Encoded, Span
from .columns import Column
from .packing import hashed
from .store import EpisodeStore
from .view import StoreView


class TrimmedStore(StoreView):
    """Steps `first[e]` up to `stop[e]` of each episode of `source`, counted from 0.

    Args:
        shift: For some features, how many steps later they are taken.
    """

    def __init__(
        self,
        source: EpisodeStore,
        first: np.ndarray,
        stop: np.ndarray,
        shift: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(source)
        self._first, self.lengths = first, stop - first
        self._shifted = {name: first + steps for name, steps in (shift or {}).items()}
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._shift, self._cuts = dict(shift or {}), hashed(first, stop)

    def facts(self, name: str) -> list[object]:
        return [*super().facts(name), self._cuts, self._shift.get(name, 0)]

    def is_unpacked(self, name: str) -> bool:
        return self.source.is_unpacked(name)

    def column(self, name: str) -> Column:
        return _Shifted(super().column(name), self._first_of(name))

    def gather(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        return super().gather(name, episodes, steps + self._first_of(name)[episodes][:, None], out)

    def read(self, name: str, episode: int, steps: np.ndarray | None = None) -> np.ndarray:
        steps = np.arange(self.lengths[episode]) if steps is None else steps
        return super().read(name, episode, steps + self._first_of(name)[episode])

    def _first_of(self, name: str) -> np.ndarray:
        return self._shifted.get(name, self._first)


def steps_lost_to(shift: Mapping[str, int] | None) -> tuple[int, int]:
    """At an episode's start, and at its end."""
    steps = [0, *(shift or {}).values()]
    return -min(steps), max(steps)


def shifted(data: EpisodeStore, shift: Mapping[str, int] | None) -> EpisodeStore:
    """The steps at which every shifted feature has a value."""
    for name in shift or ():
        data.feature(name, "`shift`")
    before, after = steps_lost_to(shift)
    if not (before or after):
        return data
    view = TrimmedStore(data, np.full_like(data.lengths, before), data.lengths - after, shift)
    # What is shifted less than the most has a row left over, which follows the last step.
    view.features = data.features | {
        name: replace(feature, has_final=True)
        for name, feature in data.features.items()
        if feature.per_step and feature.dtype != TEXT and (shift or {}).get(name, 0) < after
    }
    return view


def with_final_step(data: EpisodeStore, names: Iterable[str]) -> EpisodeStore:
    """For work on every row of some features: their final observation is a step, if they have one."""
    if not data.have_final(names):
        return data
    return TrimmedStore(data, np.zeros_like(data.lengths), data.lengths + 1)


def steps_cut_from(data: EpisodeStore, base: EpisodeStore, episode: int) -> int:
    """How many steps later an episode begins in `data` than in the store `base` that it wraps."""
    if data is base or not isinstance(data, StoreView):
        return 0
    own = int(data._first[episode]) if isinstance(data, TrimmedStore) else 0
    return own + steps_cut_from(data.source, base, episode)


class _Shifted(Column):
    def __init__(self, column: Column, first: np.ndarray) -> None:
        self._column, self._first, self.channels_first = column, first, column.channels_first
        self.asks_reader = column.asks_reader

    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        self._column.gather(episodes, steps + self._first[episodes][:, None], out)

    def encoded(self, episodes: np.ndarray, steps: np.ndarray) -> Encoded | None:
        return self._column.encoded(episodes, steps + self._first[episodes][:, None])

    def spans(self, episode: int) -> Sequence[Span]:
        return self._column.spans(episode)

    def prepare_reading(self) -> None:
        self._column.prepare_reading()
