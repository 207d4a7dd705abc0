"""One episode's arrays, for a plot or a replay."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..episodes.errors import DatasetError, listing, mismatch, suggestion
from .store import EpisodeStore


class EpisodeArrays(Mapping[str, np.ndarray]):
    """By feature name, (steps, ...) as stored. Each is read when it is asked for.

    Attributes:
        id: The episode's id.
        length: Its number of steps.
    """

    def __init__(self, data: EpisodeStore, episode_id: str) -> None:
        if episode_id not in data.ids:
            fix = "Take an id from `episodes`." + suggestion(episode_id, data.ids)
            raise mismatch(data.where, "episode", listing(data.ids), repr(episode_id), fix)
        self._data, self._index = data, data.ids.index(episode_id)
        self.id, self.length = episode_id, int(data.lengths[self._index])
        stored = data.entries[self._index].episode.arrays
        self._names = [
            name
            for name in data.features
            if any(key in stored for key in data.keys.get(name, ()))
            or not data.fault(name, data.entries[self._index])
        ]

    def read(self, name: str, steps: Sequence[int] | slice | np.ndarray) -> np.ndarray:
        """Some steps only, which spares decoding a camera's other frames."""
        self._data.feature(name)
        if fault := self._data.fault(name, self._data.entries[self._index]):
            raise fault
        try:
            chosen = np.atleast_1d(np.arange(self.length)[steps])
        except IndexError as error:
            raise DatasetError(
                f"{self.id}: expected steps within 0:{self.length}: {error}"
            ) from None
        if not len(chosen):
            return self._data.read(name, self._index, np.arange(1))[:0]
        return self._data.read(name, self._index, chosen)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(f"{name!r} is none of {listing(self)}.{suggestion(name, self)}")
        return self.read(name, slice(None))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<episode {self.id!r}: {self.length} steps of {listing(self)}>"
