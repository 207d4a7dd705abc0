"""OpenVLA-OFT's batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..episodes import ACTION, STATE, TASK, AnchorRanges, Window
from ..episodes.devices import sent
from ..episodes.errors import check_at_least, mismatch
from ..storage import EpisodeStore
from ..storage.samples import Samples
from .base import required_cameras
from .prompts import loaded, token_ids
from .vla import VlaCollator

# DINOv2's and SigLIP's means and deviations, side by side as OpenVLA's two encoders take them.
_FUSED = torch.tensor([[0.485, 0.456, 0.406, 0.5, 0.5, 0.5], [0.229, 0.224, 0.225, 0.5, 0.5, 0.5]])
_IGNORED = -100
_BINS = 256


def _float32_edges() -> torch.Tensor:
    """Rounded up, they put every float32 where the model's float64 edges do, on any device."""
    exact = np.linspace(-1, 1, _BINS)
    near = exact.astype(np.float32)
    return torch.from_numpy(np.where(near < exact, np.nextafter(near, np.float32(1)), near))


_EDGES = _float32_edges()


class OpenVlaCollator(VlaCollator):
    """OpenVLA-OFT's dict, of whole chunks only.

    `pixel_values` is (batch, 6 x cameras, 224, 224), normalized for its two vision encoders.
    `proprio` is (batch, state), `actions` (batch, action_steps, action), and `prompt` its question.

    Args:
        action_steps: How many actions: 8 for LIBERO, and 25 for ALOHA.
        fps: The model's rate, if it is not the data's.
        data_fps: The rate of data that stores none.
        tokenizer: A Hugging Face tokenizer, or its name. It adds `input_ids`, `attention_mask` and
            `labels`, of (batch, tokens): the prompt, a token for each number of the chunk, the end
            token, and padding. `labels` is -100 at the prompt and the padding.
        max_tokens: Their length. Default: that of the batch's longest.
    """

    project = "openvla"
    newer_options = ("tokenizer", "max_tokens")

    def __init__(
        self,
        action_steps: int = 8,
        fps: float | None = None,
        data_fps: float | None = None,
        tokenizer: Any = None,
        max_tokens: int | None = None,
    ) -> None:
        check_at_least(1, action_steps=action_steps, max_tokens=max_tokens)
        self.action_steps = action_steps
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self._set_rates(fps, data_fps)

    @property
    def why_batches_cannot_join(self) -> str | None:
        if self.tokenizer is None or self.max_tokens:
            return None
        return "tokens that are as long as each batch's longest. Set the collator's `max_tokens`"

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
        batch = {
            "pixel_values": (frames[:, :, None] - mean).div_(std).flatten(1, 3),
            "proprio": samples[STATE][:, 0],
            "actions": samples[ACTION],
            "prompt": [
                f"In: What action should the robot take to {t.lower()}?\nOut: " for t in texts
            ],
        }
        if self.tokenizer is not None:
            batch |= self._tokens(batch["prompt"], batch["actions"].flatten(1))
        return batch

    def _tokens(self, prompts: list[str], actions: torch.Tensor) -> dict[str, torch.Tensor]:
        vocabulary, end, pad = self._special_ids()
        rows, count = token_ids(self, prompts), actions.shape[1]
        starts = np.array([len(row) for row in rows])[:, None]
        longest = int(starts.max()) + count + 1
        if longest > (self.max_tokens or longest):
            # The model needs every action token, and the prompt's end before them.
            what, expected = repr(prompts[starts.argmax()]), f"up to {self.max_tokens} tokens"
            found = f"{longest} with its actions"
            raise mismatch("OpenVlaCollator", what, expected, found, "Raise `max_tokens`.")
        known = np.full((len(rows), self.max_tokens or longest), pad, np.int64)
        for own, row in zip(known, rows, strict=True):
            own[: len(row)], own[len(row) + count] = row, end
        # Each place, counted from its row's first action token.
        places = np.arange(known.shape[1]) - starts
        ids, places, slots = (
            sent(torch.from_numpy(array), actions.device)
            for array in (known, places, starts + np.arange(count))
        )
        edges = sent(_EDGES, actions.device)
        bins = torch.bucketize(actions.float().clamp(-1, 1).contiguous(), edges, right=True)
        ids.scatter_(1, slots, vocabulary - bins)
        is_real = places <= count
        labels = ids.masked_fill((places < 0) | ~is_real, _IGNORED)
        return {"input_ids": ids, "attention_mask": is_real, "labels": labels}

    def _special_ids(self) -> list[int]:
        """The vocabulary's size, whose last tokens stand for the bins, and the end and pad tokens."""
        tokenizer, names = loaded(self, "tokenizer"), ("vocab_size", "eos_token_id", "pad_token_id")
        ids: list[Any] = [getattr(tokenizer, name, None) for name in names]
        if None in ids or ids[0] <= _BINS:
            expected = (
                f"a Hugging Face tokenizer of over {_BINS} tokens, with an end and a pad token"
            )
            found = ", ".join(f"{name}={own}" for name, own in zip(names, ids, strict=True))
            fix = "Give the model's own, such as 'openvla/openvla-7b'."
            raise mismatch("OpenVlaCollator", "tokenizer", expected, found, fix)
        return ids
