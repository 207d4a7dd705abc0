"""A collator's wishes, checked against one dataset."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..collate import Collator
from ..episodes import AnchorRanges, Anchors, DatasetError, Feature, Window
from ..episodes.errors import listing, mismatch
from ..storage import EpisodeStore
from ..storage.buffers import BufferPool
from ..storage.columns import TableColumn
from ..transforms import FeatureTransform

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedWindow:
    """A window with what can be worked out about it once."""

    window: Window
    features: list[str]
    offsets: np.ndarray
    is_image: bool
    stays_inside: bool

    def steps(self, anchors: Anchors) -> np.ndarray:
        origin = self.window.origin(anchors) if self.window.origin else anchors.steps
        origin = origin.astype(np.int64, copy=False)
        # NumPy's loops are fast only along a long last axis, so short windows are laid out across.
        is_short = len(self.offsets) < len(origin)
        return (self.offsets[:, None] + origin).T if is_short else origin[:, None] + self.offsets

    def held_to_episode(self, steps: np.ndarray, anchors: Anchors) -> np.ndarray:
        if self.stays_inside:
            return steps
        held = np.minimum(steps, anchors.lengths[:, None] - 1)
        return (
            np.maximum(held, 0, out=held) if self.window.origin or self.offsets.min() < 0 else held
        )


class SamplePlan:
    """Which anchors are valid and what each reads. Building it readies every feature it needs."""

    def __init__(
        self, data: EpisodeStore, collator: Collator, transforms: Sequence[FeatureTransform] = ()
    ) -> None:
        self.data, self.collator, self.transforms = data, collator, list(transforms)
        self.buffers = BufferPool()
        windows = collator.windows(data)
        self._derived = {
            name: (values, TableColumn([values] * len(data.ids), data.starts))
            for name, values in collator.derive(data).items()
        }
        for name, (values, _) in self._derived.items():
            if len(values) != data.lengths.sum():
                expected, fix = f"{data.lengths.sum()} rows", "Give one row for each step."
                raise mismatch(collator, f"derived {name!r}", expected, len(values), fix)
        for window in windows.values():
            for name in window.features:
                if name not in self._derived:
                    data.feature(name, type(collator).__name__)
                    data.column(name)
        self.features = list(
            dict.fromkeys(n for window in windows.values() for n in window.features)
        )
        for transform in transforms:
            for name in (transform.changes, *transform.needs):
                data.feature(name, type(transform).__name__)
        self.anchors = collator.anchors(data)
        if not self.anchors.keep_inside(data.lengths, [0]):
            raise DatasetError(f"{collator}: expected anchors inside their episodes, found others.")
        self.windows = {key: self._plan(key, window) for key, window in windows.items()}
        if unused := sorted(set(range(len(data.ids))) - set(self.anchors.episodes.tolist())):
            names = listing(data.ids[index] for index in unused)
            log.warning("%d episodes are too short for %s: %s", len(unused), collator, names)

    def anchors_of(self, episodes: np.ndarray, must_exist: bool = False) -> AnchorRanges:
        anchors = self.anchors.of(episodes)
        if must_exist and not len(anchors):
            found = (
                f"none: the longest training episode has {self.data.lengths[episodes].max()} steps"
            )
            fix = "Use a shorter window, or padding."
            raise mismatch(self.data.where, repr(self.collator), "a training sample", found, fix)
        return anchors

    def feature(self, name: str) -> Feature:
        if name in self._derived:
            values = self._derived[name][0]
            return Feature(values.shape[1:], values.dtype.name)
        return self.data.features[name]

    def read(self, name: str, episodes: np.ndarray, steps: np.ndarray) -> Any:
        """A tensor of (batch, steps, ...), or an array for text."""
        feature = self.feature(name)
        values = self.buffers.empty(steps.shape + feature.shape, feature.dtype)
        if name in self._derived:
            self._derived[name][1].gather(episodes, steps, values)
        else:
            self.data.gather(name, episodes, steps, values)
        return torch.from_numpy(values) if feature.is_numeric else values

    def transformed(
        self, name: str, values: torch.Tensor, anchors: Anchors, read: Callable[..., Any]
    ) -> torch.Tensor:
        for transform in self.transforms:
            if transform.changes == name:
                now = anchors.episodes, anchors.steps[:, None]
                values = transform.forward(
                    values, {other: read(other, *now) for other in transform.needs}
                )
        return values

    def _plan(self, key: str, window: Window) -> PlannedWindow:
        features = [self.feature(name) for name in window.features]
        kinds = {(f.shape[:-3],) if f.is_image else (f.shape, f.dtype) for f in features}
        if len(kinds) != 1 or not len(window.offsets):
            found = f"{listing(window.features)} at {list(window.offsets)}"
            expected = "features of one shape and at least one offset"
            raise mismatch(self.collator, f"window {key!r}", expected, found, "Correct `windows`.")
        inside = not window.origin and self.anchors.keep_inside(self.data.lengths, window.offsets)
        offsets = np.array(window.offsets, np.int64)
        return PlannedWindow(window, window.features, offsets, features[0].is_image, inside)
