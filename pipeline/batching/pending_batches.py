"""Batches that travel with uint8 images, and are finished on the device."""

from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ...collate import Samples
from ...episodes import AnchorRanges, Anchors, Draws
from ...episodes.devices import sent
from ...transforms.chain import Chain
from .device_batches import SplitBatches
from .nested import map_tensors
from .sample_plan import SamplePlan

PENDING = "robofeed_pending"


class PendingBatches(SplitBatches):
    """Gives a dict that `finished` lays out. Only its `values` are tensors, so only they travel."""

    def __init__(
        self,
        plan: SamplePlan,
        anchors: AnchorRanges,
        chain: Chain,
        seed: int,
        threads: int,
        training: bool,
    ) -> None:
        super().__init__(plan, anchors, chain, seed, threads)
        self._training = training

    def layout(self, samples: Samples) -> dict[str, Any]:
        anchors, tensors = samples.anchors, samples.values.items()
        floats = {k: v for k, v in tensors if torch.is_tensor(v) and v.is_floating_point()}
        return {
            "values": samples.values,
            # A `-true` precision rounds `values` on their way, but does not look in here.
            "exact": SimpleNamespace(floats=floats),
            "steps": samples.steps,
            "anchors": [anchors.episodes, anchors.steps, anchors.lengths],
            "draws": [anchors.draws.seed, anchors.draws.numbers, anchors.draws.batch_number],
            PENDING: "train" if self._training else "evaluate",
        }

    def finished(self, batch: Mapping[str, Any]) -> Any:
        plan, (episodes, steps, lengths) = self.plan, batch["anchors"]
        anchors = Anchors(episodes, steps, lengths, Draws(*batch["draws"]))
        values = dict(batch["values"])
        for key, exact in batch["exact"].floats.items():
            if exact.dtype != values[key].dtype:
                values[key] = sent(exact, values[key].device)
        samples = Samples(
            plan.data, anchors, values, batch["steps"], plan.buffers, finals=plan.finals
        )
        self.finish_pictures(samples)
        device = next(samples[key].device for key, w in plan.windows.items() if w.is_image)
        return map_tensors(partial(sent, device=device), plan.layout(samples))
