"""The DataLoader around our samplers, and its default settings."""

import gc
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import cv2
from torch.utils.data import DataLoader

from .samplers import TrainSampler
from .stream import Progress

_SHARED_MEMORY = Path("/dev/shm")


def usable_cores(local_ranks: int | None = None) -> int:
    """This rank's share of the cores that the process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, cores // (local_ranks or int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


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


def unchanged(batch: Any) -> Any:
    return batch


def start_worker(worker_id: int) -> None:
    # OpenCV's own threads do not survive a fork, and workers already use the cores.
    cv2.setNumThreads(0)
    # Collecting the parent's garbage would copy its pages, and could wait for its threads.
    gc.freeze()


class BatchLoader(DataLoader[Any]):
    """Yields finished batches. Nothing starts before the first one is asked for."""

    def __iter__(self) -> Iterator[Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self.num_workers or self.pin_memory:
            yield from super().__iter__()
        else:
            # The stock iterator's bookkeeping takes longer than gathering a batch of states.
            yield from cast(Any, self.dataset).stream(self.sampler)


class TrainLoader(BatchLoader):
    """Each iteration continues the DataModule's stream."""

    progress: Callable[[TrainSampler], Progress]

    def __iter__(self) -> Iterator[Any]:
        sampler = self.sampler
        assert isinstance(sampler, TrainSampler)
        progress = self.progress(sampler)
        pace, mark = sampler.pace, sampler.start
        for batch in super().__iter__():
            progress.delivered = mark = pace.advance(mark, 1)
            yield batch

    # The DataModule's state holds the position. These tell Lightning that resuming is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
