"""From a sampler's request to a finished batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from ...collate import Samples
from ...episodes import AnchorRanges, Anchors, Draws
from ...episodes.reader import Span
from ...storage.buffers import BufferPool
from ...storage.remote import is_remote
from ...transforms.chain import Chain
from ...transforms.image_steps import OnFrames, Resize
from ..loading.threads import Later, first_alone, in_turn, later
from ..order.samplers import Request
from .image_batches import ImageBatcher
from .lane import Lane
from .nested import first_sample, split
from .sample_plan import SamplePlan

_LIGHT_BYTES = 2**19
_WORTH_A_THREAD_BYTES = 2**21
_HEAVY_SAMPLE_BYTES = 2**13
_GROUP_BYTES = 2**22
_MOST_IN_GROUP = 64


class BatchDataset(Dataset[Any], ABC):
    """The samples of one split. A `Request` gives a whole batch, and a number one sample."""

    sample_bytes: int
    lane: Lane | None = None
    """The way to the device that its batches are to be on."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def stream(self, requests: Iterable[Request], ahead: int) -> Iterator[Any]:
        """The batches of many requests, of which threads read so many ahead."""

    @property
    @abstractmethod
    def is_fetched(self) -> bool:
        """Whether batches read from an object store."""

    @abstractmethod
    def sample_counts(self) -> np.ndarray:
        """For each episode, in this split or not."""

    @abstractmethod
    def owners(self, indices: np.ndarray) -> np.ndarray:
        """These samples' episodes."""

    @abstractmethod
    def spans(self, episode: int) -> list[Span]:
        """The bytes of the dataset's own files that an episode's batches read."""

    def delivered(self, batches: Iterator[Any], ahead: int) -> Iterator[Any]:
        if self.lane is None or get_worker_info():
            return batches
        return self.lane.deliver(batches, ahead, self.sample_bytes >= _HEAVY_SAMPLE_BYTES)

    def finished(self, batch: Any) -> Any:
        return batch

    def __getitem__(self, index: Request | int) -> Any:
        if isinstance(index, Request):
            (batch,) = self.delivered(self.stream([index], ahead=0), ahead=0)
            return batch
        place = np.array([range(len(self))[index]])
        return first_sample(self.finished(self[Request(place, place, int(place[0]))]))

    def __getitems__(self, indices: Request | Sequence[int]) -> Any:
        return self[indices] if isinstance(indices, Request) else [self[i] for i in indices]


