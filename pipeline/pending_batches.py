"""Batches that travel with uint8 images, and are finished on the device."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..collate import Samples
from ..episodes import Anchors, Draws
from ..transforms.image_pipeline import ImagePipeline
from .batches import Batches
from .image_batches import ImageBatcher
from .nested import map_tensors
from .sample_plan import SamplePlan

PENDING = "robofeed_pending"


class PendingBatches(Batches):
    """Gives a dict that `finish` lays out. Only its `values` are tensors, so only they travel."""

    def __init__(self, training: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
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


def finish(
    pending: Mapping[str, Any], plan: SamplePlan, images: ImageBatcher, pipeline: ImagePipeline
) -> Any:
    draws, (episodes, steps, lengths) = Draws(*pending["draws"]), pending["anchors"]
    frames = {
        key: pending["values"][key] for key, window in plan.windows.items() if window.is_image
    }
    values = pending["values"] | images.by_camera(
        frames, partial(pipeline.finish_on_device, draws=draws)
    )
    samples = Samples(
        plan.data, Anchors(episodes, steps, lengths, draws), values, pending["steps"], plan.buffers
    )
    device = next(iter(frames.values())).device
    return map_tensors(lambda tensor: tensor.to(device), plan.collator.layout(samples))
