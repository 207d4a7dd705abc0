"""The arrays of a zarr store, with what the zarr library does not check."""

import itertools
import json
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..episodes.errors import DatasetError, import_extra, mismatch
from ..storage.files import find_files, read_json, stamps

_METADATA_NAMES = (".zarray", "zarr.json")


class ZarrStore:
    """The files under `data/` and `meta/` of a directory store."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def has(self, name: str) -> bool:
        return (self.root / name).is_file()

    @cached_property
    def names(self) -> set[str]:
        """Every file's path in the store."""
        folders = [folder for name in ("data", "meta") if (folder := self.root / name).is_dir()]
        chunks = [path for folder in folders for path in find_files(folder, ("",))]
        hidden = [path for folder in folders for path in folder.rglob(".zarray")]
        return {path.relative_to(self.root).as_posix() for path in chunks + hidden}

    def metadata(self, name: str) -> Any:
        return read_json(self.root / name)

    def arrays(self) -> Iterator["ZarrArray"]:
        for name in sorted(self.names):
            key, _, file_name = name.rpartition("/")
            if file_name in _METADATA_NAMES and "shape" in (metadata := self.metadata(name)):
                yield ZarrArray(self, key, metadata)

    def fingerprint(self) -> object:
        return stamps(self.root / name for name in sorted(self.names))

    def open(self, key: str) -> Any:
        return import_extra("zarr", "zarr").open_array(str(self.root), path=key, mode="r")


class ZarrArray:
    """One array, described by its metadata and opened only when it is read."""

    def __init__(self, store: ZarrStore, key: str, metadata: dict[str, Any]) -> None:
        self.store, self.key, self.where = store, key, store.root / key
        self._metadata = metadata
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
        except (KeyError, TypeError, ValueError) as error:
            fix = "Copy the store again."
            raise mismatch(self.where, "metadata", "a zarr array's", repr(error), fix) from error
        self.dtype = _numeric_dtype(dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k != "_array"} | {"_last_block": None}

    @cached_property
    def absent_chunks(self) -> dict[int, str]:
        """For each block of rows that lacks a chunk file, that file's name."""
        counts = [math.ceil(n / chunk) for n, chunk in zip(self.shape, self.chunks, strict=True)]
        absent = {}
        for index in itertools.product(*map(range, counts)):
            name = self._prefix + self._separator.join(map(str, index))
            if f"{self.key}/{name}" not in self.store.names:
                absent.setdefault(index[0], name)
        return absent

    def block(self, index: int) -> np.ndarray:
        """The rows of one chunk. The last block is kept, so reading in order decodes each once."""
        last = self._last_block
        if last is None or last[0] != index:
            rows = slice(index * self.chunks[0], (index + 1) * self.chunks[0])
            last = self._last_block = index, self.decode(rows)
        return last[1]

    def decode(self, rows: slice) -> np.ndarray:
        try:
            return np.asarray(self._array[rows])
        except DatasetError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            what, fix = f"rows from {rows.start or 0}", "Copy the store again."
            raise mismatch(self.where, what, "chunks that decode", repr(error), fix) from error

    @cached_property
    def _array(self) -> Any:
        if 'pickle"' in json.dumps(self._metadata):
            fix = "Decoding it could run code: save the array again with another codec."
            raise mismatch(self.where, "codec", "one that only decodes", "'pickle'", fix)
        return self.store.open(self.key)


def _numeric_dtype(name: object) -> np.dtype | None:
    try:
        dtype = np.dtype(name) if isinstance(name, str) else None
    except TypeError:
        return None
    return dtype if dtype is not None and dtype.kind in "fiub" else None
