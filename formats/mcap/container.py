"""An MCAP file's records, with where each message lies, so that one can be read alone."""

import io
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...episodes.errors import DatasetError, import_extra
from ...storage.files import read_spans, unreadable

MAGIC = b"\x89MCAP0\r\n"
MOST_RECORD_BYTES = 2**30
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _STATISTICS, _METADATA = 2, 3, 4, 5, 6, 11, 12
_FOOTER_BYTES = 29
_RECORD, _MESSAGE_HEAD = struct.Struct("<BQ"), struct.Struct("<H4xq8x")
_CHUNK_HEAD = struct.Struct("<16xQII")


class Schema(NamedTuple):
    """All that it takes to decode a topic's messages."""

    name: str
    language: str
    text: bytes
    encoding: str


Place = tuple[int, int, int, int]
"""A compressed chunk's start and stop in the file, and a message's start and stop in its content.

Without compression the first two are 0, and the others count from the file's start.
"""
Message = tuple[str, Schema, int, Place, bytes]
"""Its topic, schema, log time, place and content."""


class Container:
    """One pass through a file.

    Attributes:
        is_cut: Whether it lacks its end, as when a recorder is killed.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.is_cut = path, False
        self._records_by_name: dict[str, dict[str, str]] = {}
        self._schemas: dict[int, tuple[str, str, bytes]] = {0: ("", "", b"")}
        self._channels: dict[int, tuple[str, Schema]] = {}
        self._records = import_extra("mcap.records", "mcap")

    @property
    def metadata(self) -> dict[str, str]:
        """The entries of its metadata records. A key on which they differ gets each one's name."""
        records = self._records_by_name
        counts = Counter(
            key for key, _ in {pair for own in records.values() for pair in own.items()}
        )
        return {
            key if counts[key] == 1 else f"{name}.{key}": text
            for name, own in records.items()
            for key, text in own.items()
        }

    def messages(self) -> Iterator[Message]:
        """Those of a cut file end with its last whole chunk."""
        try:
            with self._path.open("rb") as file:
                yield from self._walk(file, self._path.stat().st_size)
        except (OSError, ValueError) as error:
            raise unreadable(self._path, "an MCAP file", error) from error

    def _walk(self, file: BinaryIO, size: int) -> Iterator[Message]:
        if not MAGIC.startswith(start := file.read(len(MAGIC))):
            raise ValueError(f"it starts with {start!r}")
        file.seek(max(0, size - _FOOTER_BYTES - len(MAGIC)))
        tail = file.read()
        self.is_cut = not (tail.endswith(MAGIC) and tail[0] == _FOOTER)
        faults = ValueError, struct.error, import_extra("mcap.exceptions", "mcap").McapError
        position, count = len(MAGIC), 0
        while True:
            try:
                file.seek(position)
                code, length = _RECORD.unpack(file.read(_RECORD.size))
                first = position + _RECORD.size
                if not code or first + length > size:
                    raise ValueError("it does not fit into the file")
                if code == _FOOTER and (self.is_cut or first + length + len(MAGIC) == size):
                    return
                if (
                    code == _STATISTICS
                    and (stated := int.from_bytes(file.read(8), "little")) != count
                ):
                    raise ValueError(f"it counts {stated} messages, of which {count} are there")
                found = []
                if code in (_SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _METADATA):
                    found = self._take(code, file.read(_within_limit(length)), first)
            except DatasetError:  # A store's fault is no sign of a cut.
                raise
            except faults as error:
                if self.is_cut:
                    return
                raise ValueError(f"the record at offset {position}: {error}") from error
            yield from found
            position, count = first + length, count + len(found)

    def _take(self, code: int, body: bytes, first: int) -> list[Message]:
        if code != _CHUNK:
            return list(self._in_records([(code, 0, len(body))], body, (0, 0), first))
        content, offset = _content_of(body)
        chunk, first = (
            ((first, first + len(body)), 0) if offset is None else ((0, 0), first + offset)
        )
        return list(self._in_records(_records_of(content), content, chunk, first))

    def _in_records(
        self, records: Iterable[tuple[int, int, int]], content: bytes, chunk: Any, first: int
    ) -> Iterator[Message]:
        for code, start, stop in records:
            if code == _MESSAGE:
                number, time = _MESSAGE_HEAD.unpack_from(content, start)
                if number not in self._channels or (start := start + _MESSAGE_HEAD.size) > stop:
                    raise ValueError(f"a message that fits no channel, of number {number}")
                place = *chunk, first + start, first + stop
                yield *self._channels[number], time, place, content[start:stop]
            elif code in (_SCHEMA, _CHANNEL, _METADATA):
                self._declare(code, content[start:stop])

    def _declare(self, code: int, body: bytes) -> None:
        stream = self._records.ReadDataStream(io.BytesIO(body))
        if code == _SCHEMA:
            schema = self._records.Schema.read(stream)
            self._schemas[schema.id] = schema.name, schema.encoding, schema.data
        elif code == _CHANNEL:
            channel = self._records.Channel.read(stream)
            if (declared := self._schemas.get(channel.schema_id)) is None:
                raise ValueError(f"{channel.topic!r} has a schema that is not there")
            self._channels[channel.id] = channel.topic, Schema(*declared, channel.message_encoding)
        elif (record := self._records.Metadata.read(stream)).name != "rosbag2":
            self._records_by_name.setdefault(record.name, {}).update(record.metadata)


