"""OpenVLA-OFT's batch."""

from collections.abc import Mapping
from typing import Any

import torch

from ..episodes import ACTION, STATE, TASK, AnchorRanges, Window
from ..episodes.devices import sent
from ..episodes.errors import check_at_least
from ..storage import EpisodeStore
from ..storage.samples import Samples
from .base import required_cameras
from .vla import VlaCollator

# DINOv2's and SigLIP's means and deviations, side by side as OpenVLA's two encoders take them.
_FUSED = torch.tensor([[0.485, 0.456, 0.406, 0.5, 0.5, 0.5], [0.229, 0.224, 0.225, 0.5, 0.5, 0.5]])


class OpenVlaCollator(VlaCollator):
    """OpenVLA-OFT's dict, of whole chunks only, up to its tokenizer.

    `pixel_values` is (batch, 6 x cameras, 224, 224), normalized for its two vision encoders.
    `proprio` is (batch, state), `actions` (batch, action_steps, action), and `prompt` its question.

    Args:
        action_steps: How many actions: 8 for LIBERO, and 25 for ALOHA.
        fps: The model's rate, if it is not the data's.
        data_fps: The rate of data that stores none.
    """

    def __init__(
        self, action_steps: int = 8, fps: float | None = None, data_fps: float | None = None
    ) -> None:
        check_at_least(1, action_steps=action_steps)
        self.action_steps = action_steps
        self._set_rates(fps, data_fps)

    def defaults(self) -> Mapping[str, Any]:
        return {"image_size": (224, 224)}

    def normalization(self, data: EpisodeStore) -> dict[str, Any]:
        return {name: {"mode": "quantile", "clip": True} for name in (STATE, ACTION)}

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        return self._windows(data) | {"frames": Window(required_cameras(data, self))}

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        return AnchorRanges.without_padding(data.lengths, self._windows(data)[ACTION].offsets)

    def layout(self, samples: Samples) -> dict[str, Any]:
        frames = samples["frames"][:, 0]
        frames = frames if frames.is_floating_point() else frames / 255
        mean, std = sent(_FUSED, frames.device).reshape(2, 2, 3, 1, 1)
        texts = samples[TASK][:, 0].tolist()
        return {
            "pixel_values": (frames[:, :, None] - mean).div_(std).flatten(1, 3),
            "proprio": samples[STATE][:, 0],
            "actions": samples[ACTION],
            "prompt": [
                f"In: What action should the robot take to {t.lower()}?\nOut: " for t in texts
            ],
        }
