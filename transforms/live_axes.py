"""Which leading axes of a robot's arrays are samples, and which are steps."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..episodes.errors import mismatch

Axes = tuple[int, ...]


class LiveAxes:
    """Reads shapes by the windows that training had. Without them, a history ends at its anchor.

    Args:
        windows: For each feature, how many `steps` a sample held, and which row was the `anchor`.
    """

    def __init__(self, windows: Mapping[str, Mapping[str, Any]]) -> None:
        self._windows = windows

    def samples_and_steps(
        self, name: str, leading: Axes, needed: Mapping[str, Axes], is_prediction: bool
    ) -> tuple[int, int]:
        """The last of several axes is time. A single one is told by the features that it needs."""
        if len(leading) != 1:
            return math.prod(leading[:-1]), math.prod(leading[-1:])
        (count,), steps = leading, self._steps(name)
        alike = [other for other, axes in needed.items() if axes == leading]
        has_histories = any(len(axes) == 2 and axes[0] == count for axes in needed.values())
        if has_histories or (steps == 1 and (alike or not needed)):
            return count, 1
        if not alike or (count == steps and not is_prediction):
            return 1, count
        if 1 < count <= (steps or 0) and count in map(self._steps, alike):
            found = f"{count} rows beside {count} of {alike[0]!r}, which may be samples or steps"
            fix = "Give both as (samples, steps, width)."
            raise mismatch("Processor", repr(name), "a shape with one meaning", found, fix)
        return count, 1

    def at_anchor(self, name: str, values: Any, leading: Axes, samples: Axes) -> Any:
        """(batch, 1, ...) of a feature that a step needs, for samples that came on these axes."""
        has_steps = leading != samples and len(leading) > bool(samples)
        own, steps = (leading[:-1], leading[-1]) if has_steps else (leading, 1)
        rows = values.reshape(-1, steps, *values.shape[len(leading) :])
        try:
            places = np.arange(len(rows)).reshape(own if len(rows) > 1 else ())
            chosen = np.broadcast_to(places, samples).ravel().tolist()
        except ValueError:
            expected, fix = f"samples on the axes {samples}", "Give it as (samples, steps, ...)."
            raise mismatch("Processor", repr(name), expected, leading, fix) from None
        row = self.anchor_row(name, steps) if has_steps else 0
        return rows[chosen, row : row + 1]

    def anchor_row(self, name: str, steps: int) -> int:
        """Which of so many steps is the current one."""
        window = self._windows.get(name, {"steps": 1, "anchor": 0})
        trained, anchor = window["steps"], window["anchor"]
        # Without a look at `steps`, which an exported program may leave open.
        if anchor == trained - 1:
            return steps - 1
        if steps == trained and anchor is not None:
            return anchor
        if steps != trained and (steps == 1 or anchor == steps - 1):
            return steps - 1
        expected = "the current step alone"
        expected += f", or {trained} with it in row {anchor}" * (anchor is not None)
        fix = "Which of them is current cannot be told."
        if anchor is None:
            fix = "Training's history does not hold it, so give it without an axis of steps."
        raise mismatch("Processor", repr(name), expected, f"{steps} steps", fix)

    def _steps(self, name: str) -> int | None:
        return self._windows.get(name, {}).get("steps")
