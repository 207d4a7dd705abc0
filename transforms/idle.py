"""Transforms that decide which steps there are, or which anchor a sample. They change no value."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..episodes import ACTION, STATE, AnchorRanges
from ..episodes.errors import DatasetError, check_at_least, mismatch
from ..episodes.progress import with_progress
from ..storage import EpisodeStore
from .described import Described


class IdleFilter(Described):
    """Watches one feature of each episode, as it is stored. The robot has nothing to repeat."""

    threshold: float
    feature: str | None

    def trimmed(self, data: EpisodeStore) -> EpisodeStore:
        return data

    def anchors(self, data: EpisodeStore, among: AnchorRanges) -> AnchorRanges:
        return among

    def _check_threshold(self) -> None:
        if not self.threshold >= 0:
            raise DatasetError(f"threshold: expected a distance from 0, found {self.threshold}.")

    def _of_each(self, data: EpisodeStore, find: Callable[[np.ndarray], Any]) -> list[Any]:
        """What `find` makes of each episode's (steps, columns), through the cache."""
        name = self.feature or (STATE if STATE in data.features else ACTION)
        if not data.feature(name, type(self).__name__).is_numeric:
            raise mismatch(self, "feature", "numbers", data.features[name], "Watch another.")

        def values(episode: int, length: int) -> np.ndarray:
            steps = data.gather(name, np.array([episode]), np.arange(length)[None])
            return steps.reshape(length, -1).astype(np.float64)

        def find_all() -> list[Any]:
            lengths = with_progress(data.lengths.tolist(), "Finding idle steps")
            return [find(values(*episode)) for episode in enumerate(lengths)]

        return data.cache.json([repr(self), data.facts(name)], find_all)


class DropIdle(IdleFilter):
    """No sample is anchored at an idle step, anywhere in an episode. Windows still cross them.

    Args:
        threshold: A step is idle if every column has changed by less since the step before.
        min_idle: Shorter pauses stay.
        min_active: Shorter stretches between pauses go too.
        drop_last: Steps to drop from the end of each stretch, whose chunks would be mostly idle.
        feature: What to watch. Default: the state, or the action if there is none.
    """

    def __init__(
        self,
        threshold: float = 1e-3,
        min_idle: int = 1,
        min_active: int = 1,
        drop_last: int = 0,
        feature: str | None = None,
    ) -> None:
        check_at_least(1, min_idle=min_idle, min_active=min_active)
        check_at_least(0, drop_last=drop_last)
        self.threshold, self.min_idle, self.min_active = threshold, min_idle, min_active
        self.drop_last, self.feature = drop_last, feature
        self._check_threshold()

    @classmethod
    def droid(cls, feature: str = "action_dict.joint_velocity") -> "DropIdle":
        """openpi's filter for DROID, which watches the commanded joint velocities."""
        return cls(1e-3, min_idle=7, min_active=16, drop_last=10, feature=feature)

    def anchors(self, data: EpisodeStore, among: AnchorRanges) -> AnchorRanges:
        found = self._of_each(data, self._active_stretches)
        first, stop = np.array([run for own in found for run in own], np.int64).reshape(-1, 2).T
        episodes = np.arange(len(found)).repeat(list(map(len, found)))
        return among.within(AnchorRanges(first, stop, episodes))

    def _active_stretches(self, values: np.ndarray) -> list[list[int]]:
        changes = np.abs(np.diff(values, axis=0))
        is_idle = np.append(False, ((changes < self.threshold) | (changes == 0)).all(axis=1))
        pauses = np.flatnonzero(np.diff(is_idle, append=False, prepend=False)).reshape(-1, 2)
        pauses = pauses[pauses[:, 1] - pauses[:, 0] >= self.min_idle]
        stretches = np.concatenate([[0], pauses.ravel(), [len(values)]]).reshape(-1, 2)
        stretches = stretches[stretches[:, 1] - stretches[:, 0] >= self.min_active]
        return (stretches - [0, self.drop_last]).tolist()
