"""Our image transforms' base, and the conversion between stored frames and tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import cv2
import numpy as np
import torch

from ..episodes import camera_feature
from ..episodes.errors import DatasetError
from .described import Described

OnBatch = Callable[[torch.Tensor, str], torch.Tensor]

_LARGE_FRAME = 2**17


class FrameTransform(Described, ABC):
    """An image transform that takes a generator, so that it can run on loader threads.

    It works on uint8 frames of (height, width, 3), and can also be called on a tensor.
    """

    def draw(self, generator: np.random.Generator) -> Any:
        """The random settings that all frames of one sample share."""
        return None

    @abstractmethod
    def apply(self, frame: np.ndarray, settings: Any, feature: str | None) -> np.ndarray:
        """A transformed frame. `frame` itself stays as it is."""

    def apply_to_depth(self, depth: np.ndarray, settings: Any, feature: str) -> np.ndarray:
        """Move a float (height, width) map as `apply` moves the frames of its camera, `feature`."""
        return depth

    def __call__(
        self, images: torch.Tensor, generator: np.random.Generator | None = None
    ) -> torch.Tensor:
        """Transform (..., 3, height, width), uint8 or floats in [0, 1], all with one draw."""
        generator = generator or np.random.default_rng(int(torch.randint(2**62, ())))
        return self.apply_to_tensor(images, self.draw(generator))

    def apply_to_tensor(
        self, images: torch.Tensor, settings: Any, feature: str | None = None
    ) -> torch.Tensor:
        pixels = images.float() if images.is_floating_point() else images
        frames = (
            pixels.movedim(-3, -1).reshape(-1, *images.shape[-2:], 3).contiguous().cpu().numpy()
        )
        frames = as_bytes(frames)
        done = np.stack([self.apply(frame, settings, feature) for frame in frames])
        result = as_tensor(done.reshape(*images.shape[:-3], *done.shape[1:])).to(images.device)
        return (result / 255).to(images.dtype) if images.is_floating_point() else result

    def apply_on_device(
        self, images: torch.Tensor, settings: Any, feature: str | None
    ) -> torch.Tensor:
        """As `apply_to_tensor`, for a subclass that can do without the trip to the CPU."""
        return self.apply_to_tensor(images, settings, feature)

    def for_batches(self, settings: Sequence[Any]) -> OnBatch:
        """What transforms each camera's (batch, ..., 3, height, width), with each sample's settings."""

        def one_by_one(images: torch.Tensor, feature: str) -> torch.Tensor:
            pairs = zip(images, settings, strict=True)
            return torch.stack([self.apply_on_device(own, drawn, feature) for own, drawn in pairs])

        return one_by_one

    @property
    def is_robofeeds(self) -> bool:
        """Whether its work is that of one of robofeed's classes, and not of a user's subclass."""
        methods = (
            getattr(type(self), name) for name in ("apply", "apply_to_tensor", "apply_on_device")
        )
        return all(method.__module__.startswith(f"{__package__}.") for method in methods)


class OnSomeCameras(FrameTransform, ABC):
    """One of ours that may be told which cameras it is for."""

    cameras: list[str] | None = None

    def _set_cameras(self, cameras: Sequence[str | int] | str | int | None) -> None:
        names = [cameras] if isinstance(cameras, str | int) else cameras
        self.cameras = None if names is None else list(map(camera_feature, names))

    def _applies_to(self, feature: str | None) -> bool:
        return self.cameras is None or not feature or feature in self.cameras


def as_tensor(frames: np.ndarray) -> torch.Tensor:
    """A channels-first view of (..., height, width, 3)."""
    return torch.from_numpy(frames).movedim(-1, -3)


def as_frames(images: torch.Tensor) -> np.ndarray:
    """Contiguous (..., height, width, 3), of images that are channels first."""
    return np.ascontiguousarray(images.movedim(-3, -1).numpy())


def convert_into(frames: np.ndarray, out: np.ndarray) -> None:
    """Copy frames, between uint8 and floats in [0, 1] if the dtypes differ."""
    if frames.dtype == out.dtype:
        out[...] = frames
    elif out.dtype == np.uint8:
        out[...] = as_bytes(frames)
    else:
        _divide_by_255(frames, out)


def _divide_by_255(frames: np.ndarray, out: np.ndarray) -> None:
    """Multiplying by 1/255 would differ from the original loaders in the last bit."""
    first = (0,) * (out.ndim - 3)
    # OpenCV would replace a target of another shape or layout, and leave `out` as it was.
    fits = frames.shape == out.shape and all(a[first].flags.c_contiguous for a in (frames, out))
    if fits and out[first].size >= _LARGE_FRAME and _opencv_divides_well():
        for frame in np.ndindex(out.shape[:-3]):
            _divide_with_opencv(frames[frame], out[frame])
    else:
        np.divide(frames, np.float32(255), out=out, dtype=np.float32)


def _divide_with_opencv(frame: np.ndarray, out: np.ndarray) -> None:
    cv2.divide(frame.reshape(1, -1), cast(Any, 255.0), out.reshape(1, -1), dtype=cv2.CV_32F)


@cache
def _opencv_divides_well() -> bool:
    """From version 5 on it is faster than NumPy, but its rounding may depend on the CPU."""
    levels, found = np.arange(256, dtype=np.uint8), np.empty(256, np.float32)
    _divide_with_opencv(levels, found)
    is_exact = np.array_equal(found, levels / np.float32(255))
    return is_exact and int(cv2.__version__.partition(".")[0]) >= 5


def as_bytes(frames: np.ndarray) -> np.ndarray:
    if frames.dtype == np.uint8:
        return frames
    check_pixels(frames.min(), frames.max())
    return np.rint(frames * 255).clip(0, 255).astype(np.uint8)


def check_pixels(lowest: float, highest: float) -> None:
    if not (lowest > -0.002 and highest < 1.002):
        raise DatasetError(
            f"Expected pixels from 0 to 1, found {lowest:.3g} to {highest:.3g}. Images "
            "that are normalized cannot become uint8, which robofeed's own transforms work on too. "
            "Put those before any transform that normalizes."
        )
