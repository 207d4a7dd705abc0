"""What a collator is asked, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from ..episodes import AnchorRanges, Anchors, Window
from ..episodes.devices import sent
from ..episodes.features import CAMERA_PREFIX
from ..storage import EpisodeStore
from ..storage.buffers import BufferPool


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
    """

    data: EpisodeStore
    anchors: Anchors
    values: dict[str, Any]
    steps: dict[str, np.ndarray]
    buffers: BufferPool

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def is_pad(self, key: str) -> torch.Tensor:
        """(batch, steps) bool: True where a step lies outside its episode."""
        # Unsigned, a step before the start is larger than any length.
        outside = self.steps[key].view(np.uint64) >= self.anchors.lengths.view(np.uint64)[:, None]
        mask, values = torch.from_numpy(np.ascontiguousarray(outside)), self.values[key]
        return mask if getattr(values, "is_cpu", True) else sent(mask, values.device)


class Collator(ABC):
    """Decides which steps form a sample, and lays the batch out as a model expects it.

    A subclass needs `windows` and `layout`. It must pickle, and keeps no state of its own, since
    one collator may serve several datasets: all that it knows about one comes as `data`.
    """

    image_dtype: ClassVar[Literal["float32", "uint8"]] = "float32"
    """The default of the DataModule's `image_dtype`."""

    floors: ClassVar[Literal["robofeed", "act"]] = "robofeed"
    """How the normalizer treats columns that hardly move."""

    @abstractmethod
    def windows(self, data: EpisodeStore) -> Mapping[str, Window]:
        """What each sample reads, under keys of the collator's choice."""

    @abstractmethod
    def layout(self, samples: Samples) -> Any:
        """The batch that the model gets."""

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        """The steps that form a sample each. By default, all."""
        return AnchorRanges(0, data.lengths)

    def derive(self, data: EpisodeStore) -> Mapping[str, np.ndarray]:
        """Features of the collator's own for windows to name, with all episodes end to end."""
        return {}

    def normalization(self, data: EpisodeStore) -> Mapping[str, str]:
        """The default of the DataModule's `normalize`."""
        return {}

    @property
    def treats_samples_apart(self) -> bool:
        """Whether a sample is known not to depend on the others in its batch."""
        return type(self).__module__.startswith(f"{__package__}.")

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


def required_cameras(data: EpisodeStore, collator: Collator) -> list[str]:
    if not data.cameras:
        data.feature(f"{CAMERA_PREFIX}<camera>", type(collator).__name__)
    return data.cameras
