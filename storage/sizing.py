"""The size that each camera is brought to, and how: stretched, padded or cropped."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .store import EpisodeStore
from .view import StoreView

ResizeMode = Literal["stretch", "pad", "crop"]
Size = tuple[int, int]


@dataclass(frozen=True)
class Sizing:
    """One (height, width) for all images, or one for each of some, by feature name."""

    sizes: Size | Mapping[str, Size] | None = None
    how: ResizeMode = "stretch"

    @classmethod
    def from_plain(cls, sizes: Any, how: ResizeMode = "stretch") -> "Sizing":
        if isinstance(sizes, Mapping):
            return cls({name: (size[0], size[1]) for name, size in sizes.items()}, how)
        return cls(sizes and (sizes[0], sizes[1]), how)

    @property
    def plain(self) -> Any:
        if isinstance(self.sizes, Mapping):
            return {str(name): list(size) for name, size in self.sizes.items()}
        return self.sizes and list(self.sizes)

    def __bool__(self) -> bool:
        return bool(self.sizes)

    def of(self, name: str) -> Size | None:
        return self.sizes.get(name) if isinstance(self.sizes, Mapping) else self.sizes

    def scaled(self, stored: tuple[int, ...], size: Size) -> Size:
        """What a frame is stretched to before it is padded or cropped to `size`."""
        if self.how == "stretch":
            return size
        ratios = stored[0] / size[0], stored[1] / size[1]
        if self.how == "pad":  # In floats and rounded down, as openpi does.
            height, width = (max(1, int(side / max(ratios))) for side in stored)
        else:
            height, width = (math.ceil(round(side / min(ratios), 6)) for side in stored)
        return height, width


def centred(scaled: tuple[int, ...], size: tuple[int, ...]) -> tuple[list[slice], list[slice]]:
    """The rows and columns that two frames with one centre share, in each. An odd pixel comes last."""
    shared = list(map(min, scaled, size))
    first, second = (
        [slice((side - n) // 2, (side - n) // 2 + n) for side, n in zip(own, shared, strict=True)]
        for own in (scaled, size)
    )
    return first, second


class FittedStore(StoreView):
    """A store stretches frames to the array that it is to fill. This one pads or crops them."""

    def __init__(self, source: EpisodeStore, sizing: Sizing) -> None:
        super().__init__(source)
        self._sizing = sizing

    def facts(self, name: str) -> list[object]:
        return [*super().facts(name), *[self._sizing.how] * self.features[name].is_image]

    def gather(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        size = self._sizing.of(name) if self.feature(name).is_image else None
        if out is None or size is None or out.shape[-3:-1] != size:
            return super().gather(name, episodes, steps, out)
        if name not in self._sizes:
            self._sizes[name] = list(self.frame_sizes(name))
        if len(self._sizes[name]) == 1:
            self._fill(name, self._sizes[name][0], episodes, steps, out)
            return out
        for sample, episode in enumerate(episodes.tolist()):
            stored = self.entries[episode].episode.arrays[self.keys[name][0]].shape[-3:-1]
            own = slice(sample, sample + 1)
            self._fill(name, stored, episodes[own], steps[own], out[own])
        return out

    def _fill(
        self, name: str, stored: tuple[int, ...], episodes: np.ndarray, steps: np.ndarray, out: Any
    ) -> None:
        if (scaled := self._sizing.scaled(stored, size := out.shape[-3:-1])) == size:
            self.source.gather(name, episodes, steps, out)
            return
        (rows, columns), (to_rows, to_columns) = centred(scaled, size)
        frames = np.empty((1, *out.shape[1:-3], *scaled, 3), out.dtype)
        # Sample by sample, so that the frames are still in the CPU's cache when they are placed.
        for sample, target in enumerate(out):
            self.source.gather(name, episodes[sample, None], steps[sample, None], frames)
            if self._sizing.how == "pad":
                target[...] = 0
            target[..., to_rows, to_columns, :] = frames[0][..., rows, columns, :]
