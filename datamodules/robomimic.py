"""robomimic, MimicGen, LIBERO and Isaac Lab demonstrations."""

from pathlib import Path
from typing import Any, Literal

from ..episodes.errors import check_choice
from ..formats.robomimic import RobomimicReader
from ..transforms import Reorient
from .base import FormatDataModule, Roots
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin

_ORIENTATIONS = {
    "none": [],
    "flip": [Reorient("flip_vertical")],
    "rotate": [Reorient("rotate_180")],
}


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
        orientation: Literal["none", "flip", "rotate"] = "none",
        **kwargs: Any,
    ) -> None:
        super().__init__(root=root, **kwargs)
        check_choice("orientation", orientation, _ORIENTATIONS)
        self.mask, self.orientation = mask, orientation

    def open_reader(self, root: Path) -> RobomimicReader:
        return RobomimicReader(root, self.mask, self._cache)

    def _all_transforms(self) -> list[Any]:
        # As a transform, it also reaches the Processor: the simulator's frames are upside down too.
        return _ORIENTATIONS[self.orientation] + self.transforms
