"""Video frames by their number."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from ..episodes.cached import cached
from ..episodes.errors import DatasetError, import_extra, mismatch
from ..episodes.garbage import collection_paused
from ..episodes.reader import Span
from .decoders import Track, borrowed, close_decoders
from .mp4 import read_tables
from .notes import Notes
from .runs import from_runs
from .video_index import VideoIndex, frame_size, open_video, survey, video_errors


def import_decoder() -> None:
    """Ahead of reading, since each worker would import it again, and a thread does so slower."""
    with collection_paused():
        import_extra("av", "video")


class Video:
    """One file."""

    def __init__(self, path: Path, notes: Notes) -> None:
        self.path, self._notes = path, notes
        self._fault = ""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_track"}

    def __len__(self) -> int:
        return len(self._index)

    @cached
    def size(self) -> tuple[int, int]:
        """(height, width), by the codec, which a container's tables may contradict."""

        def find() -> tuple[int, int]:
            with video_errors(self.path), open_video(self.path) as container:
                return frame_size(self.path, container)

        with self._fault_kept():
            _ = self._index
            return tuple(self._notes.about(self.path, "frame size", find))

    @cached
    def pixel_format(self) -> str:
        def find() -> str:
            with video_errors(self.path), open_video(self.path) as container:
                codec = container.streams.video[0].codec_context
                return str(codec and codec.pix_fmt)

        with self._fault_kept():
            return self._notes.about(self.path, "pixel format", find)

    def check_size(self, size: tuple[int, ...]) -> None:
        if tuple(self._index.size) != size and self.size != size:
            expected, fix = f"{size}, as in other episodes", "Encode the camera at one size."
            raise mismatch(self.path, "frame size", expected, self.size, fix)

    def check_start(self, first: int) -> None:
        """A file that was cut out of another may begin with frames whose keyframe is gone."""
        if first < self._index.first_keyframe:
            self.read_into(np.array([first]), np.empty((1, *self.size, 3), np.uint8))

    @cached
    def seconds(self) -> np.ndarray:
        """When each frame is shown."""
        return from_runs(self._index.time_runs) * self._index.tick

    @cached
    def period(self) -> float:
        """The usual seconds from one frame to the next. Infinite if there are no two."""
        gaps = np.diff(self.seconds)
        return (
            float(np.sort(gaps := gaps[gaps > 0])[(len(gaps) - 1) // 2]) if gaps.any() else np.inf
        )

    def frames_at(
        self, seconds: np.ndarray, tolerance: float, first: int = 0, stop: int | None = None
    ) -> np.ndarray:
        """For each time, the nearest of these frames. Raises LookupError if that proves nothing."""
        if not len(shown := self.seconds[first:stop]):
            raise LookupError("no frames")
        numbers = ((shown[1:] + shown[:-1]) / 2).searchsorted(seconds)
        is_near = np.abs(shown[numbers] - seconds) <= tolerance
        copies = np.subtract(*(shown.searchsorted(shown[numbers], s) for s in ("right", "left")))
        for row in np.flatnonzero(~is_near | (copies > 1))[:1]:
            which = "several" if is_near[row] else f"none within {tolerance:.3f} s"
            raise LookupError(
                f"{len(shown)} frames, and {which} for row {row} at {seconds[row]:.3f} s"
            )
        for row in np.flatnonzero(np.diff(numbers) <= 0)[:1] + 1:
            raise LookupError(
                f"{len(shown)} frames, and no new one for row {row} at {seconds[row]:.3f} s"
            )
        return first + numbers

    def read_into(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Fill `out[i]` with RGB frame `numbers[i]`, decoding each once and in order."""
        in_order = sorted(zip(numbers.tolist(), range(len(out)), strict=True))
        first = in_order[0][0] if in_order else 0
        with video_errors(self.path), borrowed(self._track, first) as decoder:
            for number, places in groupby(in_order, itemgetter(0)):
                frame = decoder.frame(self._track, number)
                if frame.shape != out.shape[1:]:
                    what, fix = f"frame {number}", "Encode it at one size."
                    raise mismatch(self.path, what, out.shape[1:], frame.shape, fix)
                for _, position in places:
                    out[position] = frame

    def span(self, first: int, last: int) -> Span:
        with video_errors(self.path):
            return self._track.span(first, last)

    def close(self) -> None:
        close_decoders(self.path)

    @contextmanager
    def _fault_kept(self) -> Iterator[None]:
        """A camera's size and kind get settled without a file that fails, so they may not fit it."""
        if self._fault:
            raise DatasetError(self._fault)
        try:
            yield
        except DatasetError as error:
            self._fault = str(error)
            raise

    @cached
    def _index(self) -> VideoIndex:
        return VideoIndex(*self._notes.about(self.path, "frame index 2", lambda: survey(self.path)))

    @cached
    def _track(self) -> Track:
        index = self._index
        with self._notes.pins.unchanged(self.path):
            return Track(self.path, index, read_tables(self.path))
