"""Objects that reach a worker once, through the cache folder, however many tasks need them."""

import hashlib
import os
import pickle
import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil

from ...episodes.errors import DatasetError, mismatch
from ...storage.eviction import FREE_SOME_SPACE, PARTS

Value = TypeVar("Value")

# Two callers may share a cluster. What older runs opened is let go.
_RUNS_KEPT = 2


class CannotSend(Exception):
    """An object does not pickle."""


class Parcel(Generic[Value]):
    """A task carries only this reference. Its `repr`, which executors log, shows no content.

    Attributes:
        secret: Travels with each task, and is never written to a file.
    """

    def __init__(
        self, run: str, path: Path, checksum: str, secret: Any, unpack: Callable[[Any, Any], Value]
    ) -> None:
        self._run, self._path, self._checksum = run, path, checksum
        self._secret, self._unpack = secret, unpack

    def __call__(self) -> Value:
        lock, runs = _received(os.getpid())
        with lock:
            runs[self._run] = own = runs.pop(self._run, {})
            for earlier in list(runs)[:-_RUNS_KEPT]:
                del runs[earlier]
            if self._path not in own:
                own[self._path] = self._unpack(self._loaded(), self._secret)
            return own[self._path]

    def _loaded(self) -> Any:
        host, folder = socket.gethostname(), self._path.parents[1]
        try:
            content = self._path.read_bytes()
        except OSError as error:
            found = f"that one on {host} cannot read the caller's file there ({error.strerror})"
            fix = "Point `cache_dir` at a folder that has the same path on all machines."
            expected = "workers that share this cache folder"
            raise mismatch(folder, "executor", expected, found, fix) from None
        # Loading runs code, and others may be able to write to the folder.
        if hashlib.sha256(content).hexdigest() != self._checksum:
            expected, fix = "the file that the caller wrote", "Run it again."
            raise mismatch(self._path, "executor", expected, f"another on {host}", fix)
        try:
            return pickle.loads(content)
        except Exception as error:
            raise DatasetError(
                f"executor: expected workers that can load the options, found that one on {host} "
                f"cannot ({error!r}). Install the same code there, your own modules included."
            ) from error


class Post:
    """Sends the parcels of one run, and removes their files when it is closed."""

    def __init__(self) -> None:
        self._run = f"{_sender()}{os.getpid()}-{uuid.uuid4().hex}"
        self._paths: list[Path] = []

    def send(
        self,
        value: Any,
        folder: Path,
        secret: Any = None,
        unpack: Callable[[Any, Any], Value] | None = None,
    ) -> Parcel[Value]:
        """`unpack` makes what tasks get of the value and the secret, once in each worker."""
        # It comes with Dask, and also takes lambdas and a notebook's classes.
        pickler = import_module("cloudpickle") if find_spec("cloudpickle") else pickle
        try:
            content = pickler.dumps(value)
        except Exception as error:  # An object's own way to pickle may raise anything.
            raise CannotSend(str(error)) from error
        path = folder / PARTS / f"{self._run}-{len(self._paths)}.parcel"
        self._paths.append(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_those_of_the_killed(path.parent)
            path.touch(0o600)
            path.write_bytes(content)
        except OSError as error:
            raise mismatch(
                folder, "cache", "to write to it", error.strerror, FREE_SOME_SPACE
            ) from error
        checksum = hashlib.sha256(content).hexdigest()
        return Parcel(self._run, path, checksum, secret, unpack or _as_it_is)

    def close(self) -> None:
        for path in self._paths:
            with suppress(OSError):
                path.unlink()


def _as_it_is(value: Any, _: Any) -> Any:
    return value


def _sender() -> str:
    return f"{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"


def _remove_those_of_the_killed(folder: Path) -> None:
    for path in folder.glob(f"{_sender()}*.parcel"):
        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(path.name.split("-")[1])):
                path.unlink()


# A fork inherits neither a usable lock nor connections that it may use.
@cache
def _received(process_id: int) -> tuple[Any, dict[str, dict[Path, Any]]]:
    return threading.RLock(), {}
