"""The DataLoader around our samplers, and its default settings."""

import gc
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import cv2
from torch.utils.data import DataLoader, IterableDataset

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


class _Stream(IterableDataset[Any]):
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches


class BatchLoader(DataLoader[Any]):
    """Yields finished batches. Nothing starts before the first one is asked for."""

    batches_ahead = 0
    """How many batches threads read ahead, where there are no workers."""

    def __iter__(self) -> Iterator[Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        yield from self._batches()

    def _batches(self) -> Iterable[Any]:
        if self.num_workers:
            return super().__iter__()
        # The stock iterator reads nothing ahead, and takes longer than gathering a batch of states.
        batches = cast(Any, self.dataset).stream(self.sampler, self.batches_ahead)
        if not self.pin_memory:
            return batches
        return DataLoader(
            _Stream(batches), None, collate_fn=unchanged, pin_memory=True, generator=self.generator
        )


class TrainLoader(BatchLoader):
    """Each iteration continues the DataModule's stream."""

    progress: Callable[[TrainSampler], Progress]

    def __iter__(self) -> Iterator[Any]:
        sampler = self.sampler
        assert isinstance(sampler, TrainSampler)
        progress = self.progress(sampler)
        for count, batch in enumerate(self._batches(), 1):
            progress.batches_delivered = count
            yield batch

    # The DataModule's state holds the position. These tell Lightning that resuming is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
