"""The default batch: a dict of observation and action windows."""

from collections.abc import Sequence
from typing import Any

import torch

from ..episodes import ACTION, LATENT, STATE, AnchorRanges, Window, history
from ..episodes.errors import DatasetError, check_at_least, listing
from ..storage import EpisodeStore
from .base import ResamplingCollator, Samples


class WindowCollator(ResamplingCollator):
    """A dict of the state, cameras, latent and action, as far as the data has them.

    Each feature is (batch, steps, ...), and `<feature>_is_pad` is (batch, steps), True where the
    episode's edge is repeated. `episode_index` and `frame_index` are (batch,). Text is a list of
    strings, and a value that holds for a whole episode has no step axis.

    Args:
        obs_steps: How many observations, ending at the anchor step.
        action_steps: How many actions.
        stride: Steps between neighbours, in both windows.
        action_offset: The first action's distance from the anchor.
        pad: Whether to keep windows that reach outside their episode.
        features: Further features, read at the observations' steps. Those named `next.*` or
            `action.*` are read at the actions' steps.
        fps: The model's rate. Steps, strides and offsets then count at that rate, and each takes the
            nearest stored step.
        data_fps: The rate of data that stores none.
    """

    newer_options = ("fps", "data_fps")

    def __init__(
        self,
        obs_steps: int = 1,
        action_steps: int = 1,
        stride: int = 1,
        action_offset: int = 0,
        pad: bool = True,
        features: list[str] | None = None,
        fps: float | None = None,
        data_fps: float | None = None,
    ) -> None:
        self._set_rates(fps, data_fps)
        check_at_least(1, obs_steps=obs_steps, action_steps=action_steps, stride=stride)
        self.obs_steps = obs_steps
        self.action_steps = action_steps
        self.stride = stride
        self.action_offset = action_offset
        self.pad = pad
        self.features = [features] if isinstance(features, str) else list(features or [])

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        usual = [name for name in (STATE, *data.cameras, LATENT, ACTION) if name in data.features]
        if not usual + self.features:
            raise DatasetError(
                f"{data.where}: expected a state, a camera, a latent or an action, found only "
                f"{listing(data.features)}. Say in `keys` which of them is which."
            )
        return {name: Window(name, self._offsets(data, name)) for name in usual + self.features}

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        if self.pad:
            return super().anchors(data)
        offsets = [offset for window in self.windows(data).values() for offset in window.offsets]
        return AnchorRanges.without_padding(data.lengths, offsets)

    def normalization(self, data: EpisodeStore) -> dict[str, str]:
        return {name: "mean_std" for name in (STATE, ACTION) if name in data.features}

    def layout(self, samples: Samples) -> dict[str, Any]:
        batch = {}
        for name, values in samples.values.items():
            if not isinstance(values, torch.Tensor):
                batch[name] = values[:, 0].tolist()
            elif samples.data.features[name].per_step:
                batch[name], batch[f"{name}_is_pad"] = values, samples.is_pad(name)
            else:
                batch[name] = values[:, 0]
        batch["episode_index"] = torch.from_numpy(samples.anchors.episodes.copy())
        batch["frame_index"] = torch.from_numpy(samples.anchors.steps.copy())
        return batch

    def _offsets(self, data: EpisodeStore, name: str) -> Sequence[int]:
        feature = data.feature(name, "WindowCollator")
        if not feature.per_step or not (feature.is_image or feature.is_numeric):
            return range(1)
        steps = self._steps_of(
            follows_actions=name == ACTION or name.startswith(("action.", "next."))
        )
        return self._stored_steps(steps, data)

    def _steps_of(self, follows_actions: bool) -> range:
        if follows_actions:
            stop = self.action_offset + self.action_steps * self.stride
            return range(self.action_offset, stop, self.stride)
        return history(self.obs_steps, self.stride)
