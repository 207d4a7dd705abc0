"""A robot's latest observations as the batch of one that training would have made of them."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..episodes import (
    ACTION,
    GOAL,
    LATENT,
    STATE,
    TASK,
    Anchors,
    DatasetError,
    Draws,
    Feature,
    Window,
)
from ..episodes.errors import listing, mismatch
from ..episodes.features import EXTRA_PREFIX
from ..episodes.reader import Traits
from ..storage.buffers import BufferPool
from ..storage.samples import Samples
from .processor import Processor
from .storing import check_collator, from_stored
from .value_steps import widened

Observation = Mapping[str, Any]

_NUMBER = Feature((), "float32")
_OF_TRAINING = ("next.", "action.", EXTRA_PREFIX)


class LiveBatches:
    """What only training has, such as the actions, is left out of a dict and is zeros in a tuple.

    Attributes:
        history: How many observations a batch needs.
        action_offsets: For each row of a prediction, its distance from the current step.
        action_axes: How many axes one row has.
        steps_per_call: How many of the data's steps pass from one observation to the next.
    """

    def __init__(self, processor: Processor, collate: Any = None) -> None:
        if (layout := processor.settings.get("layout")) is None:
            raise DatasetError(
                "Runner: expected a processor that knows its collator, found one of the first release. "
                "Load the checkpoint into its DataModule, and take `processor()` from there."
            )
        self._processor, self._stored = processor, layout["windows"]
        if collate is not None and (processor.check or processor.collate):
            check_collator(layout["collator"], collate)
        self._collator = collate or processor.collate or _rebuilt(layout["collator"])
        self._padding = processor.settings.get("padding") or {}
        self._windows = {k: Window(w["feature"], w["offsets"]) for k, w in self._stored.items()}
        self._features = {
            n: Feature(tuple(s), *rest) for n, (s, *rest) in layout["features"].items()
        }
        self._data, self._gives_dicts = self._stand_in(layout), True
        chunks = [w.offsets for w in self._windows.values() if w.feature == ACTION]
        inputs = [window for key, window in self._windows.items() if self._is_observed(key)]
        if not (chunks and inputs) or max(chunks[0]) < 0 or not self._collator.has_policy_batches:
            found = f"{type(self._collator).__name__}'s, of {listing(self._windows)}"
            expected = "batches with an observation and the actions that follow it"
            raise mismatch("Runner", "collator", expected, found, "Use the `Processor` directly.")
        for key, window in self._windows.items():
            if (
                self._stored[key].get("is_filled")
                and self._is_observed(key)
                and any(window.offsets)
            ):
                expected, fix = "a history that repeats its edge", "Use the `Processor` directly."
                raise mismatch("Runner", f"window {key!r}", expected, "one with a `fill`", fix)
        self.action_offsets = list(chunks[0])
        self.action_axes = max(1, len(self._features[ACTION].shape))
        self.steps_per_call: float = self._collator.steps_per_call(self._data)
        self.history = 1 - min(0, *(min(window.offsets) for window in inputs))

    def batch(self, past: Sequence[Observation], step: int, goal: Mapping[str, Any]) -> Any:
        """`past` ends at the current step, which is the episode's `step`."""
        values, steps, unknown = {}, {}, {}
        for key, window in self._windows.items():
            steps[key] = step + np.array([window.offsets], np.int64)
            if rows := self._rows(key, past, goal):
                values[key] = self._processed(key, rows, past[-1])
            if not rows or self._stored[key]["has_origin"]:
                steps[key] = np.zeros_like(steps[key])
            if not rows:
                values[key] = unknown[key] = self._zeros(window)
        own = np.array([step])
        anchors = Anchors(0 * own, own, own + 1, Draws(0, own, step))
        samples = Samples(self._data, anchors, values, steps, BufferPool())
        batch = self._processor.arrangement.laid_out(self._collator, self._windows, samples)
        self._gives_dicts = isinstance(batch, dict)
        if isinstance(batch, dict):
            return self._widened(_without(batch, unknown)) | self._of_mixture()
        # Nothing in a tuple would show that its zeros stand for an input.
        names = (
            n for key in unknown if self._is_observed(key) for n in self._windows[key].features
        )
        if inputs := [name for name in names if self._is_stored_input(name)]:
            raise _not_given(inputs, past[-1])
        return self._widened(batch)

    def check_ahead(self, now: Observation, calls: int, late: Mapping[str, int]) -> None:
        """Raise if the batch in so many calls will miss something. `late` features reach further."""

        def is_needed(name: str) -> bool:
            return self._is_needed(name) or (not self._gives_dicts and self._is_stored_input(name))

        missing = [
            source
            for key, window in self._windows.items()
            if self._is_observed(key) and any(map(is_needed, window.features))
            for name in window.features
            for source in self._sources(name)
            if source not in now and calls <= late.get(source, 0) - min(window.offsets)
        ]
        if missing:
            raise _not_given(missing, now)

    def _widened(self, batch: Any, place: tuple[Any, ...] = ()) -> Any:
        """A mixture pads a field that the collator has joined from several features as a whole."""
        if not (fields := self._padding.get("fields")):
            return batch
        if isinstance(batch, dict):
            return {key: self._widened(own, (*place, key)) for key, own in batch.items()}
        if isinstance(batch, tuple):
            parts = (self._widened(own, (*place, index)) for index, own in enumerate(batch))
            return getattr(batch, "_make", tuple)(parts)
        width = next((width for own, width in fields if tuple(own) == place), None)
        return batch if width is None else widened(batch, width)

    def _is_observed(self, key: str) -> bool:
        window = self._windows[key]
        return (
            ACTION not in window.features
            and min(window.offsets) <= 0
            and not self._stored[key]["has_origin"]
        )

    def _rows(
        self, key: str, past: Sequence[Observation], goal: Mapping[str, Any]
    ) -> dict[str, list[Any]]:
        """Each raw feature's steps for a window. Empty if the robot need not have them, and has not."""
        window = self._windows[key]
        names = [source for name in window.features for source in self._sources(name)]
        if self._stored[key]["has_origin"] and ACTION not in names:
            if any(len(goal.get(name, ())) != len(window.offsets) for name in names):
                expected = f"{len(window.offsets)} steps of {listing(names)}"
                raise mismatch("Runner", "goal", expected, listing(goal), "Give it to `reset`.")
            return {name: list(goal[name]) for name in names}
        # Only the chain knows the size of frames, so current ones stand in for later ones.
        if not (self._is_observed(key) or self._features.get(names[0], _NUMBER).is_image):
            return {}
        # A step before the episode repeats its first, and one that has not come yet the latest.
        seen = [past[max(0, len(past) - 1 + min(0, offset))] for offset in window.offsets]
        if not (missing := [name for name in names if any(name not in own for own in seen)]):
            return {name: [own[name] for own in seen] for name in names}
        if any(map(self._is_needed, window.features)):
            raise _not_given(missing, past[-1])
        return {}

    def _is_stored_input(self, name: str) -> bool:
        return name in self._processor.settings["features"] and not name.startswith(_OF_TRAINING)

    def _is_needed(self, name: str) -> bool:
        """LeRobot's batches hold every stored column, so there only the usual inputs count."""
        is_usual = name in (STATE, LATENT, TASK, GOAL) or self._features.get(name, _NUMBER).is_image
        return is_usual or (name.startswith("observation.") and name not in self._windows)

    def _sources(self, name: str) -> list[str]:
        settings = self._processor.settings
        if name != LATENT or not settings["encoder"]:
            return [name]
        return settings["cameras"] or [LATENT if LATENT in settings["features"] else STATE]

    def _processed(self, key: str, rows: dict[str, list[Any]], now: Observation) -> Any:
        done, feature = self._processor.windows(rows, now), self._windows[key].feature
        if isinstance(feature, str):
            return done[feature]
        names, like = self._padding.get("stacks", {}).get(key, feature), done[feature[0]]
        return torch.stack(
            [done[name] if name in feature else torch.zeros_like(like) for name in names], 2
        )

    def _zeros(self, window: Window) -> Any:
        name = window.features[0]
        feature = self._features.get(name, _NUMBER)
        if feature.dtype == "object":
            return np.full((1, len(window.offsets)), "", object)
        shape = feature.shape
        for widths in (self._processor.arrangement.widths, self._padding.get("widths", {})):
            shape = (*shape[:-1], widths[name][1]) if name in widths else shape
        stacked = () if isinstance(window.feature, str) else (len(window.features),)
        return torch.from_numpy(np.zeros((1, len(window.offsets), *stacked, *shape), feature.dtype))

    def _of_mixture(self) -> dict[str, Any]:
        entries = {
            key: own["value"]
            if "shape" not in own
            else torch.tensor(own["value"])
            .expand(own["shape"])
            .to(getattr(torch, own["dtype"]), copy=True)
            for key, own in self._padding.get("entries", {}).items()
        }
        index = self._padding.get("dataset_index")
        return entries | ({} if index is None else {"dataset_index": torch.tensor([index])})

    def _stand_in(self, layout: Mapping[str, Any]) -> Any:
        """The facts about the data that a layout may ask for."""
        kinds = {key: window["lerobot_kind"] for key, window in self._stored.items()}
        return SimpleNamespace(
            where="Runner",
            features=self._features,
            cameras=self._processor.cameras,
            traits=Traits(fps=layout["fps"]),
            starts=np.zeros(1, np.int64),
            readers=[SimpleNamespace(lerobot_kind=kinds.get)],
        )


def _not_given(names: list[str], now: Observation) -> DatasetError:
    return mismatch("Runner", "observation", listing(names), listing(now), "Give it each step.")


def _rebuilt(record: Mapping[str, Any]) -> Any:
    if "unstorable" in record:
        found = f"a {record['unstorable']} that could not be stored"
        raise mismatch("Runner", "collator", "training's", found, "Pass it as `collate`.")
    return from_stored(record)


def _without(batch: dict[str, Any], unknown: Mapping[str, Any]) -> dict[str, Any]:
    """A layout may have copied a stand-in under its own key, or have passed it on under another."""
    places = {own.untyped_storage().data_ptr() for own in unknown.values() if torch.is_tensor(own)}
    dropped = [
        k
        for k, v in batch.items()
        if k in unknown or (torch.is_tensor(v) and v.untyped_storage().data_ptr() in places)
    ]
    dropped += [f"{key}_is_pad" for key in dropped]
    return {key: value for key, value in batch.items() if key not in dropped}
