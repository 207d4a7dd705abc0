"""Depth maps, whose pixels must stay on those of their camera."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..episodes import Feature, camera_feature
from ..episodes.errors import DatasetError
from .frames import FrameTransform

_PREFIX = "observation.depth."
_KINDS = {"observation", "obs", "image", "images", "img", "rgb", "color", "depth", "depths"}
# A depth camera's calibration has the word in its name too.
_LARGEST_MATRIX = 4


class Depth(NamedTuple):
    camera: str
    has_channel: bool

    def moved(
        self, values: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Run `move` on (maps, height, width) floats on the CPU. The dtype and other axes stay."""
        maps = values[..., 0] if self.has_channel else values
        floats = torch.float64 if values.dtype == torch.float64 else torch.float32
        done = move(maps.to("cpu", floats).reshape(-1, *maps.shape[-2:]))
        done = done.reshape(*maps.shape[:-2], *done.shape[1:]).to(values.device, values.dtype)
        return done[..., None] if self.has_channel else done


def depths_among(features: Mapping[str, Feature]) -> dict[str, Depth]:
    """The one-channel pictures that have `depth` in their name, each with its camera."""
    found = {}
    for name, feature in features.items():
        if "depth" not in name.lower():
            continue
        sides = [side for side in feature.shape if side != 1]
        is_map = len(sides) == 2 and len(feature.shape) <= 3 and min(sides) > _LARGEST_MATRIX
        if feature.is_numeric and is_map:
            found[name] = Depth(_camera_of(name, features), feature.shape[2:] == (1,))
    return found


def nearest(maps: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """Averaging would invent surfaces between near and far ones, and fill the holes."""
    return torch.nn.functional.interpolate(maps[None], size, mode="nearest-exact")[0]


def with_frames(
    transform: FrameTransform, settings: Any, camera: str, maps: torch.Tensor
) -> torch.Tensor:
    moved = [transform.apply_to_depth(one, settings, camera) for one in maps.contiguous().numpy()]
    return torch.from_numpy(np.stack(moved))


def with_tensors(transform: Any, frames: torch.Tensor, maps: torch.Tensor) -> torch.Tensor:
    """torchvision moves a mask as it moves the frames beside it, and leaves its values alone."""
    from torchvision.tv_tensors import Mask

    size = frames.shape[-2:]
    given = maps if maps.shape[-2:] == size else torch.arange(size.numel()).reshape(1, *size)
    try:
        moved = transform(frames, Mask(given.to(frames.device)))[1].as_subclass(torch.Tensor).cpu()
    except TypeError as error:
        raise DatasetError(
            f"{transform!r}: expected it to move depth too, found: {error}"
        ) from error
    if given is not maps and not moved.equal(given):
        raise DatasetError(
            f"{transform!r}: expected depth of its camera's size {tuple(size)}, to move both alike, "
            f"found {tuple(maps.shape[-2:])}. Set `image_size`."
        )
    return moved if given is maps else maps


def can_follow(transform: Any) -> bool:
    """Whether it is known how this transform moves pixels."""
    if isinstance(transform, FrameTransform):
        return type(transform).apply_to_depth is not FrameTransform.apply_to_depth
    kind = type(transform)
    is_known = kind.__module__.startswith("torchvision.transforms.v2") and kind.__name__ != "Lambda"
    parts = getattr(transform, "transforms", ()) if is_known else ()
    return is_known and all(can_follow(p) and not isinstance(p, FrameTransform) for p in parts)


def _words(name: str) -> set[str]:
    return set(re.split(r"[._/-]", name.lower())) - _KINDS


def _camera_of(name: str, features: Mapping[str, Feature]) -> str:
    cameras = {camera: _words(camera) for camera, feature in features.items() if feature.is_image}
    own = _words(name)
    same = [camera for camera, words in cameras.items() if words == own]
    if name.startswith(_PREFIX) and not same:
        return camera_feature(name.removeprefix(_PREFIX))
    alike = same or [camera for camera, words in cameras.items() if words < own or words > own]
    return alike[0] if len(alike) == 1 else name
