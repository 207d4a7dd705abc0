"""Batches that travel with uint8 images, and are finished on the device."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..collate import Samples
from ..episodes import AnchorRanges, Anchors, Draws
from ..transforms.chain import Chain
from ..transforms.image_steps import OnFrames, Resize
from .batches import Batches
from .nested import map_tensors
from .sample_plan import SamplePlan

PENDING = "robofeed_pending"


class PendingBatches(Batches):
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
        unchanged = chain.edited(OnFrames, lambda s: replace(s, transforms=(), dtype="uint8"))
        super().__init__(plan, anchors, unchanged, seed, threads)
        self._training = training
        self._chain = self._chain.only(set(plan.features) - self._pictures)
        later = chain.edited(OnFrames, lambda step: replace(step, on_device=True))
        later = later.edited(Resize, lambda s: replace(s, touches=s.touches & set(s.depths)))
        self._later = later.only(self._pictures)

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
        plan.run(self._later, samples, plan.windows, plan.read)
        device = next(samples[key].device for key, w in plan.windows.items() if w.is_image)
        return map_tensors(lambda tensor: tensor.to(device), plan.collator.layout(samples))
