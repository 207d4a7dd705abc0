"""The batch of openpi's models."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ..episodes import ACTION, STATE, TASK, DatasetError, Window, camera_feature
from ..episodes.errors import check_at_least, check_choice, listing
from ..storage import EpisodeStore
from ..storage.samples import Samples
from .base import required_cameras
from .prompts import tokenized
from .vla import VlaCollator

OPENPI_SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")

_WRIST = re.compile("wrist|hand|gripper", re.I)


class OpenPiCollator(VlaCollator):
    """pi0's dict: `image`, `image_mask`, `state`, `actions` and `prompt`.

    `image` has three slots of (batch, 224, 224, 3) uint8, padded with black. An empty slot is black,
    and False in `image_mask`. `state` is (batch, width) and `actions` (batch, action_steps, width).

    Args:
        cameras: For `base_0_rgb`, `left_wrist_0_rgb` and `right_wrist_0_rgb`, our camera. Default:
            the first that is not named for a wrist, and then those that are.
        action_steps: How many actions. The last one repeats past an episode's end.
        width: What zeros bring the state and the actions to, after normalization.
        tokenizer: From text to ids, or a Hugging Face model's name. It adds `tokenized_prompt`,
            (batch, max_tokens) int32, and `tokenized_prompt_mask`.
        max_tokens: Their length.
        fps: The model's rate, if it is not the data's.
        data_fps: The rate of data that stores none.
    """

    image_dtype = "uint8"
    has_own_slots = True

    def __init__(
        self,
        cameras: dict[str, str | int | None] | None = None,
        action_steps: int = 50,
        width: int = 32,
        tokenizer: Any = None,
        max_tokens: int = 48,
        fps: float | None = None,
        data_fps: float | None = None,
    ) -> None:
        check_at_least(1, action_steps=action_steps, width=width, max_tokens=max_tokens)
        for slot in cameras or ():
            check_choice("cameras", slot, OPENPI_SLOTS)
        if cameras is not None and all(camera is None for camera in cameras.values()):
            raise DatasetError(
                f"cameras: expected one for some of {listing(OPENPI_SLOTS)}, found none."
            )
        self.cameras, self.action_steps, self.width = cameras and dict(cameras), action_steps, width
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self._set_rates(fps, data_fps)

    def defaults(self) -> Mapping[str, Any]:
        widths = {STATE: self.width, ACTION: self.width}
        return {"image_size": (224, 224), "resize": "pad", "pad_to": widths}

    def normalization(self, data: EpisodeStore) -> dict[str, str]:
        return {STATE: "mean_std", ACTION: "mean_std"}

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        given = self.cameras or _by_name(required_cameras(data, self))
        filled = {slot: camera_feature(own) for slot, own in given.items() if own is not None}
        return self._windows(data) | {slot: Window(camera) for slot, camera in filled.items()}

    def layout(self, samples: Samples) -> dict[str, Any]:
        filled = {s: samples[s][:, 0].movedim(-3, -1) for s in OPENPI_SLOTS if s in samples.values}
        like, prompts = next(iter(filled.values())), samples[TASK][:, 0].tolist()
        batch = {
            "image": {
                s: filled[s] if s in filled else torch.zeros_like(like) for s in OPENPI_SLOTS
            },
            "image_mask": {
                s: like.new_full((len(like),), s in filled, dtype=torch.bool) for s in OPENPI_SLOTS
            },
            "state": samples[STATE][:, 0],
            "actions": samples[ACTION],
            "prompt": prompts,
        }
        if self.tokenizer is not None:
            texts = [text.strip().replace("_", " ").replace("\n", " ") + "\n" for text in prompts]
            tokens = tokenized(self, self.tokenizer, texts, self.max_tokens)
            batch["tokenized_prompt"], batch["tokenized_prompt_mask"] = tokens
        return batch


def _by_name(cameras: list[str]) -> dict[str, str | None]:
    wrists = sorted(filter(_WRIST.search, cameras), key=lambda name: "right" in name.lower())
    base = next((camera for camera in cameras if camera not in wrists), None)
    return dict(zip(OPENPI_SLOTS, [base, *wrists], strict=False))
