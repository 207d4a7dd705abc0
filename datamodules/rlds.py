"""RLDS and Open X-Embodiment shards."""

from pathlib import Path
from typing import Any

from ..formats.rlds import RldsReader
from .base import FormatDataModule, Roots
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class RldsDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """Local RLDS shards, with random access and without TensorFlow.

    Args:
        root: The folder with `dataset_info.json`, one of the two above it, or a list.
    """

    reader_class = RldsReader

    def __init__(self, root: Roots, **kwargs: Any) -> None:
        super().__init__(root=root, **kwargs)

    def open_reader(self, root: Path) -> RldsReader:
        return RldsReader(root, self._cache)
