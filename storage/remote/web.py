"""The client for a web server."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from fsspec.asyn import sync

from ...episodes.errors import import_extra
from .client import AT_ONCE, Client, Replaced, Version, checked

SILENT_SECONDS = 20
_DEEPEST_PAGE = 12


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
            return {name: checked(reply.version)}
        found, folders = {}, [f"{name}/"]
        with ThreadPoolExecutor(AT_ONCE) as pool:
            for _ in range(_DEEPEST_PAGE + 1):
                links = [link for own in pool.map(self._links_in, folders) for link in own]
                folders = [link for link in links if link.endswith("/")]
                others = [link for link in links if not link.endswith("/")]
                for link, head in zip(others, pool.map(self._head, others), strict=True):
                    if head and head.is_folder:
                        folders.append(f"{link}/")
                    elif head and not head.is_page:
                        found[link] = checked(head.version)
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
