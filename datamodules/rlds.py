"""RLDS and Open X-Embodiment shards."""

from typing import Any, ClassVar

from ..formats.rlds import RldsReader
from ..formats.rlds.last_step import LastStep
from ..formats.source import Roots
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class RldsDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """RLDS shards, with random access and without TensorFlow.

    Args:
        root: The folder with `dataset_info.json`, one of the two above it, or a list.
        last_step: RLDS calls the last step's action invalid, yet many datasets store a real one.
            `auto` drops that step only where it is plainly filler.
    """

    reader_class = RldsReader
    _once_otherwise: ClassVar = {"last_step": ("auto", "keep")}

    def __init__(self, root: Roots, *, last_step: LastStep = "auto", **kwargs: Any) -> None:
        self.last_step = last_step
        super().__init__(root=root, **kwargs)
