"""Listing a store and reading one version of an object, for each kind of store."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import datetime
from html.parser import HTMLParser
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

import fsspec
from fsspec.asyn import sync

from ...episodes.errors import import_extra
from ...episodes.locks import process_lock

_TAGS = ("ETag", "etag", "generation", "blob_id", "md5Hash", "CRC", "Last-Modified")
_TAGS += ("LastModified", "last_modified", "mtime", "created")
SILENT_SECONDS = 20
_AT_ONCE = 16
_DEEPEST_PAGE = 12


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
        return {own: _version(info) for own, info in found.items() if _is_a_file(own, info)}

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
        return _version(self.fs.info(name)) == version

    def _connect(self) -> Any:
        return fsspec.url_to_fs(self.url, **{**self.options, "skip_instance_cache": True})[0]


class ArchiveClient(Client):
    """Such as `zip://cups::s3://lab/cups.zip`. Its files have the version of the archive itself."""

    _tag = ""

    def root(self) -> str:
        if (wrapper := self.url.partition("::")[0]).endswith("cache"):
            raise ValueError(f"robofeed has a cache of its own, so drop `{wrapper}::`")
        self._tag = self._tag_now()  # Before the archive is opened.
        return super().root()

    def find(self, name: str) -> dict[str, Version]:
        found = self.fs.find(name, detail=True).items()
        return {own: Version(i["size"], self._tag) for own, i in found if _is_a_file(own, i)}

    def _is_still(self, name: str, version: Version) -> bool:
        return self._tag_now() == version.tag

    def _tag_now(self) -> str:
        url = self.url.rpartition("::")[2]
        options = self.options.get(url.partition("://")[0] if "://" in url else "file", {})
        fs, path = fsspec.url_to_fs(url, **options)
        fs.invalidate_cache()
        return f"{path} {_version(fs.info(path))}"


class GcsClient(Client):
    needs = "gcsfs", "gcs"


class S3Client(Client):
    """Each request names the ETag."""

    needs = "s3fs", "s3"

    def find(self, name: str) -> dict[str, Version]:
        if not (found := super().find(name)):
            # A listing swallows some refusals, and this does not.
            bucket, key, _ = self.fs.split_path(name)
            self.fs.call_s3(
                "list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1, **self.fs.req_kw
            )
        return found

    def read(self, name: str, version: Version, start: int, stop: int) -> bytes:
        fs, (bucket, _, key) = self.fs, name.partition("/")
        wanted = {"Range": f"bytes={start}-{stop - 1}", "IfMatch": version.tag, **fs.req_kw}

        async def get() -> bytes:
            reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, **wanted)
            async with reply["Body"]:
                if reply.get("ETag", version.tag) != version.tag:
                    raise Replaced
                return await reply["Body"].read()

        return sync(fs.loop, get)  # pyright: ignore[reportReturnType]

    def _connect(self) -> Any:
        fs = super()._connect()
        # Three layers would each repeat the repeats of the one below.
        ours = {"retries": {"total_max_attempts": 2, "mode": "standard"}}
        fs.config_kwargs = ours | {"max_pool_connections": 2 * _AT_ONCE} | fs.config_kwargs
        fs.retries = 1
        return fs


class HubClient(Client):
    """All names are read at the commit that the branch had when it was first listed."""

    needs = "huggingface_hub", "lerobot"
    _prefixes: tuple[str, str] | None = None

    def root(self) -> str:
        name, hub = super().root(), import_extra("huggingface_hub", "lerobot")
        place = self.fs.resolve_path(name)
        api = hub.HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
        commit = api.repo_info(
            place.repo_id, repo_type=place.repo_type, revision=place.revision
        ).sha
        repository = name.removesuffix(place.path_in_repo).rstrip("/")
        self._prefixes = repository, f"{repository.partition('@')[0]}@{commit}"
        return name

    def find(self, name: str) -> dict[str, Version]:
        with suppress(FileNotFoundError):
            found = self.fs.find(pinned := self._pinned(name), detail=True)
            return {name + own.removeprefix(pinned): _version(info) for own, info in found.items()}
        return {}

    def read(self, name: str, version: Version, start: int, stop: int) -> bytes:
        with self.fs.open(self._pinned(name), "rb", cache_type="none", size=version.size) as file:
            file.seek(start)
            return file.read(stop - start)

    def _pinned(self, name: str) -> str:
        given, pinned = self._prefixes or ("", "")
        if not f"{name}/".startswith(f"{given}/"):
            raise FileNotFoundError(name)
        return pinned + name.removeprefix(given)


class _Reply(NamedTuple):
    version: Version
    is_page: bool
    is_folder: bool
    body: bytes


class _Links(HTMLParser):
    def __init__(self, page: bytes) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page.decode(errors="replace"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


class HttpClient(Client):
    """A file, or a folder with index pages. Each reply's own headers say which version it is of."""

    needs = "aiohttp", "http"

    def root(self) -> str:
        parts = urlsplit(self.url)
        return parts.netloc + unquote(parts.path).rstrip("/")

    def find(self, name: str) -> dict[str, Version]:
        try:
            reply = self._request("GET", name, Range="bytes=0-0")
        except FileNotFoundError:
            return {}
        if not reply.is_page:
            return {name: _checked(reply.version)}
        found, folders = {}, [f"{name}/"]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for _ in range(_DEEPEST_PAGE + 1):
                links = [link for own in pool.map(self._links_in, folders) for link in own]
                folders = [link for link in links if link.endswith("/")]
                others = [link for link in links if not link.endswith("/")]
                for link, head in zip(others, pool.map(self._head, others), strict=True):
                    if head and head.is_folder:
                        folders.append(f"{link}/")
                    elif head and not head.is_page:
                        found[link] = _checked(head.version)
        return found

    def read(self, name: str, version: Version, start: int, stop: int) -> bytes:
        found, *_, content = self._request("GET", name, True, Range=f"bytes={start}-{stop - 1}")
        if found != version:
            raise Replaced
        if len(content) == version.size != stop - start:
            self.serves_ranges = False
            return content[start:stop]
        return content

    def _links_in(self, folder: str) -> list[str]:
        """The names of what lies directly in it. That of a folder may end in a slash."""
        targets = _Links(self._request("GET", folder, True).body).targets
        urls = (urlsplit(urljoin(self._address(folder), target)) for target in targets)
        names = dict.fromkeys(url.netloc + unquote(url.path) for url in urls)
        return [own for own in names if own.removesuffix("/").rpartition("/")[0] == folder[:-1]]

    def _head(self, name: str) -> _Reply | None:
        """An index page may also link to nothing."""
        with suppress(FileNotFoundError):
            return self._request("HEAD", name)
        return None

    def _address(self, name: str) -> str:
        host, slash, path = name.partition("/")
        return self.origin + host + slash + quote(path)

    def _request(self, method: str, name: str, reads: bool = False, **headers: str) -> _Reply:
        fs, headers = self.fs, headers | {"Accept-Encoding": "identity"}
        waits = import_extra("aiohttp", "http").ClientTimeout(
            None, None, SILENT_SECONDS, SILENT_SECONDS
        )
        settings = (
            {"timeout": waits} | fs.kwargs | {"headers": fs.kwargs.get("headers", {}) | headers}
        )

        async def request() -> _Reply:
            session = await fs.set_session()
            async with session.request(method, self._address(name), **settings) as reply:
                if reply.status == 404:
                    raise FileNotFoundError(name)
                reply.raise_for_status()
                found = reply.headers
                extent = found.get("Content-Range", found.get("Content-Length", ""))
                size = extent.rpartition("/")[2]
                tag = found.get("ETag") or found.get("Last-Modified", "")
                version = Version(int(size) if size.isdecimal() else -1, tag)
                body = await reply.read() if reads else b""
                is_page = reply.content_type == "text/html"
                # A server sends the client on to a folder's name with a slash.
                is_folder = is_page and reply.url.path.endswith(f"/{name.rpartition('/')[2]}/")
                return _Reply(version, is_page, is_folder, body)

        return sync(fs.loop, request)  # pyright: ignore[reportReturnType]


_CLIENTS = {"s3": S3Client, "s3a": S3Client, "gs": GcsClient, "gcs": GcsClient, "hf": HubClient}
_CLIENTS |= {"http": HttpClient, "https": HttpClient}


def client_for(url: str, options: Mapping[str, Any]) -> Client:
    protocol, _, rest = url.partition("://")
    kind = ArchiveClient if "::" in url else _CLIENTS.get(protocol.lower(), Client)
    return kind(f"{protocol.lower()}://{rest}", options)


def _is_a_file(name: str, info: Mapping[str, Any]) -> bool:
    """Consoles make an empty object for each folder."""
    return info.get("type") != "directory" and not name.endswith("/")


def _version(info: Mapping[str, Any]) -> Version:
    tag: Any = next((info[key] for key in _TAGS if info.get(key) is not None), "")
    # Some file systems give a time as a number in a listing, and as a date otherwise.
    tag = tag.timestamp() if isinstance(tag, datetime) else tag
    return _checked(Version(-1 if info.get("size") is None else int(info["size"]), str(tag)))


def _checked(version: Version) -> Version:
    if version.size < 0 or not version.tag:
        raise Unsuitable(
            "it gives no size, or neither an ETag nor a time, so a change would go unnoticed"
        )
    return version
