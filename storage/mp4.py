"""When an MP4 file's frames are shown and where they lie, from its tables alone.

FFmpeg reads these tables too, but PyAV gives out the times only with the packets.
"""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide")
_CONTAINERS = (b"mdia", b"minf", b"stbl", b"edts")
_USUAL_CODECS = (b"av01", b"avc1", b"hev1", b"hvc1", b"mp4v", b"vp09")
_DESCRIPTION_BYTES = 94
_MOST_TABLE_BYTES, _MOST_FRAMES = 2**28, 10**8


class Tables(NamedTuple):
    """A video track, with its frames in the order stored.

    Attributes:
        times: Each frame's timestamp, in ticks of `tick` seconds.
        key_times: Those of the keyframes.
        starts: Each frame's first byte in the file, and `lengths` its number of bytes.
        setup: Equal for files that one decoder can serve. Empty for an unusual codec.
    """

    times: np.ndarray
    key_times: np.ndarray
    size: tuple[int, int]
    tick: float
    starts: np.ndarray
    lengths: np.ndarray
    setup: bytes


def read_tables(path: Path) -> Tables | None:
    """None for another container, and for fragments and cuts, which FFmpeg has to interpret.

    Raises EOFError if the file ends before its boxes do.
    """
    with path.open("rb", buffering=0) as file:
        if file.read(8)[4:] not in _FIRST_BOXES:
            return None
        size, movie = file.seek(0, io.SEEK_END), None
        for kind, start, stop in _boxes(file, size):
            if stop > size and kind in (b"mdat", b"moov"):
                raise EOFError(f"it is cut short, at {size:,} of {stop:,} bytes")
            movie = (start, stop) if kind == b"moov" else movie
        if movie is None:
            raise EOFError(f"its {size:,} bytes hold no index, as when a recorder is killed")
        if movie[1] - movie[0] > _MOST_TABLE_BYTES:
            return None
        file.seek(movie[0])
        content = file.read(movie[1] - movie[0])
    try:
        return _first_video(content)
    except (KeyError, ValueError, IndexError, ZeroDivisionError, struct.error, RecursionError):
        return None


def _boxes(file: BinaryIO, size: int) -> Iterator[tuple[bytes, int, int]]:
    position = 0
    while position + 8 <= size:
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16))
        start = position + (16 if length == 1 else 8)
        position = max(start, position + {0: size - position, 1: long_length}.get(length, length))
        yield kind, start, position


def _children(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    for kind, start, stop in _boxes(io.BytesIO(content), len(content)):
        if kind in _CONTAINERS:
            yield from _children(content[start:stop])
        else:
            yield kind, content[start:stop]


def _first_video(content: bytes) -> Tables | None:
    boxes = list(_children(content))
    movie = dict(boxes)
    for track in (list(_children(box)) for kind, box in boxes if kind == b"trak"):
        if any(kind == b"hdlr" and box[8:12] == b"vide" for kind, box in track):
            return None if b"mvex" in movie else _tables(dict(track), _timescale(movie[b"mvhd"]))
    return None


def _tables(track: dict[bytes, bytes], movie_scale: int) -> Tables | None:
    scale, durations = _timescale(track[b"mdhd"]), _expanded(track[b"stts"])
    times = np.cumsum(durations) - durations
    times += _expanded(track[b"ctts"]) if b"ctts" in track else 0
    (descriptions, width, height) = struct.unpack_from(">4xI32xHH", track[b"stsd"])
    length, frames = struct.unpack_from(">4xII", track[b"stsz"])
    if descriptions != 1 or frames != len(times) or durations[:-1].min(initial=1) < 1:
        return None
    if (shift := _shift(track.get(b"elst"), times, scale / movie_scale)) is None:
        return None
    keys = _entries(track[b"stss"], ">u4") - 1 if b"stss" in track else slice(None)
    lengths = np.full(frames, length) if length else _entries(track[b"stsz"][4:], ">u4").astype(int)
    places = _starts(track, lengths), lengths, _setup(track[b"stsd"])
    return Tables(times + shift, times[keys] + shift, (height, width), 1 / scale, *places)


def _starts(track: dict[bytes, bytes], lengths: np.ndarray) -> np.ndarray:
    """Frames lie end to end in chunks, and runs of chunks hold equally many."""
    chunks = (
        _entries(track[b"co64"], ">i8") if b"co64" in track else _entries(track[b"stco"], ">u4")
    )
    runs = _entries(track[b"stsc"], ">u4,>u4,>u4")
    firsts = runs["f0"].astype(np.int64).clip(1, len(chunks) + 1)
    counts = runs["f1"].astype(np.int64).repeat(np.diff(firsts, append=len(chunks) + 1))
    if counts.sum() != len(lengths):
        raise ValueError("chunks of other frames")
    before = np.cumsum(lengths) - lengths
    return before + (chunks - before[np.cumsum(counts) - counts]).repeat(counts)


def _setup(description: bytes) -> bytes:
    """All that a decoder is told, without the bit rates, which differ from file to file."""
    if (codec := description[12:16]) not in _USUAL_CODECS:
        return b""
    told = [codec, description[40:44]]
    for kind, box in _children(description[_DESCRIPTION_BYTES:]):
        if kind != b"btrt":
            told += [kind, box[max(0, box.find(b"\0\0\1\xb0")) :] if kind == b"esds" else box]
    return b"".join(told)


def _shift(edit_list: bytes | None, times: np.ndarray, ticks: float) -> int | None:
    """What a list that only moves the start adds to each time."""
    if edit_list is None:
        return 0 if times.min() >= 0 else None
    number = ">i8" if edit_list[0] else ">i4"
    *pauses, (duration, first, rate) = _entries(edit_list, f"{number},{number},>i4").tolist()
    shows_all = first == times.min() and times.max() < first + round(duration * ticks)
    if not shows_all or rate != 1 << 16 or [pause[1] for pause in pauses] not in ([], [-1]):
        return None
    return int(sum(pause[0] for pause in pauses) * ticks + 0.5) - first


def _timescale(header: bytes) -> int:
    return struct.unpack_from(">I", header, 20 if header[0] else 12)[0]


def _entries(table: bytes, dtype: str) -> np.ndarray:
    return np.frombuffer(table, dtype, struct.unpack_from(">I", table, 4)[0], 8)


def _expanded(table: bytes) -> np.ndarray:
    runs = _entries(table, ">u4,>i4")
    if runs["f0"].sum(dtype=np.int64) > _MOST_FRAMES:
        raise ValueError("too many frames")
    return runs["f1"].astype(np.int64).repeat(runs["f0"])
