"""A bounded set of open video decoders, which threads borrow."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..episodes.errors import import_extra
from .video_index import VideoIndex, frame_size, open_video

MOST_IDLE_DECODERS = 24
_LIMITED_RANGE, _FULL_RANGE = 1, 2


class Video(Protocol):
    path: Path


class _Decoder:
    def __init__(self, video: Video) -> None:
        self.video = video
        self._open()
        self._converter = import_extra("av.video.reformatter", "video").VideoReformatter()
        self._version = int(import_extra("av", "video").__version__.partition(".")[0])
        self._frames: Iterator[Any] = iter(())
        self._next: int | None = None
        self._wanted = [0]

    def frame(self, number: int, index: VideoIndex) -> np.ndarray:
        key = int(index.keyframes.searchsorted(number, side="right")) - 1
        goes_on = self._next is not None and index.keyframes[key] <= self._next <= number
        # A frame at the head of an open group needs the group before it. A seek to a time that
        # several frames have may land on any of them.
        seeks = [index.keyframes[key], index.keyframes[max(0, key - 1)], 0]
        self._wanted[0] = label = number if index.frame_at else int(index.times[number])
        for start in [None, *seeks] if goes_on else seeks:
            if start == 0 and index.frame_at:
                self._container.close()
                self._open()
            elif start is not None:
                self._container.seek(int(index.times[start]), stream=self._stream)
            if start is not None:
                self._frames = _decoded(self._stream, self._wanted, index.frame_at)
            frame = next((f for f in self._frames if f.pts is not None and f.pts >= label), None)
            if frame is not None and frame.pts == label:
                self._next = number + 1
                return self._as_rgb(frame)
        raise LookupError(f"frame {number} does not decode")

    def _open(self) -> None:
        self._container = open_video(self.video.path)
        self.size = frame_size(self.video.path, self._container)
        self._stream = self._container.streams.video[0]
        self._stream.thread_count = 1

    def _as_rgb(self, frame: Any) -> np.ndarray:
        if self._version >= 17:
            settings = {"threads": 1}
        else:
            # These heed the frame's matrix and range only if the two ranges differ. RGB has none.
            is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
            source, other = (_FULL_RANGE, _LIMITED_RANGE)[:: 1 if is_full else -1]
            settings = {"src_color_range": source, "dst_color_range": other}
        return self._converter.reformat(frame, format="rgb24", **settings).to_ndarray()

    def __del__(self) -> None:
        if hasattr(self, "_container"):
            self._container.close()


def _decoded(stream: Any, wanted: list[int], frame_at: dict[int, int]) -> Iterator[Any]:
    """Frames from here on, less those before `wanted[0]` that no other frame needs."""
    codec = stream.codec_context
    # AV1's decoder reads this setting only once, and would go on skipping.
    can_skip = codec.name == "h264"
    for packet in stream.container.demux(stream):
        if frame_at:
            packet.pts = frame_at.get(packet.pos)
        if can_skip:
            is_early = packet.pts is not None and packet.pts < wanted[0]
            codec.skip_frame = "NONREF" if is_early else "DEFAULT"
        yield from packet.decode()


class _Idle:
    """This process's decoders that no thread is using, the most recently used last."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.decoders: list[_Decoder] = []
        self._inherited: list[_Decoder] = []

    def after_fork(self) -> None:
        # The parent's decoders share its file positions, and freeing one can wait for threads
        # that a fork does not copy. So they are neither used nor dropped.
        self._inherited += self.decoders
        self.lock, self.decoders = threading.Lock(), []


_idle = _Idle()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.after_fork)


@contextmanager
def borrowed(video: Video) -> Iterator[_Decoder]:
    """A decoder for one thread alone. One that fails is not given back."""
    with _idle.lock:
        decoder = next((d for d in reversed(_idle.decoders) if d.video is video), None)
        if decoder:
            _idle.decoders.remove(decoder)
    decoder = decoder or _Decoder(video)
    yield decoder
    with _idle.lock:
        _idle.decoders.append(decoder)
        del _idle.decoders[:-MOST_IDLE_DECODERS]


def close_decoders(video: Video) -> None:
    with _idle.lock:
        _idle.decoders[:] = [decoder for decoder in _idle.decoders if decoder.video is not video]
