"""Runs a policy in closed loop, and draws what it did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from einops import rearrange
from PIL import Image

from .task import MOST_STEPS, PickAndPlace

Controller = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From a batch of frames and of states to a batch of actions, all in the task's own units."""

_TILE = 160
_SHOWN = 6


@dataclass
class Rollout:
    task: PickAndPlace
    path: list[np.ndarray] = field(default_factory=list)


def roll_out(controller: Controller, trials: int, generator: np.random.Generator) -> list[Rollout]:
    """Run all trials side by side, each until it is solved or out of time."""
    rollouts = [Rollout(PickAndPlace.random(generator)) for _ in range(trials)]
    for _ in range(MOST_STEPS):
        if not (running := [rollout for rollout in rollouts if not rollout.task.solved]):
            break
        frames = np.stack([rollout.task.render() for rollout in running])
        states = np.stack([rollout.task.state for rollout in running])
        for rollout, action in zip(running, controller(frames, states), strict=True):
            rollout.path.append(rollout.task.gripper)
            rollout.task.step(action)
    return rollouts


def save_picture(rows: dict[str, Sequence[Rollout]], path: Path) -> None:
    """The last frame of the first few trials, with the gripper's path; one row for each name."""
    tiles = np.array(
        [[_tile(name, r) for r in rollouts[:_SHOWN]] for name, rollouts in rows.items()]
    )
    Image.fromarray(rearrange(tiles, "row column h w c -> (row h) (column w) c")).save(path)


def _tile(name: str, rollout: Rollout) -> np.ndarray:
    tile = rollout.task.render(_TILE)
    points = np.rint(np.array([*rollout.path, rollout.task.gripper]) * _TILE).astype(np.int32)
    cv2.polylines(tile, [points], False, (90, 90, 90), 1, cv2.LINE_AA)
    caption = f"{name}: {'solved' if rollout.task.solved else 'failed'}"
    cv2.putText(tile, caption, (5, 14), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA)
    return np.pad(tile, ((2, 2), (2, 2), (0, 0)), constant_values=255)
