"""RLDS and Open X-Embodiment shards."""

from typing import Any

from ..formats.rlds import RldsReader
from ..formats.source import Roots
from .base import FormatDataModule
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
