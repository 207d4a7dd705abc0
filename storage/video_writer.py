"""Encoding frames as an MP4 file in which every frame is quick to reach."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import BinaryIO, NamedTuple

import numpy as np

from ..episodes.errors import DatasetError, import_extra


class Codec(NamedTuple):
    encoder: str
    usual_crf: int
    worst_crf: int
    takes_odd_sizes: bool
    options: dict[str, str]


# With AVX-512, x264 would otherwise give other bytes from run to run.
_X264 = {"preset": "veryfast", "bf": "0", "x264-params": "cpu-independent=1"}
CODECS = {
    "h264": Codec("libx264", 20, 51, True, _X264),
    "av1": Codec("libsvtav1", 30, 63, False, {"preset": "12", "svtav1-params": "lp=1"}),
}


@dataclass(frozen=True)
class VideoSettings:
    codec: str
    crf: int
    fps: Fraction

    @property
    def options(self) -> dict[str, str]:
        return {"g": "2", "crf": str(self.crf), **CODECS[self.codec].options}


def pixel_format(size: tuple[int, ...]) -> str:
    """The usual one keeps colour at half the size, which takes even sides."""
    return "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"


@contextmanager
def scheduling_kept() -> Iterator[None]:
    """As root, SVT-AV1 makes the thread that opens it real-time, which can starve the machine."""
    if sys.platform != "linux":
        yield
        return
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, priority)


def write_video(
    file: BinaryIO, frames: Iterable[np.ndarray], size: tuple[int, ...], settings: VideoSettings
) -> None:
    """Encode RGB frames on this thread alone, so that the bytes do not depend on the cores."""
    av = import_extra("av", "video")
    converter = import_extra("av.video.reformatter", "video").VideoReformatter()
    one_thread = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
    if settings.codec == "av1":
        os.environ.setdefault("SVT_LOG", "1")  # It would print its settings for every file.
    try:
        with av.open(file, "w", format="mp4") as container:
            encoder, layout = CODECS[settings.codec].encoder, pixel_format(size)
            stream = container.add_stream(encoder, settings.fps, settings.options)
            stream.height, stream.width, stream.pix_fmt, stream.thread_count = *size, layout, 1
            for number, frame in enumerate(frames):
                picture = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(frame), "rgb24")
                picture = converter.reformat(picture, format=layout, **one_thread)
                picture.pts, picture.time_base = number, 1 / settings.fps
                with scheduling_kept():
                    container.mux(stream.encode(picture))
            container.mux(stream.encode())
    except (av.FFmpegError, av.codec.codec.UnknownCodecError) as error:
        raise DatasetError(
            f"codec: expected {settings.codec} to encode frames of {size} at {settings.fps} fps, "
            f"found that it fails ({error}). Use another `codec` or `image_size`."
        ) from error
