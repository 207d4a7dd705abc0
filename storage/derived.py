"""Features that are computed from others once, and then read from the cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..episodes.errors import DatasetError
from ..episodes.features import Feature
from ..episodes.selection import Entry
from .columns import Column
from .jpeg_column import JpegColumn
from .parts import Parts, Work
from .store import EpisodeStore
from .view import StoreView

_JPEG_SHRINKS_BY = 10


@dataclass(frozen=True)
class Derived:
    """A feature, and the facts that its values follow from.

    Attributes:
        bounds: The rows at which its work may be cut into parts.
        rows: Gives the blocks from one bound up to a later one. `as_jpeg`, each is a frame's file.
        announce: Called before the work begins.
    """

    feature: Feature
    facts: object
    bounds: np.ndarray
    rows: Callable[[int, int], Iterator[np.ndarray]]
    as_jpeg: bool = False
    announce: Callable[[], None] | None = None

    @property
    def size(self) -> int:
        """Its bytes in the cache. For JPEG, a guess."""
        raw = int(self.bounds[-1]) * self.feature.step_bytes
        return raw // _JPEG_SHRINKS_BY if self.as_jpeg else raw


class DerivedStore(StoreView):
    """The episodes of `source`, with features added or replaced, and others hidden."""

    def __init__(
        self, source: EpisodeStore, derived: Mapping[str, Derived], hidden: Sequence[str] = ()
    ) -> None:
        super().__init__(source)
        self._derived = dict(derived)
        self.features = {name: f for name, f in source.features.items() if name not in hidden}
        self.features |= {name: item.feature for name, item in derived.items()}
        self.cameras = [name for name in source.cameras if name not in hidden]

    def __getstate__(self) -> dict[str, Any]:
        # A worker finds the result in the cache, and needs no encoder.
        built = {
            n: replace(item, rows=_cleared, announce=None)
            for n, item in self._derived.items()
            if n in self._columns
        }
        return super().__getstate__() | {"_derived": self._derived | built}

    def work(self, name: str) -> Work | None:
        """What it takes to get a feature into the cache, if this view derives it."""
        if (item := self._derived.get(name)) is None:
            return None
        build = partial(self._cached_column, name)
        if item.as_jpeg:
            build = partial(JpegColumn.cached, self.cache, item.facts, self.rows_of(name))
        parts = Parts(self.cache, item.facts, item.bounds, item.rows)
        return Work(parts, build, item.size, item.announce)

    def facts(self, name: str) -> list[object]:
        return [self._derived[name].facts] if name in self._derived else super().facts(name)

    def check(self, name: str) -> None:
        if name not in self._derived:
            super().check(name)

    def fault(self, name: str, entry: Entry) -> DatasetError | None:
        return None if name in self._derived else super().fault(name, entry)

    def frame_sizes(self, name: str) -> dict[tuple[int, ...], str]:
        if name in self._derived:
            return {self.features[name].shape[-3:-1]: self.ids[0]}
        return super().frame_sizes(name)

    def column(self, name: str) -> Column:
        return EpisodeStore.column(self, name) if name in self._derived else super().column(name)

    def gather(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        if name in self._derived:
            return EpisodeStore.gather(self, name, episodes, steps, out)
        return super().gather(name, episodes, steps, out)

    def read(self, name: str, episode: int, steps: np.ndarray | None = None) -> np.ndarray:
        if name not in self._derived:
            return super().read(name, episode, steps)
        steps = np.arange(self.lengths[episode]) if steps is None else steps
        return self.gather(name, np.array([episode]), steps[None])[0]

    def _open_column(self, name: str) -> Column:
        work = self.work(name)
        assert work is not None
        return work.built()


def _cleared(*_: int) -> Iterator[np.ndarray]:
    raise DatasetError("The cache was cleared while a run was using it. Start the run again.")
