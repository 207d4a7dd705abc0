"""Listing a store and reading one version of an object."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from datetime import datetime
from typing import Any, ClassVar, NamedTuple

import fsspec

from ...episodes.errors import import_extra
from ...episodes.locks import process_lock

_TAGS = ("ETag", "etag", "generation", "blob_id", "md5Hash", "CRC", "Last-Modified")
_TAGS += ("LastModified", "last_modified", "mtime", "created")
AT_ONCE = 16


class Version(NamedTuple):
    size: int
    tag: str


class Replaced(Exception):
    """The object is no longer the one that was listed."""


class Unsuitable(Exception):
    """The store answers, but not with what is needed."""


class Client:
    """Any fsspec file system. A look at the object after each read proves which one was read.

    Names have no protocol. `origin` stands before one in a URL, and `within` after it.
    """

    needs: ClassVar[tuple[str, str] | None] = None
    """A module, and the extra that installs it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if self.needs:
            import_extra(*self.needs)
        self.url, self.options, self.serves_ranges = url, options, True
        self.origin, self.within = url.partition("://")[0] + "://", "".join(url.partition("::")[1:])
        self._by_process: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_process": {}}

    @property
    def fs(self) -> Any:
        """This process's. An inherited one shares its parent's sockets, and is never touched."""
        if (process := os.getpid()) not in self._by_process:
            with process_lock("connecting"):
                if process not in self._by_process:
                    self._by_process[process] = self._connect()
        return self._by_process[process]

    def root(self) -> str:
        """The name of what the URL points at."""
        return self.fs._strip_protocol(self.url.partition("::")[0]).rstrip("/")

    def find(self, name: str) -> dict[str, Version]:
        """The object of that name, or all those under it. Raises if its bucket is not there."""
        found = self.fs.find(name, detail=True)
        self.fs.invalidate_cache()
        return {own: version_of(info) for own, info in found.items() if is_a_file(own, info)}

    def read(self, name: str, version: Version, start: int, stop: int) -> bytes:
        # One that is not asynchronous may read all its files through one handle.
        with nullcontext() if self.fs.async_impl else process_lock("reading a store"):
            try:
                return self.fs.cat_file(name, start=start, end=stop)
            finally:
                self.fs.invalidate_cache()
                if not self._is_still(name, version):
                    raise Replaced

    def _is_still(self, name: str, version: Version) -> bool:
        return version_of(self.fs.info(name)) == version

    def _connect(self) -> Any:
        return fsspec.url_to_fs(self.url, **{**self.options, "skip_instance_cache": True})[0]


def is_a_file(name: str, info: Mapping[str, Any]) -> bool:
    """Consoles make an empty object for each folder."""
    return info.get("type") != "directory" and not name.endswith("/")


def version_of(info: Mapping[str, Any]) -> Version:
    tag: Any = next((info[key] for key in _TAGS if info.get(key) is not None), "")
    # Some file systems give a time as a number in a listing, and as a date otherwise.
    tag = tag.timestamp() if isinstance(tag, datetime) else tag
    return checked(Version(-1 if info.get("size") is None else int(info["size"]), str(tag)))


def checked(version: Version) -> Version:
    if version.size < 0 or not version.tag:
        raise Unsuitable(
            "it gives no size, or neither an ETag nor a time, so a change would go unnoticed"
        )
    return version
