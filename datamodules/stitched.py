"""DPPO's stitched trajectories."""

from typing import Any

from ..formats.source import Roots
from ..formats.stitched import StitchedReader
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class StitchedDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """DPPO's .npz and .pkl files. `unnormalize` also undoes a `normalization.npz` beside them.

    Args:
        root: A file, a folder with `train` and `val` files, or a list of them.
        device: Keep a small dataset on this device and gather batches there; `auto` for the
            Trainer's. With `resident=False` only the batches go there.
    """

    reader_class = StitchedReader
    _older_options = ("device",)

    def __init__(self, root: Roots, *, device: str | None = None, **kwargs: Any) -> None:
        super().__init__(root=root, device=device, **kwargs)
