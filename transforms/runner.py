"""A policy in a robot's control loop. It needs neither the data nor Lightning."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ..episodes import ACTION, STATE, TASK
from ..episodes.errors import DatasetError, check_at_least, mismatch
from ..episodes.features import TEXT
from ..storage.tensors import as_numpy
from .encoding import device_of
from .live_batches import LiveBatches
from .poses import stored_rotations
from .processor import Processor
from .rotations import WIDTHS, averaged


class _Chunk(NamedTuple):
    """Actions in the robot's units, and the step at which each is due."""

    actions: np.ndarray
    due: list[int]
    end: int

    def at(self, step: int) -> np.ndarray:
        return self.actions[bisect_right(self.due, step) - 1]


class Runner:
    """Call `step` once for each step of the data or, if the collator has an `fps`, at that rate.

    Args:
        processor: Training's.
        policy: Gets a batch of one in the training layout, and gives (1, steps, width). If it is a
            module, the batch is on its device.
        execute: How many actions of a chunk to run before the policy is asked again. Default: all
            from the current step on, or 1 with `ensemble`.
        ensemble: Average all chunks that reach a step, with the weights exp(-ensemble * i), where i is
            0 for the oldest. ACT takes 0.01.
        collate: Training's collator, if it could not be stored.
    """

    def __init__(
        self,
        processor: Processor,
        policy: Callable[[Any], Any],
        execute: int | None = None,
        ensemble: float | None = None,
        collate: Any = None,
    ) -> None:
        if not isinstance(processor, Processor):
            fix = "A DataModule's `processor()` gives one."
            raise mismatch("Runner", "processor", "a Processor", type(processor).__name__, fix)
        self.processor, self.policy, self.ensemble = processor, policy, ensemble
        self._batches = LiveBatches(processor, collate)
        offsets = self._batches.action_offsets
        # Rows before the current step are past. A chunk that starts later is meant for now.
        self._first_row = next(row for row, offset in enumerate(offsets) if offset >= 0)
        self._delays = [offset - offsets[self._first_row] for offset in offsets[self._first_row :]]
        check_at_least(1, execute=execute)
        if (execute or 0) > len(self._delays):
            raise DatasetError(
                f"execute: expected up to a chunk's {len(self._delays)} actions, found {execute}."
            )
        is_number = np.asarray(ensemble).dtype.kind in "iuf"
        if ensemble is not None and not (is_number and np.isfinite(ensemble)):
            raise DatasetError(f"ensemble: expected a number such as 0.01, found {ensemble!r}.")
        self.execute = execute or (None if ensemble is None else 1)
        self._rotations, shift = (
            stored_rotations(processor.transforms),
            processor.settings.get("shift", {}),
        )
        self._shift = {
            n: steps for n, steps in shift.items() if n != ACTION and not n.startswith("next.")
        }
        per_call = self._batches.steps_per_call
        self._late = {name: round(-steps / per_call) for name, steps in self._shift.items()}
        self.reset()

    def reset(self, goal: Mapping[str, Any] | None = None) -> None:
        """Start an episode. `goal` holds raw steps by feature, if training gave a future goal."""
        self._past: deque[dict[str, Any]] = deque(maxlen=self._batches.history)
        self._raw: deque[dict[str, Any]] = deque(maxlen=1 + max([0, *self._late.values()]))
        self._chunks: list[_Chunk] = []
        self._goal, self._step, self._asks_at = deepcopy(_detached(dict(goal or {}))), 0, 0

    def step(self, observation: Mapping[str, Any]) -> np.ndarray:
        """From one raw observation by feature name, to one action in the robot's units and width."""
        given = self._checked(observation)
        now = self._shifted([*self._raw, given])
        if self._step >= self._asks_at:
            self._ask([*self._past, now][-self._batches.history :])
        else:  # Once it is in the history, every later step would fail.
            self._batches.check_ahead(given, self._asks_at - self._step, self._late)
        self._raw.append(given)
        self._past.append(now)
        self._chunks = [chunk for chunk in self._chunks if chunk.end > self._step]
        actions = np.stack([chunk.at(self._step) for chunk in self._chunks])
        self._step += 1
        if len(actions) == 1:
            return actions[0]
        exponents = -(self.ensemble or 0) * np.arange(len(actions))
        mean = np.average(actions, 0, weights := np.exp(exponents - exponents.max()))
        for start, form in self._rotations.items():
            own = torch.from_numpy(actions[:, start : start + WIDTHS[form]].T).double()
            mean[start : start + WIDTHS[form]] = averaged(
                own, torch.from_numpy(weights), form
            ).numpy()
        return mean.astype(actions.dtype)

    def _checked(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """A copy, since a driver may fill the same arrays again for the next step."""
        if not isinstance(observation, Mapping):
            found, fix = type(observation).__name__, f"Name each array, as in {{{STATE!r}: state}}."
            raise mismatch("Runner", "observation", "a dict by feature", found, fix)
        processor = self.processor
        default = {TASK: ""} if processor.default_task is not None else {}
        given = {name: values for name, values in observation.items() if values is not None}
        for name, feature in processor.settings["features"].items():
            if feature["dtype"] == TEXT and name in given:
                given[name] = _text(name, given[name])
        given = deepcopy(processor.completed(default | _detached(given)))
        # Also where the policy is not asked, since a bad one would stay in the history.
        for name, own in given.items():
            step = processor.one_step(name, own)
            # Clipping or a tokenizer's bins would hide these from the check of the prediction.
            if name in (STATE, *processor.normalizer.modes) and not step.isfinite().all():
                raise mismatch("Runner", repr(name), "finite numbers", own, "Stop the robot.")
        return given

    def _shifted(self, raw: list[dict[str, Any]]) -> dict[str, Any]:
        """The latest observation, with the features that training took from earlier steps."""
        now, per_call = dict(raw[-1]), self._batches.steps_per_call
        for name in self._shift.keys() & now.keys():
            if (steps := self._shift[name]) > 0:
                found = f"that training took it {steps} steps ahead"
                raise mismatch(
                    "Runner",
                    repr(name),
                    "an input that a robot can know",
                    found,
                    "Shift the action.",
                )
            calls = round(steps / per_call)
            if round(calls * per_call) != steps:
                expected = f"a multiple of the {per_call:g} stored steps between two calls"
                fix = "Train with such a `shift`, or without the collator's `fps`."
                raise mismatch("Runner", f"shift of {name!r}", expected, steps, fix)
            now[name] = raw[max(0, len(raw) - 1 + calls)].get(name, now[name])
        return now

    def _ask(self, past: list[dict[str, Any]]) -> None:
        batch = self._batches.batch(past, self._step, self._goal)
        with torch.no_grad():
            result = self.policy(_on_device_of(self.policy, batch))
        prediction = _as_prediction(result)
        rows = self._checked_rows(prediction)
        actions = self.processor.action(prediction, past[-1])[0, self._first_row :].numpy()
        if not (prediction.isfinite().all() and np.isfinite(actions).all()):
            raise mismatch(
                "Runner", "prediction", "finite actions", "NaN or infinity", "Stop the robot."
            )
        gap = self._delays[-1] - self._delays[-2] if len(self._delays) > 1 else 1
        due = [self._step + delay for delay in (*self._delays, self._delays[-1] + max(1, gap))]
        chunk = _Chunk(actions, due[:rows], max(due[rows], self._step + 1))
        self._chunks = [chunk] if self.ensemble is None else [*self._chunks, chunk]
        self._asks_at = due[self.execute or rows]

    def _checked_rows(self, prediction: torch.Tensor) -> int:
        """A shorter chunk is taken for the start of a whole one, unless that began in the past."""
        trained = len(self._batches.action_offsets)
        least = trained if self._first_row else self.execute or 1
        if (
            prediction.ndim != 2 + self._batches.action_axes
            or len(prediction) != 1
            or not least <= prediction.shape[1] <= trained
        ):
            expected, found = f"the shape (1, {trained}, width)", tuple(prediction.shape)
            raise mismatch(
                "Runner", "prediction", expected, found, "Return a chunk as training had it."
            )
        return prediction.shape[1] - self._first_row


def _as_prediction(result: Any) -> torch.Tensor:
    if isinstance(result, list) or hasattr(result, "__array__"):
        with suppress(TypeError, ValueError):
            values = torch.tensor(np.array(tree_map_only(torch.Tensor, as_numpy, result)))
            return values.to(torch.promote_types(values.dtype, torch.float32))
    found = type(result).__name__
    raise mismatch("Runner", "prediction", "an array", found, "Return the chunk alone.")


def _detached(features: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(torch.Tensor, torch.Tensor.detach, features)


def _text(name: str, given: Any) -> str:
    text = given.item() if isinstance(given, np.ndarray) and not given.ndim else given
    with suppress(UnicodeDecodeError):
        text = text.decode() if isinstance(text, bytes) else text
    if not isinstance(text, str):
        raise mismatch("Runner", repr(name), "one text", repr(given), "Give a str, or UTF-8.")
    return text


def _on_device_of(policy: Any, batch: Any) -> Any:
    if not isinstance(policy, torch.nn.Module):
        return batch
    device = device_of(policy)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
