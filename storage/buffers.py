"""Reuse of large buffers, since fresh memory costs more than the read that fills it."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

WORTH_REUSING_BYTES = 2**20
_HUGE_PAGE_BYTES = 2**21
_MOST_KEPT_PER_SIZE = 8


class BufferPool:
    """Hands out arrays whose memory comes back once no array, tensor or view refers to it."""

    def __init__(
        self,
        allocate: Callable[[int], np.ndarray] | None = None,
        least_bytes: int = WORTH_REUSING_BYTES,
    ) -> None:
        self._allocate, self._least_bytes = allocate or _on_huge_pages, least_bytes
        self._free: defaultdict[int, deque[np.ndarray]] = defaultdict(
            lambda: deque(maxlen=_MOST_KEPT_PER_SIZE)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._allocate, self._least_bytes)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if size < self._least_bytes or dtype.hasobject:
            return np.empty(shape, dtype)
        # A dataset's share of a mixture's batch has many sizes, and each would keep its own memory.
        # Pages past `size` are never touched, and torch rounds pinned memory up in the same way.
        free = self._free[room := 1 << (size - 1).bit_length()]
        try:
            memory = free.pop()
        except IndexError:
            memory = self._allocate(room)
        # NumPy makes every view point at the last array in its chain of bases. The memoryview
        # ends that chain at `lease`, which therefore lives exactly as long as any view does.
        lease = np.frombuffer(memory.data, dtype, math.prod(shape))
        weakref.finalize(lease, free.append, memory).atexit = False
        return lease.reshape(shape)


def _on_huge_pages(size: int) -> np.ndarray:
    """Starting on one makes room for whole ones, which take fewer address lookups."""
    padded = np.empty(size + 2 * _HUGE_PAGE_BYTES, np.uint8)
    return padded[-padded.ctypes.data % _HUGE_PAGE_BYTES :][:size]
