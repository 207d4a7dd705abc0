"""From a sampler's request to a finished batch."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..collate import Samples
from ..episodes import AnchorRanges, Anchors, Draws
from ..storage.buffers import BufferPool
from ..transforms import Normalizer
from .image_batches import ImageBatcher
from .plan import PlannedWindow, SamplePlan
from .samplers import Request


class Batches(Dataset[Any]):
    """The samples of one split. Indexing with a `Request` gives a whole batch."""

    def __init__(
        self,
        plan: SamplePlan,
        anchors: AnchorRanges,
        images: ImageBatcher,
        normalizer: Normalizer,
        seed: int,
    ) -> None:
        self._plan, self._anchors, self._images = plan, anchors, images
        self._normalizer, self._seed = normalizer, seed
        self._buffers = BufferPool()

    def __len__(self) -> int:
        return len(self._anchors)

    def __getitem__(self, index: Request) -> Any:
        return self._plan.collator.layout(self.samples(index))

    def samples(self, request: Request) -> Samples:
        data = self._plan.data
        episodes, anchor_steps = self._anchors.locate(request.indices)
        draws = Draws(self._seed, request.numbers, request.batch_number)
        anchors = Anchors(episodes, anchor_steps, data.lengths[episodes], draws)
        samples = Samples(data, anchors, dict.fromkeys(self._plan.windows), {}, self._buffers)
        image_steps = {}
        for key, planned in self._plan.windows.items():
            samples.steps[key] = planned.steps(anchors)
            steps = planned.held_to_episode(samples.steps[key], anchors)
            if planned.is_image:
                image_steps[key] = steps
            else:
                samples.values[key] = self._read_window(samples, key, planned, steps)
        if image_steps:
            for key, images in self._read_images(anchors, image_steps).items():
                samples.values[key] = self._filled(samples, key, images)
        return samples

    def _read_window(
        self, samples: Samples, key: str, planned: PlannedWindow, steps: np.ndarray
    ) -> Any:
        parts = []
        for name in planned.features:
            values = self._read(name, samples.anchors.episodes, steps)
            if not isinstance(values, torch.Tensor):
                return values
            tensor = self._filled(samples, key, values)
            is_normalized = name in self._normalizer.modes
            parts.append(self._normalizer.normalize(name, tensor) if is_normalized else tensor)
        return parts[0] if isinstance(planned.window.feature, str) else torch.stack(parts, dim=2)

    def _read(
        self, name: str, episodes: np.ndarray, steps: np.ndarray
    ) -> torch.Tensor | np.ndarray:
        feature = self._plan.feature(name)
        values = self._buffers.empty(steps.shape + feature.shape, feature.dtype)
        self._plan.gather(name, episodes, steps, values)
        return torch.from_numpy(values) if feature.is_numeric else values

    def _read_images(
        self, anchors: Anchors, steps: dict[str, np.ndarray]
    ) -> dict[str, torch.Tensor]:
        return self._images.gather(anchors, steps)

    def _filled(self, samples: Samples, key: str, values: torch.Tensor) -> torch.Tensor:
        if (fill := self._plan.windows[key].window.fill) is not None:
            is_pad = samples.is_pad(key).to(values.device)
            values.masked_fill_(is_pad.reshape(is_pad.shape + (1,) * (values.ndim - 2)), fill)
        return values
