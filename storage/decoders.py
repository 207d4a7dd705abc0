"""A bounded set of open video decoders, which threads borrow.

Opening a file with FFmpeg costs several frames' worth. So an MP4's packets are read by its tables,
and one decoder serves all files that were encoded alike.
"""

import io
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..episodes.errors import import_extra
from ..episodes.reader import Span
from .files import open_plainly
from .mp4 import Tables
from .video_index import VideoIndex, frame_size, open_video

MOST_IDLE_DECODERS = 24
_LIMITED_RANGE, _FULL_RANGE = 1, 2
_AV1 = "libdav1d"
_RESTING = 6
_REOPENED = -1
# A decoder gives a frame only once it has been fed a few more.
_PACKETS_OF_DELAY = 4
_MOST_PACKET_BYTES, _MOST_PACKETS_AT_ONCE = 2**27, 16


class Track:
    """One file's frames, as a decoder needs them. A dataset may have thousands, so it keeps little."""

    def __init__(self, path: Path, index: VideoIndex, tables: Tables | None) -> None:
        self.path, self.index = path, index
        self.has_tables = bool(tables and tables.setup and not index.places)
        self.setup: object = self
        if not (tables and self.has_tables):
            return
        self.setup = tables.setup
        self._starts, self._lengths = _narrowed(tables.starts), _narrowed(tables.lengths)
        self._times: Any = index.times
        self._stored_as: Any = range(len(tables.times))
        if (tables.times[1:] < tables.times[:-1]).any():
            self._times = _narrowed(tables.times)
            self._stored_as = _narrowed(tables.times.argsort(kind="stable"))

    @property
    def is_self_contained(self) -> bool:
        """AV1's keyframes tell a decoder all, unless the container states the colours."""
        setup = self.setup
        return isinstance(setup, bytes) and setup.startswith(b"av01") and b"colr" not in setup

    def span(self, first: int, last: int) -> Span:
        """The bytes that these frames and those between them are decoded from."""
        if not self.has_tables:
            return Span(self.path, 0, self.path.stat().st_size)
        places = self._stored_as[self.index.keyframe_for(first) : last + 1]
        needed = slice(int(min(places)), int(max(places)) + 1 + _PACKETS_OF_DELAY)
        starts = self._starts[needed].astype(np.int64)
        return Span(self.path, int(starts.min()), int((starts + self._lengths[needed]).max()))

    def packets_from(self, keyframe: int) -> Iterator[Any]:
        packet_of, starts, lengths = import_extra("av", "video").Packet, self._starts, self._lengths
        first, count = int(self._stored_as[keyframe]) if keyframe else 0, 1
        # No descriptor stays open, since there may be more files than those. The further a frame
        # lies from its keyframe, the more packets each opening reads.
        while places := range(first, min(first + count, len(starts))):
            with open_plainly(self.path) as file:
                contents = [_read(file, starts.item(p), lengths.item(p)) for p in places]
            for place, content in zip(places, contents, strict=True):
                if len(content) != lengths.item(place) or not content:
                    raise LookupError(f"it ends inside packet {place}")
                packet = packet_of(content)
                packet.pts = int(self._times[place])
                yield packet
            first, count = places.stop, min(2 * count, _MOST_PACKETS_AT_ONCE)
        yield None


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.min_scalar_type(numbers.max()) if numbers.min() >= 0 else np.int64)


