"""The batches of LeRobot's `LeRobotDataset`."""

import math
from typing import Any

import torch

from ..episodes import ACTION, LATENT, STATE, TASK, DatasetError, Window
from ..episodes.errors import check_at_least, check_choice, mismatch
from ..storage import EpisodeStore
from .base import Collator, Samples

# A rate that was measured from timestamps is seldom round.
_RATE_TOLERANCE = 0.01


class LeRobotCollator(Collator):
    """A dict in which only the keys of `delta_timestamps` have a time axis and a `<key>_is_pad`.

    LeRobot data gives all its features under their stored keys. Other formats give the state,
    cameras, action, `next.*` and `task`, with `timestamp`, `frame_index`, `episode_index` and `index`.

    Args:
        delta_timestamps: For each key, offsets from the anchor in seconds.
        fps: Steps per second, for data that stores no rate. It must agree with one that is stored.
        tolerance_s: How far an offset may be from a whole number of steps.
        action_steps: A chunk of so many actions from the anchor on, whatever the rate.
    """

    action_steps: int | None = None
    newer_options = ("action_steps",)
    slot_masks = ("_mask", "_padding_mask")  # SmolVLA reads the second.

    def __init__(
        self,
        delta_timestamps: dict[str, list[float]] | None = None,
        fps: float | None = None,
        tolerance_s: float = 1e-4,
        action_steps: int | None = None,
    ) -> None:
        check_at_least(1, action_steps=action_steps)
        if action_steps:
            self.action_steps = action_steps
        if action_steps and {ACTION, "actions"}.intersection(delta_timestamps or ()):
            raise DatasetError(
                "Expected `action_steps` or the action's `delta_timestamps`, found both."
            )
        if fps is not None and not fps > 0:
            raise DatasetError(f"fps: expected a rate above 0, found {fps}.")
        self.delta_timestamps = {
            key: list(offsets) for key, offsets in (delta_timestamps or {}).items()
        }
        self.fps, self.tolerance_s = fps, tolerance_s

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        rate, names = self._rate(data) if self._has_rate(data) else 1, {}
        for name, feature in data.features.items():
            stored, *others = data.keys.get(name, [name])
            is_native = name in data.keys and data.readers[0].lerobot_kind(stored) is not None
            is_usual = name in (STATE, ACTION, LATENT, TASK, *data.cameras) or name.startswith(
                "next."
            )
            label = stored if is_native and not others and name not in data.chosen else name
            if (is_usual or (is_native and not feature.is_image)) or label in self.delta_timestamps:
                names[name if name in self.delta_timestamps else label] = name
        if self.action_steps:
            data.feature(ACTION, "LeRobotCollator")
            names = {ACTION if name == ACTION else label: name for label, name in names.items()}
        chunk = range(self.action_steps or 1)
        windows = {label: Window(n, chunk if n == ACTION else (0,)) for label, n in names.items()}
        for key, seconds in self.delta_timestamps.items():
            check_choice(f"{data.where}: delta_timestamps", key, {**data.features, **names})
            steps = [round(offset * rate) for offset in seconds]
            if any(
                abs(step / rate - s) > self.tolerance_s
                for step, s in zip(steps, seconds, strict=True)
            ):
                raise mismatch(
                    "delta_timestamps",
                    repr(key),
                    f"multiples of 1/{rate:g} s",
                    seconds,
                    "Correct them.",
                )
            windows[key] = Window(names.get(key, key), steps)
        return windows

    def layout(self, samples: Samples) -> dict[str, Any]:
        batch, data, anchors = {}, samples.data, samples.anchors
        for key, values in samples.values.items():
            if not isinstance(values, torch.Tensor):
                batch[key] = values[:, 0].tolist()
                continue
            is_image = values.ndim == 5 and values.shape[2] == 3
            if values.dtype not in (torch.float32, torch.int64, torch.bool) and not is_image:
                values = values.float() if values.is_floating_point() else values.long()
            if key not in self.delta_timestamps and not (key == ACTION and self.action_steps):
                batch[key] = values[:, 0]
                continue
            # One frame of a video has no time axis there, unlike one of any other feature.
            is_squeezed = (
                is_image and values.shape[1] == 1 and data.readers[0].lerobot_kind(key) != "image"
            )
            batch[key], batch[f"{key}_is_pad"] = (
                values[:, 0] if is_squeezed else values,
                samples.is_pad(key),
            )
        counted = {
            "timestamp": lambda: (anchors.steps / self._rate(data)).astype("float32"),
            "frame_index": anchors.steps.copy,
            "episode_index": anchors.episodes.copy,
            "index": lambda: data.starts[anchors.episodes] + anchors.steps,
        }
        if not self._has_rate(data):
            del counted["timestamp"]
        return batch | {
            key: torch.from_numpy(make()) for key, make in counted.items() if key not in batch
        }

    def _has_rate(self, data: EpisodeStore) -> bool:
        """Or has to have one. A chunk that is counted in steps needs none."""
        return bool(self.fps or data.traits.fps or self.delta_timestamps or not self.action_steps)

    def _rate(self, data: EpisodeStore) -> float:
        if not (rate := self.fps or data.traits.fps):
            raise mismatch(data.where, "LeRobotCollator", "a stored rate", "none", "Give it `fps`.")
        if data.traits.fps and not math.isclose(rate, data.traits.fps, rel_tol=_RATE_TOLERANCE):
            fix = "Drop `fps`: the offsets are seconds of the recording."
            raise mismatch(data.where, "fps", f"the stored {data.traits.fps:g}", f"{rate:g}", fix)
        return rate
