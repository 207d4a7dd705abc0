"""Opening HDF5 files, with errors that name them."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from ...episodes.errors import mismatch
from ..files import for_library, unreadable

HDF5_SUFFIXES = (".hdf5", ".h5")

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def open_file(path: Path) -> h5py.File:
    try:
        return h5py.File(for_library(path), "r")
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return h5py.File(path, "r", locking=False)


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError as error:
        found, fix = "one that a program has open for writing", "Let it finish."
        raise mismatch(path, "file", "an HDF5 file to read", found, fix) from error
    except (OSError, RuntimeError, KeyError) as error:
        expected = "an HDF5 file" if "signature not found" in str(error) else "a whole HDF5 file"
        raise unreadable(path, expected, error) from error


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a file for a moment. Whatever HDF5 rejects in it becomes a `DatasetError`."""
    with naming_the_file(path), open_file(path) as file:
        yield file