def _read(file: io.RawIOBase, start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(min(length, _MOST_PACKET_BYTES))


class RgbConverter:
    """Makes pixels of decoded frames, on the caller's thread."""

    def __init__(self) -> None:
        self._converter = import_extra("av.video.reformatter", "video").VideoReformatter()
        self._version = int(import_extra("av", "video").__version__.partition(".")[0])

    def __call__(self, frame: Any) -> np.ndarray:
        if self._version >= 17:
            settings = {"threads": 1}
        else:
            # These heed the frame's matrix and range only if the two ranges differ. RGB has none.
            is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
            source, other = (_FULL_RANGE, _LIMITED_RANGE)[:: 1 if is_full else -1]
            settings = {"src_color_range": source, "dst_color_range": other}
        return self._converter.reformat(frame, format="rgb24", **settings).to_ndarray()


class Decoder:
    """It keeps the file open that it was set up from, if it needs one."""

    def __init__(self, track: Track) -> None:
        self.origin = self.track = track
        av = import_extra("av", "video")
        if track.is_self_contained and _AV1 in av.codecs_available:
            self._codec = av.CodecContext.create(_AV1, "r")
            self._codec.thread_count = 1
        else:
            self._open()
        self._as_rgb = RgbConverter()
        self._frames: Iterator[Any] = iter(())
        self.next_frame: int | None = None
        self._wanted = [0]

    def frame(self, track: Track, number: int) -> np.ndarray:
        index, position = track.index, self.next_frame if track is self.track else None
        keyframe = index.keyframe_for(number)
        goes_on = position is not None and keyframe <= position <= number
        # A frame at the head of an open group needs the group before it. A seek to a time that
        # several frames have may land on any of them.
        seeks = [keyframe, index.keyframe_for(keyframe - 1), 0]
        # Among fragments, a seek to the first frame may land after it.
        seeks += [] if track.has_tables else [_REOPENED]
        self._wanted[0] = label = number if index.frame_at else index.times[number]
        self.track = track
        for start in [None, *seeks] if goes_on else seeks:
            if start is not None:
                packets = self._packets_from(start)
                self._frames = _decoded(self._codec, packets, self._wanted, index.frame_at)
            frame = next((f for f in self._frames if f.pts is not None and f.pts >= label), None)
            if frame is not None and frame.pts == label:
                self.next_frame = number + 1
                return self._as_rgb(frame)
        raise LookupError(f"frame {number} does not decode")

    def _packets_from(self, keyframe: int) -> Iterator[Any]:
        if self.track.has_tables:
            self._codec.flush_buffers()
            return self.track.packets_from(keyframe)
        if keyframe == _REOPENED or (keyframe == 0 and self.track.index.frame_at):
            self._container.close()
            self._open()
        else:
            self._container.seek(self.track.index.times[keyframe], stream=self._stream)
        return self._container.demux(self._stream)

    def _open(self) -> None:
        self._container = open_video(self.origin.path)
        frame_size(self.origin.path, self._container)
        self._stream = self._container.streams.video[0]
        self._codec, self._stream.thread_count = self._stream.codec_context, 1

    def __del__(self) -> None:
        if hasattr(self, "_container"):
            self._container.close()


def _decoded(
    codec: Any, packets: Iterable[Any], wanted: list[int], frame_at: dict[int, int]
) -> Iterator[Any]:
    """Frames from here on, less those before `wanted[0]` that no other frame needs."""
    # AV1's decoder reads this setting only once, and would go on skipping.
    can_skip = codec.name == "h264"
    for packet in packets:
        if frame_at:
            packet.pts = frame_at.get(packet.pos)
        if can_skip:
            is_early = packet is not None and packet.pts is not None and packet.pts < wanted[0]
            codec.skip_frame = "NONREF" if is_early else "DEFAULT"
        yield from codec.decode(packet)


class _Idle:
    """This process's decoders that no thread is using, the most recently used last."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.decoders: list[Decoder] = []
        self._inherited: list[Decoder] = []

    def after_fork(self) -> None:
        # The parent's decoders share its file positions, and freeing one can wait for threads
        # that a fork does not copy. So they are neither used nor dropped.
        self._inherited += self.decoders
        self.lock, self.decoders = threading.Lock(), []


_idle = _Idle()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.after_fork)


@contextmanager
def borrowed(track: Track, first: int = 0) -> Iterator[Decoder]:
    """A decoder for one thread: one that stands before frame `first`, or else read this file last.

    One that fails is not given back.
    """
    with _idle.lock:
        fitting = [each for each in _idle.decoders if each.origin.setup == track.setup]
        # Threads that each read a part of one file in order must not swap their decoders.
        own = (each for each in reversed(fitting) if each.track is track)
        decoder = max(own, key=lambda each: each.next_frame == first, default=None)
        # A few may rest where they are: cameras that are read in order take turns.
        if decoder := decoder or (fitting[0] if len(fitting) >= _RESTING else None):
            _idle.decoders.remove(decoder)
    decoder = decoder or Decoder(track)
    yield decoder
    with _idle.lock:
        _idle.decoders.append(decoder)
        del _idle.decoders[:-MOST_IDLE_DECODERS]


def close_decoders(path: Path) -> None:
    with _idle.lock:
        _idle.decoders[:] = [each for each in _idle.decoders if each.origin.path != path]
