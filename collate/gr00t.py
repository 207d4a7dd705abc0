"""GR00T's batch."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ..episodes import ACTION, STATE, TASK, Window
from ..episodes.errors import check_at_least, mismatch
from ..storage import EpisodeStore
from ..storage.samples import Samples
from .base import required_cameras
from .prompts import loaded
from .vla import VlaCollator


class Gr00tCollator(VlaCollator):
    """What GR00T's model takes or, without `processor`, the frames and text to make that from.

    `state` is (batch, 1, width). `action` and its float `action_mask`, which is 1 where it is real,
    are (batch, action_steps, width). `video` is (batch, 1, cameras, 256, 256, 3) uint8. `language` is
    lower case without punctuation, and `embodiment_id` is (batch,).

    Args:
        action_steps: How many actions.
        width: What zeros bring the state and the actions to, after normalization.
        embodiment_id: The robot's number. 10 stands for a new one.
        fps: The model's rate, if it is not the data's.
        data_fps: The rate of data that stores none.
        processor: The backbone's Hugging Face processor, or its name. Its tensors replace `video`
            and `language`, since the model takes nothing but tensors: `input_ids` and
            `attention_mask`, padded on the left, `pixel_values` and `image_grid_thw`.
    """

    image_dtype = "uint8"
    project = "gr00t"
    newer_options = ("processor",)

    def __init__(
        self,
        action_steps: int = 40,
        width: int = 132,
        embodiment_id: int = 10,
        fps: float | None = None,
        data_fps: float | None = None,
        processor: Any = None,
    ) -> None:
        check_at_least(1, action_steps=action_steps, width=width)
        self.action_steps, self.width = action_steps, width
        self.embodiment_id, self.processor = embodiment_id, processor
        self._set_rates(fps, data_fps)

    @property
    def why_batches_cannot_join(self) -> str | None:
        if self.processor is None:
            return None
        return "a row of `pixel_values` for each patch. Drop the collator's `processor`"

    def defaults(self) -> Mapping[str, Any]:
        return {"image_size": (256, 256), "pad_to": {STATE: self.width, ACTION: self.width}}

    def normalization(self, data: EpisodeStore) -> dict[str, Any]:
        return {name: {"mode": "quantile", "clip": True} for name in (STATE, ACTION)}

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        return self._windows(data) | {"frames": Window(required_cameras(data, self))}

    def layout(self, samples: Samples) -> dict[str, Any]:
        actions, texts = samples[ACTION], samples[TASK][:, 0].tolist()
        is_real = torch.arange(actions.shape[-1], device=actions.device) < samples.widths[ACTION]
        batch = {
            "state": samples[STATE],
            "action": actions,
            "action_mask": (is_real & ~samples.is_pad(ACTION)[..., None]).float(),
            "video": samples["frames"].movedim(-3, -1),
            "language": [re.sub(r"[^\w\s]", "", text.lower()) for text in texts],
            "embodiment_id": torch.full((len(texts),), self.embodiment_id),
        }
        if self.processor is not None:
            del batch["video"]
            batch |= self._backbone_inputs(samples["frames"].flatten(1, 2), batch.pop("language"))
        return batch

    def _backbone_inputs(self, frames: torch.Tensor, texts: list[str]) -> dict[str, torch.Tensor]:
        """Each sample is one turn of a chat: its frames, (batch, cameras, 3, h, w), and its text."""
        processor = loaded(self, "processor")
        needs = ("image_processor", "chat_template")
        if lacks := [name for name in needs if getattr(processor, name, None) is None]:
            expected = "a Hugging Face processor of images and text, with a chat template"
            found = f"a {type(processor).__name__} without {' and '.join(lacks)}"
            fix = "Give the backbone's, such as 'nvidia/Cosmos-Reason2-2B'."
            raise mismatch("Gr00tCollator", "processor", expected, found, fix)
        if frames.is_floating_point():  # The processor divides by 255 itself.
            frames = (frames * 255).round_().clamp_(0, 255).byte()
        pictures = [{"type": "image"}] * frames.shape[1]
        chats = {
            text: processor.apply_chat_template(
                [{"role": "user", "content": [*pictures, {"type": "text", "text": text}]}],
                tokenize=False,
                add_generation_prompt=False,
            )
            for text in set(texts)
        }
        inputs = processor(
            text=[chats[text] for text in texts],
            images=list(frames.flatten(0, 1)),
            padding=True,
            padding_side="left",
            return_tensors="pt",
        )
        return dict(inputs)
