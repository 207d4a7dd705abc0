"""The batches of vision-language-action models: openpi, GR00T and OpenVLA-OFT."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ..episodes import ACTION, STATE, TASK, AnchorRanges, DatasetError, Window, camera_feature
from ..episodes.devices import sent
from ..episodes.errors import check_at_least, check_choice, listing, mismatch
from ..storage import EpisodeStore
from ..storage.samples import Samples
from .base import ResamplingCollator, required_cameras
from .prompts import tokenized

OPENPI_SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")

_WRIST = re.compile("wrist|hand|gripper", re.I)
# DINOv2's and SigLIP's means and deviations, side by side as OpenVLA's two encoders take them.
_FUSED = torch.tensor([[0.485, 0.456, 0.406, 0.5, 0.5, 0.5], [0.229, 0.224, 0.225, 0.5, 0.5, 0.5]])


class _VlaCollator(ResamplingCollator):
    """The current state, frames and instruction, and a chunk of actions."""

    action_steps: int

    def _windows(self, data: EpisodeStore) -> dict[str, Window]:
        if TASK not in data.features:
            fix = "Set `default_task`, or name its array in `keys`."
            raise mismatch(data.where, type(self).__name__, "an instruction", "none", fix)
        chunk = self._stored_steps(range(self.action_steps), data)
        return {STATE: Window(STATE), ACTION: Window(ACTION, chunk), TASK: Window(TASK)}


class OpenPiCollator(_VlaCollator):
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


class Gr00tCollator(_VlaCollator):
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


class OpenVlaCollator(_VlaCollator):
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


def _by_name(cameras: list[str]) -> dict[str, str | None]:
    wrists = sorted(filter(_WRIST.search, cameras), key=lambda name: "right" in name.lower())
    base = next((camera for camera in cameras if camera not in wrists), None)
    return dict(zip(OPENPI_SLOTS, [base, *wrists], strict=False))
