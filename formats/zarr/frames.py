"""Which of a replay buffer's arrays are frames, and those as RGB bytes."""

import re
from collections.abc import Iterator

import numpy as np

from ...episodes.features import CAMERA_PREFIX, Feature
from ...episodes.wishes import Wishes
from ..float_images import to_uint8, white_level
from .arrays import ZarrArray

# Floats of three channels with such a name are measurements, which bytes would wipe out.
_FIELDS = {
    "force",
    "forces",
    "flow",
    "point",
    "points",
    "pointcloud",
    "pointmap",
    "pcd",
    "xyz",
    "rot",
    "rotation",
}
_PICTURES = {"img", "image", "rgb"}


def describe_step(key: str, shape: tuple[int, ...], dtype: np.dtype, wishes: Wishes) -> Feature:
    is_rgb = len(shape) == 3 and 3 in (shape[0], shape[2])
    if is_rgb and (dtype == np.uint8 or (dtype.kind == "f" and not _is_field(key, wishes))):
        size = shape[:2] if shape[2] == 3 else shape[1:]
        return Feature((*size, 3), "uint8", is_image=True)
    return Feature(shape, dtype.name)


class Frames:
    """Unless `white` is given, each array of floats shows its own."""

    def __init__(self, white: float | None) -> None:
        self.white = white
        self._levels: dict[str, float] = {}

    def as_bytes(
        self, array: ZarrArray, values: np.ndarray, episode_id: str, steps: np.ndarray
    ) -> np.ndarray:
        if values.shape[-1] != 3:
            values = np.moveaxis(values, 1, -1)
        if values.dtype == np.uint8:
            return values
        if array.key not in self._levels:
            self._levels[array.key] = self.white or white_level(_present_blocks(array))
        return to_uint8(values, self._levels[array.key], array.where, episode_id, steps)


def _is_field(key: str, wishes: Wishes) -> bool:
    """By its name, unless the user asks for it as a camera."""
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+", key)}
    asked = [wishes.only_key(n) for n in wishes.keys if n.startswith(CAMERA_PREFIX)]
    asked += [str(name).removeprefix(CAMERA_PREFIX) for name in wishes.cameras or ()]
    is_asked = any(f"/{key}".endswith(f"/{own}") for own in asked)
    return bool(words & _FIELDS) and not (words & _PICTURES or is_asked)


def _present_blocks(array: ZarrArray) -> Iterator[np.ndarray]:
    for index, start in enumerate(range(0, array.shape[0], array.chunks[0])):
        if index not in array.absent_chunks and not array.damage_in(start, start + 1):
            yield array.decode(slice(start, start + array.chunks[0]))
