"""A camera's frames as JPEG files, end to end in one cache entry."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from ..episodes.errors import mismatch
from ..episodes.reader import Encoded
from .cache import Cache
from .columns import Column
from .images import decode, swap_red_and_blue
from .joined_files import write_joined

QUALITY = 90


class JpegColumn(Column):
    """Maps an entry of `write_joined`."""

    def __init__(self, path: Path, starts: np.ndarray, frames: int) -> None:
        self._path, self._starts = path, starts
        self._bytes = np.asarray(np.memmap(path, np.uint8, "r"))
        self._offsets = self._bytes[-8 * (frames + 1) :].view("<i8")

    @classmethod
    def cached(
        cls,
        cache: Cache,
        facts: object,
        lengths: np.ndarray,
        files: Callable[[], Iterable[np.ndarray]],
    ) -> "JpegColumn":
        def write(file: BinaryIO) -> None:
            write_joined(file, (frame.data for frame in files()))

        path = cache.file(["jpeg", QUALITY, facts], write)
        return cls(path, np.cumsum(lengths) - lengths, int(lengths.sum()))

    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        for place, file in zip(
            np.ndindex(steps.shape), self.encoded(episodes, steps).files, strict=True
        ):
            try:
                decode(file, out[place], True, out.shape[2:])
            except ValueError as found:
                raise mismatch(self._path, "cache", "a JPEG", found, "Delete it.") from None

    def encoded(self, episodes: np.ndarray, steps: np.ndarray) -> Encoded:
        rows = (self._starts[episodes][:, None] + steps).ravel()
        spans = zip(self._offsets[rows].tolist(), self._offsets[rows + 1].tolist(), strict=True)
        return Encoded([self._bytes[start:stop].tobytes() for start, stop in spans])


def to_jpeg(frame: np.ndarray) -> np.ndarray:
    return cv2.imencode(".jpg", swap_red_and_blue(frame), [cv2.IMWRITE_JPEG_QUALITY, QUALITY])[1]
