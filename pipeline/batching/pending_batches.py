"""Batches that travel with uint8 images, and are finished on the device."""

from collections.abc import Mapping
from functools import partial
from typing import Any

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
        anchors = samples.anchors
        return {
            "values": samples.values,
            "steps": samples.steps,
            "anchors": [anchors.episodes, anchors.steps, anchors.lengths],
            "draws": [anchors.draws.seed, anchors.draws.numbers, anchors.draws.batch_number],
            PENDING: "train" if self._training else "evaluate",
        }

    def finished(self, batch: Mapping[str, Any]) -> Any:
        plan, (episodes, steps, lengths) = self.plan, batch["anchors"]
        anchors = Anchors(episodes, steps, lengths, Draws(*batch["draws"]))
        samples = Samples(plan.data, anchors, dict(batch["values"]), batch["steps"], plan.buffers)
        self.finish_pictures(samples)
        device = next(samples[key].device for key, w in plan.windows.items() if w.is_image)
        return map_tensors(partial(sent, device=device), plan.layout(samples))
