"""An export's rate against bare decoding and encoding, and its memory for two sizes of data.

The data has two cameras of 480x640, as LeRobot's H.264 or as ALOHA's JPEG. The bare loop hands each
decoded RGB frame to an encoder with the same settings, and does nothing else. Each export starts with
an empty cache, and its time includes the index, the numbers, the statistics and flushing to the disk.
"""

import argparse
import logging
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import h5py
import numpy as np
from av.video.reformatter import VideoReformatter
from clocks import CORES, interleaved, ratio, use_cores, verdict
from harness import footage
from lerobot_data import CAMERAS, FPS, video_file, write
from probes import in_new_process

from robofeed.pipeline import Feed
from robofeed.storage.video_writer import CODECS, VideoSettings

TARGET, EPISODES = 0.8, 2
SETTINGS = VideoSettings("h264", CODECS["h264"].usual_crf, Fraction(FPS))

Frames = Callable[[Path, str], Iterator[Any]]


def write_jpegs(root: Path, steps: int) -> None:
    root.mkdir()
    files = [cv2.imencode(".jpg", f, [cv2.IMWRITE_JPEG_QUALITY, 50])[1] for f in footage(50, 0)]
    rows = np.stack([np.pad(own, (0, max(map(len, files)) - len(own))) for own in files])
    for number in range(EPISODES):
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = np.zeros((steps, 14), "f4")
            for camera in CAMERAS:
                file[camera.replace("observation.images.", "observations/images/")] = rows[
                    np.arange(steps) % len(rows)
                ]


def of_video(root: Path, camera: str) -> Iterator[Any]:
    converter = VideoReformatter()
    with av.open(str(video_file(root, camera))) as container:
        container.streams.video[0].thread_count = 1
        for frame in container.decode(video=0):
            picture = converter.reformat(frame, format="rgb24", threads=1)
            picture.pict_type = 0  # The encoder would follow the old file's keyframes.
            yield picture


def of_jpegs(root: Path, camera: str) -> Iterator[Any]:
    for path in sorted(root.iterdir()):
        with h5py.File(path) as file:
            for row in file["observations/images"][camera.rpartition(".")[2]][:]:
                yield av.VideoFrame.from_numpy_buffer(cv2.imdecode(row, cv2.IMREAD_COLOR), "rgb24")


def encode(frames: Frames, root: Path, out: Path, camera: str) -> None:
    converter = VideoReformatter()
    with av.open(str(out / f"{camera}.mp4"), "w") as container:
        stream = container.add_stream(CODECS["h264"].encoder, FPS, SETTINGS.options)
        stream.height, stream.width, stream.thread_count = 480, 640, 1
        for number, frame in enumerate(frames(root, camera)):
            picture = converter.reformat(frame, format="yuv420p", threads=1)
            picture.pts, picture.time_base = number, Fraction(1, FPS)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())


def bare(frames: Frames, root: Path, cores: int, out: Path) -> None:
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(partial(encode, frames, root, out), CAMERAS))


def export(root: Path, cores: int, out: Path) -> None:
    logging.getLogger("robofeed").setLevel(logging.ERROR)
    Feed(root=root, cache_dir=out / "cache", num_threads=cores).export(out / "export", fps=FPS)


def rate_of(work: Callable[[Path], None], frames: int, out: Path) -> float:
    out.mkdir()
    start = time.perf_counter()
    work(out)
    seconds, written = time.perf_counter() - start, 0
    for path in out.rglob("*.mp4"):
        with av.open(str(path)) as container:
            written += container.streams.video[0].frames
    assert written == frames
    shutil.rmtree(out)
    return frames / seconds


def peak_megabytes(root: Path, out: Path) -> float:
    """What an export adds to a new process, with the libraries that it loads."""

    def kilobytes(name: str) -> int:
        return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    before = kilobytes("VmRSS")
    export(root, 1, out)
    return (kilobytes("VmHWM") - before) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="in each of two episodes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["H.264", "JPEG", "memory"])
    options = parser.parse_args()
    frames = EPISODES * options.steps * len(CAMERAS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sources = {
            "H.264": (
                of_video,
                lambda root: write(root, EPISODES, options.steps, CAMERAS, "H.264"),
            ),
            "JPEG": (of_jpegs, lambda root: write_jpegs(root, options.steps)),
        }
        print(
            "| Source | Cores | Bare, frames/s | Export, frames/s | Ratio |\n|---|--:|--:|--:|--:|"
        )
        for kind in (kind for kind in sources if options.only in (None, kind)):
            decoded, write_source = sources[kind]
            write_source(root := folder / kind)
            for cores in sorted({1, min(2, len(CORES))}):
                use_cores(cores)
                ways = {
                    "bare": partial(bare, decoded, root, cores),
                    "ours": partial(export, root, cores),
                }
                ways = {way: partial(rate_of, w, frames, folder / "out") for way, w in ways.items()}
                floor, ours = interleaved(ways, options.rounds).values()
                rates = f"{np.median(floor):.0f} | {np.median(ours):.0f}"
                print(f"| {kind} | {cores} | {rates} | {verdict(ratio(ours, floor), TARGET)} |")
        for steps in (options.steps, 8 * options.steps) if options.only in (None, "memory") else ():
            write_jpegs(root := folder / f"{steps} steps", steps)
            peak = in_new_process(partial(peak_megabytes, root, folder / f"{steps} out"))
            raw = EPISODES * steps * len(CAMERAS) * 480 * 640 * 3 / 1e6
            print(f"Episodes of {steps} steps, {raw:,.0f} MB of frames: {peak:.0f} MB at the peak")


if __name__ == "__main__":
    main()
