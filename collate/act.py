"""ACT's batch: one observation and a chunk of actions."""

from functools import partial
from typing import Literal, get_args

import numpy as np
import torch

from ..episodes import ACTION, STATE, Anchors, Window
from ..episodes.errors import check_at_least, check_choice
from ..storage import EpisodeStore
from .base import Collator, Samples

Padding = Literal["raw_zeros", "normalized_zeros", "last_action"]


class ActCollator(Collator):
    """`(images, qpos, actions, is_pad)`, as ACT and ACT++ train on.

    The shapes are (batch, cameras, 3, height, width), (batch, state), (batch, chunk, action) and
    (batch, chunk). With no cameras, images is (batch, 0, 3, 0, 0).

    Args:
        chunk_size: How many actions.
        padding: What stands after an episode's last action. ACT's `raw_zeros` are set before
            normalization, so they can lie far outside the normalized range.
        shift_real_actions: Start the chunk one step early in episodes that are marked as a real
            robot's, as ACT does.
    """

    floors = "act"

    def __init__(
        self, chunk_size: int = 100, padding: Padding = "raw_zeros", shift_real_actions: bool = True
    ) -> None:
        check_at_least(1, chunk_size=chunk_size)
        check_choice("padding", padding, get_args(Padding))
        self.chunk_size = chunk_size
        self.padding = padding
        self.shift_real_actions = shift_real_actions

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        origin = partial(_one_step_early, data.real_robot) if self.shift_real_actions else None
        fill = 0.0 if self.padding == "raw_zeros" else None
        windows = {
            "qpos": Window(STATE),
            "actions": Window(ACTION, range(self.chunk_size), origin, fill),
        }
        return windows | {"images": Window(data.cameras)} if data.cameras else windows

    def normalization(self, data: EpisodeStore) -> dict[str, str]:
        return {STATE: "mean_std", ACTION: "mean_std"}

    def layout(self, samples: Samples) -> tuple[torch.Tensor, ...]:
        actions, is_pad = samples["actions"], samples.is_pad("actions")
        if self.padding == "normalized_zeros":
            actions.masked_fill_(is_pad[..., None], 0)
        has_images = "images" in samples.values
        images = samples["images"][:, 0] if has_images else torch.empty(len(actions), 0, 3, 0, 0)
        return images, samples["qpos"][:, 0], actions, is_pad


def _one_step_early(real_robot: np.ndarray, anchors: Anchors) -> np.ndarray:
    return np.maximum(anchors.steps - real_robot[anchors.episodes], 0)
