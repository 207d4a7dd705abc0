"""The DataLoader around our samplers, and its default settings."""

import gc
import os
from collections.abc import Callable, Iterator
from typing import Any, cast

import cv2
from torch.utils.data import DataLoader

from .samplers import TrainSampler
from .stream import Progress


def usable_cores(local_ranks: int | None = None) -> int:
    """This rank's share of the cores that the process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, cores // (local_ranks or int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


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
