"""DynaMo's batch: a window of observations, a chunk of actions, and whatever else there is."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..episodes import (
    ACTION,
    GOAL,
    LATENT,
    STATE,
    AnchorRanges,
    Anchors,
    DatasetError,
    Window,
    history,
)
from ..episodes.errors import check_at_least
from ..episodes.features import EXTRA_PREFIX
from ..episodes.global_generators import restored_afterwards, seed_all
from ..storage import EpisodeStore
from .base import Collator, Samples


class SliceCollator(Collator):
    """`(obs, actions, *others)`, with one sample for each step. Both ends repeat their edge.

    `obs` is (batch, window, cameras, 3, height, width), or (batch, window, ...) for embeddings or
    the state. Other fields follow the observations' steps; one without a time axis stays whole.
    After them come the future goal, and then the two padding masks, if they are asked for.

    Args:
        window: How many observations, ending at the anchor step.
        action_window: How many actions from the anchor step on.
        vqbet_get_future_action_chunk: If false, actions start at the window's first step.
        pad_seq_length: If false, drop samples whose actions would pass the episode's end, and
            episodes too short for one unpadded sample.
        future_conditional: Add `future_seq_len` observations from later in the episode.
        min_future_sep: Steps between the window and the earliest future goal.
        future_seq_len: The goal's length. With no room for it, it is the episode's last steps.
        only_sample_tail: Always take the episode's last steps as the goal.
        transform: Gets one sample's list of fields and returns another.
        obs: The features that form `obs`: cameras are stacked, vectors joined. Default: the
            cameras, or their embeddings, else the state.
        others: The further fields. Default: those of a `TrajectoryDataset`, and a stored goal.
        padding_mask: Add (batch, steps) masks for `obs` and `actions`, True where they are padded.
    """

    def __init__(
        self,
        window: int = 1,
        action_window: int = 1,
        vqbet_get_future_action_chunk: bool = True,
        pad_seq_length: bool = True,
        future_conditional: bool = False,
        min_future_sep: int = 0,
        future_seq_len: int | None = None,
        only_sample_tail: bool = False,
        transform: Callable[..., Any] | None = None,
        obs: list[str] | None = None,
        others: list[str] | None = None,
        padding_mask: bool = False,
    ) -> None:
        check_at_least(1, window=window, action_window=action_window, future_seq_len=future_seq_len)
        check_at_least(0, min_future_sep=min_future_sep)
        if future_conditional and future_seq_len is None:
            raise DatasetError("future_conditional: expected a future_seq_len too, found None.")
        self.window = window
        self.action_window = action_window
        self.vqbet_get_future_action_chunk = vqbet_get_future_action_chunk
        self.pad_seq_length = pad_seq_length
        self.future_conditional = future_conditional
        self.min_future_sep = min_future_sep
        self.future_seq_len = future_seq_len
        self.only_sample_tail = only_sample_tail
        self.transform = transform
        self.obs, self.others = _names(obs), _names(others)
        self.padding_mask = padding_mask

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        past, observed = history(self.window), self._observed(data)
        first_action = 0 if self.vqbet_get_future_action_chunk else past[0]
        windows = {f"obs/{i}": Window(part, past) for i, part in enumerate(observed)}
        windows["actions"] = Window(ACTION, range(first_action, self.action_window))
        for name in self._others(data):
            per_step = data.feature(name, "SliceCollator").per_step
            windows[f"{'other' if per_step else 'whole'}/{name}"] = Window(
                name, past if per_step else [0]
            )
        for i, part in enumerate(observed if self.future_conditional else []):
            windows[f"future/{i}"] = Window(part, range(self.future_seq_len or 0), self._goal_start)
        return windows

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        if self.pad_seq_length:
            return super().anchors(data)
        stop = data.lengths - self.action_window + 1
        return AnchorRanges(0, np.where(stop >= self.window, stop, 0))

    @property
    def treats_samples_apart(self) -> bool:
        return super().treats_samples_apart and self.transform is None

    def layout(self, samples: Samples) -> tuple[Any, ...]:
        parts: dict[str, list[Any]] = {"obs": [], "actions": [], "other": [], "future": []}
        for key, values in samples.values.items():
            kind = key.partition("/")[0]
            parts.get(kind, parts["other"]).append(values[:, 0] if kind == "whole" else values)
        fields = [_joined(parts["obs"]), *parts["actions"], *parts["other"]]
        fields += [_joined(parts["future"])] if self.future_conditional else []
        fields += [samples.is_pad("obs/0"), samples.is_pad("actions")] if self.padding_mask else []
        if self.transform is None:
            return tuple(fields)
        transformed, device = [], fields[0].device
        with restored_afterwards(device):
            for index, seed in enumerate(samples.anchors.draws.seeds("transform").tolist()):
                seed_all(seed, device)
                transformed.append(tuple(self.transform([field[index] for field in fields])))
        return tuple(default_collate(transformed))

    def _observed(self, data: EpisodeStore) -> Sequence[str | list[str]]:
        names = self.obs or data.cameras or [LATENT if LATENT in data.features else STATE]
        is_image = {data.feature(name, "SliceCollator").is_image for name in names}
        if len(is_image) > 1:
            raise DatasetError(
                f"obs: expected cameras or vectors, found both in {names}. Use `others`."
            )
        return [list(names)] if is_image.pop() and data.traits.has_view_axis else names

    def _others(self, data: EpisodeStore) -> list[str]:
        if self.others is not None:
            return self.others
        extras = [name for name in data.features if name.startswith(EXTRA_PREFIX)]
        return extras + [GOAL] * (GOAL in data.features)

    def _goal_start(self, anchors: Anchors) -> np.ndarray:
        tail = anchors.lengths - (self.future_seq_len or 0)
        earliest = anchors.steps + 1 + self.min_future_sep
        if self.only_sample_tail:
            return tail
        drawn = earliest + (anchors.draws.uniform("goal") * (tail - earliest)).astype(np.int64)
        return np.where(earliest < tail, drawn, tail)


def _names(given: Sequence[str] | None) -> list[str] | None:
    return None if given is None else [given] if isinstance(given, str) else list(given)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.reshape(*part.shape[:2], -1).float() for part in parts], dim=2)
