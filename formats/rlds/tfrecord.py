"""TFRecord shards of `Example` messages: where each value lies, so that one can be read alone."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import google_crc32c
import numpy as np

from ...episodes.errors import DatasetError, mismatch
from ...episodes.pins import Pins
from ...storage.cache import Cache
from ...storage.files import read_spans, refuse_lfs_pointer, unreadable

BYTES, FLOATS, INTEGERS = 1, 2, 3
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_LONGEST_VARINT = 10

Span = tuple[int, int]


def checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varint(data: bytes, position: int, stop: int) -> tuple[int, int]:
    value = 0
    for index in range(position, min(stop, position + _LONGEST_VARINT)):
        value |= (data[index] & 0x7F) << 7 * (index - position)
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError(f"an unfinished number at byte {position}")


def _fields(data: bytes, position: int, stop: int) -> Iterator[tuple[int, Span]]:
    """A message's fields. In an `Example`, all have a length."""
    while position < stop:
        tag, position = _varint(data, position, stop)
        size, position = _varint(data, position, stop)
        if tag & 7 != 2 or position + size > stop:
            raise ValueError(f"a field that does not fit at byte {position}")
        yield tag >> 3, (position, position := position + size)


def parse_example(data: bytes) -> dict[str, tuple[int, list[Span]]]:
    """Each name's kind and byte spans: one for each string, or one of packed numbers."""
    found = {}
    for _, features in _fields(data, 0, len(data)):
        for _, entry in _fields(data, *features):
            parts = dict(_fields(data, *entry))
            if 1 not in parts:
                raise ValueError(f"a value without a name at byte {entry[0]}")
            for kind, values in _fields(data, *parts.get(2, (0, 0))):
                name = data[slice(*parts[1])].decode()
                found[name] = kind, [span for _, span in _fields(data, *values)]
    return found


def unpack_integers(data: bytes) -> np.ndarray:
    """Packed varints as int64."""
    raw = np.frombuffer(data, np.uint8)
    sizes = np.diff(np.flatnonzero(raw < 0x80), prepend=-1)
    if sizes.sum() != len(raw) or (sizes > _LONGEST_VARINT).any():
        raise ValueError("an unfinished number")
    starts = np.cumsum(sizes) - sizes
    shifts = 7 * (np.arange(len(raw)) - np.repeat(starts, sizes))
    digits = (raw & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    return np.add.reduceat(digits, starts).view(np.int64) if len(raw) else np.empty(0, np.int64)


class Shard:
    """The index of one file, built in one pass that checks every record, and kept in the cache."""

    def __init__(self, path: Path, keys: list[str], cache: Cache, pins: Pins) -> None:
        self.path, self._columns = path, {key: column for column, key in enumerate(keys)}
        write = pins.unchanged(path)(self._write_index)
        facts = ["tfrecord records", pins.stamp(path), keys]
        with cache.file(facts, write, is_read_once=True).open("rb") as index:
            self._offsets, self._faults, count = json.loads(index.readline())
            numbers = np.frombuffer(index.read(), "<i8")
        self._values = numbers[2 * count :].reshape(len(self._offsets), len(keys), 3)
        self._spans = numbers[: 2 * count].reshape(count, 2)

    def __len__(self) -> int:
        return len(self._offsets)

    def check(self, record: int) -> None:
        if record >= len(self):
            found = f"the file's end at offset {self.path.stat().st_size}, after {len(self)}"
            raise mismatch(
                self.path,
                f"record {record}",
                "it, as dataset_info.json says",
                found,
                "Copy it again.",
            )
        if self._faults[record]:
            raise self.error(record, "a whole record", self._faults[record])

    def numbers(self, record: int, key: str) -> np.ndarray:
        kind, spans = self.spans(record, key)
        data = b"".join(read_spans(self.path, spans.tolist()))
        try:
            if kind == BYTES:
                raise ValueError("strings")
            return np.frombuffer(data, "<f4") if kind == FLOATS else unpack_integers(data)
        except ValueError as error:
            raise self.error(record, f"numbers in {key!r}", error) from error

    def count(self, record: int, key: str) -> int:
        """Of a list of numbers. Each integer ends with its only byte under 128."""
        kind, spans = self.spans(record, key)
        if kind == BYTES:
            return 0
        if kind == FLOATS:
            return int(np.diff(spans).sum()) // 4
        runs = (np.frombuffer(run, np.int8) for run in read_spans(self.path, spans.tolist()))
        return sum(int(np.count_nonzero(run >= 0)) for run in runs)

    def error(self, record: int, expected: str, found: object) -> DatasetError:
        what = f"record {record} at offset {self._offsets[record]}"
        return mismatch(
            self.path, what, expected, found, "Copy the shard again, or exclude the episode."
        )

    def spans(self, record: int, key: str) -> tuple[int, np.ndarray]:
        """A value's kind, 0 if it is absent, and its (start, stop) offsets in the file."""
        kind, first, stop = self._values[record, self._columns[key]].tolist()
        return kind, self._spans[first:stop]

    def _write_index(self, out: BinaryIO) -> None:
        offsets, faults, values, spans, count = [], [], [], [np.empty((0, 2), np.int64)], 0
        for offset, payload, fault in self._records():
            row = np.zeros((len(self._columns), 3), np.int64)
            try:
                for key, (kind, own) in parse_example(payload).items():
                    if key in self._columns:
                        row[self._columns[key]] = min(kind, 255), count, (count := count + len(own))
                        spans.append(np.array(own, np.int64).reshape(-1, 2) + offset + _HEADER.size)
            except ValueError as error:
                fault = str(error)
            offsets.append(offset)
            faults.append(fault)
            values.append(row)
        out.write(json.dumps([offsets, faults, sum(map(len, spans))]).encode() + b"\n")
        for numbers in (*spans, *values):
            out.write(numbers.astype("<i8").tobytes())

    def _records(self) -> Iterator[tuple[int, bytes, str]]:
        """Offset, payload and fault. Some writers leave checksums at zero, which means none."""
        refuse_lfs_pointer(self.path, "a TFRecord shard")
        try:
            with self.path.open("rb") as file:
                if _is_gzipped(file.peek(_HEADER.size)[: _HEADER.size]):
                    fix = "Unpack it with gunzip, under the same name."
                    raise mismatch(
                        self.path, "file", "a plain TFRecord shard", "a gzipped one", fix
                    )
                yield from _records_in(file, self.path.stat().st_size)
        except OSError as error:
            raise unreadable(self.path, "a TFRecord shard", error) from error


def _records_in(file: BinaryIO, size: int) -> Iterator[tuple[int, bytes, str]]:
    while (offset := file.tell()) < size:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        length, stored = _HEADER.unpack(header)
        fits = offset + _HEADER.size + length + _FOOTER.size <= size
        if not fits or stored not in (0, checksum(header[:8])):
            yield offset, b"", f"a damaged or cut one, of {length} bytes in a file of {size}"
            return
        payload, (footer,) = file.read(length), _FOOTER.unpack(file.read(_FOOTER.size))
        # Zeros after a header that has a checksum are a copy's unwritten end.
        is_whole = footer == stored == 0 or footer == checksum(payload)
        yield offset, payload * is_whole, "" if is_whole else "a wrong checksum"


def _is_gzipped(header: bytes) -> bool:
    return header.startswith(b"\x1f\x8b\x08") and header[8:] != _FOOTER.pack(checksum(header[:8]))
