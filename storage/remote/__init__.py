"""Datasets in object stores: paths that readers use as local ones, over a cache of fetched bytes."""

from .paths import RemotePath, is_remote, local_copy, located
from .secrets import harmless, is_url, refuse_secrets_in

__all__ = [
    "RemotePath",
    "harmless",
    "is_remote",
    "is_url",
    "local_copy",
    "located",
    "refuse_secrets_in",
]
