"""Keeps what opens a store out of everything that is saved or shown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...episodes.errors import DatasetError

_URL = re.compile(r"([\w+-]+::)*[a-z][\w+.-]+://", re.I)
_PASSWORD = r"://[^/]*:[^/]*@|://[^/:]{2,}:(?!:|\d+/).*@|https?://[^/]*@"
_QUERY = r"https?://.*\?|://.*\?[\w-]+="
_SECRET_IN_URL = re.compile(f"{_PASSWORD}|{_QUERY}", re.I)
# Each store's client has its own names for secrets, so the others are the ones to list.
_HARMLESS = {"anon", "endpoint", "endpoint_url", "profile", "project", "region_name"}
_HARMLESS |= {"account_name", "requester_pays", "use_ssl"}
_SHORTEST_SECRET = 4


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(_URL.match(path))


def refuse_secrets_in(roots: object, option: str) -> None:
    urls = filter(is_url, roots if isinstance(roots, list) else [roots])
    if any(_SECRET_IN_URL.search(str(url)) for url in urls):
        raise DatasetError(
            f"{option}: expected a URL without a password or a query, found one that checkpoints and "
            "logs would give away. Move that to `storage_options`: for HTTP, as `params` or `headers`."
        )


def harmless(options: Mapping[str, Any]) -> dict[str, Any]:
    """The storage options that are known to hold no secret."""
    options = options if isinstance(options, Mapping) else {}
    nested = {name: harmless(own) for name, own in options.items() if isinstance(own, Mapping)}
    return {name: own for name, own in nested.items() if own} | {
        name: value
        for name, value in options.items()
        if name in _HARMLESS
        and isinstance(value, str | bool)
        and not _SECRET_IN_URL.search(str(value))
    }


def scrubbed(text: str, options: Mapping[str, Any]) -> str:
    """A client's message, which may quote its options or a signed URL."""
    for secret in sorted(
        set(_texts(options)) - set(_texts(harmless(options))), key=len, reverse=True
    ):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
    return re.sub(r"(https?://)(?:[^/\s]*@)?([^\s?'\"]*)[^\s'\"]*", r"\1\2", text)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
