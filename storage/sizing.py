"""The size that each camera is brought to, and how: stretched, padded or cropped."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .images import resize
from .store import EpisodeStore
from .view import StoreView

ResizeMode = Literal["stretch", "pad", "crop"]
Size = tuple[int, int]


@dataclass(frozen=True)
class Sizing:
    """One (height, width) for all images, or one for each of some, by feature name."""

    sizes: Size | dict[str, Size] | None = None
    how: ResizeMode = "stretch"

    @classmethod
    def from_plain(cls, sizes: Any, how: ResizeMode = "stretch") -> "Sizing":
        # The first test of a type against `Mapping` would add most of a millisecond to a start.
        if hasattr(sizes, "items"):
            return cls({name: (size[0], size[1]) for name, size in sizes.items()}, how)
        return cls(sizes and (sizes[0], sizes[1]), how)

    @property
    def plain(self) -> Any:
        if isinstance(self.sizes, dict):
            return {str(name): list(size) for name, size in self.sizes.items()}
        return self.sizes and list(self.sizes)

    def __bool__(self) -> bool:
        return bool(self.sizes)

    def of(self, name: str) -> Size | None:
        return self.sizes.get(name) if isinstance(self.sizes, dict) else self.sizes


def scaled_to_fit(stored: tuple[int, ...], size: tuple[int, ...]) -> Size:
    """What a frame is stretched to before it is padded: in floats and rounded down, as in openpi."""
    ratio = max(stored[0] / size[0], stored[1] / size[1])
    return max(1, int(stored[0] / ratio)), max(1, int(stored[1] / ratio))


def cut_to_fit(stored: tuple[int, ...], size: tuple[int, ...]) -> list[slice]:
    """The rows and columns in a frame's middle that have the proportions of `size`."""
    ratio = min(stored[0] / size[0], stored[1] / size[1])
    return centred(stored, tuple(max(1, round(side * ratio)) for side in size))


def centred(outer: tuple[int, ...], inner: tuple[int, ...]) -> list[slice]:
    """The rows and columns of one frame in the middle of another. An odd pixel comes last."""
    return [
        slice((side - n) // 2, (side - n) // 2 + n) for side, n in zip(outer, inner, strict=True)
    ]


class FittedStore(StoreView):
    """A store stretches frames to the array that it is to fill. This one pads or crops them."""

    def __init__(self, source: EpisodeStore, sizing: Sizing) -> None:
        super().__init__(source)
        self._sizing = sizing
        self._are_jpeg: dict[str, bool] = {}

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
        size, pads = out.shape[-3:-1], self._sizing.how == "pad"
        if self._needs_stretching_only(stored, size):
            self.source.gather(name, episodes, steps, out)
            return
        if pads:
            rows, columns = centred(size, read := scaled_to_fit(stored, size))
        else:
            read, rows, columns = self._crop(name, stored, size)
        frames = np.empty((1, *out.shape[1:-3], *read, 3), out.dtype)
        # Sample by sample, so that the frames are still in the CPU's cache when they are placed.
        for sample, target in enumerate(out):
            self.source.gather(name, episodes[sample, None], steps[sample, None], frames)
            if pads:
                target[...] = 0
                target[..., rows, columns, :] = frames[0]
            for frame in () if pads else np.ndindex(target.shape[:-3]):
                target[frame] = resize(frames[0][frame][rows, columns], size)

    def _needs_stretching_only(self, stored: tuple[int, ...], size: tuple[int, ...]) -> bool:
        if self._sizing.how == "pad":
            return scaled_to_fit(stored, size) == size
        return cut_to_fit(stored, size) == centred(stored, stored)

    def _crop(self, name: str, stored: tuple[int, ...], size: tuple[int, ...]) -> tuple[Any, ...]:
        """The size to read frames at, and their middle there. A decoder can halve them for less."""
        cuts = cut_to_fit(stored, size)
        edges = math.gcd(*stored, *(edge for cut in cuts for edge in (cut.start, cut.stop)))
        room = min((cut.stop - cut.start) // side for cut, side in zip(cuts, size, strict=True))
        shrinks = room > 1 and self._shrinks_in_decoder(name)
        by = max(n for n in (1, 2, 4, 8) if n == 1 or (shrinks and n <= room and not edges % n))
        return tuple(side // by for side in stored), *(
            slice(c.start // by, c.stop // by) for c in cuts
        )

    def _shrinks_in_decoder(self, name: str) -> bool:
        """Only JPEG can. Other frames would be resampled twice, and differ from the robot's."""
        if name not in self._are_jpeg:
            _, _, reader, episode = self.entries[0]
            self._are_jpeg[name] = (
                self.recorded.is_as_stored(name)
                and reader.resizes(episode, self.keys[name][0])
                and self.column(name).holds_jpeg()
            )
        return self._are_jpeg[name]
