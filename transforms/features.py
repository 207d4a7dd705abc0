"""Transforms of features other than images."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..episodes import ACTION, STATE
from ..episodes.devices import sent
from ..episodes.errors import DatasetError, check_at_least, mismatch
from ..storage import EpisodeStore
from ..storage.trimmed import TrimmedStore
from .described import Described
from .idle import IdleFilter


class FeatureTransform(Described, ABC):
    """Changes one feature before it is normalized, given others at the sample's anchor step.

    It may change a step's shape and dtype. Statistics are fitted after it, and the `Processor`
    runs it too. Cameras come as (batch, steps, 3, height, width), and text as an array of strings.
    """

    changes: str
    needs: tuple[str, ...] = ()

    @abstractmethod
    def forward(self, values: Any, current: Mapping[str, torch.Tensor]) -> Any:
        """Transform (batch, steps, ...). `current` holds what it `needs`, as stored: (batch, 1, ...)."""

    def inverse(self, values: Any, current: Mapping[str, torch.Tensor]) -> Any:
        """Undo `forward`. Only a transform of the action has to."""
        raise mismatch(self, "inverse", "one, to give the robot's actions", "none", "Define it.")


class RelativeActions(FeatureTransform):
    """Subtracts the current state from every action of a chunk, column by column.

    That suits positions and joint angles, but not quaternions or angles that wrap.

    Args:
        absolute: Action columns to leave as they are, such as grippers.
        state_columns: For each other action column, its column in the state. Default: the same.
    """

    changes = ACTION
    needs = (STATE,)

    def __init__(
        self, absolute: list[int] | None = None, state_columns: list[int] | None = None
    ) -> None:
        self.absolute = [] if absolute is None else _columns("absolute", absolute)
        self.state_columns = (
            None if state_columns is None else _columns("state_columns", state_columns)
        )

    def forward(self, values: torch.Tensor, current: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return values - self._origin(values.shape[-1], current[STATE])

    def inverse(self, values: torch.Tensor, current: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return values + self._origin(values.shape[-1], current[STATE])

    def _origin(self, width: int, state: torch.Tensor) -> torch.Tensor:
        relative = [
            c for c in range(width) if c not in self.absolute and c - width not in self.absolute
        ]
        sources = relative if self.state_columns is None else self.state_columns
        fits = all(-width <= column < width for column in self.absolute) and len(sources) == len(
            relative
        )
        if not (fits and all(-state.shape[-1] <= column < state.shape[-1] for column in sources)):
            found = f"{width} action and {state.shape[-1]} state columns"
            fix = "Correct `absolute` or `state_columns`."
            raise mismatch(self, "columns", "a state column for each relative action", found, fix)
        origin = state.new_zeros(*state.shape[:-1], width)
        places = sent(torch.tensor([relative, sources], dtype=torch.int64), state.device)
        origin[..., places[0]] = state[..., places[1]]
        return origin


def _columns(option: str, given: Iterable[int] | int) -> list[int]:
    columns = list(given) if isinstance(given, Iterable) else [given]
    if np.asarray(columns).dtype == bool:
        raise DatasetError(f"{option}: expected column numbers, found the truth values {given}.")
    return list(map(int, columns))


class TrimIdle(IdleFilter):
    """Drops the steps before an episode's first movement and after its last.

    `frame_index` then counts from the first step that is kept.

    Args:
        threshold: A step is idle while no column is further than this from the episode's first,
            or last, step.
        margin: Idle steps to keep at each end, besides the one next to the movement.
        feature: What to watch. Default: the state, or the action if there is none.
    """

    def __init__(
        self, threshold: float = 1e-3, margin: int = 0, feature: str | None = None
    ) -> None:
        check_at_least(0, margin=margin)
        self.threshold, self.margin, self.feature = threshold, margin, feature
        self._check_threshold()

    def trimmed(self, data: EpisodeStore) -> EpisodeStore:
        return TrimmedStore(data, *np.array(self._of_each(data, self._bounds)).T)

    def _bounds(self, values: np.ndarray) -> tuple[int, int]:
        left_start = np.flatnonzero(np.abs(values - values[0]).max(axis=1) > self.threshold)
        before_end = np.flatnonzero(np.abs(values - values[-1]).max(axis=1) > self.threshold)
        if not (len(left_start) and len(before_end)):
            return 0, min(len(values), 1 + self.margin)
        first, last = sorted((int(left_start[0]) - 1, int(before_end[-1]) + 1))
        return max(0, first - self.margin), min(len(values), last + 1 + self.margin)
