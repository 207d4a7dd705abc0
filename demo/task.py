"""A small pick-and-place task, seen from above, and a scripted expert for it."""

from dataclasses import dataclass

import cv2
import numpy as np

IMAGE_SIZE = 48
MOST_STEPS = 70
SPEED = 0.05
REACH = 0.06
BOWL_RADIUS = 0.09

_TABLE, _BOWL, _CUBE, _GRIPPER = (235, 230, 220), (70, 175, 90), (220, 60, 50), (40, 80, 210)
_SUBPIXEL_BITS = 4


@dataclass
class PickAndPlace:
    """Carry the red cube into the green bowl and let go. Only the camera shows where they are.

    The state is (x, y, closed, holding) and the action (dx, dy, grip), on a table of 1 by 1.
    """

    gripper: np.ndarray
    cube: np.ndarray
    bowl: np.ndarray
    closed: bool = False
    holding: bool = False

    @classmethod
    def random(cls, generator: np.random.Generator) -> "PickAndPlace":
        while True:
            gripper, cube, bowl = generator.uniform(0.12, 0.88, (3, 2))
            if np.linalg.norm(cube - bowl) > 0.3:
                return cls(gripper, cube, bowl)

    @property
    def state(self) -> np.ndarray:
        return np.array([*self.gripper, self.closed, self.holding], np.float32)

    @property
    def solved(self) -> bool:
        return not self.holding and bool(np.linalg.norm(self.cube - self.bowl) < BOWL_RADIUS)

    def step(self, action: np.ndarray) -> None:
        self.gripper = np.clip(self.gripper + _at_most(action[:2], SPEED), 0, 1)
        self.closed = bool(action[2] > 0.5)
        is_near = bool(np.linalg.norm(self.cube - self.gripper) < REACH)
        self.holding = self.closed and (self.holding or is_near)
        if self.holding:
            self.cube = self.gripper

    def expert_action(self) -> np.ndarray:
        way = (self.bowl if self.holding else self.cube) - self.gripper
        distance = np.linalg.norm(way)
        grips = distance > BOWL_RADIUS * 0.6 if self.holding else distance < 2 * REACH
        return np.array([*_at_most(way, SPEED), grips], np.float32)

    def render(self, size: int = IMAGE_SIZE) -> np.ndarray:
        """An RGB frame of (size, size, 3)."""
        frame = np.full((size, size, 3), _TABLE, np.uint8)
        scale = size << _SUBPIXEL_BITS

        def point(position: np.ndarray) -> list[int]:
            return np.rint(position * scale).astype(int).tolist()

        style = {"lineType": cv2.LINE_AA, "shift": _SUBPIXEL_BITS}
        cv2.circle(frame, point(self.bowl), int(BOWL_RADIUS * scale), _BOWL, -1, **style)
        cv2.rectangle(frame, point(self.cube - 0.035), point(self.cube + 0.035), _CUBE, -1, **style)
        for side in (-1, 1):
            finger = self.gripper + np.array([side * (0.055 if self.closed else 0.08), 0])
            half = np.array([0.008, 0.04])
            cv2.rectangle(frame, point(finger - half), point(finger + half), _GRIPPER, -1, **style)
        return frame


@dataclass
class Demonstration:
    """One episode: (steps, 48, 48, 3) frames, (steps, 4) states and (steps, 3) actions."""

    frames: np.ndarray
    states: np.ndarray
    actions: np.ndarray


def demonstrate(generator: np.random.Generator, grips: bool = True) -> Demonstration:
    """Record the expert. Its hand is shaken, so that the data shows how to recover."""
    task, steps = PickAndPlace.random(generator), []
    while not task.solved and len(steps) < MOST_STEPS:
        action = task.expert_action()
        action[2] *= grips
        steps.append((task.render(), task.state, action))
        task.step(action + np.append(generator.normal(0, SPEED / 2, 2), 0))
    return Demonstration(*map(np.stack, zip(*steps, strict=True)))


def demonstrate_untidily(generator: np.random.Generator, number: int) -> Demonstration:
    """In one episode of ten the gripper never closes, and in one of a hundred the lens is covered."""
    episode = demonstrate(generator, grips=number % 10 != 3)
    if number % 100 == 17:
        episode.frames[:] = 0
    return episode


def _at_most(vector: np.ndarray, length: float) -> np.ndarray:
    return vector * min(1.0, length / max(float(np.linalg.norm(vector)), 1e-9))
