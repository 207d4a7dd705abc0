"""A store as one run sees it: each object at the version at which it was first listed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..cache import Cache, digest
from ..eviction import FETCHED
from ..leases import Lease
from .client import Client, Version
from .clients import client_for
from .pieces import Pieces
from .retries import Retrying
from .secrets import harmless

_MOST_REQUEST_BYTES = 2**24


class Bucket:
    """The URL's own tree is listed at once. What lies beside it is listed if it is asked for."""

    def __init__(self, url: str, options: Mapping[str, Any], cache: Cache) -> None:
        self._client, self.cache = client_for(url, options), cache
        self.origin, self.retrying = self._client.origin, Retrying(self._client)
        self.within = self._client.within
        self.root = self.retrying(url, self._client.root)
        self._label = url.rstrip("/")
        self._folder = cache.folder / FETCHED / digest([self._label, harmless(options)])
        self._objects: dict[str, Version] = {}
        self._folders: dict[str, set[str]] = {}
        self._listed: set[str] = set()
        self._pieces: dict[str, Pieces] = {}
        self.kept: dict[str, Lease] = {}
        self._list(self.root)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pieces": {}, "kept": {}}

    @property
    def size(self) -> int:
        """Of all that has been listed."""
        return sum(version.size for version in self._objects.values())

    def version(self, name: str) -> Version | None:
        """None unless it is a file."""
        if name not in self._objects and name not in self._folders:
            self._list(name)
        return self._objects.get(name)

    def is_folder(self, name: str) -> bool:
        return self.version(name) is None and name in self._folders

    def names_in(self, folder: str) -> list[str]:
        self._list(folder)
        return sorted(self._folders.get(folder, ()))

    def pieces(self, name: str, version: Version) -> Pieces:
        if name not in self._pieces:
            folder = self._folder / digest([name, version])
            origin = _Object(self._client, self.retrying, name, version)
            pieces = Pieces(folder, version.size, origin, self.cache.room, self._label)
            self._pieces.setdefault(name, pieces)
        return self._pieces[name]

    def _list(self, name: str) -> None:
        parts = name.split("/")
        if any("/".join(parts[:depth]) in self._listed for depth in range(1, len(parts) + 1)):
            return
        found = self.retrying(self.origin + name, partial(self._client.find, name))
        for own, version in found.items():
            self._objects.setdefault(own, version)
            while "/" in own or (own and not self.root):
                folder, _, child = own.rpartition("/")
                is_known = folder in self._folders
                self._folders.setdefault(folder, set()).add(child)
                own = "" if is_known else folder
        # Some tools mark a folder with an empty object of the same name.
        for marker in [own for own in found.keys() & self._folders.keys() if not found[own].size]:
            del self._objects[marker]
        self._listed.add(name)


@dataclass(frozen=True)
class _Object:
    client: Client
    retrying: Retrying
    name: str
    version: Version

    @property
    def serves_ranges(self) -> bool:
        return self.client.serves_ranges

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        while start < stop:
            end = min(stop, start + _MOST_REQUEST_BYTES) if self.serves_ranges else stop
            url, request = self.client.origin + self.name, partial(self._read, start, end)
            yield self.retrying(url, request, is_listed=True)
            start = end

    def _read(self, start: int, stop: int) -> bytes:
        if len(content := self.client.read(self.name, self.version, start, stop)) != stop - start:
            raise ConnectionError(f"{len(content)} of {stop - start} bytes")
        return content
