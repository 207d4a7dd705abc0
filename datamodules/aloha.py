"""ALOHA and ACT recordings."""

from typing import Any

from ..formats.aloha import AlohaReader, BaseAction, ChannelOrder
from ..formats.base_action import Smoothing
from ..formats.source import Roots
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class AlohaDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """ALOHA / ACT HDF5, one episode a file.

    Args:
        root: A folder with .hdf5 or .h5 files at any depth, or a list of folders.
        base_action: Append the mobile base's two columns to the action: `auto` if they are
            stored, `always` with zeros where they are not (ACT++'s 16 columns), or `never`.
        base_smoothing: How the base's five-step mean treats an episode's ends. ACT++ checkpoints
            were trained on `zero_padded`; `edge_padded` does not pull the ends to zero.
        base_calibration: Subtract this multiple of the angular velocity from the linear one.
        channel_order: The order of the frames that the recorder stored, or gave to OpenCV to
            encode. ALOHA's gave `rgb`; choose `bgr` if the JPEGs look right in an image viewer.
        skip_mirrored_data: Leave out `mirror_*` files, which else share their source's split.
    """

    reader_class = AlohaReader

    def __init__(
        self,
        root: Roots,
        *,
        base_action: BaseAction = "auto",
        base_smoothing: Smoothing = "zero_padded",
        base_calibration: float = 0.0,
        channel_order: ChannelOrder = "rgb",
        skip_mirrored_data: bool = False,
        **kwargs: Any,
    ) -> None:
        self.base_action, self.base_smoothing = base_action, base_smoothing
        self.base_calibration, self.channel_order = base_calibration, channel_order
        self.skip_mirrored_data = skip_mirrored_data
        super().__init__(root=root, **kwargs)

    @property
    def is_sim(self) -> bool:
        """Whether every episode is marked as simulated. Samples follow their own file's mark."""
        return not self.data.real_robot.any()
