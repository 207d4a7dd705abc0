"""Decoding a video that has one frame in each message."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ...episodes.errors import import_extra
from ...storage.decoders import RgbConverter

_MOST_RESTING = 8


class Decoder:
    """It goes on from its last frame where it can."""

    def __init__(self, codec: str) -> None:
        self._av = import_extra("av", "mcap")
        self._codec = self._av.CodecContext.create(codec, "r")
        self._codec.thread_count = 1
        self._as_rgb = RgbConverter()
        self._frames: Iterator[Any] = iter(())
        self._position: tuple[object, int] = None, 0

    def frame(
        self, video: object, number: int, keyframe: int, packets: Callable[[int], Iterable[bytes]]
    ) -> np.ndarray:
        """`packets` gives those from a keyframe up to the next. Raises ValueError."""
        (last, due), self._position = self._position, (None, 0)
        if last is not video or not keyframe < due <= number:
            self._frames, due = self._decoded(keyframe, packets(keyframe)), keyframe
        try:
            for expected in range(due, number + 1):
                frame = next(self._frames, None)
                if frame is None or frame.pts != expected or frame.is_corrupt:
                    break
                if expected == number:
                    self._position = video, number + 1
                    return self._as_rgb(frame)
        except self._av.FFmpegError as error:
            raise ValueError(f"a video that does not decode ({error})") from error
        raise ValueError("a video that does not give one whole frame for each message, in order")

    def _decoded(self, first: int, packets: Iterable[bytes]) -> Iterator[Any]:
        self._codec.flush_buffers()
        for number, content in enumerate(packets, first):
            packet = self._av.Packet(content)
            packet.pts = number
            yield from self._codec.decode(packet)
        yield from self._codec.decode(None)


_own = threading.local()


def decoder_of(camera: str, codec: str) -> Decoder:
    """This thread's. It holds no file and no thread, so a fork may go on with it."""
    resting, name = vars(_own), f"{codec} {camera}"
    resting[name] = decoder = resting.pop(name, None) or Decoder(codec)
    if len(resting) > _MOST_RESTING:
        del resting[next(iter(resting))]
    return decoder
