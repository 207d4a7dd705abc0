"""The least work that a batch needs: its bytes copied or decoded, with no index, padding or layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from threading import local
from typing import Any

import cv2
import numpy as np

from robofeed.transforms.frames import convert_into


@dataclass
class Floor:
    """Yields the pieces of some samples. Each piece is valid until the next one is asked for."""

    samples: int
    read: Callable[[np.ndarray], Iterator[Any]]

    def __call__(self, indices: np.ndarray) -> Iterator[Any]:
        return self.read(indices)


class Buffers(local):
    """For each thread, two arrays of each shape in turn, as a loader's last batch is always held."""

    def __call__(self, shape: tuple[int, ...], dtype: Any, use: int = 0) -> np.ndarray:
        key = shape, dtype, use
        if key not in vars(self):
            vars(self)[key] = cycle([np.empty(shape, dtype) for _ in range(2)])
        return next(vars(self)[key])


def copying(*windows: tuple[np.ndarray, Sequence[int]]) -> Floor:
    """Each table's rows at some offsets from each sample's."""
    buffers, windows = Buffers(), [(table, np.array(offsets)) for table, offsets in windows]

    def read(indices: np.ndarray) -> Iterator[np.ndarray]:
        for use, (table, offsets) in enumerate(windows):
            out = buffers((len(indices), len(offsets), *table.shape[1:]), table.dtype, use)
            yield table.take(indices[:, None] + offsets, axis=0, out=out, mode="clip")

    return Floor(len(windows[0][0]), read)


def scaling(frames: np.ndarray, offsets: Sequence[int] = (0,)) -> Floor:
    """Stored uint8 frames, divided by 255 into a batch."""
    buffers = Buffers()

    def read(indices: np.ndarray) -> Iterator[np.ndarray]:
        rows = (indices[:, None] + offsets).clip(0, len(frames) - 1)
        out = buffers(rows.shape + frames.shape[1:], np.float32)
        for target, window in zip(out, rows, strict=True):
            is_whole = window[-1] - window[0] == len(window) - 1
            convert_into(frames[window[0] : window[-1] + 1] if is_whole else frames[window], target)
        yield out

    return Floor(len(frames), read)


def decoding(steps: Sequence[Sequence[np.ndarray]], flags: int = cv2.IMREAD_COLOR) -> Floor:
    """Each step's JPEG files, from memory."""

    def read(indices: np.ndarray) -> Iterator[np.ndarray]:
        return (cv2.imdecode(jpeg, flags) for index in indices.tolist() for jpeg in steps[index])

    return Floor(len(steps), read)


def seeking(videos: Sequence[Path], offsets: Sequence[int]) -> Floor:
    """One seek in each video for each sample, and its frames, with no conversion to RGB."""
    import av

    opened = local()

    def streams() -> list[Any]:
        if not hasattr(opened, "containers"):
            opened.containers = [av.open(str(path)) for path in videos]
            for container in opened.containers:
                container.streams.video[0].thread_count = 1
        return [container.streams.video[0] for container in opened.containers]

    def decoded(stream: Any, first: int) -> Iterator[Any]:
        for packet in stream.container.demux(stream):
            if stream.codec_context.name == "h264":
                is_early = packet.pts is not None and packet.pts < first
                stream.codec_context.skip_frame = "NONREF" if is_early else "DEFAULT"
            yield from packet.decode()

    def read(indices: np.ndarray) -> Iterator[Any]:
        for stream in streams():
            ticks = round(1 / (stream.average_rate * stream.time_base))
            for numbers in (indices[:, None] + offsets).clip(0).tolist():
                stream.container.seek(numbers[0] * ticks, stream=stream)
                frames, frame = decoded(stream, numbers[0] * ticks), None
                for number in numbers:
                    while frame is None or frame.pts < number * ticks:
                        frame = next(frames)
                    yield frame

    return Floor(streams()[0].frames, read)


def then_scaling(floor: Floor, frames_in_batch: int) -> Floor:
    """A floor of decoded frames, each divided by 255 into a batch."""
    buffers = Buffers()

    def read(indices: np.ndarray) -> Iterator[np.ndarray]:
        out = None
        for position, frame in enumerate(floor(indices)):
            frame = frame if isinstance(frame, np.ndarray) else frame.to_ndarray(format="rgb24")
            out = buffers((frames_in_batch, *frame.shape), np.float32) if out is None else out
            convert_into(frame, out[position])
            yield out[position]

    return Floor(floor.samples, read)
