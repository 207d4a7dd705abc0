"""ACT++'s image augmentation as one warp and three passes over the colours."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from ..episodes.errors import DatasetError
from .frames import FrameTransform

_LUMA = np.array([0.2989, 0.587, 0.114])


class Settings(NamedTuple):
    """One draw. `top` and `left` are shares of the room that the crop leaves."""

    top: float
    left: float
    degrees: float
    colours: list[tuple[str, float]]


class CropRotateJitter(FrameTransform):
    """A random crop resized back, a rotation with black corners, and colour jitter in random order.

    All cameras and steps of a sample share one draw. The defaults are ACT++'s.

    Args:
        crop: The share of the height and of the width that is kept.
        degrees: The largest rotation, either way.
        brightness: The brightness factor lies within this distance of 1.
        contrast: Likewise for contrast.
        saturation: Likewise for saturation.
    """

    def __init__(
        self,
        crop: float = 0.95,
        degrees: float = 5.0,
        brightness: float = 0.3,
        contrast: float = 0.4,
        saturation: float = 0.5,
    ) -> None:
        self.crop, self.degrees = crop, degrees
        self.brightness, self.contrast, self.saturation = brightness, contrast, saturation
        if not (0 < crop <= 1 and min(degrees, brightness, contrast, saturation) >= 0):
            raise DatasetError(f"Expected a crop in (0, 1] and nothing negative, found {self}.")

    def draw(self, generator: np.random.Generator) -> Settings:
        top, left = generator.random(2).tolist()
        degrees = generator.uniform(-self.degrees, self.degrees)
        colours = [
            (name, generator.uniform(max(0, 1 - reach), 1 + reach))
            for name in generator.permutation(list(_ADJUSTMENTS)).tolist()
            if (reach := getattr(self, name))
        ]
        return Settings(top, left, degrees, colours)

    def apply(
        self, frame: np.ndarray, settings: Settings, feature: str | None = None
    ) -> np.ndarray:
        frame = self._warp(frame, settings)
        for name, factor in settings.colours:
            _ADJUSTMENTS[name](frame, factor)
        return frame

    def _warp(self, frame: np.ndarray, settings: Settings) -> np.ndarray:
        height, width = frame.shape[:2]
        rows, columns = max(1, int(height * self.crop)), max(1, int(width * self.crop))
        top, left = (
            int(settings.top * (height - rows + 1)),
            int(settings.left * (width - columns + 1)),
        )
        # A border of one repeated pixel keeps the black outside from bleeding into the edge.
        crop = frame[top : top + rows, left : left + columns]
        crop = cv2.copyMakeBorder(crop, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
        # From an output pixel: undo the rotation about the centre, then the resizing.
        centre = ((width - 1) / 2, (height - 1) / 2)
        matrix = cv2.getRotationMatrix2D(centre, -settings.degrees, 1)
        scale = np.array([columns / width, rows / height])
        matrix = matrix * scale[:, None]
        matrix[:, 2] += scale / 2 + 0.5
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(crop, matrix, (width, height), flags=flags)


def _brighten(frame: np.ndarray, factor: float) -> None:
    cv2.convertScaleAbs(frame, frame, factor)


def _change_contrast(frame: np.ndarray, factor: float) -> None:
    grey = float(_LUMA @ cv2.mean(frame)[:3])
    cv2.addWeighted(frame, factor, frame, 0, (1 - factor) * grey, frame)


def _saturate(frame: np.ndarray, factor: float) -> None:
    frame[...] = cv2.transform(frame, factor * np.eye(3) + (1 - factor) * _LUMA)


_ADJUSTMENTS: dict[str, Callable[[np.ndarray, float], None]] = {
    "brightness": _brighten,
    "contrast": _change_contrast,
    "saturation": _saturate,
}
