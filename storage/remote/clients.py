"""The client for each kind of store."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import fsspec
from fsspec.asyn import sync

from ...episodes.errors import import_extra
from .client import AT_ONCE, Client, Replaced, Version, is_a_file, version_of
from .web import HttpClient


class ArchiveClient(Client):
    """Such as `zip://cups::s3://lab/cups.zip`. Its files have the version of the archive itself."""

    _tag = ""

    def root(self) -> str:
        if (wrapper := self.url.partition(":")[0]).endswith("cache"):
            raise ValueError(f"robofeed has a cache of its own, so drop `{wrapper}::`")
        self._tag = self._tag_now()  # Before the archive is opened.
        return super().root()

    def find(self, name: str) -> dict[str, Version]:
        found = self.fs.find(name, detail=True).items()
        return {own: Version(i["size"], self._tag) for own, i in found if is_a_file(own, i)}

    def _is_still(self, name: str, version: Version) -> bool:
        return self._tag_now() == version.tag

    def _tag_now(self) -> str:
        url = self.url.rpartition("::")[2]
        options = self.options.get(url.partition("://")[0] if "://" in url else "file", {})
        fs, path = fsspec.url_to_fs(url, **options)
        fs.invalidate_cache()
        return f"{path} {version_of(fs.info(path))}"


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
        fs.config_kwargs = ours | {"max_pool_connections": 2 * AT_ONCE} | fs.config_kwargs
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
            return {
                name + own.removeprefix(pinned): version_of(info) for own, info in found.items()
            }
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


_CLIENTS = {"s3": S3Client, "s3a": S3Client, "gs": GcsClient, "gcs": GcsClient, "hf": HubClient}
_CLIENTS |= {"http": HttpClient, "https": HttpClient}


def client_for(url: str, options: Mapping[str, Any]) -> Client:
    protocol, _, rest = url.partition("://")
    kind = ArchiveClient if "::" in url else _CLIENTS.get(protocol.lower(), Client)
    return kind(f"{protocol.lower()}://{rest}", options)
