"""Which frames a video has, when each is shown, and where decoding can start."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..episodes.cached import cached
from ..episodes.errors import DatasetError, import_extra, mismatch
from .files import for_library, unreadable
from .mp4 import read_tables
from .runs import Runs, from_runs, to_runs

# FFmpeg would otherwise follow a playlist, whatever its file is called, to other files or hosts.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}


@dataclass
class VideoIndex:
    """Frames are numbered in the order shown. The fields are JSON data, with numbers as runs.

    Attributes:
        places: Where timestamps do not tell frames apart: the byte position of each frame's packet.
    """

    time_runs: Any
    keyframe_runs: Any
    size: list[int]
    tick: float
    places: Any = None

    def __len__(self) -> int:
        return sum(self.time_runs[1])

    @cached
    def times(self) -> Runs:
        return Runs(self.time_runs)

    def keyframe_for(self, number: int) -> int:
        """The last one up to this frame, or else frame 0, from where anything decodes that can."""
        return self._keyframes.floor(number) or 0

    @cached
    def _keyframes(self) -> Runs:
        return Runs(self.keyframe_runs)

    @property
    def first_keyframe(self) -> int:
        return next(iter(self.keyframe_runs[0]), 0)

    @cached
    def frame_at(self) -> dict[int, int]:
        positions = from_runs(self.places).tolist() if self.places else []
        return {position: number for number, position in enumerate(positions)}


def survey(path: Path) -> list[Any]:
    """The fields of a `VideoIndex`."""
    if not path.exists():
        fix = "Copy it, or leave the camera out of `cameras`."
        raise mismatch(path, "camera", "a video", "no such file", fix)
    try:
        tables = read_tables(path)
    except (OSError, EOFError) as error:
        raise unreadable(path, "a whole video", error) from error
    if tables is not None and np.diff(times := np.sort(tables.times, kind="stable")).all():
        return _fields(times, times.searchsorted(tables.key_times), tables.size, tables.tick)
    with video_errors(path), open_video(path) as container:
        return _from_packets(path, container)


def open_video(path: Path) -> Any:
    source = f"file:{path}" if (file := for_library(path)) is path else file
    return import_extra("av", "video").open(source, container_options=_OPEN_OPTIONS)


def frame_size(path: Path, container: Any) -> tuple[int, int]:
    if (codec := container.streams.video[0].codec_context) is None:
        fix = "Encode it again, as H.264 or AV1."
        raise mismatch(path, "codec", "one that PyAV can decode", "another", fix)
    return codec.height, codec.width


@contextmanager
def video_errors(path: Path) -> Iterator[None]:
    av = import_extra("av", "video")
    try:
        yield
    except DatasetError:
        raise
    except (av.FFmpegError, OSError, LookupError) as error:
        if type(error) is LookupError:  # Ours, about a file that FFmpeg has opened.
            raise unreadable(path, "frames that decode", error) from error
        fix = "If it plays elsewhere, put it into one, as `ffmpeg -c copy` does."
        raise unreadable(path, "a video in an MP4, Matroska or AVI file", error, fix) from error


def _fields(times: np.ndarray, keyframes: Any, size: tuple[int, int], tick: float) -> list[Any]:
    return [
        to_runs(times),
        to_runs(_distinct(np.sort(keyframes, kind="stable").astype(np.int64))),
        size,
        tick,
    ]


def _distinct(rising: np.ndarray) -> np.ndarray:
    return rising[np.diff(rising, prepend=-1) > 0]


def _from_packets(path: Path, container: Any) -> list[Any]:
    stream, size = container.streams.video[0], frame_size(path, container)
    # AVI stores only the order of decoding, and FFmpeg guesses the rest.
    is_avi, tick = container.format.name == "avi", float(stream.time_base)
    packets = [
        (time, packet.is_keyframe, not packet.is_discard, packet.pos or 0)
        for packet in container.demux(stream)
        if packet.size
        and not packet.is_corrupt
        and (time := packet.dts if is_avi else packet.pts) is not None
    ]
    stamps, is_key, is_shown, positions = np.array(packets, np.int64).reshape(-1, 4).T
    times = np.sort(stamps[is_shown > 0])
    if np.diff(times).all() and not is_avi:
        return _fields(times, times.searchsorted(stamps[is_key > 0]), size, tick)
    order = np.flatnonzero(is_shown)
    if stream.codec_context.has_b_frames:
        order = _order_shown(path, positions)
    places = to_runs(positions[order])
    return [*_fields(times[: len(order)], np.flatnonzero(is_key[order]), size, tick), places]


def _order_shown(path: Path, positions: np.ndarray) -> np.ndarray:
    """Each frame's packet. Only the decoder knows, so the whole video passes it once."""
    number_at, order = {place: n for n, place in enumerate(positions.tolist())}, []
    with open_video(path) as container:
        for packet in container.demux(container.streams.video[0]):
            packet.pts = number_at.get(packet.pos)
            order += [frame.pts for frame in packet.decode()]
    if None in order or len(set(order)) < len(order):
        raise LookupError("its frames cannot be told apart")
    return np.array(order, np.int64)
