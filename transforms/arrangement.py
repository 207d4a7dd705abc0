"""`pad_to` and `camera_slots`: fixed widths and fixed cameras, whatever a dataset has."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from ..episodes import Window
from ..episodes.devices import sent
from ..episodes.errors import DatasetError, listing, mismatch
from ..storage.samples import Samples
from .frames import OnSomeCameras
from .value_steps import Pad

Slots = Mapping[str, str | None]


class LaysOut(Protocol):
    """A collator, which this package does not import."""

    slot_masks: ClassVar[tuple[str, ...]]

    def layout(self, samples: Samples) -> Any: ...


@dataclass(frozen=True)
class Arrangement:
    """The loaders and the robot both lay batches out through this.

    Attributes:
        widths: For a feature, its own width and its padded one.
        slots: For each slot's feature name, its camera, or None.
        empty_sizes: The (height, width) of empty slots that are not as large as the first camera.
    """

    widths: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    slots: Slots = field(default_factory=dict)
    empty_sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @property
    def step(self) -> Pad:
        return Pad(frozenset(self.widths), self.widths, {})

    def real_columns(self, name: str) -> torch.Tensor:
        return _is_real(1, *self.widths[name])[0]

    def laid_out(self, collator: LaysOut, windows: Mapping[str, Window], samples: Samples) -> Any:
        """Stacked cameras get their places before the layout, and a dict its names and masks after."""
        if not (self.widths or self.slots):
            return collator.layout(samples)
        values, keys, stacked = dict(samples.values), {}, None
        for key, window in windows.items():
            if isinstance(window.feature, str):
                keys.setdefault(window.feature, key)
            elif set(window.feature) <= set(self.slots.values()):
                cameras = dict(zip(window.feature, values[key].unbind(2), strict=True))
                values[key] = stacked = _stacked(self.in_slots(cameras))
        real = {name: own for name, (own, _) in self.widths.items()}
        batch = collator.layout(replace(samples, values=values, widths=real))
        if isinstance(batch, dict):
            size = len(samples.anchors.steps)
            renamed = self._rename(batch, keys)
            if (images := stacked if renamed is None else renamed) is not None:
                batch |= self._slot_masks(collator.slot_masks, size, images)
            for name, (own, padded) in self.widths.items():
                if (key := keys.get(name)) in batch and f"{key}_mask" not in batch:
                    batch[f"{key}_mask"] = sent(_is_real(size, own, padded), batch[key].device)
        return batch

    def in_slots(self, cameras: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Each slot's images. No two share their memory."""
        like, given = next(iter(cameras.values())), {}
        for slot, camera in self.slots.items():
            size = self.empty_sizes.get(slot, like.shape[-2:])
            images = like.new_zeros(*like.shape[:-2], *size) if camera is None else cameras[camera]
            given[slot] = images.clone() if any(images is own for own in given.values()) else images
        return given

    def _rename(self, batch: dict[str, Any], keys: Mapping[str, str]) -> torch.Tensor | None:
        """Gives one slot's images, or None if the batch has no camera under its own key."""
        own = {c: keys[c] for c in self.slots.values() if c and keys.get(c) in batch}
        if not own:
            return None
        pads = {camera: batch.pop(f"{key}_is_pad", None) for camera, key in own.items()}
        filled = self.in_slots({camera: batch.pop(key) for camera, key in own.items()})
        for slot, camera in self.slots.items():
            batch[slot] = filled[slot]
            if (is_pad := pads[camera or next(iter(own))]) is not None:
                batch[f"{slot}_is_pad"] = is_pad.clone() if camera else torch.ones_like(is_pad)
        return next(iter(filled.values()))

    def _slot_masks(
        self, endings: Sequence[str], size: int, images: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return {
            slot + ending: images.new_full((size,), bool(camera), dtype=torch.bool)
            for slot, camera in self.slots.items()
            for ending in endings
        }


def for_real_cameras(transforms: Sequence[Any], slots: Slots) -> list[Any]:
    """A transform may name a slot in place of its camera, as one for a whole mixture has to."""
    resolved = list(transforms)
    for place, transform in enumerate(transforms if slots else ()):
        if isinstance(transform, OnSomeCameras) and transform.cameras:
            resolved[place] = copy(transform)
            resolved[place].cameras = cameras_for(transform.cameras, slots)
    return resolved


def cameras_for(names: Sequence[str], slots: Slots) -> list[str]:
    for name in (name for name in names if slots.get(name)):
        if others := [slot for slot in slots if slots[slot] == slots[name] and slot != name]:
            raise DatasetError(
                f"{name!r}: expected a camera of its own, to be sized or transformed apart, found "
                f"that it shares one with {listing(others)}. Give the array a second name in `keys`."
            )
    return list(filter(None, (slots.get(name, name) for name in names)))


def _stacked(slots: Mapping[str, torch.Tensor]) -> torch.Tensor:
    sizes = {slot: tuple(images.shape[-2:]) for slot, images in slots.items()}
    if len(set(sizes.values())) > 1:
        fix = "Give them one `image_size`."
        raise mismatch("camera_slots", "frames", "one size, since they are stacked", sizes, fix)
    return torch.stack(list(slots.values()), 2)


def _is_real(samples: int, own: int, padded: int) -> torch.Tensor:
    mask = np.zeros((samples, padded), bool)
    mask[:, :own] = True
    return torch.from_numpy(mask)
