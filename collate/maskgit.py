"""HMA's batch: strided windows of latents or tokens, with MaskGIT's masks."""

import json
import logging
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import torch

from ..episodes import ACTION, LATENT, AnchorRanges, DatasetError, Window
from ..episodes.errors import check_at_least, mismatch
from ..storage import EpisodeStore
from ..storage.images import interleave
from .base import Collator, Samples
from .masks import corrupt, cosine_masks

log = logging.getLogger(__name__)

_DEFAULT_VOCAB_SIZE = 262144
_BLOCK_BYTES = 2**19


@cache
def frequencies() -> dict[str, int]:
    """HMA's rate for each dataset name. Some are tuning values and not the true rate."""
    return json.loads(files(__package__ or "").joinpath("frequencies.json").read_text())


class MaskGitCollator(Collator):
    """HMA's dict, for T = `window_size` frames of h x w cells that lie within one episode.

    Latents give `input_ids` and `labels` of (batch, T*h*w, channels) float32, and
    `masked_tokens_indicator` of (batch, T, h, w) bool. Tokens give (batch, T*h*w) int64, with
    corruption and the mask id, which is the vocabulary's size, in `input_ids` only. Both give
    `action_ids` of (batch, T, stride*action), and the lists `domain`, `h` and `w`.

    Args:
        window_size: Frames in a sample.
        stride: Steps between frames. Default: the dataset's rate over `natural_hz`, at least 1.
        natural_hz: The rate that frames should have.
        filter_overlaps: Let no two samples share a frame.
        apply_mask: Whether to mask.
        use_actions: Whether to give actions, where they are stored.
        non_mlm_ratio: The share of batches that leave a random number of first frames unmasked,
            as generation does. The others leave one.
        num_prompt_frames: The least such number.
        mask_ratio_min: HMA's `dataloader_mask_ratio_min`. For latents (default 0.1) it caps a
            frame's masking rate at cos(pi/2 x this). For tokens (default 0.2) it is the least share
            that such batches start to keep uncorrupted.
        latent_scale: Multiplies latents. Default: 0.18215 for HMA's stored latents, else 1.
        apply_corruption: Replace random digits of tokens. Default: if masking.
        max_corrupt_rate: The highest rate of that.
        image_vocab_size: Default: the stored one, else 262144.
        num_factored_vocabs: Digits that a token is corrupted as.
    """

    has_policy_batches = False

    def __init__(
        self,
        window_size: int = 12,
        stride: int | None = None,
        natural_hz: float = 2,
        filter_overlaps: bool = False,
        apply_mask: bool = True,
        use_actions: bool = True,
        non_mlm_ratio: float = 0.2,
        num_prompt_frames: int = 4,
        mask_ratio_min: float | None = None,
        latent_scale: float | None = None,
        apply_corruption: bool | None = None,
        max_corrupt_rate: float = 0.2,
        image_vocab_size: int | None = None,
        num_factored_vocabs: int = 1,
    ) -> None:
        check_at_least(2 if apply_mask else 1, window_size=window_size)
        check_at_least(1, stride=stride, num_prompt_frames=num_prompt_frames)
        check_at_least(
            1, image_vocab_size=image_vocab_size, num_factored_vocabs=num_factored_vocabs
        )
        has_prompts = apply_mask and non_mlm_ratio > 0
        for name, value, is_valid, expected in [
            ("natural_hz", natural_hz, natural_hz > 0, "a rate above 0"),
            ("non_mlm_ratio", non_mlm_ratio, 0 <= non_mlm_ratio <= 1, "0 to 1"),
            ("max_corrupt_rate", max_corrupt_rate, 0 <= max_corrupt_rate <= 1, "0 to 1"),
            ("mask_ratio_min", mask_ratio_min, 0 <= (mask_ratio_min or 0) < 1, "0 to under 1"),
            (
                "num_prompt_frames",
                num_prompt_frames,
                num_prompt_frames < window_size or not has_prompts,
                f"fewer than window_size={window_size}, or non_mlm_ratio=0",
            ),
        ]:
            if not is_valid:
                raise DatasetError(f"{name}: expected {expected}, found {value}.")
        self.window_size, self.stride, self.natural_hz = window_size, stride, natural_hz
        self.filter_overlaps, self.apply_mask, self.use_actions = (
            filter_overlaps,
            apply_mask,
            use_actions,
        )
        self.non_mlm_ratio, self.num_prompt_frames = non_mlm_ratio, num_prompt_frames
        self.mask_ratio_min, self.latent_scale = mask_ratio_min, latent_scale
        self.apply_corruption, self.max_corrupt_rate = apply_corruption, max_corrupt_rate
        self.image_vocab_size, self.num_factored_vocabs = image_vocab_size, num_factored_vocabs

    def stride_for(self, data: EpisodeStore) -> int:
        rate = frequencies().get(data.name) or data.traits.fps or 1
        return self.stride or max(1, int(rate // self.natural_hz))

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        self._check(data)
        stride = self.stride_for(data)
        if self.stride is None and data.name not in frequencies():
            rate = (
                f"its stored rate of {data.traits.fps:g} Hz"
                if data.traits.fps
                else "no stored rate"
            )
            log.warning(
                "%r is not in HMA's frequency table: stride %d, from %s.", data.name, stride, rate
            )
        steps = self.window_size * stride
        windows = {"frames": Window(LATENT, range(0, steps, stride))}
        return windows | (
            {"actions": Window(ACTION, range(steps))} if self._has_actions(data) else {}
        )

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        stride = self.stride_for(data)
        span = self.window_size * stride
        stop = data.lengths - span + (1 if self._has_actions(data) else stride)
        if not self.filter_overlaps:
            return AnchorRanges(0, stop)
        # The first `stride` starts interleave; the next free one comes a whole window later.
        runs = np.maximum(0, -(-stop // span))
        episodes = np.repeat(np.arange(len(stop)), runs)
        first = (np.arange(len(episodes)) - (np.cumsum(runs) - runs)[episodes]) * span
        return AnchorRanges(first, np.minimum(first + stride, stop[episodes]), episodes)

    @property
    def treats_samples_apart(self) -> bool:
        return False

    def layout(self, samples: Samples) -> dict[str, Any]:
        frames = samples["frames"].cpu()
        size, (height, width) = len(frames), frames.shape[-2:]
        batch: dict[str, Any] = (self._latents if frames.is_floating_point() else self._tokens)(
            samples, frames.numpy()
        )
        if "actions" in samples.values:
            batch["action_ids"] = samples["actions"].reshape(size, self.window_size, -1)
        return batch | {
            "domain": [samples.data.name] * size,
            "h": [height] * size,
            "w": [width] * size,
        }

    def _latents(self, samples: Samples, frames: np.ndarray) -> dict[str, torch.Tensor]:
        size, (channels, height, width) = len(frames), frames.shape[-3:]
        planes = frames.reshape(-1, channels, height * width)
        shape = (len(planes), height * width, channels)
        inputs, labels = (samples.buffers.empty(shape, np.float32) for _ in range(2))
        scale = samples.data.traits.latent_scale if self.latent_scale is None else self.latent_scale
        # In blocks that stay in the CPU's cache from one pass to the next.
        rows = max(1, _BLOCK_BYTES // planes[0].nbytes)
        widened = torch.from_numpy(samples.buffers.empty((rows, *planes.shape[1:]), np.float32))
        for start in range(0, len(planes), rows):
            block = torch.from_numpy(planes[start : start + rows])
            scaled = widened[: len(block)].copy_(block).numpy()
            scaled *= np.float32(scale)
            for out in (inputs, labels):
                interleave(scaled, out[start : start + rows])
        if self.apply_mask:
            first = self._prompt_frames(samples.anchors.draws.per_batch("masks")) or 1
            least = 0.1 if self.mask_ratio_min is None else self.mask_ratio_min
            masks = cosine_masks(
                samples.anchors.draws, self.window_size, height * width, first, least
            )
        else:
            masks = np.zeros((size, self.window_size, height * width), bool)
        return {
            "input_ids": torch.from_numpy(inputs.reshape(size, -1, channels)),
            "labels": torch.from_numpy(labels.reshape(size, -1, channels)),
            "masked_tokens_indicator": torch.from_numpy(masks).reshape(size, -1, height, width),
        }

    def _tokens(self, samples: Samples, frames: np.ndarray) -> dict[str, torch.Tensor]:
        labels = frames.reshape(len(frames), self.window_size, -1).astype(np.int64)
        vocab_size, base = self._vocabulary(samples.data)
        if labels.min() < 0 or labels.max() >= vocab_size:
            found, fix = f"{labels.min()} to {labels.max()}", "Set image_vocab_size."
            raise mismatch(samples.data.where, "tokens", f"ids under {vocab_size}", found, fix)
        inputs, draws = labels.copy(), samples.anchors.draws
        shared = draws.per_batch("masks")
        prompt = self._prompt_frames(shared) if self.apply_mask else None
        if self.apply_mask if self.apply_corruption is None else self.apply_corruption:
            kept = np.full(self.window_size, 1 - self.max_corrupt_rate * shared.random())
            if prompt is not None:
                start = shared.uniform(
                    0.2 if self.mask_ratio_min is None else self.mask_ratio_min, 1
                )
                kept[prompt:] *= start * np.cumprod(
                    shared.uniform(0.9, 1, self.window_size - prompt)
                )
            corrupt(inputs, draws, 1 - kept, base, self.num_factored_vocabs)
        if self.apply_mask:
            inputs[cosine_masks(draws, *inputs.shape[1:], prompt or 1, 0)] = vocab_size
        return {
            "input_ids": torch.from_numpy(inputs).flatten(1),
            "labels": torch.from_numpy(labels).flatten(1),
        }

    def _prompt_frames(self, generator: np.random.Generator) -> int | None:
        if generator.random() < self.non_mlm_ratio:
            return int(generator.integers(self.num_prompt_frames, self.window_size))
        return None

    def _has_actions(self, data: EpisodeStore) -> bool:
        return self.use_actions and ACTION in data.features

    def _vocabulary(self, data: EpisodeStore) -> tuple[int, int]:
        size = self.image_vocab_size or data.traits.vocab_size or _DEFAULT_VOCAB_SIZE
        return size, round(size ** (1 / self.num_factored_vocabs))

    def _check(self, data: EpisodeStore) -> None:
        latent = data.feature(LATENT, "MaskGitCollator")
        is_float, (size, base) = latent.dtype.startswith("float"), self._vocabulary(data)
        rank = 3 if is_float else 2
        if len(latent.shape) < rank or np.prod(latent.shape[:-rank]) != 1:
            expected = "floats of (channels, h, w) or tokens of (h, w)"
            raise mismatch(
                data.where, repr(LATENT), expected, latent, "Use another encoder or collator."
            )
        if is_float and self.apply_corruption:
            raise mismatch(data.where, "apply_corruption", "tokens", latent, "Drop the option.")
        if not is_float and base**self.num_factored_vocabs != size:
            expected = f"a whole number to the power of {self.num_factored_vocabs}"
            raise mismatch(
                data.where, "vocabulary size", expected, size, "Change num_factored_vocabs."
            )
