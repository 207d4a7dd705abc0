"""Frames that spell their number, and video files of any timing."""

from fractions import Fraction

import av
import numpy as np

from robofeed.storage.video_writer import scheduling_kept

from .steps import episodes


def numbered_frame(number, size=(32, 64)):
    """Eight stripes spell the number's bits, so that it survives any codec. Red is on top."""
    bits = (number >> np.arange(8)) & 1
    image = np.repeat(np.broadcast_to(255 * bits[None, :, None], (size[0], 8, 3)), size[1] // 8, 1)
    image[: size[0] // 2] = 255, 0, 0
    return image.astype(np.uint8)


def numbered(lengths, cameras=1):
    data, first = episodes(lengths, cameras=0), 0
    for episode in data:
        episode.frames = [
            np.stack([numbered_frame(first + t) for t in range(len(episode))])
        ] * cameras
        first += len(episode)
    return data


def frame_numbers(frames):
    assert (np.abs(frames[..., 2, 2, :].astype(int) - (255, 0, 0)) < 30).all()
    width = frames.shape[-2]
    return (frames[..., -3, width // 16 :: width // 8, 1] > 127) @ (1 << np.arange(8))


def write_video(path, frames, codec="libx264", gop=2, rate=30, times=None, muxer=(), **options):
    """`times` are in steps of 1 / `rate`. `muxer` may hold the container's `format` and `options`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scheduling_kept(), av.open(str(path), "w", **dict(muxer)) as container:
        stream = container.add_stream(codec, rate, {"g": str(gop), **options})
        stream.height, stream.width = frames[0].shape[:2]
        if times is not None:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000 * rate)
        for number, image in enumerate(frames):
            picture = av.VideoFrame.from_ndarray(image)
            if times is not None:
                picture.pts, picture.time_base = (
                    round(1000 * times[number]),
                    Fraction(1, 1000 * rate),
                )
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def write_grey_video(path, pixel_format):
    """Two frames of depth."""
    with av.open(str(path), "w", format="matroska") as file:
        stream = file.add_stream("ffv1", 30)
        stream.height, stream.width, stream.pix_fmt = 32, 64, pixel_format
        for depth in (700, 750):
            frame = av.VideoFrame.from_ndarray(np.full((32, 64), depth, "u2"), format="gray16le")
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def write_numbered_video(path, numbers, **options):
    return write_video(path, list(map(numbered_frame, numbers)), **options)
