"""The batch of openpi's models."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..episodes import ACTION, STATE, TASK, DatasetError, Window, camera_feature
from ..episodes.errors import check_at_least, check_choice, listing
from ..storage import EpisodeStore
from ..storage.samples import Samples
from .base import required_cameras
from .prompts import padded, token_ids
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
        max_tokens: Their length. Default: 48, or 200 with `state_bins`.
        fps: The model's rate, if it is not the data's.
        data_fps: The rate of data that stores none.
        state_bins: 256 gives the tokenizer pi0.5's prompt, which spells the state out in so many
            bins over [-1, 1]. The default normalization is then pi0.5's, by quantiles.
    """

    image_dtype = "uint8"
    project = "openpi"
    has_own_slots = True
    newer_options = ("state_bins",)

    def __init__(
        self,
        cameras: dict[str, str | int | None] | None = None,
        action_steps: int = 50,
        width: int = 32,
        tokenizer: Any = None,
        max_tokens: int | None = None,
        fps: float | None = None,
        data_fps: float | None = None,
        state_bins: int | None = None,
    ) -> None:
        check_at_least(2, state_bins=state_bins)
        if state_bins and tokenizer is None:
            raise DatasetError(
                "state_bins: expected a tokenizer for the prompt that holds the state, found none. "
                "Set `tokenizer`, or drop the option."
            )
        check_at_least(1, action_steps=action_steps, width=width, max_tokens=max_tokens)
        for slot in cameras or ():
            check_choice("cameras", slot, OPENPI_SLOTS)
        if cameras is not None and all(camera is None for camera in cameras.values()):
            raise DatasetError(
                f"cameras: expected one for some of {listing(OPENPI_SLOTS)}, found none."
            )
        self.cameras, self.action_steps, self.width = cameras and dict(cameras), action_steps, width
        self.tokenizer, self.state_bins = tokenizer, state_bins
        self.max_tokens = max_tokens or (200 if state_bins else 48)
        self._set_rates(fps, data_fps)

    def defaults(self) -> Mapping[str, Any]:
        widths = {STATE: self.width, ACTION: self.width}
        return {"image_size": (224, 224), "resize": "pad", "pad_to": widths}

    def normalization(self, data: EpisodeStore) -> dict[str, str]:
        return dict.fromkeys((STATE, ACTION), "quantile" if self.state_bins else "mean_std")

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
            tokens = padded(self._token_ids(prompts, samples), self.max_tokens, prompts)
            batch["tokenized_prompt"], batch["tokenized_prompt_mask"] = tokens
        return batch

    def _token_ids(self, prompts: list[str], samples: Samples) -> list[list[int]]:
        texts = [text.strip().replace("_", " ").replace("\n", " ") for text in prompts]
        if not self.state_bins:
            return token_ids(self, [f"{text}\n" for text in texts])
        states = samples[STATE][:, 0, : samples.widths.get(STATE)].numpy(force=True)
        # A value below -1 gets the bin -1, as in the model's pretraining.
        starts = np.linspace(-1, 1, self.state_bins, endpoint=False)
        bins = (starts.searchsorted(states, side="right") - 1).tolist()
        texts = [
            f"Task: {text}, State: {' '.join(map(str, own))};\nAction: "
            for text, own in zip(texts, bins, strict=True)
        ]
        # Nearly every state is new, so a memory of these would only grow.
        return token_ids(self, texts, remember=False)


def _by_name(cameras: list[str]) -> dict[str, str | None]:
    wrists = sorted(filter(_WRIST.search, cameras), key=lambda name: "right" in name.lower())
    base = next((camera for camera in cameras if camera not in wrists), None)
    return dict(zip(OPENPI_SLOTS, [base, *wrists], strict=False))
