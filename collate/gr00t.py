"""GR00T's batch."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ..episodes import ACTION, STATE, TASK, Window
from ..episodes.errors import check_at_least
from ..storage import EpisodeStore
from ..storage.samples import Samples
from .base import required_cameras
from .vla import VlaCollator


class Gr00tCollator(VlaCollator):
    """What GR00T's model, and the processor of its language backbone, take.

    `state` is (batch, 1, width). `action` and its float `action_mask`, which is 1 where it is real,
    are (batch, action_steps, width). `video` is (batch, 1, cameras, 256, 256, 3) uint8. `language` is
    lower case without punctuation, and `embodiment_id` is (batch,).

    Args:
        action_steps: How many actions.
        width: What zeros bring the state and the actions to, after normalization.
        embodiment_id: The robot's number. 10 stands for a new one.
        fps: The model's rate, if it is not the data's.
        data_fps: The rate of data that stores none.
    """

    image_dtype = "uint8"

    def __init__(
        self,
        action_steps: int = 40,
        width: int = 132,
        embodiment_id: int = 10,
        fps: float | None = None,
        data_fps: float | None = None,
    ) -> None:
        check_at_least(1, action_steps=action_steps, width=width)
        self.action_steps, self.width = action_steps, width
        self.embodiment_id = embodiment_id
        self._set_rates(fps, data_fps)

    def defaults(self) -> Mapping[str, Any]:
        return {"image_size": (256, 256), "pad_to": {STATE: self.width, ACTION: self.width}}

    def normalization(self, data: EpisodeStore) -> dict[str, Any]:
        return {name: {"mode": "quantile", "clip": True} for name in (STATE, ACTION)}

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        return self._windows(data) | {"frames": Window(required_cameras(data, self))}

    def layout(self, samples: Samples) -> dict[str, Any]:
        actions, texts = samples[ACTION], samples[TASK][:, 0].tolist()
        is_real = torch.arange(actions.shape[-1], device=actions.device) < samples.widths[ACTION]
        return {
            "state": samples[STATE],
            "action": actions,
            "action_mask": (is_real & ~samples.is_pad(ACTION)[..., None]).float(),
            "video": samples["frames"].movedim(-3, -1),
            "language": [re.sub(r"[^\w\s]", "", text.lower()) for text in texts],
            "embodiment_id": torch.full((len(texts),), self.embodiment_id),
        }
