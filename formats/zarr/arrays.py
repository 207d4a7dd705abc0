"""The arrays of a zarr store, with what the zarr library does not check."""

import itertools
import json
import math
import os
import re
import struct
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, import_extra, listing, mismatch
from ...episodes.reader import Span
from ...storage.files import refuse_lfs_pointer
from ...storage.notes import Notes
from .shards import DamagedShard, sharding_of
from .store import ENDS, METADATA_NAMES, FolderStore

_MOST_ABSENT_CHUNKS = 10**6
_BLOSC_HEADER = struct.Struct("<12xI")
_CHUNK = re.compile(r"(\w+/.+?)/(c[./])?\d+((\.\d+)*|(/\d+)*)")
_IMAGE_FILES = re.compile("imagecodecs_(jpeg2k|jpegxl|png|webp|avif)")


def arrays_of(store: FolderStore, notes: Notes) -> tuple[dict[str, "ZarrArray"], dict[str, str]]:
    """By key, the arrays, and the errors of those whose metadata is damaged."""
    arrays, faults = {}, {}
    for name in sorted(store.names):
        key, _, file_name = name.rpartition("/")
        if file_name not in METADATA_NAMES:
            continue
        try:
            metadata = store.metadata(name)
            if not (isinstance(metadata, dict) and metadata.get("node_type") == "group"):
                arrays[key] = ZarrArray(store, key, metadata, notes)
        except DatasetError as error:
            # An I/O error may pass, so nothing is built on it.
            if key == ENDS or isinstance(error.__cause__, OSError):
                raise
            faults[key] = str(error)
    return arrays, {key: why for key, why in faults.items() if key not in arrays}


def has_image_chunks(store: FolderStore, key: str) -> bool:
    """Without metadata, only the names of its chunks tell how many axes an array has."""
    frames = re.compile(rf"{re.escape(key)}/(c[./])?\d+([./]\d+){{3}}")
    return any(map(frames.fullmatch, store.names))


def lost_arrays(store: FolderStore, keys: Iterable[str]) -> list[str]:
    """Beside the arrays `keys`: folders of chunks without metadata, and links that lead nowhere."""
    known = tuple(f"{key}/" for key in keys)
    others = [name for name in store.names if not name.startswith(known)]
    lost = {match[1] for name in others if (match := _CHUNK.fullmatch(name))}
    stamps = (store.pins.stamp(*store.files([name])) for name in others)
    return sorted(lost | {name for name, stamp in zip(others, stamps, strict=True) if not stamp})


