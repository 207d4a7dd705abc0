"""How many processes and threads a loader gets, and how far they read ahead."""

import gc
import multiprocessing
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import cv2

from ..options import Loading

ImageWork = Literal["none", "threaded", "serial"]
"""Whether batches hold images, and whether threads can do all the work on them."""

_MOST_THREADS = 16
_MOST_WORKERS = 8
_SHARED_MEMORY = Path("/dev/shm")


class Crew(NamedTuple):
    """`threads` work beside the caller's. Without workers, they read `batches_ahead`."""

    workers: int
    threads: int
    batches_ahead: int


def crew_for(options: Loading, work: Callable[[], ImageWork], cores: int) -> Crew:
    workers = options.num_workers
    if workers is None:
        # Only a fork is sure to work with transforms that do not pickle.
        method = multiprocessing.get_start_method(allow_none=True)
        forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
        workers = min(_MOST_WORKERS, cores - 1) if forks and cores > 2 and work() == "serial" else 0
    ahead = 0 if workers else 1 if options.prefetch_factor is None else options.prefetch_factor
    threads = options.num_threads or (1 if workers else min(_MOST_THREADS, cores))
    return Crew(workers, max(threads - 1, min(1, ahead)), ahead)


def part_from_parent() -> None:
    """What a worker process does first."""
    # Workers already use the cores. After a fork, 1 would wait for threads that are gone.
    cv2.setNumThreads(0)
    # Collecting the parent's garbage would copy its pages, and could wait for its threads.
    gc.freeze()


def warn_if_shared_memory_is_short(batch_bytes: int, workers: int, prefetch: int) -> None:
    """Workers hand batches over through it, and die with a bus error when it is full."""
    needed = batch_bytes * (workers * prefetch + 1)
    if _SHARED_MEMORY.is_dir() and needed > (free := shutil.disk_usage(_SHARED_MEMORY).free):
        warnings.warn(
            f"{workers} workers need about {needed / 1e6:,.0f} MB of shared memory, but "
            f"{_SHARED_MEMORY} has {free / 1e6:,.0f} MB free. Set num_workers=0 (threads need none) "
            "or image_dtype='uint8', or enlarge it, as with Docker's --shm-size.",
            stacklevel=2,
        )
