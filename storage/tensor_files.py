"""Single arrays in .pth, .npy and .pkl files: mapped where possible, and never run as code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..episodes.errors import DatasetError, mismatch
from .files import unreadable
from .notes import Notes
from .npz import open_zip, parsing_header
from .pickles import load_plain_pickle
from .remote import is_remote, local_copy
from .tensors import as_numpy

# A mapped tensor holds no descriptor, but the kernel limits a process's mappings.
_MOST_MAPPED = 8192
_SMALL_BYTES = 2**16


class TensorFiles:
    """Loads arrays, and keeps those that cost no memory, and the last one that does."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._headers: dict[Path, list[Any]] = {}
        self._mapped: dict[Path, np.ndarray] = {}
        self._mappable: dict[Path, bool] = {}
        self._last: dict[str, tuple[Path, np.ndarray]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorFiles, (self._notes,)

    def load(self, path: Path) -> np.ndarray:
        if (array := self._mapped.get(path)) is not None:
            return array
        # Files of one name, or numbered ones of one folder, take turns in one slot.
        slot = path.name.rstrip(f"0123456789{path.suffix}")
        if (last := self._last.get(slot)) and last[0] == path:
            return last[1]
        with self._notes.pins.unchanged(path), local_copy(path) as file:
            array, is_mapped = _load(file, path)
        self._mappable[path] = is_mapped
        # A mapping would keep an evicted copy's space.
        if not is_mapped or is_remote(path):
            self._last[slot] = path, array
            return array
        for oldest in list(self._mapped)[:1] if len(self._mapped) >= _MOST_MAPPED else ():
            self._mapped.pop(oldest, None)
        return self._mapped.setdefault(path, array)

    def outline(self, path: Path) -> np.ndarray:
        """Zeros of a file's shape and dtype, which take no memory and seldom need the file."""
        shape, dtype, _ = self._header(path)
        return np.broadcast_to(np.zeros((), dtype), shape)

    def is_mapped(self, path: Path) -> bool:
        """Whether steps of a file can be read without loading all of it."""
        return self._header(path)[2]

    def _header(self, path: Path) -> list[Any]:
        def find() -> list[Any]:
            array = self.load(path)
            return [array.shape, array.dtype.name, self._mappable[path]]

        if path not in self._headers:
            self._headers[path] = self._notes.about(path, "tensor", find)
        return self._headers[path]


def _load(file: Path, path: Path) -> tuple[np.ndarray, bool]:
    """From `file`, which is `path` or a copy of it."""
    suffix, is_mapped = path.suffix.lower(), False
    try:
        if suffix == ".npy":
            content = _load_npy(file)
        elif suffix == ".pkl":
            content = load_plain_pickle(path)
        else:
            content, is_mapped = _load_torch(file, path)
        array = as_numpy(content) if isinstance(content, torch.Tensor) else np.asarray(content)
    except DatasetError:
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        raise unreadable(path, "one array or tensor", error) from error
    if array.dtype.kind not in "fiub":
        raise mismatch(
            path, "content", "an array of numbers", type(content).__name__, "Save it as one."
        )
    return array, is_mapped


def _load_npy(file: Path) -> Any:
    is_large = file.stat().st_size > _SMALL_BYTES
    source = file if is_large else io.BytesIO(file.read_bytes())  # Others need not wait for a disk.
    with parsing_header():
        return np.load(source, mmap_mode="r" if is_large else None, allow_pickle=False)


def _load_torch(file: Path, path: Path) -> tuple[Any, bool]:
    is_zip = zipfile.is_zipfile(file)
    try:
        content = torch.load(file, "cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError:
        if not is_zip:
            raise ValueError("it is damaged, or holds more than tensors") from None
        # A NumPy array lies inside the pickle, which torch admits only if it may run code.
        with open_zip(path, "a torch file") as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            return load_plain_pickle(path, archive.open(name)), False
    return content, is_zip and isinstance(content, torch.Tensor)