def read_places(path: Path, places: Iterable[Sequence[int]]) -> Iterator[bytes]:
    """The messages there. Neighbours that share a chunk unpack it once."""
    for chunk, own in groupby(places, lambda place: place[:2]):
        spans = [place[2:] for place in own]
        if not chunk[1]:
            yield from read_spans(path, spans)
            continue
        (body,) = read_spans(path, [chunk])
        try:
            content, _ = _content_of(body)
        except (ValueError, struct.error) as error:
            raise unreadable(path, "the file that was indexed", error) from error
        yield from (content[start:stop] for start, stop in spans)


def _records_of(content: bytes) -> Iterator[tuple[int, int, int]]:
    stop = 0
    while stop < len(content):
        code, length = _RECORD.unpack_from(content, stop)
        start = stop + _RECORD.size
        if (stop := start + length) > len(content):
            raise ValueError("a record runs past the end of its chunk")
        yield code, start, stop


def _content_of(chunk: bytes) -> tuple[bytes, int | None]:
    """A chunk's records and, unless they are compressed, their offset in it."""
    size, checksum, letters = _CHUNK_HEAD.unpack_from(chunk)
    compression = chunk[_CHUNK_HEAD.size : _CHUNK_HEAD.size + min(letters, 32)]
    (length,) = struct.unpack_from("<Q", chunk, _CHUNK_HEAD.size + letters)
    offset = _CHUNK_HEAD.size + letters + 8
    content = _unpacked(chunk[offset : offset + length], compression, _within_limit(size))
    if len(content) != size or (checksum and checksum != zlib.crc32(content)):
        raise ValueError("a chunk with a wrong size or checksum")
    return content, None if compression else offset


def _unpacked(packed: bytes, compression: bytes, size: int) -> bytes:
    """A byte more than `size` is asked for, so that the codec reaches its own checksum."""
    zstd, lz4 = import_extra("zstandard", "mcap"), import_extra("lz4.frame", "mcap")
    try:
        if compression == b"zstd":
            return zstd.ZstdDecompressor().stream_reader(packed).read(size + 1)
        if compression == b"lz4":
            return lz4.LZ4FrameDecompressor().decompress(packed, size + 1)
    except (zstd.ZstdError, RuntimeError) as error:
        raise ValueError(f"a chunk that does not unpack: {error}") from error
    if compression:
        raise ValueError(f"a chunk compressed with {compression!r}, and not with zstd or lz4")
    return packed


def _within_limit(size: int) -> int:
    if size > MOST_RECORD_BYTES:
        raise ValueError(f"{size:,} bytes is over the limit of {MOST_RECORD_BYTES:,} for a record")
    return size
