"""The DataLoader around our samplers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from ..batching.batches import BatchDataset
from ..batching.nested import map_tensors
from ..order.samplers import EveryRank, LeftAlone, ShardingSampler
from .workers import part_from_parent

# A worker's tensor holds a descriptor for as long as it is kept, and a copy of it holds none.
_WORTH_SHARING_BYTES = 2**20
_MOST_SHARED = 48
_shared: WeakSet[torch.UntypedStorage] = WeakSet()


@dataclass(frozen=True)
class Route:
    """All that a loader is built from, beside its dataset.

    Attributes:
        sampler: Its requests.
        settings: Arguments of torch's DataLoader.
        seed: Of its own generator, without which each new iterator would move the global one.
        batches_ahead: How many batches threads read ahead, where there are no workers.
        is_placed: Whether the sampler has its rank from a Trainer, and needs no other.
        save: Gives the state that a Trainer is to keep for a bare loader, and `load` takes it.
    """

    sampler: ShardingSampler
    settings: Mapping[str, Any]
    seed: int
    batches_ahead: int
    is_placed: bool
    save: Callable[[], dict[str, Any]] = dict
    load: Callable[[Mapping[str, Any]], object] = dict


class BatchLoader(DataLoader[Any]):
    """Yields finished batches. Nothing starts before the first one is asked for.

    Lightning and Fabric build a loader again around a sampler that they propose. This one takes
    only the rank from that, and goes on with its own.
    """

    dataset: BatchDataset  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(self, dataset: BatchDataset, route: Route, **proposed: Any) -> None:
        sampler, other = route.sampler, getattr(proposed.get("batch_sampler"), "sampler", None)
        if isinstance(other, ShardingSampler):
            sampler = other
        elif isinstance(other, DistributedSampler) and not isinstance(other, LeftAlone):
            sampler = sampler.placed(other.rank, other.num_replicas)
        super().__init__(
            dataset,
            batch_size=None,
            sampler=LeftAlone(sampler) if route.is_placed else sampler,
            collate_fn=parcelled,
            worker_init_fn=_start_worker,
            generator=torch.Generator().manual_seed(route.seed),
            **route.settings,
        )
        self.route, self._sampler = route, sampler
        self._running: WeakSet[_Iteration] = WeakSet()
        # Accelerate makes a loader of its own from this, and deals its batches to the ranks.
        ahead = self.num_workers * (self.prefetch_factor or 0)
        vars(self)["batch_sampler"] = EveryRank(sampler, batches_ahead=ahead)

    def __getstate__(self) -> dict[str, Any]:
        # A generator does not survive the way to a spawned process.
        return vars(self) | {"generator": None, "_running": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, generator=torch.Generator().manual_seed(state["route"].seed))
        self._running = WeakSet()

    @property
    def _auto_collation(self) -> bool:
        """Torch's own iterator is to use `sampler`, and not `batch_sampler`."""
        return False

    def __iter__(self) -> Iterator[Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        report, count = self._sampler.begin().reporter(length := len(self)), 0
        ahead = self.route.batches_ahead or self.num_workers
        batches = self.dataset.delivered(iter(self._batches()), ahead)
        self._running.add(iteration := _Iteration())
        for count, batch in enumerate(batches, 1):
            report(count)
            if count == length:  # Lightning asks for no more, and may keep the iterator.
                self._running.discard(iteration)
            yield batch
        report(count)

    def _batches(self) -> Iterable[Any]:
        if self.num_workers:
            if self._running:  # Torch would take the persistent workers from under it.
                self._iterator, self._running = None, WeakSet()
            return super().__iter__()
        # The stock iterator reads nothing ahead, and takes longer than gathering a batch of states.
        batches = self.dataset.stream(self._sampler, self.route.batches_ahead)
        if not self.pin_memory:
            return batches
        return DataLoader(
            _Stream(batches), None, collate_fn=unchanged, pin_memory=True, generator=self.generator
        )


class TrainLoader(BatchLoader):
    """Each iteration continues its feed's stream."""

    def state_dict(self) -> dict[str, Any]:
        return self.route.save()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            self.route.load(state_dict)


class _Iteration:
    """Lives as long as one does."""


class _Stream(IterableDataset[Any]):
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches


def unchanged(batch: Any) -> Any:
    return batch


def parcelled(batch: Any) -> Any:
    return _Parcel(batch) if get_worker_info() else batch


@dataclass
class _Parcel:
    """A worker's batch, which unpacks itself on arrival: in Accelerate's loaders as in ours."""

    batch: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return map_tensors, (_spare_descriptors, self.batch)


def _start_worker(worker_id: int) -> None:
    part_from_parent()


def _spare_descriptors(tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_cpu and tensor.is_shared()):
        return tensor
    if tensor.nbytes < _WORTH_SHARING_BYTES or len(_shared) >= _MOST_SHARED:
        return tensor.clone()
    _shared.add(tensor.untyped_storage())
    return tensor
