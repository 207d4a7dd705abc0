"""Marks on what a living process is using in a cache, which eviction leaves alone."""

import os
import shutil
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

LEASES = "leases"

_tenants: weakref.WeakValueDictionary[Path, "Tenant"] = weakref.WeakValueDictionary()
_inherited: list[object] = []


class Tenant:
    """One process's folder in a cache, with an empty file for each name that it holds.

    A lock shows that the process lives, so a killed one's marks and half-written files do not count.
    """

    def __init__(self, cache: Path) -> None:
        self.folder = cache / LEASES / uuid.uuid4().hex
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self._alive = FileLock(f"{self.folder}.lock", thread_local=False)
        self._alive.acquire()
        self.folder.mkdir()
        self._counts: Counter[str] = Counter()
        # A lease may be collected, and so released, in the middle of `hold`.
        self._changing, self._process = threading.RLock(), os.getpid()
        weakref.finalize(self, _leave, self.folder, self._alive, self._process)

    @classmethod
    def of(cls, cache: Path) -> "Tenant":
        return _tenants.get(cache) or _tenants.setdefault(cache, cls(cache))

    def hold(self, name: str) -> None:
        with self._changing:
            self._counts[name] += 1
            if self._counts[name] == 1:
                (self.folder / name).touch()

    def release(self, names: Iterable[str]) -> None:
        if os.getpid() != self._process:
            return
        with self._changing:
            for name in names:
                self._counts[name] -= 1
                if not self._counts[name]:
                    del self._counts[name]
                    with suppress(OSError):
                        (self.folder / name).unlink()


class Lease:
    """Holds some names until it is released or collected. In a read-only cache it does nothing."""

    def __init__(self, cache: Path, names: Iterable[str]) -> None:
        held: list[str] = []
        self.release = weakref.finalize(self, list)
        with suppress(OSError):
            tenant = Tenant.of(cache)
            self.release = weakref.finalize(self, tenant.release, held)
            for name in names:
                held.append(name)
                tenant.hold(name)


def names_in_use(cache: Path) -> set[str]:
    """What killed processes have left is removed on the way."""
    names = set()
    for folder in (path for path in (cache / LEASES).glob("*") if not path.suffix):
        lock = FileLock(f"{folder}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            with suppress(FileNotFoundError):
                names.update(path.name for path in folder.iterdir())
        else:
            _leave(folder, lock, os.getpid())
    return names


def is_leased(cache: Path, name: str) -> bool:
    return any((cache / LEASES).glob(f"*/{name}"))


def _leave(folder: Path, lock: FileLock, process: int) -> None:
    if os.getpid() == process:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _after_fork() -> None:
    """Dropping an inherited lock would release the parent's."""
    _inherited.extend(_tenants.values())
    _tenants.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
