"""Batches whose samples come from several datasets."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from ...collate import Samples
from ...episodes.devices import sent
from ...episodes.reader import Span
from ..loading.threads import Later, first_alone, in_turn
from ..order.samplers import Request
from .aligner import Aligner
from .batches import BatchDataset, Batches
from .lane import Lane
from .nested import indexable, map_tensors, split, tuple_like

_GROUP_BYTES, _MOST_IN_GROUP = 2**25, 128


def _interleaved(parts: list[Any], positions: list[np.ndarray]) -> Any:
    first, size = parts[0], sum(map(len, positions))
    if isinstance(first, dict):
        return {key: _interleaved([part[key] for part in parts], positions) for key in first}
    if isinstance(first, tuple):
        return tuple_like(
            first, [_interleaved(list(f), positions) for f in zip(*parts, strict=True)]
        )
    if not isinstance(first, torch.Tensor):
        items = [item for part in parts for item in part]
        return [items[index] for index in np.argsort(np.concatenate(positions))]
    joined = first.new_empty(size, *first.shape[1:])
    for part, own in zip(parts, positions, strict=True):
        indexable(joined)[sent(torch.from_numpy(own), joined.device)] = indexable(part)
    return joined


class MixedBatches(BatchDataset):
    """The samples of one split of several datasets, numbered through all of them.

    Args:
        datasets: Each dataset's samples, by its index in the mixture.
        first_episodes: For each index, its first episode's place in the mixture's `episodes`.
        aligner: None if no batch is asked to hold more than one dataset.
    """

    def __init__(
        self,
        datasets: Mapping[int, Batches],
        first_episodes: list[int],
        aligner: Aligner | None,
        lane: Lane | None = None,
    ) -> None:
        self.lane = lane
        self._joins_there = (
            lane if any(each.builds_on_device for each in datasets.values()) else None
        )
        self._datasets, self._first_episodes, self._aligner = (
            list(datasets.items()),
            first_episodes,
            aligner,
        )
        self.sizes = [len(batches) for batches in datasets.values()]
        self.sample_bytes = max((batches.sample_bytes for batches in datasets.values()), default=0)
        self._groups = aligner is not None and all(each.can_be_split for each in datasets.values())
        self._ends = np.cumsum(self.sizes)

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def is_fetched(self) -> bool:
        return any(dataset.is_fetched for _, dataset in self._datasets)

    def sample_counts(self) -> np.ndarray:
        counts = np.zeros(self._first_episodes[-1], int)
        for number, dataset in self._datasets:
            counts[slice(*self._first_episodes[number : number + 2])] = dataset.sample_counts()
        return counts

    def owners(self, indices: np.ndarray) -> np.ndarray:
        owners = np.empty(len(indices), int)
        for number, dataset, places, own in self._by_dataset(indices):
            owners[places] = self._first_episodes[number] + dataset.owners(own)
        return owners

    def spans(self, episode: int) -> list[Span]:
        number = bisect_right(self._first_episodes, episode) - 1
        dataset = dict(self._datasets)[number]
        return dataset.spans(episode - self._first_episodes[number]) if dataset.is_fetched else []

    def stream(self, requests: Iterable[Request], ahead: int) -> Iterator[Any]:
        return in_turn(first_alone(self._begin_all(requests)), ahead)

    def _begin_all(self, requests: Iterable[Request]) -> Iterator[Later[Any]]:
        """Light batches are built in groups, since each dataset's part costs as much as a batch."""
        requests = iter(requests)
        for first in requests:
            size = _GROUP_BYTES // max(1, self.sample_bytes * len(first.indices)) * self._groups
            if not (rest := list(islice(requests, max(0, min(_MOST_IN_GROUP, size) - 1)))):
                yield self._begin(first)
                continue
            indices, numbers, _ = zip(first, *rest, strict=True)
            whole = self._begin(Request(np.concatenate(indices), np.concatenate(numbers), 0))()
            for batch in split(whole, list(map(len, indices))):
                yield lambda batch=batch: batch

    def _begin(self, request: Request) -> Later[Any]:
        parts, positions = [], []
        for number, dataset, own, indices in self._by_dataset(request.indices):
            samples = dataset.begin(Request(indices, request.numbers[own], request.batch_number))
            parts.append(partial(self._part, number, dataset, samples))
            positions.append(own)
        if len(parts) == 1:
            return parts[0]
        return lambda: _interleaved([part() for part in parts], positions)

    def _by_dataset(
        self, indices: np.ndarray
    ) -> Iterator[tuple[int, Batches, np.ndarray, np.ndarray]]:
        """Each dataset's index and samples, with the places and its own numbers of those asked for."""
        owners = self._ends.searchsorted(indices, side="right")
        for owner in np.unique(owners).tolist():
            (number, dataset), places = self._datasets[owner], np.flatnonzero(owners == owner)
            yield number, dataset, places, indices[places] - (self._ends[owner] - len(dataset))

    def _part(self, number: int, dataset: Batches, begun: Later[Samples]) -> Any:
        samples = begun()
        batch = self._aligner.batch(dataset, samples) if self._aligner else dataset.layout(samples)
        if isinstance(batch, dict):
            batch["dataset_index"] = torch.full((len(samples.anchors.steps),), number)
            if "episode_index" in batch:
                # A format may store numbers of its own under this name.
                places = torch.from_numpy(samples.anchors.episodes + self._first_episodes[number])
                own = batch["episode_index"]
                batch["episode_index"] = places.reshape(-1, *[1] * (own.ndim - 1)).expand_as(own)
        return map_tensors(self._joins_there.send, batch) if self._joins_there else batch
