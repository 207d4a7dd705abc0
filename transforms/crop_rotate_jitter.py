"""ACT++'s image augmentation as one warp and three passes over the colours."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from ..episodes.errors import DatasetError
from .frames import OnBatch, OnSomeCameras, check_pixels
from .whole_batches import LUMA, colour_rounds, jittered, sampling_grid


class Settings(NamedTuple):
    """One draw. `top` and `left` are shares of the room that the crop leaves."""

    top: float
    left: float
    degrees: float
    colours: list[tuple[str, float]]


class CropRotateJitter(OnSomeCameras):
    """A random crop resized back, a rotation with black corners, and colour jitter in random order.

    All cameras and steps of a sample share one draw. The defaults are ACT++'s.

    Args:
        crop: The share of the height and of the width that is kept.
        degrees: The largest rotation, either way.
        brightness: The brightness factor lies within this distance of 1.
        contrast: Likewise for contrast.
        saturation: Likewise for saturation.
        cameras: The cameras that it applies to. Default: all.
    """

    newer_options = ("cameras",)

    def __init__(
        self,
        crop: float = 0.95,
        degrees: float = 5.0,
        brightness: float = 0.3,
        contrast: float = 0.4,
        saturation: float = 0.5,
        cameras: list[str | int] | None = None,
    ) -> None:
        self.crop, self.degrees = crop, degrees
        self.brightness, self.contrast, self.saturation = brightness, contrast, saturation
        if cameras is not None:
            self._set_cameras(cameras)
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
        if not self._applies_to(feature):
            return frame
        frame = self._warp(frame, settings, cv2.INTER_LINEAR)
        for name, factor in settings.colours:
            _ADJUSTMENTS[name](frame, factor)
        return frame

    def apply_to_depth(self, depth: np.ndarray, settings: Settings, feature: str) -> np.ndarray:
        return (
            self._warp(depth, settings, cv2.INTER_NEAREST) if self._applies_to(feature) else depth
        )

    def apply_on_device(
        self, images: torch.Tensor, settings: Settings, feature: str | None
    ) -> torch.Tensor:
        if type(self).apply is not CropRotateJitter.apply:
            return self.apply_to_tensor(images, settings, feature)
        # Another's transform has come before, and may have normalized.
        if images.is_floating_point() and self._applies_to(feature) and not images.is_meta:
            check_pixels(*torch.stack(images.aminmax()).tolist())
        return self._on_batch([settings])(images[None], feature or "")[0]

    def for_batches(self, settings: Sequence[Settings]) -> OnBatch:
        return self._on_batch(settings) if self.is_robofeeds else super().for_batches(settings)

    def _on_batch(self, settings: Sequence[Settings]) -> OnBatch:
        @cache  # Cameras of one size share the work.
        def prepared(height: int, width: int, device: torch.device) -> tuple[torch.Tensor, ...]:
            crops = [self._geometry(height, width, each) for each in settings]
            return *sampling_grid(crops, height, width, device), colour_rounds(
                [s.colours for s in settings], device
            )

        def transform(images: torch.Tensor, feature: str) -> torch.Tensor:
            if not self._applies_to(feature):
                return images
            grid, coverage, rounds = prepared(*images.shape[-2:], images.device)
            frames = images.to(torch.float32, memory_format=torch.contiguous_format)
            frames = F.grid_sample(frames.flatten(1, -3), grid, align_corners=False)
            is_bytes = not images.is_floating_point()
            frames = frames.mul_(coverage / 255 if is_bytes else coverage).unflatten(1, (-1, 3))
            frames = jittered(frames, rounds).reshape(images.shape)
            return frames.mul_(255).round_().byte() if is_bytes else frames.to(images.dtype)

        return transform

    def _warp(self, frame: np.ndarray, settings: Settings, method: int) -> np.ndarray:
        height, width = frame.shape[:2]
        rows, columns, matrix = self._geometry(height, width, settings)
        crop = cv2.copyMakeBorder(frame[rows, columns], 1, 1, 1, 1, cv2.BORDER_REPLICATE)
        flags = method | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(crop, matrix, (width, height), flags=flags)

    def _geometry(
        self, height: int, width: int, settings: Settings
    ) -> tuple[slice, slice, np.ndarray]:
        """The crop, and the map from an output pixel into the crop with a border of one pixel.

        That border repeats the edge, which keeps the black outside from bleeding in.
        """
        rows, columns = max(1, int(height * self.crop)), max(1, int(width * self.crop))
        top, left = (
            int(settings.top * (height - rows + 1)),
            int(settings.left * (width - columns + 1)),
        )
        centre, scale = (
            ((width - 1) / 2, (height - 1) / 2),
            np.array([columns / width, rows / height]),
        )
        matrix = cv2.getRotationMatrix2D(centre, -settings.degrees, 1) * scale[:, None]
        matrix[:, 2] += scale / 2 + 0.5
        return slice(top, top + rows), slice(left, left + columns), matrix


class CenterCrop(CropRotateJitter):
    """The middle of each frame, resized back: what `CropRotateJitter` shows a model on average.

    Args:
        crop: The share of the height and of the width that is kept.
        cameras: The cameras that it applies to. Default: all.
    """

    def __init__(self, crop: float = 0.95, cameras: list[str | int] | None = None) -> None:
        super().__init__(crop, 0, 0, 0, 0, cameras)

    def draw(self, generator: np.random.Generator) -> Settings:
        return Settings(0.499, 0.499, 0, [])  # Just under a half, so that an odd pixel comes last.


def _brighten(frame: np.ndarray, factor: float) -> None:
    cv2.convertScaleAbs(frame, frame, factor)


def _change_contrast(frame: np.ndarray, factor: float) -> None:
    grey = float(LUMA @ cv2.mean(frame)[:3])
    cv2.addWeighted(frame, factor, frame, 0, (1 - factor) * grey, frame)


def _saturate(frame: np.ndarray, factor: float) -> None:
    frame[...] = cv2.transform(frame, factor * np.eye(3) + (1 - factor) * LUMA)


_ADJUSTMENTS: dict[str, Callable[[np.ndarray, float], None]] = {
    "brightness": _brighten,
    "contrast": _change_contrast,
    "saturation": _saturate,
}
