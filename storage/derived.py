"""Features that are computed from others once, and then read from the cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..episodes.errors import DatasetError
from ..episodes.features import Feature
from .columns import Column
from .store import EpisodeStore


@dataclass(frozen=True)
class Derived:
    """A feature, the facts that its values follow from, and its rows in order, block by block."""

    feature: Feature
    facts: object
    blocks: Callable[[], Iterator[np.ndarray]]


class DerivedStore(EpisodeStore):
    """The episodes of `source`, with features added or replaced, and others hidden."""

    def __init__(
        self, source: EpisodeStore, derived: Mapping[str, Derived], hidden: Sequence[str] = ()
    ) -> None:
        vars(self).update(vars(source), _columns={}, _scanned=set(), _sizes={})
        self.source, self._derived = source, dict(derived)
        self.features = {name: f for name, f in source.features.items() if name not in hidden}
        self.features |= {name: item.feature for name, item in derived.items()}
        self.cameras = [name for name in source.cameras if name not in hidden]

    def __getstate__(self) -> dict[str, Any]:
        # A worker finds the result in the cache, and needs no encoder.
        built = {
            n: replace(item, blocks=_cleared)
            for n, item in self._derived.items()
            if n in self._columns
        }
        return super().__getstate__() | {"_derived": self._derived | built}

    def check(self, name: str) -> None:
        if name not in self._derived:
            super().check(name)

    def frame_sizes(self, name: str) -> dict[tuple[int, ...], str]:
        if name in self._derived:
            return {self.features[name].shape[-3:-1]: self.ids[0]}
        return super().frame_sizes(name)

    def facts(self, name: str) -> list[object]:
        return [self._derived[name].facts] if name in self._derived else super().facts(name)

    def _open_column(self, name: str) -> Column:
        if name in self._derived:
            return self._cached_column(name, lambda *_: self._derived[name].blocks())
        return super()._open_column(name)


def _cleared() -> Iterator[np.ndarray]:
    raise DatasetError("The cache was cleared while a run was using it. Start the run again.")
