"""Noise on the state, as an augmentation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..episodes import STATE
from ..episodes.devices import sent
from ..episodes.errors import DatasetError, mismatch
from .described import Described
from .flow import Flow, Step


class StateNoise(Described):
    """Adds Gaussian noise to every step, after `transforms` and before normalization.

    Args:
        std: The deviation in the feature's own units: one for all columns, or one for each.
        feature: Another feature in place of the state.
    """

    def __init__(self, std: float | list[float] = 0.01, feature: str = STATE) -> None:
        own = np.asarray(std)
        if own.dtype.kind not in "iuf" or own.ndim > 1 or not np.all((own >= 0) & np.isfinite(own)):
            raise DatasetError(
                f"std: expected a number from 0, or one for each column, found {std!r}."
            )
        self.std, self.feature = own.astype(float).tolist(), feature

    @property
    def changes(self) -> str:
        return self.feature


@dataclass(frozen=True)
class AddNoise(Step):
    noise: StateNoise
    place: int

    @property
    def runs(self) -> tuple[Any, ...]:
        return (self.noise,)

    def forward(self, flow: Flow) -> None:
        std = np.array(self.noise.std, np.float32)
        for key, name in self.within(flow):
            values = flow.values[key]
            if not values.is_floating_point() or std.shape not in ((), values.shape[2:][-1:]):
                found, fix = f"{values.dtype} {tuple(values.shape[2:])}", "Correct `std`."
                raise mismatch(
                    self.noise, repr(name), "floats, with a std for each column", found, fix
                )
            words = flow.draws.words(f"noise {self.place} {key}", values[0].numel())
            # Box and Muller's way, from two runs of 24 bits in each word.
            first, second = (((words >> np.uint64(n)) & np.uint64(2**24 - 1)) for n in (40, 8))
            radius = np.sqrt(-2 * np.log((first.astype(np.float32) + 1) / 2**24))
            normal = radius * np.cos(second.astype(np.float32) * np.float32(2 * np.pi / 2**24))
            noise = torch.from_numpy(normal.reshape(values.shape) * std)
            flow.values[key] = values + sent(noise, values.device).to(values.dtype)
