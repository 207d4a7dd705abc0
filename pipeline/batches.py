"""From a sampler's request to a finished batch."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..collate import Samples
from ..episodes import AnchorRanges, Anchors, Draws
from ..transforms import Normalizer
from .image_batches import ImageBatcher
from .sample_plan import SamplePlan
from .samplers import Request
from .threads import Later, in_turn, later

_LIGHT_BYTES = 2**19
_WORTH_A_THREAD_BYTES = 2**21
_GROUP_BYTES = 2**22
_MOST_IN_GROUP = 64


class Batches(Dataset[Any]):
    """The samples of one split. Indexing with a `Request` gives a whole batch."""

    def __init__(
        self,
        plan: SamplePlan,
        anchors: AnchorRanges,
        images: ImageBatcher,
        normalizer: Normalizer,
        seed: int,
    ) -> None:
        self._plan, self._anchors, self._images = plan, anchors, images
        self._normalizer, self._seed = normalizer, seed

    def __len__(self) -> int:
        return len(self._anchors)

    def __getitem__(self, index: Request) -> Any:
        return self.layout(self.begin(index)())

    def layout(self, samples: Samples) -> Any:
        return self._plan.collator.layout(samples)

    @property
    def sample_bytes(self) -> int:
        return self._images.sample_bytes + sum(
            len(window.offsets) * self._plan.feature(name).step_bytes
            for window in self._plan.windows.values()
            if not window.is_image
            for name in window.features
        )

    @property
    def stacked_cameras(self) -> dict[str, list[str]]:
        """For each window that stacks cameras, which."""
        windows = self._plan.windows.items()
        return {
            k: w.features
            for k, w in windows
            if w.is_image and not isinstance(w.window.feature, str)
        }

    def stream(self, requests: Iterable[Request], ahead: int) -> Iterator[Any]:
        """The batches of many requests, of which threads read so many ahead."""
        return map(self.layout, in_turn(self._begin_all(requests), ahead))

    def begin(self, request: Request) -> Later[Samples]:
        """Set the threads to work. Whatever may draw from a global generator is left for later."""
        return self._begin(*self._locate(request))

    def _begin_all(self, requests: Iterable[Request]) -> Iterator[Later[Samples]]:
        """Steps and light windows are worked out for a group of batches at once."""
        requests = iter(requests)
        for first in requests:
            size, light = self._grouping(len(first.indices))
            if rest := list(islice(requests, size - 1)):
                yield from self._begin_group([first, *rest], light)
            else:
                yield self.begin(first)

    def _grouping(self, batch_size: int) -> tuple[int, list[str]]:
        """How many batches form a group, and the windows that are read for all of them at once."""
        light, group_bytes = [], 0
        for key, planned in self._plan.windows.items():
            if planned.window.origin:  # It may draw for the batch as a whole.
                return 1, []
            steps = batch_size * len(planned.offsets)
            size = steps * sum(self._plan.feature(name).step_bytes for name in planned.features)
            is_light = size <= _LIGHT_BYTES and not planned.is_image
            light += [key] * is_light
            group_bytes += 8 * steps + size * is_light
        return max(1, min(_MOST_IN_GROUP, _GROUP_BYTES // group_bytes)), light

    def _begin_group(self, group: list[Request], light: list[str]) -> Iterator[Later[Samples]]:
        indices, numbers, _ = zip(*group, strict=True)
        whole, held = self._locate(Request(np.concatenate(indices), np.concatenate(numbers), 0))
        for key in light:
            whole.values[key] = self._window(
                whole, key, self._begin_reads(whole, key, held.pop(key), 0)
            )
        # Slices of arrays become independent tensors, which views of one tensor would not be.
        arrays = [(key, np.asarray(whole[key]), torch.is_tensor(whole[key])) for key in light]
        joint, stop = whole.anchors, 0
        for request in group:
            part = slice(stop, stop := stop + len(request.indices))
            draws = Draws(self._seed, request.numbers, request.batch_number)
            anchors = Anchors(joint.episodes[part], joint.steps[part], joint.lengths[part], draws)
            samples = Samples(whole.data, anchors, whole.values.copy(), {}, whole.buffers)
            for key, array, is_tensor in arrays:
                samples.values[key] = torch.from_numpy(array[part]) if is_tensor else array[part]
            for key, steps in whole.steps.items():
                samples.steps[key] = steps[part]
            yield self._begin(samples, {key: steps[part] for key, steps in held.items()})

    def _locate(self, request: Request) -> tuple[Samples, dict[str, np.ndarray]]:
        """Samples with nothing read yet, and each window's steps, held to their episodes."""
        plan = self._plan
        episodes, anchor_steps = self._anchors.locate(request.indices)
        draws = Draws(self._seed, request.numbers, request.batch_number)
        anchors = Anchors(episodes, anchor_steps, plan.data.lengths[episodes], draws)
        samples = Samples(plan.data, anchors, dict.fromkeys(plan.windows), {}, plan.buffers)
        held, known = {}, {}
        for key, planned in plan.windows.items():
            # Windows with the same offsets share the arithmetic.
            alike = key if planned.window.origin else planned.offsets.tobytes()
            if alike not in known:
                asked = planned.steps(anchors)
                known[alike] = asked, planned.held_to_episode(asked, anchors)
            samples.steps[key], held[key] = known[alike]
        return samples, held

    def _begin(self, samples: Samples, held: dict[str, np.ndarray]) -> Later[Samples]:
        if not held:
            return lambda: samples
        image_steps = {key: held.pop(key) for key in list(held) if self._plan.windows[key].is_image}
        images = self._begin_images(samples.anchors, image_steps) if image_steps else dict
        reads = {
            key: self._begin_reads(samples, key, steps, self._images.threads)
            for key, steps in held.items()
        }

        def finish() -> Samples:
            for key, begun in reads.items():
                samples.values[key] = self._window(samples, key, begun)
            for key, values in images().items():
                samples.values[key] = self._filled(samples, key, values)
            return samples

        return finish

    def _begin_reads(
        self, samples: Samples, key: str, steps: np.ndarray, threads: int
    ) -> list[Later[Any]]:
        """One for each feature of a window."""
        return [
            later(
                partial(self._read, name, samples.anchors.episodes, steps),
                threads
                * (steps.size * self._plan.feature(name).step_bytes > _WORTH_A_THREAD_BYTES),
            )
            for name in self._plan.windows[key].features
        ]

    def _window(self, samples: Samples, key: str, reads: list[Later[Any]]) -> Any:
        planned, parts = self._plan.windows[key], []
        for name, read in zip(planned.features, reads, strict=True):
            values = read()
            if not isinstance(values, torch.Tensor):
                return values
            values = self._plan.transformed(name, values, samples.anchors, self._read)
            tensor = self._filled(samples, key, values)
            is_normalized = name in self._normalizer.modes
            parts.append(self._normalizer.normalize(name, tensor) if is_normalized else tensor)
        return parts[0] if isinstance(planned.window.feature, str) else torch.stack(parts, dim=2)

    def _read(
        self, name: str, episodes: np.ndarray, steps: np.ndarray
    ) -> torch.Tensor | np.ndarray:
        return self._plan.read(name, episodes, steps)

    def _begin_images(
        self, anchors: Anchors, steps: dict[str, np.ndarray]
    ) -> Later[dict[str, torch.Tensor]]:
        return self._images.begin(anchors, steps)

    def _filled(self, samples: Samples, key: str, values: torch.Tensor) -> torch.Tensor:
        if (fill := self._plan.windows[key].window.fill) is not None:
            is_pad = samples.is_pad(key).to(values.device)
            values.masked_fill_(is_pad.reshape(is_pad.shape + (1,) * (values.ndim - 2)), fill)
        return values
