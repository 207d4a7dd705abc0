"""Image transforms that draw nothing."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import cv2
import numpy as np
import torch

from ..episodes.devices import sent
from ..episodes.errors import check_choice
from .described import Described
from .frames import OnBatch, OnSomeCameras

Orientation = Literal["flip_vertical", "flip_horizontal", "rotate_90", "rotate_180", "rotate_270"]

# Whether to swap rows and columns, and then which axes to reverse.
_MOVES = {
    "flip_vertical": (False, (-2,)),
    "flip_horizontal": (False, (-1,)),
    "rotate_90": (True, (-2,)),
    "rotate_180": (False, (-2, -1)),
    "rotate_270": (True, (-1,)),
}
_FLIP_CODES = {(-2,): 0, (-1,): 1, (-2, -1): -1}


class Reorient(OnSomeCameras):
    """Flips or rotates images, for cameras that are mounted, or stored, the wrong way up.

    Args:
        how: The move. Rotations are anticlockwise.
        cameras: The cameras that it applies to. Default: all.
    """

    def __init__(self, how: Orientation, cameras: list[str | int] | None = None) -> None:
        check_choice("how", how, get_args(Orientation))
        self.how = how
        self._set_cameras(cameras)

    def apply(self, frame: np.ndarray, settings: Any, feature: str | None) -> np.ndarray:
        if not self._applies_to(feature):
            return frame
        swaps, axes = _MOVES[self.how]
        return cv2.flip(cv2.transpose(frame) if swaps else frame, _FLIP_CODES[axes])

    def apply_to_depth(self, depth: np.ndarray, settings: Any, feature: str) -> np.ndarray:
        return self.apply(depth, settings, feature)

    def apply_to_tensor(
        self, images: torch.Tensor, settings: Any, feature: str | None = None
    ) -> torch.Tensor:
        if type(self).apply is not Reorient.apply:
            return super().apply_to_tensor(images, settings, feature)
        swaps, axes = _MOVES[self.how]
        return (images.mT if swaps else images).flip(axes) if self._applies_to(feature) else images

    def for_batches(self, settings: Sequence[Any]) -> OnBatch:
        if not self.is_robofeeds:
            return super().for_batches(settings)
        return lambda images, feature: self.apply_to_tensor(images, None, feature)


class ImageNetNormalize(Described):
    """Standardizes images by ImageNet's statistics, as float32.

    Wherever it is listed it runs last, so that augmentation still sees ordinary pixels.
    """

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        images = images if images.is_floating_point() else images / 255
        statistics = torch.tensor(
            [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=images.dtype
        )
        mean, std = sent(statistics, images.device)[..., None, None]
        return (images - mean).div_(std)
