"""Decoding straight into a batch, which saves two copies of each frame.

OpenCV fills a given array only when it reads a file, so the bytes take a detour through one in
memory. That needs Linux.
"""

import os
import tempfile
import threading
from pathlib import Path

import cv2
import numpy as np

_MEMORY, _DESCRIPTORS = Path("/dev/shm"), Path("/proc/self/fd")
_IS_POSSIBLE = _MEMORY.is_dir() and _DESCRIPTORS.is_dir()
# Smaller frames stay in the CPU's cache, where copies cost less than the detour.
_WORTH_IT_BYTES = 2**19
_MARKER = b"not decoded yet!"

_own = threading.local()


def decoded_in_place(encoded: bytes | bytearray, out: np.ndarray, flags: int) -> bool:
    """Whether it worked. If not, the usual way either works or says what is wrong."""
    if not (_IS_POSSIBLE and out.nbytes >= _WORTH_IT_BYTES and out.flags.c_contiguous):
        return False
    # OpenCV does not say if it gave up, but then it has not reached the last pixels.
    tail = out.data.cast("B")[-len(_MARKER) :]
    tail[:] = _MARKER
    try:
        descriptor = _scratch_file()
        # What an earlier frame has left after this one's end mark is never looked at.
        if os.pwrite(descriptor, encoded, 0) != len(encoded):
            return False
        cv2.imread(f"{_DESCRIPTORS}/{descriptor}", out, flags)
    except (OSError, cv2.error):
        return False
    return tail != _MARKER


def _scratch_file() -> int:
    """One for each thread. A forked process must not share its parent's."""
    if getattr(_own, "process_id", None) != os.getpid():
        _own.file = tempfile.TemporaryFile(dir=_MEMORY)  # noqa: SIM115
        _own.process_id = os.getpid()
    return _own.file.fileno()
