"""Unpickling that admits arrays and plain data, and so cannot run a file's code."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..episodes.errors import DatasetError, mismatch
from .files import unreadable


def _latin1(text: str, encoding: str) -> bytes:
    """How protocols before 3 spell bytes. The real function would import any named codec."""
    return text.encode("latin1")


def _reducer(value: Any, protocol: int) -> Any:
    """The function that NumPy pickles a value with, whose module depends on its version."""
    return value.__reduce_ex__(protocol)[0]


def _no_raw_arrays(*arguments: object) -> None:
    """Stands in for `ndarray`, whose constructor would turn a file's bytes into pointers."""
    raise pickle.UnpicklingError("an array that is built over raw memory")


_ADMITTED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _no_raw_arrays,
    ("numpy", "dtype"): np.dtype,
    ("_codecs", "encode"): _latin1,
    ("collections", "OrderedDict"): OrderedDict,
    ("__builtin__", "bytes"): lambda: b"",
    **{
        (f"numpy.{core}.{module}", name): function
        for core in ("core", "_core")
        for module, name, function in (
            ("multiarray", "_reconstruct", lambda *_: np.empty(0, np.int8)),
            ("multiarray", "scalar", _reducer(np.float32(0), 2)),
            ("numeric", "_frombuffer", _reducer(np.zeros(1), 5)),
        )
    },
}


class _PlainUnpickler(pickle.Unpickler):
    path: Path

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ADMITTED:
            fix = "Loading it could run code: save it again with NumPy arrays, lists and dicts."
            expected = "only arrays and plain data"
            raise mismatch(self.path, "pickle", expected, f"{module}.{name}", fix)
        return _ADMITTED[module, name]


def load_plain_pickle(path: Path, stream: IO[bytes] | None = None) -> Any:
    """Load NumPy arrays, numbers, strings, lists and dicts from a file, or a `stream` inside it."""
    try:
        with stream or path.open("rb") as file:
            unpickler = _PlainUnpickler(file, encoding="latin1")
            unpickler.path = path
            return unpickler.load()
    except DatasetError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise unreadable(path, "a pickle", error) from error


class _Inert(dict[Any, Any]):
    """Stands in for any class or function that a pickle names, and does nothing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()

    def _ignore(self, *arguments: Any) -> "_Inert":
        return self

    __setstate__ = __call__ = append = extend = add = _ignore
    __hash__ = object.__hash__  # pyright: ignore[reportAssignmentType]


class _SkimmingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, pid: Any) -> None:
        return None


def skim_pickle(stream: IO[bytes]) -> Any:
    """The numbers, strings, lists and dicts of any pickle. Each other object is left empty."""
    return _SkimmingUnpickler(stream).load()
