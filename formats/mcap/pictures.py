"""Image messages: raw rows, image files, or pieces of a video."""

import re
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...episodes.features import Feature
from ...storage.images import decode, peek, resize
from .schemas import Members

# Each encoding's channels, and how OpenCV makes RGB of them.
_COLOURS: dict[str, tuple[int, int | None]] = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "8uc3": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "8uc1": (1, cv2.COLOR_GRAY2RGB),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
    "bayer_rggb8": (1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr8": (1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg8": (1, cv2.COLOR_BayerGRBG2RGB),
}
_DEPTHS = {"16uc1": "uint16", "mono16": "uint16", "32fc1": "float32"}
_DEPTH_HEADER_BYTES = 12
_CODECS = {"h264": re.compile("264|avc"), "hevc": re.compile("265|hevc")}
_MOSAIC = re.compile(r"(bayer_(?:rggb|bggr|gbrg|grbg)8) *;(?!.*compressed bgr)")
_RED_FIRST = re.compile(r"(rgb|bgr)a?(8|16) *;(?!.*compressed bgr)")


class Picture(NamedTuple):
    """`rows` is a raw image's height, width, bytes in a row, and whether it is big-endian."""

    content: bytes
    format: str
    rows: tuple[int, int, int, bool] | None = None

    @property
    def codec(self) -> str:
        """FFmpeg's name for it, if this is a piece of a video."""
        codecs = (codec for codec, words in _CODECS.items() if words.search(self.format))
        return "" if self.rows else next(codecs, "")

    @property
    def is_swapped(self) -> bool:
        """ROS's image transport names the order that it gave to OpenCV, which expects BGR."""
        return bool(_RED_FIRST.match(self.format))

    @property
    def mosaic(self) -> int | None:
        """For a Bayer pattern that was compressed as a grey image, how OpenCV makes RGB of it."""
        match = _MOSAIC.match(self.format)
        return _COLOURS[match[1]][1] if match else None

    @property
    def is_usual_file(self) -> bool:
        """Whether any image viewer would rightly show a compressed image of this format."""
        is_odd = self.codec or self.is_swapped or self.mosaic is not None
        return bool(self.format) and not is_odd and "compresseddepth" not in self.format

    def feature(self) -> Feature:
        """Depth keeps its own type, and all else is RGB."""
        if self.rows:
            size, dtype = self.rows[:2], _DEPTHS.get(self.format, "uint8")
            self._pixels(*self.rows)
        else:
            shape, dtype = peek(self._file())
            size, dtype = shape[:2], dtype if len(shape) == 2 else "uint8"
        return Feature((*size, 3), dtype, True) if dtype == "uint8" else Feature(size, dtype)

    def size_mark(self, size: tuple[int, ...]) -> tuple[bytes, int]:
        """The bytes with which a JPEG or PNG tells this size, and their offset. Else no bytes."""
        height, width = (side.to_bytes(4, "big") for side in size)
        marks = b"IHDR" + width + height, b"\x08" + height[2:] + width[2:]
        return next(((m, at) for m in marks if (at := self.content.find(m)) >= 0), (b"", 0))

    def decode_into(self, out: np.ndarray, shape: tuple[int, ...]) -> None:
        """A colour image of `shape` is resized to `out`."""
        if self.mosaic is not None:
            decode(self.content, grey := np.empty(shape[:2], np.uint8), False, shape[:2])
            out[...] = resize(cv2.cvtColor(grey, self.mosaic), out.shape[:2])
            return
        if not self.rows:
            decode(self._file(), out, not self.is_swapped, shape)
            return
        frame = self._pixels(*self.rows)
        if self.format in _COLOURS and (code := _COLOURS[self.format][1]) is not None:
            frame = cv2.cvtColor(frame, code)
        if frame.shape != shape or frame.dtype.name != out.dtype.name:
            raise ValueError(f"an image of {frame.dtype.name} {frame.shape}")
        out[...] = resize(frame, out.shape[:2])

    def _file(self) -> bytes:
        if "compresseddepth" not in self.format:
            return self.content
        if not self.format.startswith(("16uc1", "mono16")) or "rvl" in self.format:
            raise ValueError(f"depth as {self.format!r}, and not as a 16-bit PNG")
        return self.content[_DEPTH_HEADER_BYTES:]

    def _pixels(self, height: int, width: int, step: int, is_big_endian: bool) -> np.ndarray:
        if self.format not in _COLOURS and self.format not in _DEPTHS:
            raise ValueError(
                f"the encoding {self.format!r}, which is none of {[*_COLOURS, *_DEPTHS]}"
            )
        dtype = np.dtype(_DEPTHS.get(self.format, "uint8")).newbyteorder(
            ">" if is_big_endian else "<"
        )
        channels = (_COLOURS[self.format][0],) if self.format in _COLOURS else ()
        used = width * dtype.itemsize * max(channels, default=1)
        if not 0 < used <= step or not 0 < height * step == len(self.content):
            found = f"{len(self.content)} bytes for {height} rows of {step}"
            raise ValueError(f"{found}, with {width} pixels of {self.format}")
        rows = np.frombuffer(self.content, np.uint8).reshape(height, step)[:, :used]
        return rows.view(dtype).reshape(height, width, *channels)


def picture_of(members: Members) -> Picture | None:
    """By its fields, which ROS's, Foxglove's and most labs' own types have in common."""
    data: Any = members.get("data")
    name = members.get("format", members.get("encoding"))
    is_bytes = isinstance(data, bytes) or (isinstance(data, np.ndarray) and data.itemsize == 1)
    if not (is_bytes and isinstance(name, str)):
        return None
    sizes: list[Any] = [members.get(field) for field in ("height", "width", "step")]
    is_raw = all(isinstance(size, int) for size in sizes)
    rows = (sizes[0], sizes[1], sizes[2], bool(members.get("is_bigendian"))) if is_raw else None
    return Picture(data if isinstance(data, bytes) else data.tobytes(), name.lower(), rows)
