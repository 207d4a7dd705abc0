"""An episode's steps: evenly spaced ticks, each with the latest message of every topic."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...episodes.errors import DatasetError, mismatch
from .topics import KIND, TIME, Field, Lane

DEFAULT_FPS, DEFAULT_MAX_AGE = 30.0, 0.25
MaxAge = float | dict[str, float | None] | None

# Times that were meant to lie on the ticks have often passed through a float.
_SLACK_NS = 1000
_TICKS_AT_ONCE = 2**20


class Grid(NamedTuple):
    """`first` is the first tick's time, in nanoseconds."""

    first: int
    length: int
    fps: float

    def latest(self, table: np.ndarray, lane: Lane, steps: np.ndarray | None = None) -> np.ndarray:
        """For each step, the row of the lane's latest message, or else -1."""
        rows = np.flatnonzero(np.isin(table[:, KIND], lane.kinds))
        rows = rows[table[rows, TIME].argsort(kind="stable")]
        ticks = self._ticks(np.arange(self.length) if steps is None else steps)
        return np.append(-1, rows)[table[rows, TIME].searchsorted(ticks + _SLACK_NS, "right")]

    def check(self, where: Path, table: np.ndarray, field: Field, max_age: float) -> None:
        for start in range(0, self.length, _TICKS_AT_ONCE):
            steps = np.arange(start, min(start + _TICKS_AT_ONCE, self.length))
            for lane in field.lanes:
                rows = self.latest(table, lane, steps)
                ages = (self._ticks(steps) - table[rows, TIME] - _SLACK_NS) / 1e9
                for bad in np.flatnonzero((rows < 0) | (ages > max_age))[:1]:
                    age = None if rows[bad] < 0 else float(ages[bad])
                    raise self._too_old(where, field, lane, int(steps[bad]), age, max_age)

    def _ticks(self, steps: np.ndarray) -> np.ndarray:
        return self.first + np.round(steps * (1e9 / self.fps)).astype(np.int64)

    def _too_old(
        self, where: Path, field: Field, lane: Lane, step: int, age: float | None, max_age: float
    ) -> DatasetError:
        joints = f" ({lane.names[0]})" if len(field.lanes) > 1 else ""
        what = f"{field.topic!r}{joints}, step {step} at {step / self.fps:.2f} s"
        kind = "a frame that can be decoded," if field.holds == "video" else "a message"
        found = "none so early" if age is None else f"one of {age:.3f} s"
        fix = "Raise `max_age`, which may name single topics, or exclude the episode."
        return mismatch(where, what, f"{kind} at most {max_age:g} s old", found, fix)


class Clock:
    """The options `fps` and `max_age`."""

    def __init__(self, fps: float, max_age: MaxAge) -> None:
        ages = max_age if isinstance(max_age, Mapping) else {"": max_age}
        if not (isinstance(fps, Real) and 0 < fps <= 1e5):
            raise DatasetError(f"fps: expected a rate above 0 and up to 100,000, found {fps!r}.")
        if not all(age is None or (isinstance(age, Real) and age >= 0) for age in ages.values()):
            raise DatasetError(f"max_age: expected seconds from 0 up or None, found {max_age!r}.")
        self.fps = float(fps)
        self.ages = {t.strip("/"): math.inf if a is None else float(a) for t, a in ages.items()}

    def max_age(self, field: Field) -> float:
        return self.ages.get(field.topic.strip("/"), self.ages.get("", DEFAULT_MAX_AGE))

    def grid(self, where: Path, fields: Sequence[Field]) -> tuple[Grid, str]:
        """It spans the time in which all these topics run. The text says so if that loses much."""
        lanes = [(lane, field) for field in fields for lane in field.lanes]
        first, begins = max((lane.first, field.topic) for lane, field in lanes)
        ends = [(lane.last, field.topic) for lane, field in lanes]
        # A topic whose last value holds for ever, such as a gripper's command, ends no episode.
        bounded = [(lane.last, f.topic) for lane, f in lanes if self.max_age(f) < math.inf]
        last, stops = min(bounded) if bounded else max(ends)
        if last + _SLACK_NS < first:
            found = f"that {stops!r} ends {(first - last) / 1e9:.3f} s before {begins!r} begins"
            fix = "Leave one out of `keys` or `cameras`, or give the first a `max_age` of None."
            raise mismatch(where, "topics", "them to run at the same time", found, fix)
        whole = (max(ends)[0] - min(lane.first for lane, _ in lanes)) / 1e9
        kept, loss = (last - first) / 1e9, ""
        if whole - kept > max(1, whole / 10):
            loss = f"{kept:.1f} s of {whole:.1f} s, from the first message of {begins!r}"
            loss += f" to the last of {stops!r}"
        length = math.floor((last - first + _SLACK_NS) * self.fps / 1e9) + 1
        return Grid(first, length, self.fps), loss
