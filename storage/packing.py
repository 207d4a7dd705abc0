"""Long arrays as short text, which notes, cache keys and checkpoints hold at little cost."""

import base64
import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_PLAIN = 32


def hashed(*columns: np.ndarray | Sequence[str]) -> str:
    """A short name for arrays of whole numbers and lists of ids."""
    found = hashlib.sha256()
    for column in columns:
        if isinstance(column, np.ndarray):
            content = np.ascontiguousarray(column, "<i8").data
        else:
            content = "\0".join(column).encode(errors="surrogatepass")
        found.update(b"%d " % len(content))
        found.update(content)
    return found.hexdigest()[:32]


def packed(numbers: np.ndarray) -> list[Any]:
    """JSON data for a vector of int64 or float64."""
    if len(numbers) <= _MOST_PLAIN:
        return [numbers.dtype.name, numbers.tolist()]
    # The gaps between counters repeat, and so do their high bytes once they stand side by side.
    words = numbers.astype(numbers.dtype.newbyteorder("<")).view("<i8")
    planes = np.diff(words, prepend=0).view(np.uint8).reshape(-1, 8).T
    return [numbers.dtype.name, as_text(planes.tobytes())]


def unpacked(content: Sequence[Any]) -> np.ndarray:
    dtype, numbers = content
    if not isinstance(numbers, str):
        return np.array(numbers, dtype)
    planes = np.frombuffer(from_text(numbers), np.uint8).reshape(8, -1)
    return planes.T.copy().view("<i8").cumsum(dtype=np.int64).view(dtype)


def as_text(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content, 1)).decode()


def from_text(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
