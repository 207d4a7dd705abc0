"""A batch between the chain and a collator's layout."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..episodes import Anchors
from ..episodes.devices import sent
from .buffers import BufferPool
from .store import EpisodeStore


@dataclass(slots=True)
class Samples:
    """A batch that is read, transformed and normalized, by the keys of the collator's windows.

    `samples[key]` is a tensor of (batch, steps, ...) that belongs to this batch alone. Images end
    in (3, height, width). Text is a NumPy array of strings.

    Attributes:
        data: The dataset's facts.
        anchors: Each sample's episode and step, and its random draws.
        values: What was read, by key.
        steps: The steps that were asked for, (batch, steps), before they were held to the episode.
        buffers: Gives large arrays whose memory is reused once a batch is dropped.
        widths: For each feature that `pad_to` has widened, how many of its columns are real.
        finals: The keys whose windows reach the observation after the last action.
    """

    data: EpisodeStore
    anchors: Anchors
    values: dict[str, Any]
    steps: dict[str, np.ndarray]
    buffers: BufferPool
    widths: dict[str, int] = field(default_factory=dict)
    finals: Collection[str] = ()

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def is_pad(self, key: str) -> torch.Tensor:
        """(batch, steps) bool: True where a step lies outside its episode."""
        rows = self.anchors.lengths + 1 if key in self.finals else self.anchors.lengths
        # Unsigned, a step before the start is larger than any length.
        outside = self.steps[key].view(np.uint64) >= rows.view(np.uint64)[:, None]
        mask, values = torch.from_numpy(np.ascontiguousarray(outside)), self.values[key]
        return mask if getattr(values, "is_cpu", True) else sent(mask, values.device)
