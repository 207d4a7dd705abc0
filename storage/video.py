"""Video frames by their number, through a bounded set of open decoders."""

import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..episodes.cached import cached
from ..episodes.errors import DatasetError, import_extra, mismatch
from .files import refuse_lfs_pointer, unreadable
from .notes import Notes, from_runs, to_runs

MOST_IDLE_DECODERS = 24
# FFmpeg would otherwise follow a playlist, whatever its file is called, to other files or hosts.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}


class _Index(NamedTuple):
    """Each frame's timestamp in the order shown, keyframes' numbers, size, and seconds a tick."""

    times: np.ndarray
    keyframes: np.ndarray
    size: tuple[int, int]
    tick: float


class Video:
    """One file. Frames are found by counting, since stored timestamps and rates are unreliable."""

    def __init__(self, path: Path, notes: Notes) -> None:
        self.path, self._notes = path, notes

    def __len__(self) -> int:
        return len(self._index.times)

    @property
    def size(self) -> tuple[int, int]:
        return self._index.size

    def nearest(self, seconds: np.ndarray) -> np.ndarray:
        """The numbers of the frames that are shown nearest to these times after the first."""
        shown = (self._index.times - self._index.times[0]) * self._index.tick
        return ((shown[1:] + shown[:-1]) / 2).searchsorted(seconds)

    def read_into(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Fill `out[i]` with RGB frame `numbers[i]`, decoding each once and in order."""
        in_order = sorted(zip(numbers.tolist(), range(len(out)), strict=True))
        if (last := in_order[-1][0]) >= len(self):
            fix = "Copy the video again, or exclude its episodes."
            raise mismatch(self.path, "frames", f"at least {last + 1}", len(self), fix)
        with self._errors(), _borrowed(self) as decoder:
            for number, places in groupby(in_order, itemgetter(0)):
                frame = decoder.frame(number, self._index)
                if frame.shape != out.shape[1:]:
                    what, fix = f"frame {number}", "Encode it at one size."
                    raise mismatch(self.path, what, out.shape[1:], frame.shape, fix)
                for _, position in places:
                    out[position] = frame

    def close(self) -> None:
        with _idle.lock:
            _idle.decoders[:] = [decoder for decoder in _idle.decoders if decoder.video is not self]

    @cached
    def fault(self) -> str | None:
        """Why it cannot be read, as far as a few bytes tell."""
        try:
            self._notes.about(self.path, "is whole", lambda: _check_whole(self.path))
        except DatasetError as error:
            return str(error)
        return None

    @cached
    def _index(self) -> _Index:
        times, keyframes, size, tick = self._notes.about(self.path, "frames", self._count_frames)
        return _Index(from_runs(times), from_runs(keyframes), tuple(size), tick)

    def _count_frames(self) -> list[Any]:
        with self._errors(), _open(self.path) as container:
            stream = container.streams.video[0]
            packets = [
                (packet.pts, packet.is_keyframe, packet.is_discard)
                for packet in container.demux(stream)
                if packet.pts is not None
            ]
            size = stream.codec_context.height, stream.codec_context.width
            tick = float(stream.time_base)
        times = np.sort([time for time, _, is_hidden in packets if not is_hidden]).astype(np.int64)
        keys = [time for time, is_key, _ in packets if is_key]
        return [to_runs(times), to_runs(np.union1d([0], times.searchsorted(keys))), size, tick]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        av = import_extra("av", "video")
        try:
            yield
        except DatasetError:
            raise
        except (av.FFmpegError, OSError, IndexError, LookupError) as error:
            raise unreadable(self.path, "a whole video", error) from error


def _check_whole(path: Path) -> None:
    """An MP4 file is a row of boxes that state their sizes, and one of them is the index."""
    if not path.exists():
        fix = "Copy it, or leave the camera out of `cameras`."
        raise mismatch(path, "camera", "a video", "no such file", fix)
    refuse_lfs_pointer(path, "a whole video")
    try:
        size, position, kinds = path.stat().st_size, 0, set()
        with path.open("rb", buffering=0) as file:
            while position + 8 <= size:
                file.seek(position)
                length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16))
                if not position and kind != b"ftyp":
                    return  # Another container, which only a full read can judge.
                kinds.add(kind)
                position += max(8, {0: size - position, 1: long_length}.get(length, length))
                if position > size and kind in (b"mdat", b"moov"):
                    kinds.clear()
        if b"moov" not in kinds:
            raise OSError(f"it is cut short, at {size:,} bytes")
    except OSError as error:
        raise unreadable(path, "a whole video", error) from error


def _open(path: Path) -> Any:
    return import_extra("av", "video").open(f"file:{path}", container_options=_OPEN_OPTIONS)


class _Decoder:
    def __init__(self, video: Video) -> None:
        self.video = video
        self._container = _open(video.path)
        self._stream = self._container.streams.video[0]
        self._stream.thread_count = 1
        self._converter = import_extra("av.video.reformatter", "video").VideoReformatter()
        # From this version on, colour conversion would start threads of its own.
        is_threaded = int(import_extra("av", "video").__version__.partition(".")[0]) >= 17
        self._one_thread = {"threads": 1} if is_threaded else {}
        self._frames: Iterator[Any] = iter(())
        self._next: int | None = None
        self._wanted = [0]

    def frame(self, number: int, index: _Index) -> np.ndarray:
        key = int(index.keyframes.searchsorted(number, side="right")) - 1
        goes_on = self._next is not None and index.keyframes[key] <= self._next <= number
        # A frame at the head of an open group needs the group before it.
        seeks = [index.keyframes[key], index.keyframes[max(0, key - 1)]]
        self._wanted[0] = time = int(index.times[number])
        for start in [None, *seeks] if goes_on else seeks:
            if start is not None:
                self._container.seek(int(index.times[start]), stream=self._stream)
                self._frames = _decoded(self._stream, self._wanted)
            frame = next((f for f in self._frames if f.pts >= time), None)
            if frame is not None and frame.pts == time:
                self._next = number + 1
                return self._converter.reformat(
                    frame, format="rgb24", **self._one_thread
                ).to_ndarray()
        raise LookupError(f"frame {number} does not decode")

    def __del__(self) -> None:
        if hasattr(self, "_container"):
            self._container.close()


def _decoded(stream: Any, wanted: list[int]) -> Iterator[Any]:
    """Frames from here on, less those before the time `wanted[0]` that no other frame needs."""
    codec = stream.codec_context
    # AV1's decoder reads this setting only once, and would go on skipping.
    can_skip = codec.name == "h264"
    for packet in stream.container.demux(stream):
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
def _borrowed(video: Video) -> Iterator[_Decoder]:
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
