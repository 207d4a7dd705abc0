"""robomimic, MimicGen, LIBERO and Isaac Lab demonstrations."""

from typing import Any

from ..formats.robomimic import Orientation, RobomimicReader
from ..formats.source import Roots
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class RobomimicDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """HDF5 files of `data/demo_<i>` groups. `mask/train` and `mask/valid` are the stored split.

    Args:
        root: A file, a folder of them such as a LIBERO suite, or a list.
        mask: Use only the demos of this mask: robomimic's `filter_key`.
        orientation: LIBERO stores frames upside down. `flip` gives the true view, and `rotate` the
            mirrored one that OpenVLA's and LeRobot's checkpoints expect.
    """

    reader_class = RobomimicReader

    def __init__(
        self,
        root: Roots,
        *,
        mask: str | None = None,
        orientation: Orientation = "none",
        **kwargs: Any,
    ) -> None:
        self.mask, self.orientation = mask, orientation
        super().__init__(root=root, **kwargs)