class ZarrArray:
    """One array, described by its metadata and opened only when it is read."""

    def __init__(
        self, store: FolderStore, key: str, metadata: dict[str, Any], notes: Notes
    ) -> None:
        self.store, self.key, self.where = store, key, store.root / key
        self._metadata, self._notes = metadata, notes
        self._holes: dict[int, list[list[int]]] = {}
        self._damaged: dict[int, tuple[str, str]] = {}
        self._opened: dict[int, Any] = {}
        self._last_block: tuple[int, np.ndarray] | None = None
        try:
            self.shape = tuple(map(int, metadata["shape"]))
            if metadata["zarr_format"] == 2:
                chunks, dtype = metadata["chunks"], metadata["dtype"]
                self._prefix, self._separator = "", metadata.get("dimension_separator") or "."
            else:
                chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
                dtype, encoding = metadata["data_type"], metadata["chunk_key_encoding"]
                is_default = encoding["name"] == "default"
                separator = encoding.get("configuration", {}).get("separator")
                self._separator = separator or ("/" if is_default else ".")
                self._prefix = f"c{self._separator}" if is_default else ""
            self.chunks = tuple(max(1, int(size)) for size in chunks)
            if len(self.chunks) != len(self.shape):
                raise ValueError(f"chunks of {self.chunks} for the shape {self.shape}")
            codecs = metadata.get("codecs") or []
            self._sharding = sharding_of(codecs, self.chunks, range(len(self.chunks)))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            fix = "Copy the store again."
            raise mismatch(self.where, "metadata", "a zarr array's", repr(error), fix) from error
        self.dtype, self._counts = _numeric_dtype(dtype), self._count_chunks()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last_block": None, "_opened": {}}

    @cached
    def absent_chunks(self) -> dict[int, str]:
        """For each block of rows that lacks a chunk file, that file's name."""
        absent = {}
        for block in range(self._counts[0]):
            for name in self._chunks_of(block):
                if f"{self.key}/{name}" not in self.store.names:
                    absent.setdefault(block, name)
        return absent

    def absent_in(self, start: int, stop: int) -> tuple[str, str] | None:
        """What was expected and found, if some of these rows are not stored."""
        if not (self.absent_chunks or self._sharding):
            return None
        if self._sharding and (unknown := self._sharding.unknown_codecs):
            expected = "a codec that lets absent chunks be found, such as zstd"
            fix = "Save it without that, or set missing_chunks='fill' to read it unchecked."
            raise mismatch(self.where, "around its shards", expected, listing(unknown), fix)
        for block in range(start // self.chunks[0], -(-stop // self.chunks[0])):
            if block in self.absent_chunks:
                return f"the chunk {self.absent_chunks[block]!r}", "no such file"
            for first, end in self._holes_in(block):
                if first < stop and start < end:
                    return f"a chunk for row {max(first, start)}", "none in its shard"
        return None

    def damage_in(self, start: int, stop: int) -> tuple[str, str] | None:
        """The same for a file that is there, but plainly not whole."""
        if not (self._empty_chunks or self._sharding):
            return None
        for block in range(start // self.chunks[0], -(-stop // self.chunks[0])):
            if block in self._empty_chunks:
                return f"the chunk {self._empty_chunks[block]!r}", "an empty file"
            self._holes_in(block)
            if block in self._damaged:
                return self._damaged[block]
        return None

    def check_codecs(self) -> None:
        if self._frame_codec:
            import_extra("imagecodecs", "imagecodecs")
        else:
            _ = self._array

    def block(self, index: int) -> np.ndarray:
        """The rows of one chunk. The last block is kept, so reading in order decodes each once."""
        last = self._last_block
        if last is None or last[0] != index:
            rows = slice(index * self.chunks[0], (index + 1) * self.chunks[0])
            last = self._last_block = index, self.decode(rows)
        return last[1]

    def decode(self, rows: slice) -> np.ndarray:
        first, stop, _ = rows.indices(self.shape[0])
        names = self._files_of(first, stop)
        metadata = (f"{self.key}/{name}" for name in METADATA_NAMES)
        # zarr would give zeros for a chunk that has gone, and decode by metadata that has changed.
        present = filter(self.store.names.__contains__, [*names, *metadata])
        with self.store.pins.unchanged(*self.store.files(present)):
            try:
                for name in filter(self.store.names.__contains__, names if self._is_blosc else ()):
                    self._check_blosc_length(name)
                frame = self._decode_frame(first)
                return np.asarray(self._array[rows]) if frame is None else frame
            except DatasetError:
                raise
            except Exception as error:  # Each codec has errors of its own.
                for name in names[:1]:
                    refuse_lfs_pointer(self.store.root / name, "a chunk")
                what, fix = f"rows from {first}", "Copy the store again."
                raise mismatch(self.where, what, "chunks that decode", repr(error), fix) from error

    def spans(self, first: int, stop: int) -> list[Span]:
        names = self._files_of(first, stop)
        return [self.store.span(name) for name in names if name in self.store.names]

    def _files_of(self, first: int, stop: int) -> list[str]:
        blocks = range(first // self.chunks[0], -(-stop // self.chunks[0]))
        return [f"{self.key}/{name}" for block in blocks for name in self._chunks_of(block)]

    def _chunks_of(self, block: int) -> Iterator[str]:
        """The names of the files that hold a block of rows."""
        others = itertools.product(*map(range, self._counts[1:]))
        return (self._prefix + self._separator.join(map(str, (block, *rest))) for rest in others)

    def _count_chunks(self) -> list[int]:
        counts = [math.ceil(n / chunk) for n, chunk in zip(self.shape, self.chunks, strict=True)]
        if math.prod(counts) > len(self.store.names) + _MOST_ABSENT_CHUNKS:
            found = f"{math.prod(counts):,} declared, in a store of {len(self.store.names):,} files"
            fix = "Correct its shape."
            raise mismatch(self.where, "chunks", "about as many as files", found, fix)
        return counts

    @cached
    def _empty_chunks(self) -> dict[int, str]:
        """For each block of rows, a chunk that was created but never written."""
        own = (
            name.removeprefix(f"{self.key}/")
            for name in self.store.empty_names
            if name.startswith(f"{self.key}/")
        )
        firsts = (
            (name.removeprefix(self._prefix).partition(self._separator)[0], name) for name in own
        )
        return {int(block): name for block, name in firsts if block.isdecimal()}

    def _holes_in(self, block: int) -> list[list[int]]:
        """The first row and the row after the last of each absent chunk in a block's shards."""
        if self._sharding and block not in self._holes and not self._sharding.unknown_codecs:
            places, holes = itertools.product(*map(range, self._counts[1:])), []
            for place, name in zip(places, self._chunks_of(block), strict=True):
                if f"{self.key}/{name}" not in self.store.names:
                    continue
                corner = [n * side for n, side in zip((block, *place), self.chunks, strict=True)]
                find = partial(
                    self._sharding.holes, self.store, f"{self.key}/{name}", corner, self.shape
                )
                (file,) = self.store.files([f"{self.key}/{name}"])
                topic = ["holes of a whole shard", self.key, name, self._metadata]
                try:
                    holes += self._notes.about(file, topic, find)
                except DamagedShard as found:
                    self._damaged[block] = f"the whole shard {name!r}", str(found)
            self._holes[block] = holes
        return self._holes.get(block, [])

    @cached
    def _is_blosc(self) -> bool:
        """Whether that is the last codec that a chunk's file has passed."""
        last = self._metadata.get("compressor") or (self._metadata.get("codecs") or [{}])[-1]
        name = last.get("id", last.get("name", "")) if isinstance(last, dict) else last
        return str(name).endswith("blosc")

    def _check_blosc_length(self, name: str) -> None:
        """Blosc trusts its header, and would read on past the end of the file's bytes."""
        with self.store.stream(name) as file:
            header = file.read(_BLOSC_HEADER.size)
        (declared,) = _BLOSC_HEADER.unpack(header)
        if (size := self.store.size(name)) < declared:
            raise ValueError(f"{name} has {size:,} bytes, where its header says {declared:,}")

    @cached
    def _frame_codec(self) -> str | None:
        """For chunks that are image files. Writers store options that other versions of a codec reject."""
        codec = _IMAGE_FILES.fullmatch((self._metadata.get("compressor") or {}).get("id", ""))
        is_a_frame = self.chunks == (1, *self.shape[1:]) and not self._metadata.get("filters")
        return codec[1] if codec and is_a_frame else None

    def _decode_frame(self, row: int) -> np.ndarray | None:
        if self._frame_codec is None or row in self.absent_chunks:
            return None
        decode = getattr(import_extra("imagecodecs", "imagecodecs"), f"{self._frame_codec}_decode")
        (name,) = self._chunks_of(row)
        return decode(self.store.read(f"{self.key}/{name}")).reshape(self.chunks)

    @property
    def _array(self) -> Any:
        if os.getpid() in self._opened:
            return self._opened[os.getpid()]
        declared = json.dumps(self._metadata)
        if 'pickle"' in declared:
            fix = "Decoding it could run code: save the array again with another codec."
            raise mismatch(self.where, "codec", "one that only decodes", "'pickle'", fix)
        if '"imagecodecs_' in declared:
            module = "numcodecs" if self._metadata["zarr_format"] == 2 else "zarr"
            import_extra(f"imagecodecs.{module}", "imagecodecs").register_codecs(verbose=False)
        try:
            return self._opened.setdefault(os.getpid(), self.store.open(self.key))
        except DatasetError:
            raise
        except Exception as error:  # Each version of zarr has errors of its own.
            fix = "Install the package that provides its codec, or a newer zarr."
            raise mismatch(
                self.where, "metadata", "an array that zarr opens", repr(error), fix
            ) from error


def _numeric_dtype(name: object) -> np.dtype | None:
    try:
        dtype = np.dtype(name) if isinstance(name, str) else None
    except TypeError:
        return None
    return dtype if dtype is not None and dtype.kind in "fiub" else None
