"""Batches whose images are read as they are stored, and get their steps on a device."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ...collate import Samples
from ...episodes import AnchorRanges, Anchors
from ...storage.buffers import BufferPool
from ...storage.sizing import Sizing
from ...transforms.chain import Chain
from ...transforms.image_steps import OnFrames, OnHost, Resize, knows_devices
from ..loading.threads import Later
from .batches import Batches
from .jpeg_batches import JpegBatcher
from .lane import Lane
from .sample_plan import SamplePlan

# Resizing there takes a float copy of the stored frames. This allows 480x640 to 224x224.
_MOST_SHRINKING = 8


class SplitBatches(Batches):
    """Reading runs the chain on all but pictures. `finish_pictures` runs the rest, wherever they are."""

    def __init__(
        self,
        plan: SamplePlan,
        anchors: AnchorRanges,
        chain: Chain,
        seed: int,
        threads: int,
        resizes_later: bool = False,
        buffers: BufferPool | None = None,
    ) -> None:
        has_floats = any(plan.feature(name).dtype != "uint8" for name in cameras_of(plan))
        dtype = chain.find(OnFrames).dtype if has_floats else "uint8"
        first = chain.edited(OnFrames, lambda step: replace(step, transforms=(), dtype=dtype))
        first = first.edited(
            Resize, lambda step: replace(step, sizing=Sizing()) if resizes_later else step
        )
        super().__init__(plan, anchors, first, seed, threads, buffers)
        self._chain = self._chain.only(set(plan.features) - self._pictures)
        rest = chain.edited(OnFrames, lambda step: replace(step, on_device=True))
        rest = rest.edited(Resize, lambda step: replace(step, on_device=True))
        self._rest = rest.only(self._pictures)

    def finish_pictures(self, samples: Samples) -> None:
        self.plan.run(self._rest, samples, self.plan.windows, self._read)


class DeviceBatches(SplitBatches):
    """The same batches as `Batches`. Those with pictures are laid out on the device.

    Args:
        decodes_there: Whether JPEG bytes travel in place of pixels.
    """

    lane: Lane  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(
        self,
        plan: SamplePlan,
        anchors: AnchorRanges,
        chain: Chain,
        seed: int,
        threads: int,
        lane: Lane,
        decodes_there: bool = False,
    ) -> None:
        sizing = chain.find(Resize).sizing
        resizes_later = bool(sizing) and not decodes_there and _travels_at_full_size(plan, sizing)
        super().__init__(plan, anchors, chain, seed, threads, resizes_later, lane.buffers)
        self.lane = lane  # pyright: ignore[reportIncompatibleVariableOverride]
        self._rest = Chain(
            s if knows_devices(s) else OnHost(s.touches, s) for s in self._rest.steps
        )
        self._jpeg = JpegBatcher(plan, sizing, lane, threads) if decodes_there else None
        self.builds_on_device = bool(cameras_of(plan))

    def _begin(
        self, samples: Samples, held: dict[str, np.ndarray], threads: int | None = None
    ) -> Later[Samples]:
        begun = super()._begin(samples, held, threads)
        if all(self._pictures.isdisjoint(self.plan.windows[key].features) for key in held):
            return begun
        return partial(self._finish_there, begun)

    def _finish_there(self, begun: Later[Samples]) -> Samples:
        values = (samples := begun()).values
        # Depth maps are moved by OpenCV, so they travel afterwards.
        values.update(
            {k: self.lane.send(values[k]) for k, w in self.plan.windows.items() if w.is_image}
        )
        self.finish_pictures(samples)
        values.update({k: self.lane.send(v) for k, v in values.items() if torch.is_tensor(v)})
        return samples

    def _begin_images(
        self, anchors: Anchors, steps: dict[str, np.ndarray]
    ) -> Later[dict[str, torch.Tensor]]:
        return (self._jpeg or self._images).begin(anchors, steps)


def cameras_of(plan: SamplePlan) -> list[str]:
    return [name for window in plan.windows.values() if window.is_image for name in window.features]


def _travels_at_full_size(plan: SamplePlan, sizing: Sizing) -> bool:
    """Not JPEG, which decodes faster at a smaller size, nor frames of several sizes."""
    cameras = cameras_of(plan)
    sizes = {size for name in cameras for size in plan.data.frame_sizes(name)}
    if len(sizes) != 1 or any(plan.data.column(name).holds_jpeg() for name in cameras):
        return False
    (stored,) = sizes
    pixels = sum(math.prod(sizing.of(name) or stored) for name in cameras)
    return len(cameras) * math.prod(stored) <= _MOST_SHRINKING * pixels
