"""Faults of an object store, which say nothing about the data and must never pass for a verdict."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import DatasetError

_latest: list[tuple[str] | None] = [None]


def outage(message: str) -> DatasetError:
    """The error to raise. Its cause is an I/O error in place of the client's, which may hold a secret."""
    _latest[0], error = (message,), DatasetError(message)
    error.__cause__ = OSError(errno.EIO, "The store failed.")
    return error


@contextmanager
def outages_raised() -> Iterator[None]:
    """Around code that may take an error for broken data, and go on without it or say so."""
    before = _latest[0]
    try:
        yield
    except Exception as error:
        if (latest := _latest[0]) is None or latest is before or str(error) == latest[0]:
            raise
    if (latest := _latest[0]) is not None and latest is not before:
        raise outage(latest[0])
