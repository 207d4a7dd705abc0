"""A processor's chain in torch's operations alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..episodes import ACTION, Draws, Feature
from ..episodes.errors import check_choice, mismatch
from .chain import Chain
from .encoding import Embed
from .flow import Flow, Step
from .frames import FrameTransform
from .image_steps import OnBatches, OnFrames, PerSample, Resize
from .live_axes import LiveAxes
from .live_columns import where_plain
from .normalizer import Normalizer


class ProcessorModule(nn.Module):
    """Every tensor is (batch, steps, ...), and the current step is where training had it.

    Frames come as uint8 (..., height, width, 3). Cameras keep their own names, and no masks are added.

    Attributes:
        action: The way back, as a module of its own: `action(prediction, observation)`.
    """

    def __init__(
        self,
        chain: Chain,
        features: Mapping[str, Feature],
        stored: Normalizer,
        columns: Mapping[str, Any],
        action_widths: set[int],
        axes: LiveAxes,
    ) -> None:
        super().__init__()
        self._selected, self._action_widths = partial(where_plain, columns), action_widths
        self._chain = Chain(each for step in chain.steps for each in _in_torch(step))
        self._features, self._stored, self._axes = dict(features), stored.normalize, axes
        resize = chain.find(Resize)
        self._depths, self._sizing = resize.depths, resize.sizing
        self.encoders = nn.ModuleList(s.encoder for s in chain.steps if isinstance(s, Embed))
        self.action = _Inverse(self._run_back)

    def forward(self, observation: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        observation = self._selected(observation)
        values = {name: self._checked(name, given) for name, given in observation.items()}
        self._chain.forward(flow := self._flow(values, observation))
        return flow.values

    def _run_back(
        self, prediction: torch.Tensor, observation: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        if prediction.ndim < 3 or prediction.shape[-1] not in self._action_widths:
            expected = f"(batch, steps, width) with a width of {sorted(self._action_widths)}"
            raise mismatch(
                "Processor", "prediction", expected, tuple(prediction.shape), "Correct it."
            )
        self._chain.backward(
            flow := self._flow({ACTION: prediction.clone()}, self._selected(observation))
        )
        return flow.values[ACTION]

    def _checked(self, name: str, values: torch.Tensor) -> torch.Tensor:
        check_choice("observation", name, self._features)
        feature = self._features[name]
        if not isinstance(values, torch.Tensor):
            found, fix = type(values).__name__, "Use `observation` for text."
            raise mismatch("Processor", repr(name), "a tensor", found, fix)
        dtype, is_resized = str(values.dtype).removeprefix("torch."), self._sizing.of(name)
        if feature.is_image and is_resized:
            fits = values.shape[-1:] == (3,)
        else:
            fits = tuple(values.shape[2:]) == feature.shape
        # The range of float pixels cannot be checked in a graph.
        if feature.is_image and feature.dtype == "uint8" and dtype != "uint8":
            fits = False
        if values.ndim != 2 + len(feature.shape) or not fits:
            expected, found = f"(batch, steps) of {feature}", f"{dtype} {tuple(values.shape)}"
            raise mismatch("Processor", repr(name), expected, found, "Give it in that form.")
        if name in self._depths:
            raise mismatch(
                "Processor", repr(name), "no depth map", "one", "Use `observation` for it."
            )
        return values.movedim(-1, -3) if feature.is_image else values.clone()

    def _flow(self, values: dict[str, Any], observation: Mapping[str, torch.Tensor]) -> Flow:
        def current(_: str, name: str) -> torch.Tensor:
            check_choice("observation", name, observation)
            steps = self._checked(name, observation[name])
            return self._stored(
                name, steps.narrow(1, self._axes.anchor_row(name, steps.shape[1]), 1)
            )

        # Nothing on the robot is random, so one draw serves a batch of any size.
        return Flow(
            values, {name: name for name in values}, Draws(0, np.zeros(1, np.int64), 0), current
        )


class _Inverse(nn.Module):
    def __init__(self, run: Any) -> None:
        super().__init__()
        self._run = run

    def forward(
        self, prediction: torch.Tensor, observation: Mapping[str, torch.Tensor] | None = None
    ) -> torch.Tensor:
        return self._run(prediction, observation or {})


def _in_torch(step: Step) -> list[Step]:
    if isinstance(step, Resize):
        return [replace(step, on_device=True)]
    if isinstance(step, OnFrames):
        return [_AsOneSample(step.touches, replace(step, on_device=True))]
    if isinstance(step, PerSample):
        return [_called(step, transform) for transform in step.transforms]
    return [step]


def _called(step: PerSample, transform: Any) -> Step:
    def on_frames(images: torch.Tensor) -> torch.Tensor:
        return transform(images.flatten(0, -4)).unflatten(0, images.shape[:-3])

    if isinstance(transform, FrameTransform):
        return _AsOneSample(step.touches, _Turned(step.touches, transform))
    return OnBatches(step.touches.difference(step.depths), on_frames)


@dataclass(frozen=True)
class _AsOneSample(Step):
    step: Step

    def forward(self, flow: Flow) -> None:
        keys = [key for key, _ in self.within(flow)]
        flow.values.update({key: flow.values[key][None] for key in keys})
        self.step.forward(flow)
        flow.values.update({key: flow.values[key][0] for key in keys})


@dataclass(frozen=True)
class _Turned(Step):
    transform: FrameTransform

    def forward(self, flow: Flow) -> None:
        work = self.transform.for_batches([self.transform.draw(np.random.default_rng(0))])
        flow.values.update({key: work(flow.values[key], name) for key, name in self.within(flow)})