class Batches(BatchDataset):
    """Reads the samples of one dataset, and passes them through a chain."""

    builds_on_device = False

    def __init__(
        self,
        plan: SamplePlan,
        anchors: AnchorRanges,
        chain: Chain,
        seed: int,
        threads: int = 0,
        buffers: BufferPool | None = None,
    ) -> None:
        self.plan, self._anchors, self._seed = plan, anchors, seed
        self._images = ImageBatcher(plan, chain, threads, buffers)
        self._pictures = chain.find(OnFrames).touches.union(chain.find(Resize).depths)
        self._chain = self._after_reading(chain).only(plan.features)
        self._stored = list(filter(plan.data.features.__contains__, plan.features))
        self._is_fetched = any(is_remote(reader.root) for reader in plan.data.readers) and any(
            plan.data.column(name).asks_reader for name in self._stored
        )
        self.sample_bytes = self._images.sample_bytes + sum(
            len(window.offsets) * plan.feature(name).step_bytes
            for window in plan.windows.values()
            if not window.is_image
            for name in window.features
        )

    def __len__(self) -> int:
        return len(self._anchors)

    @property
    def can_be_split(self) -> bool:
        """Whether one large batch, cut up, is as good as several small ones."""
        has_pictures = not self._pictures.isdisjoint(self.plan.features)
        return self.plan.collator.treats_samples_apart and not (has_pictures or self.is_fetched)

    @property
    def is_fetched(self) -> bool:
        return self._is_fetched

    def sample_counts(self) -> np.ndarray:
        anchors, episodes = self._anchors, len(self.plan.data.lengths)
        return np.bincount(anchors.episodes, anchors.stop - anchors.first, episodes).astype(int)

    def owners(self, indices: np.ndarray) -> np.ndarray:
        return self._anchors.locate(indices)[0]

    def spans(self, episode: int) -> list[Span]:
        columns = map(self.plan.data.column, self._stored)
        return [span for column in columns for span in column.spans(episode)]

    def layout(self, samples: Samples) -> Any:
        return self.plan.layout(samples)

    def stream(self, requests: Iterable[Request], ahead: int) -> Iterator[Any]:
        return map(self.layout, in_turn(first_alone(self._begin_all(requests, ahead)), ahead))

    def begin(self, request: Request) -> Later[Samples]:
        """Set the threads to work. Whatever may draw from a global generator is left for later."""
        return self._begin(*self._locate(request))

    def first_samples(self) -> Samples:
        """A batch of its first sample alone, before the layout."""
        return self.begin(Request(np.array([0]), np.array([0]), 0))()

    def _after_reading(self, chain: Chain) -> Chain:
        """Images are resized and pass our own transforms while they are read. Depth does not."""
        for kind in (Resize, OnFrames):
            chain = chain.edited(kind, lambda s: replace(s, touches=s.touches & set(s.depths)))
        return chain

    def _begin_all(self, requests: Iterable[Request], ahead: int) -> Iterator[Later[Samples]]:
        """Steps and light windows are worked out for a group of batches at once."""
        requests = iter(requests)
        # The first batch would have to wait for a group among these.
        yield from map(self.begin, islice(requests, 1 + ahead))
        for first in requests:
            size, light = self._grouping(len(first.indices))
            if rest := list(islice(requests, size - 1)):
                yield from self._begin_group([first, *rest], light)
            else:
                yield self.begin(first)

    def _grouping(self, batch_size: int) -> tuple[int, list[str]]:
        """How many batches form a group, and the windows that are read for all of them at once."""
        light, group_bytes = [], 0
        for key, planned in self.plan.windows.items():
            # An origin may draw for the batch as a whole, and a store's episodes come just in time.
            if planned.window.origin or self.is_fetched:
                return 1, []
            steps = batch_size * len(planned.offsets)
            size = steps * sum(self.plan.feature(name).step_bytes for name in planned.features)
            is_light = size <= _LIGHT_BYTES and self._pictures.isdisjoint(planned.features)
            light += [key] * is_light
            group_bytes += 8 * steps + size * is_light
        return max(1, min(_MOST_IN_GROUP, _GROUP_BYTES // group_bytes)), light

    def _begin_group(self, group: list[Request], light: list[str]) -> Iterator[Later[Samples]]:
        indices, numbers, _ = zip(*group, strict=True)
        whole, held = self._locate(Request(np.concatenate(indices), np.concatenate(numbers), 0))
        self._begin(whole, {key: held.pop(key) for key in light}, threads=0)()
        parts = {key: split(whole[key], list(map(len, indices))) for key in light}
        joint, stop = whole.anchors, 0
        for place, request in enumerate(group):
            part = slice(stop, stop := stop + len(request.indices))
            draws = Draws(self._seed, request.numbers, request.batch_number)
            anchors = Anchors(joint.episodes[part], joint.steps[part], joint.lengths[part], draws)
            samples = Samples(
                whole.data, anchors, whole.values.copy(), {}, whole.buffers, finals=whole.finals
            )
            for key, own in parts.items():
                samples.values[key] = own[place]
            for key, steps in whole.steps.items():
                samples.steps[key] = steps[part]
            yield self._begin(samples, {key: steps[part] for key, steps in held.items()})

    def _locate(self, request: Request) -> tuple[Samples, dict[str, np.ndarray]]:
        draws = Draws(self._seed, request.numbers, request.batch_number)
        return self.plan.locate(self._anchors, request.indices, draws)

    def _begin(
        self, samples: Samples, held: dict[str, np.ndarray], threads: int | None = None
    ) -> Later[Samples]:
        if not held:
            return lambda: samples
        threads, windows = self._images.threads if threads is None else threads, self.plan.windows
        image_steps = {key: steps for key, steps in held.items() if windows[key].is_image}
        images = self._begin_images(samples.anchors, image_steps) if image_steps else dict
        reads = {
            key: [self._begin_read(name, samples, steps, threads) for name in windows[key].features]
            for key, steps in held.items()
            if key not in image_steps
        }

        def finish() -> Samples:
            for key, begun in reads.items():
                samples.values[key] = self.plan.joined(key, [read() for read in begun])
            samples.values.update(images())
            self.plan.run(self._chain, samples, held, self._read)
            return samples

        return finish

    def _begin_read(
        self, name: str, samples: Samples, steps: np.ndarray, threads: int
    ) -> Later[Any]:
        is_large = steps.size * self.plan.feature(name).step_bytes > _WORTH_A_THREAD_BYTES
        return later(partial(self._read, name, samples.anchors.episodes, steps), threads * is_large)

    def _read(self, name: str, episodes: np.ndarray, steps: np.ndarray) -> Any:
        return self.plan.read(name, episodes, steps)

    def _begin_images(
        self, anchors: Anchors, steps: dict[str, np.ndarray]
    ) -> Later[dict[str, torch.Tensor]]:
        return self._images.begin(anchors, steps)
