"""A collator's wishes, checked against one dataset."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...collate import Collator, Samples
from ...episodes import AnchorRanges, Anchors, DatasetError, Draws, Feature, Window
from ...episodes.devices import sent
from ...episodes.errors import listing, mismatch
from ...storage import EpisodeStore
from ...storage.buffers import BufferPool
from ...storage.columns import TableColumn
from ...transforms.arrangement import Arrangement
from ...transforms.chain import Chain
from ...transforms.flow import Flow
from ...transforms.idle import IdleFilter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedWindow:
    """A window with what can be worked out about it once."""

    window: Window
    features: list[str]
    offsets: np.ndarray
    is_image: bool
    is_stacked: bool
    stays_inside: bool
    reads_final: bool

    def steps(self, anchors: Anchors) -> np.ndarray:
        origin = self.window.origin(anchors) if self.window.origin else anchors.steps
        origin = origin.astype(np.int64, copy=False)
        # NumPy's loops are fast only along a long last axis, so short windows are laid out across.
        is_short = len(self.offsets) < len(origin)
        return (self.offsets[:, None] + origin).T if is_short else origin[:, None] + self.offsets

    def held_to_episode(self, steps: np.ndarray, anchors: Anchors) -> np.ndarray:
        if self.stays_inside:
            return steps
        held = np.minimum(steps, anchors.lengths[:, None] - (0 if self.reads_final else 1))
        return (
            np.maximum(held, 0, out=held) if self.window.origin or self.offsets.min() < 0 else held
        )


class SamplePlan:
    """Which anchors are valid and what each reads. Building it readies every feature it needs."""

    def __init__(
        self, data: EpisodeStore, collator: Collator, filters: Sequence[IdleFilter] = ()
    ) -> None:
        self.data, self.collator = data, collator
        self.buffers, self.arrangement = BufferPool(), Arrangement()
        self._asked = windows = collator.windows(data)
        self.derived = {
            name: (values, TableColumn([values], data.starts))
            for name, values in collator.derive(data).items()
        }
        for name, (values, _) in self.derived.items():
            if len(values) != data.lengths.sum():
                expected, fix = f"{data.lengths.sum()} rows", "Give one row for each step."
                raise mismatch(collator, f"derived {name!r}", expected, len(values), fix)
        for window in windows.values():
            for name in window.features:
                if name not in self.derived:
                    data.feature(name, type(collator).__name__)
                    data.column(name)
        self.features = list(
            dict.fromkeys(n for window in windows.values() for n in window.features)
        )
        self.anchors = collator.anchors(data)
        if not self.anchors.keep_inside(data.lengths, [0]):
            raise DatasetError(f"{collator}: expected anchors inside their episodes, found others.")
        self.windows = {key: self._plan(key, window) for key, window in windows.items()}
        self.finals = [key for key, planned in self.windows.items() if planned.reads_final]
        is_used = np.zeros(len(data.lengths), bool)
        is_used[self.anchors.episodes] = True
        if unused := np.flatnonzero(~is_used).tolist():
            names = listing(data.ids[index] for index in unused)
            log.warning("%d episodes are too short for %s: %s", len(unused), collator, names)
        for each in filters:
            before, self.anchors = len(self.anchors), each.anchors(data, self.anchors)
            if before and not len(self.anchors):
                fix = "Lower its `threshold`, or watch another `feature`."
                raise mismatch(data.where, repr(each), "steps that are not idle", "none", fix)
            if len(self.anchors) < before:
                log.info("%s keeps %d of %d samples.", each, len(self.anchors), before)

    def layout(self, samples: Samples) -> Any:
        return self.arrangement.laid_out(self.collator, self._asked, samples)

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
        if name in self.derived:
            values = self.derived[name][0]
            return Feature(values.shape[1:], values.dtype.name)
        return self.data.features[name]

    def read(self, name: str, episodes: np.ndarray, steps: np.ndarray) -> Any:
        """A tensor of (batch, steps, ...), or an array for text."""
        feature = self.feature(name)
        values = self.buffers.empty(steps.shape + feature.shape, feature.dtype)
        if name in self.derived:
            self.derived[name][1].gather(episodes, steps, values)
        else:
            self.data.gather(name, episodes, steps, values)
        return torch.from_numpy(values) if feature.is_numeric else values

    def locate(
        self, ranges: AnchorRanges, indices: np.ndarray, draws: Draws
    ) -> tuple[Samples, dict[str, np.ndarray]]:
        """Samples with nothing read yet, and each window's steps, held to their episodes."""
        episodes, anchor_steps = ranges.locate(indices)
        anchors = Anchors(episodes, anchor_steps, self.data.lengths[episodes], draws)
        samples = Samples(
            self.data, anchors, dict.fromkeys(self.windows), {}, self.buffers, finals=self.finals
        )
        held, known = {}, {}
        for key, planned in self.windows.items():
            # Windows with the same offsets share the arithmetic.
            alike = (
                key if planned.window.origin else (planned.offsets.tobytes(), planned.reads_final)
            )
            if alike not in known:
                asked = planned.steps(anchors)
                known[alike] = asked, planned.held_to_episode(asked, anchors)
            samples.steps[key], held[key] = known[alike]
        return samples, held

    def run(
        self, chain: Chain, samples: Samples, keys: Iterable[str], read: Callable[..., Any]
    ) -> None:
        """Pass some windows of the samples through a chain. Stacked features pass one by one."""
        touched = [key for key in keys if not chain.touches.isdisjoint(self.windows[key].features)]
        if not touched:
            return
        anchors, values = samples.anchors, samples.values

        flowing: dict[Any, Any] = {}

        def current(key: Any, name: str) -> Any:
            now = read(name, anchors.episodes, anchors.steps[:, None])
            device = torch.device(getattr(flowing[key], "device", "cpu"))
            return sent(now, device) if torch.is_tensor(now) else now

        # Were `current` to refer to the flow, the circle would keep the batch's memory from reuse.
        flow = Flow(flowing, {}, anchors.draws, current)
        for key in touched:
            planned = self.windows[key]
            for place, name in enumerate(planned.features):
                flow.values[key, place] = (
                    values[key][:, :, place] if planned.is_stacked else values[key]
                )
                flow.names[key, place] = name
                if planned.window.fill is not None and torch.is_tensor(values[key]):
                    flow.fills[key, place] = samples.is_pad(key), planned.window.fill
        chain.forward(flow)
        for key in touched:
            places = range(len(self.windows[key].features))
            values[key] = self.joined(key, [flow.values[key, place] for place in places])

    def joined(self, key: str, parts: list[Any]) -> Any:
        """A window, from each of its features."""
        if not self.windows[key].is_stacked:
            return parts[0]
        if len(shapes := {tuple(part.shape[2:]) for part in parts}) > 1:
            fix = "Let the transforms change them alike."
            raise mismatch(self.collator, f"window {key!r}", "one shape", sorted(shapes), fix)
        if not torch.is_tensor(parts[0]):
            return np.stack(parts, 2)
        if parts[0].is_cpu or not self.windows[key].is_image or parts[0].stride(-3) != 1:
            return torch.stack(parts, 2)
        # Channels stay last in memory, as convolutions on a GPU like them.
        return torch.stack([part.movedim(-3, -1) for part in parts], 2).movedim(-1, -3)

    def _plan(self, key: str, window: Window) -> PlannedWindow:
        features = [self.feature(name) for name in window.features]
        kinds = {(f.shape[:-3],) if f.is_image else (f.shape, f.dtype) for f in features}
        if len(kinds) != 1 or not len(window.offsets):
            found = f"{listing(window.features)} at {list(window.offsets)}"
            expected = "features of one shape and at least one offset"
            raise mismatch(self.collator, f"window {key!r}", expected, found, "Correct `windows`.")
        final = window.reaches_final and all(feature.has_final for feature in features)
        rows = self.data.lengths + final
        inside = not window.origin and self.anchors.keep_inside(rows, window.offsets)
        offsets = np.array(window.offsets, np.int64)
        is_image, is_stacked = features[0].is_image, not isinstance(window.feature, str)
        return PlannedWindow(window, window.features, offsets, is_image, is_stacked, inside, final)
