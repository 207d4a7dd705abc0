"""A dataset's files as a run first saw them, so that it never mixes two versions of one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISDIR, S_ISLNK
from typing import NamedTuple

import psutil

from .errors import mismatch
from .outages import outages_raised

Stamp = tuple[str, int, int, int, int]
"""A file's resolved path, size, inode, and modification and change times."""


class _Seen(NamedTuple):
    stamp: Stamp
    rights: int
    """A hash of what moves the change time without touching the content."""


class SelfPinned:
    """A path that gives one version of its file or fails, as that of an object in a store does."""

    def stamp(self) -> Stamp | None:
        raise NotImplementedError


class Pins:
    """A check after a read proves that the read gave the pinned file's bytes."""

    def __init__(self) -> None:
        self._first: dict[str, _Seen | None] = {}
        self._excused: dict[str, _Seen] = {}
        self._real_folders: dict[str, str] = {}

    def stamp(self, path: str | Path) -> Stamp | None:
        """Pin a file. None for a folder, or if nothing is there."""
        if isinstance(path, SelfPinned):
            return path.stamp()
        if (name := os.fspath(path)) not in self._first:
            self._first.setdefault(name, self._look_at(name))
        seen = self._first[name]
        return seen and seen.stamp

    def stamps(self, paths: Iterable[str | Path]) -> list[Stamp | None]:
        return list(map(self.stamp, paths))

    def check(self, path: str | Path, is_mapped: bool = False) -> None:
        """A mapping goes on showing a file that was replaced or removed, so only an edit counts."""
        if isinstance(path, SelfPinned) or (first := self.stamp(path)) is None:
            return
        name = os.fspath(path)
        seen = self._excused.get(name) or self._first[name]
        assert seen is not None
        try:
            now = os.stat(name)  # noqa: PTH116
        except OSError as error:
            if is_mapped:
                return
            found = f"none ({error.strerror})"
        else:
            real, size, inode, modified, changed = seen.stamp
            is_alike = size == now.st_size and modified == now.st_mtime_ns
            if is_alike and changed == now.st_ctime_ns:
                if inode == now.st_ino:
                    return
                if real == os.path.realpath(name) and _renumbers_files(real):
                    self._excused[name] = _seen(real, now)
                    return
            elif is_alike and inode == now.st_ino and seen.rights != _rights(now):
                self._excused[name] = _seen(real, now)
                return
            if is_mapped and first[2] != now.st_ino:
                return
            found = "one that was edited or replaced since"
        fix = "Start again to use the data as it is now."
        raise mismatch(path, "file", "the one that this run started with", found, fix)

    @contextmanager
    def unchanged(self, *paths: str | Path) -> Iterator[None]:
        """Around a read. If a file has changed, that is the error, whatever else went wrong."""
        self.stamps(paths)
        try:
            with outages_raised():
                yield
        finally:
            for path in paths:
                self.check(path)

    def _look_at(self, name: str) -> _Seen | None:
        try:
            status = os.lstat(name)
            if S_ISLNK(status.st_mode):
                real, status = os.path.realpath(name), os.stat(name)  # noqa: PTH116
            else:
                folder, separator, own = name.rpartition(os.sep)
                if folder not in self._real_folders:
                    self._real_folders[folder] = os.path.realpath(folder)
                real = self._real_folders[folder] + separator + own
        except (OSError, ValueError):
            return None
        return None if S_ISDIR(status.st_mode) else _seen(name if real == name else real, status)


def _seen(real: str, status: os.stat_result) -> _Seen:
    stamp = real, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return _Seen(stamp, _rights(status))


def _rights(status: os.stat_result) -> int:
    return hash((status.st_mode, status.st_nlink, status.st_uid, status.st_gid))


def _renumbers_files(path: str) -> bool:
    """Mounts of buckets and shares give a file another inode once the kernel has forgotten it."""
    mounts = [
        m for m in psutil.disk_partitions(all=True) if Path(path).is_relative_to(m.mountpoint)
    ]
    nearest = max(mounts, key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(("fuse", "cifs", "smb"))
