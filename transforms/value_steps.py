"""The steps that work on any feature: a user's own, filling, normalizing and padding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..episodes.errors import mismatch
from .features import FeatureTransform
from .flow import Flow, Step
from .normalizer import Normalizer


@dataclass(frozen=True)
class Change(Step):
    transform: FeatureTransform

    @property
    def runs(self) -> tuple[Any, ...]:
        return (self.transform,)

    def forward(self, flow: Flow) -> None:
        self._call(self.transform.forward, flow)

    def backward(self, flow: Flow) -> None:
        self._call(self.transform.inverse, flow)

    def _call(self, method: Callable[..., Any], flow: Flow) -> None:
        for key, name in self.within(flow):
            given = flow.values[key]
            result = method(given, {need: flow.current(key, need) for need in self.transform.needs})
            if not isinstance(result, torch.Tensor):
                result = np.asarray(result, object if isinstance(given, np.ndarray) else None)
                result = torch.from_numpy(result) if result.dtype.kind in "fiub" else result
            if result.shape[:2] != given.shape[:2]:
                expected, fix = f"{tuple(given.shape[:2])} samples and steps", "Keep those axes."
                raise mismatch(self.transform, repr(name), expected, tuple(result.shape), fix)
            flow.values[key] = result


@dataclass(frozen=True)
class Fill(Step):
    """Puts a raw value where a window reaches outside its episode."""

    def forward(self, flow: Flow) -> None:
        for key, (is_pad, value) in flow.fills.items():
            values = flow.values[key]
            values.masked_fill_(is_pad.reshape(is_pad.shape + (1,) * (values.ndim - 2)), value)


@dataclass(frozen=True)
class Normalize(Step):
    normalizer: Normalizer

    @classmethod
    def by(cls, normalizer: Normalizer) -> "Normalize":
        return cls(frozenset(normalizer.modes), normalizer)

    def forward(self, flow: Flow) -> None:
        for key, name in self.within(flow):
            flow.values[key] = self.normalizer.normalize(name, flow.values[key])

    def backward(self, flow: Flow) -> None:
        for key, name in self.within(flow):
            flow.values[key] = self.normalizer.unnormalize(name, flow.values[key])


@dataclass(frozen=True)
class Pad(Step):
    """Zeros where one dataset of a mixture is narrower than the others, or lacks a feature.

    Attributes:
        widths: A feature's own width and its padded one.
        absent: A step's `shape` and `dtype`, and whether it `is_image`, of what the dataset lacks.
    """

    widths: Mapping[str, tuple[int, int]]
    absent: Mapping[str, Mapping[str, Any]]
    has_cameras: bool = True

    def forward(self, flow: Flow) -> None:
        for key, name in self.within(flow):
            flow.values[key] = widened(flow.values[key], self.widths[name][1])
        # Black frames stand beside frames if there are any, and zeros beside vectors.
        parents = {
            v.ndim > 4: key for key, v in reversed(flow.values.items()) if torch.is_tensor(v)
        }
        for name, step in self.absent.items():
            if (parent := parents.get(step["is_image"] and self.has_cameras)) is not None:
                shape, dtype = (*flow.values[parent].shape[:2], *step["shape"]), step["dtype"]
                flow.add(
                    name, flow.values[parent].new_zeros(shape, dtype=getattr(torch, dtype)), parent
                )

    def backward(self, flow: Flow) -> None:
        for key, name in self.within(flow):
            flow.values[key] = flow.values[key][..., : self.widths[name][0]]


def widened(values: torch.Tensor, width: int) -> torch.Tensor:
    missing = width - values.shape[-1]
    return torch.nn.functional.pad(values, (0, missing)) if missing else values
