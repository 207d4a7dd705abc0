"""The names that every format gives its arrays, and what is known about each."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

STATE = "observation.state"
LATENT = "observation.latent"
ACTION = "action"
REWARD = "next.reward"
DONE = "next.done"
TRUNCATED = "next.truncated"
TASK = "task"
GOAL = "goal"
EXTRA_PREFIX = "extra."
CAMERA_PREFIX = "observation.images."

TEXT = "object"


@dataclass(frozen=True)
class Feature:
    """One array of an episode.

    Attributes:
        shape: The shape of one step. An image's ends in (height, width, 3).
        dtype: A NumPy dtype name. Text is `"object"`, images are `"uint8"`, or `"float32"` where
            a user's dataset serves floats.
        is_image: Whether it holds RGB frames.
        per_step: False for one value that holds for the whole episode.
        names: A vector's column names, if the format stores them.
        has_final: Whether it has one more row, at step `length`: what was observed after the last
            action. Only a window that `reaches_final` reads it.
    """

    shape: tuple[int, ...]
    dtype: str
    is_image: bool = False
    per_step: bool = True
    names: tuple[str, ...] | None = field(default=None, compare=False)
    has_final: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def step_bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers that statistics can describe."""
        return not self.is_image and self.dtype != TEXT

    def rows(self, lengths: Any) -> Any:
        """How many rows it has in an episode of that length, or in each of several."""
        return lengths + self.has_final if self.per_step else np.ones_like(lengths)

    def label(self, column: int) -> str:
        """A column for a message: its name, else its number."""
        return self.names[column] if self.names else str(column)

    def __str__(self) -> str:
        return "text" if self.dtype == TEXT else f"{self.dtype} {self.shape}"


UNKNOWN_CAMERA = Feature((0, 0, 3), "uint8", is_image=True)
"""Stands for a camera that has not been opened yet, or cannot be."""
UNKNOWN_ARRAY = Feature((0,), "float32")
"""Stands for any other array that cannot be read."""


def camera_feature(camera: str | int) -> str:
    """The feature name of a camera that is given by its short or its full name."""
    return CAMERA_PREFIX + str(camera).removeprefix(CAMERA_PREFIX)
