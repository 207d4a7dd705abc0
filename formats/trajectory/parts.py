"""The piece of a file, or of several, that is one array of one episode."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.errors import DatasetError, mismatch
from ...storage.files import as_spelled

_LIBERO_STATE_WIDTH = 128
LIBERO_STATE_FILES = ("robot0_joint_pos", "robot0_eef", "robot0_gripper_pos", "object_states")
LIBERO_CAMERAS = ("agentview", "robot0_eye_in_hand")

Open = Callable[[Path], np.ndarray]


@dataclass(frozen=True)
class Part:
    """`index` of the array in a file: one episode's steps."""

    path: Path
    index: tuple[Any, ...] = ()

    @property
    def files(self) -> list[Path]:
        return [self.path]

    def load(self, open_array: Open) -> np.ndarray:
        array = open_array(self.path)
        try:
            return array[self.index]
        except IndexError:
            expected = f"an array that has the index {self.index}"
            raise mismatch(self.path, "shape", expected, array.shape, "Copy it again.") from None


@dataclass(frozen=True)
class Row(Part):
    """A part of an array that must hold `count` episodes along `axis`, as the file `source` does."""

    axis: int = 0
    count: int = 0
    source: str = ""

    def load(self, open_array: Open) -> np.ndarray:
        shape = open_array(self.path).shape
        if len(shape) > self.axis and shape[self.axis] != self.count:
            expected = f"{self.count}, as in {self.source}"
            fix = "Nothing tells which belong together: copy the dataset again."
            raise mismatch(self.path, "episodes", expected, shape[self.axis], fix)
        return super().load(open_array)


@dataclass(frozen=True)
class View(Part):
    """One camera of an array of (steps, `count`, ...). Among more or fewer, it might be another."""

    count: int = 0

    def load(self, open_array: Open) -> np.ndarray:
        shape = open_array(self.path).shape
        if shape[1:-3] != (self.count,):
            expected, fix = f"{self.count} views, as in other files", "Exclude its episode."
            raise mismatch(self.path, "frames", expected, f"the shape {shape}", fix)
        return super().load(open_array)


@dataclass(frozen=True)
class Refused(Part):
    """Data that is there, but cannot be paired with an episode."""

    why: str = ""

    def load(self, open_array: Open) -> np.ndarray:
        raise DatasetError(self.why)


@dataclass(frozen=True)
class PaddedState(Part):
    """LIBERO's state: the files in `path`, joined and padded to one width for all tasks."""

    @property
    def files(self) -> list[Path]:
        return [as_spelled(self.path / f"{name}.npy") for name in LIBERO_STATE_FILES]

    def load(self, open_array: Open) -> np.ndarray:
        parts = [
            part.reshape(len(part), math.prod(part.shape[1:]))
            for part in map(open_array, self.files)
        ]
        spare = _LIBERO_STATE_WIDTH - sum(part.shape[1] for part in parts)
        if spare < 0 or len({len(part) for part in parts}) > 1:
            expected = f"arrays of one length, together up to {_LIBERO_STATE_WIDTH} wide"
            raise mismatch(self.path, "state", expected, [p.shape for p in parts], "Copy it again.")
        return np.pad(np.hstack(parts).astype(np.float32), ((0, 0), (0, spare)))


@dataclass(frozen=True)
class LastFrames(Part):
    """LIBERO's goal: each camera's last frame of the demo in the folder `path`, as one step."""

    @property
    def files(self) -> list[Path]:
        return [as_spelled(self.path / f"{camera}_image.pth") for camera in LIBERO_CAMERAS]

    def load(self, open_array: Open) -> np.ndarray:
        cameras = list(map(open_array, self.files))
        if not min(counts := list(map(len, cameras))) == max(counts) > 0:
            expected, fix = "cameras that end together", "Copy this demo again, or move it away."
            raise mismatch(self.path, "goal", expected, f"{counts} frames", fix)
        frames = [camera[-1] for camera in cameras]
        if len(shapes := {frame.shape for frame in frames}) > 1:
            fix = "Do without the goal, as SliceCollator(others=[]) does."
            raise mismatch(self.path, "goal", "cameras of one size", sorted(shapes), fix)
        return np.stack(frames)[None]
