"""Observations through an encoder, once, into the cache."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from ..collate import AnchorRanges, Collator, Samples, Window
from ..episodes import GOAL, LATENT, DatasetError, Feature
from ..episodes.features import EXTRA_PREFIX
from ..episodes.progress import with_progress
from ..storage import EpisodeStore
from ..storage.derived import Derived, DerivedStore
from ..storage.identity import identity, in_use
from ..storage.parts import even_bounds, part_size
from ..storage.trimmed import with_final_step
from ..transforms.chain import Chain
from ..transforms.encoding import best_device, encode, encoder_input, evaluating
from ..transforms.image_steps import OnFrames, Resize
from .batching.batches import Batches
from .batching.sample_plan import SamplePlan
from .loading.host import usable_cores
from .order.samplers import Request

log = logging.getLogger(__name__)

# Each part looks at the encoder's weights and moves them to the device.
_LEAST_PART_BATCHES, _MOST_PART_BATCHES = 8, 256


class _EveryStep(Collator):
    """One window at each step, or at the first only if the feature holds for the whole episode."""

    def __init__(self, window: Window, per_step: bool) -> None:
        self.window, self.per_step = window, per_step

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        return {"input": self.window}

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        return AnchorRanges(0, data.lengths if self.per_step else np.ones_like(data.lengths))

    def layout(self, samples: Samples) -> torch.Tensor:
        return samples["input"][:, 0]


def goal_feature(data: EpisodeStore) -> str:
    """The stored goal or, as DynaMo has it, a trajectory dataset's last field."""
    extras = [name for name in data.features if name.startswith(EXTRA_PREFIX)]
    return extras[-1] if extras and GOAL not in data.features else GOAL


class Embedder:
    def __init__(
        self, data: EpisodeStore, encoder: nn.Module, chain: Chain, batch_size: int
    ) -> None:
        self._data, self._encoder, self._batch_size = data, encoder, batch_size
        images = {name for name, feature in data.features.items() if feature.is_image}
        # Vectors are embedded as they are stored.
        self._chain = Chain(replace(step, touches=step.touches & images) for step in chain.steps)
        size, dtype, used = (
            chain.find(Resize).sizing.plain,
            chain.find(OnFrames).dtype,
            chain.only(images),
        )
        self._code, self._needs = [encoder, size, dtype, used.runs], used.needs
        self._identity = identity(self._code)
        self._cache = data.cache if self._identity else data.cache.for_this_run()
        if not self._identity:
            log.warning(
                "The encoder or a transform holds something that cannot be looked into, such as a "
                "lock or an open file, so its embeddings are kept for this run only."
            )

    def embedded(self, with_goal: bool) -> DerivedStore:
        """The data with embeddings in place of its cameras. They are computed when first read."""
        data = self._data
        names = encoder_input(data.features, data.cameras)
        observed = Window(names if data.cameras and data.traits.has_view_axis else names[0])
        derived = {LATENT: self._derived(observed)}
        if with_goal:
            derived[goal_feature(data)] = self._derived(Window(goal_feature(data)))
        store = DerivedStore(data, derived, hidden=data.cameras)
        store.cache = self._cache
        return store

    def _derived(self, window: Window) -> Derived:
        data = self._data
        per_step = data.feature(window.features[0], "`encoder`").per_step
        read = window.features + self._needs
        code = self._identity or str(self._cache.folder)
        facts = ["embedding", code, [data.facts(name) for name in read]]

        def probe() -> list[object]:
            (first,) = self._embed(window, per_step, 0, 1)
            return [first.shape[1:], first.dtype.name]

        shape, dtype = self._cache.json(facts, probe)
        feature = Feature(tuple(shape), dtype, per_step=per_step, has_final=data.have_final(read))
        rows, size = int(feature.rows(data.lengths).sum()), self._batch_size
        # Whole batches, since an encoder's last bits may depend on what else is in one.
        size *= part_size(rows // size, _MOST_PART_BATCHES, _LEAST_PART_BATCHES)
        embed = partial(self._embed, window, per_step)
        return Derived(feature, facts, even_bounds(rows, size), embed)

    def _embed(self, window: Window, per_step: bool, start: int, stop: int) -> Iterator[np.ndarray]:
        data = with_final_step(self._data, window.features + self._needs)
        plan = SamplePlan(data, _EveryStep(window, per_step))
        batches = Batches(plan, plan.anchors, self._chain, 0, min(8, max(1, usable_cores() - 1)))
        firsts = range(start, stop, self._batch_size)
        rows = (np.arange(first, min(first + firsts.step, stop)) for first in firsts)
        requests = (Request(own, own, int(own[0])) for own in rows)
        device, is_image = best_device(), plan.windows["input"].is_image
        with in_use(self._code) as now, evaluating(self._encoder, device):
            if now != self._identity:
                raise DatasetError(
                    "encoder: expected it as it was when the data was opened, found that it has "
                    "changed. Set `encoder` again, after its weights are loaded."
                )
            stream = batches.stream(requests, ahead=1)
            for batch in with_progress(stream, "Embedding", "batch", len(firsts)):
                inputs = batch.to(device)
                # The cache serves runs of any precision.
                with torch.autocast(device.type, enabled=False):
                    latent = encode(self._encoder, inputs, inputs.ndim - 3 if is_image else 1)
                yield latent.cpu().numpy()
