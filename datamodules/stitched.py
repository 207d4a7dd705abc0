"""DPPO's stitched trajectories."""

from pathlib import Path
from typing import Any

import torch

from ..episodes import AnchorRanges, DatasetError
from ..formats.stitched import StitchedReader
from ..pipeline.batches import Batches
from ..pipeline.device_batches import DeviceBatches, copy_to_device
from ..pipeline.image_batches import ImageBatcher
from ..transforms.encoding import best_device
from .base import FormatDataModule, Roots
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class StitchedDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """DPPO's .npz and .pkl files. `unnormalize` also undoes a `normalization.npz` beside them.

    Args:
        root: A file, a folder with `train` and `val` files, or a list of them.
        device: Keep a small dataset on this device and gather batches there; `auto` for the
            Trainer's. It rules out workers, pinning, resizing and image transforms.
    """

    reader_class = StitchedReader

    def __init__(self, root: Roots, *, device: str | None = None, **kwargs: Any) -> None:
        super().__init__(root=root, **kwargs)
        self.device = device
        self._on_device: dict[torch.device, dict[str, torch.Tensor]] = {}
        if device is not None:
            ruled_out = ("num_workers", "pin_memory", "image_size", "augment", "images_on_device")
            on_images = any(map(callable, self.transforms))
            for option in ruled_out + ("transforms",) * on_images:
                if getattr(self, option):
                    raise DatasetError(f"Expected `device` or `{option}`, found both. Drop one.")
            self.num_workers, self.pin_memory = 0, False

    def open_reader(self, root: Path) -> StitchedReader:
        return StitchedReader(root, self._cache)

    def _batches_of(self, anchors: AnchorRanges, training: bool, threads: int) -> Batches:
        if self.device is None:
            return super()._batches_of(anchors, training, threads)
        if self.device != "auto":
            device = torch.device(self.device)
        else:
            device = self.trainer.strategy.root_device if self.trainer else best_device()
        if device not in self._on_device:
            self._on_device = {device: copy_to_device(self._plan, device)}
        pipeline = self._image_pipeline(training)
        floats, images = pipeline.dtype == "float32", ImageBatcher(self._plan, pipeline)
        arguments = self._plan, anchors, images, self.normalizer, self.seed
        return DeviceBatches(self._on_device[device], device, floats, *arguments)
