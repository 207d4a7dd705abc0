"""Any collator's batch as the inputs and targets of the built-in policy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..collate import Batch, Transition, TransitionWithReturn
from ..episodes import ACTION, LATENT, STATE, DatasetError
from ..episodes.features import CAMERA_PREFIX


class Examples(NamedTuple):
    """Images that end in (3, height, width), other inputs, and (batch, steps, width) actions."""

    images: list[torch.Tensor]
    vectors: list[torch.Tensor]
    actions: torch.Tensor
    is_pad: torch.Tensor | None = None

    @property
    def sizes(self) -> dict[str, int]:
        """What a network has to know to take these."""
        return {
            "frames": sum(images[0].shape[:-3].numel() for images in self.images),
            "inputs": sum(vector[0].numel() for vector in self.vectors),
            "action_steps": self.actions.shape[1],
            "action_dim": self.actions.shape[2],
        }


def inputs_of(features: Mapping[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The images and the other inputs in a dict of features."""
    cameras = [
        n for n in features if n.startswith(CAMERA_PREFIX) and not n.endswith(("_is_pad", "_mask"))
    ]
    return [features[n] for n in cameras], [features[n] for n in (STATE, LATENT) if n in features]


def as_examples(batch: Any) -> Examples:
    if isinstance(batch, Mapping) and "image_mask" in batch:
        images = [frames.movedim(-1, -3) for frames in batch["image"].values()]
        return Examples(images, [batch["state"]], batch["actions"])
    if isinstance(batch, Mapping) and "embodiment_id" in batch and "video" in batch:
        return Examples([batch["video"].movedim(-1, -3)], [batch["state"]], batch[ACTION])
    if isinstance(batch, Mapping) and "image_grid_thw" in batch:
        raise DatasetError(
            "Expected frames, found a backbone's patches. Drop the collator's `processor`."
        )
    if isinstance(batch, Mapping) and "pixel_values" in batch:
        images = batch["pixel_values"].unflatten(1, (-1, 6))[:, :, 3:] / 2 + 0.5
        return Examples([images], [batch["proprio"]], batch["actions"])
    if isinstance(batch, Mapping) and ACTION in batch:
        return Examples(*inputs_of(batch), batch[ACTION], batch.get(f"{ACTION}_is_pad"))
    if isinstance(batch, Mapping) and "action_ids" in batch:
        first_frame = batch["labels"][:, : batch["h"][0] * batch["w"][0]]
        inputs = first_frame if first_frame.is_floating_point() else first_frame.log1p() / 10
        return Examples([], [inputs], batch["action_ids"])
    if isinstance(batch, Batch | Transition | TransitionWithReturn):
        images = (
            [batch.conditions["rgb"].unflatten(2, (-1, 3))] if "rgb" in batch.conditions else []
        )
        return Examples(images, [batch.conditions["state"]], batch.actions)
    if isinstance(batch, tuple | list) and len(batch) == 4 and batch[1].ndim == 2:
        images, qpos, actions, is_pad = batch
        return Examples([images] if images.numel() else [], [qpos], actions, is_pad)
    if isinstance(batch, tuple | list) and len(batch) >= 2 and batch[1].ndim == 3:
        is_image = batch[0].ndim >= 5 and batch[0].shape[-3] == 3
        return Examples([batch[0]] * is_image, [batch[0]] * (not is_image), batch[1])
    found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
    raise DatasetError(
        f"The built-in policy expected a batch with actions from one of robofeed's collators, "
        f"found {found}. Give a model of your own with --model."
    )
