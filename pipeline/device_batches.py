"""Batches that are gathered on a device, from a copy of the data that is kept there."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..episodes import Anchors
from ..transforms.chain import Chain
from ..transforms.image_steps import OnFrames
from .batches import Batches
from .sample_plan import SamplePlan
from .threads import Later


def copy_to_device(plan: SamplePlan, device: torch.device) -> dict[str, torch.Tensor]:
    """All steps of each feature that the collator reads, with images channels first."""
    data, tables = plan.data, {}
    for name in plan.features:
        if name in data.features and data.features[name].dtype != "object":
            blocks = [torch.from_numpy(values).to(device) for *_, values in data.blocks(name)]
            table = torch.cat(blocks)
            tables[name] = (
                table.movedim(-1, -3).contiguous() if data.features[name].is_image else table
            )
    return tables


class DeviceBatches(Batches):
    """The same batches as `Batches`, for data whose images need no resizing."""

    def __init__(
        self, tables: dict[str, torch.Tensor], device: torch.device, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._tables, self._device = tables, device

    def _after_reading(self, chain: Chain) -> Chain:
        return chain.edited(OnFrames, lambda step: replace(step, on_device=True))

    def _grouping(self, batch_size: int) -> tuple[int, list[str]]:
        return 1, []

    def _read(self, name: str, episodes: np.ndarray, steps: np.ndarray) -> Any:
        if name not in self._tables:
            values = super()._read(name, episodes, steps)
            return values.to(self._device) if isinstance(values, torch.Tensor) else values
        rows = self.plan.data.starts[episodes][:, None] + steps
        return self._tables[name][torch.from_numpy(rows).to(self._device)]

    def _begin_images(
        self, anchors: Anchors, steps: dict[str, np.ndarray]
    ) -> Later[dict[str, torch.Tensor]]:
        return partial(self._read_images, anchors, steps)

    def _read_images(
        self, anchors: Anchors, steps: dict[str, np.ndarray]
    ) -> dict[str, torch.Tensor]:
        found = {}
        for key, own in steps.items():
            cameras = self.plan.windows[key].features
            found[key] = self.plan.joined(
                key, [self._read(n, anchors.episodes, own) for n in cameras]
            )
        return found
