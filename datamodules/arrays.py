"""One HDF5 or .npz file for each episode."""

from typing import Any

from ..formats.arrays import ArraysReader, ChannelOrder
from ..formats.source import Roots
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class ArraysDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """One HDF5 or .npz file for each episode, with any names. `keys` says which array is which.

    Args:
        root: A folder with .hdf5, .h5 or .npz files at any depth, or a list of folders.
        channel_order: `standard` if raw frames are RGB and image files look right in a viewer.
            Otherwise the order of the frames that the recorder stored, or gave to OpenCV to encode.
        videos: For each camera that is a video, its path from the episode file's folder. It may
            hold `{stem}`, `{folder}`, `{parent}` and any `{field}` of `metadata`.
        metadata: The path of each episode's JSON file, in the same way. Its name may hold a `*`.
        keep_rows: The key of a truth value for each row. Rows where it is false are left out.
        drop_last: How many rows to leave out at each episode's end. Videos may lack their frames.
        raw_sizes: The (height, width) that frames may have if a row is a flat run of pixels.
        fps: Steps per second.
    """

    reader_class = ArraysReader

    def __init__(
        self,
        root: Roots,
        *,
        channel_order: ChannelOrder = "standard",
        videos: dict[str, str] | None = None,
        metadata: str | None = None,
        keep_rows: str | None = None,
        drop_last: int = 0,
        raw_sizes: list[tuple[int, int]] | None = None,
        fps: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.channel_order, self.videos, self.metadata = channel_order, videos, metadata
        self.keep_rows, self.drop_last = keep_rows, drop_last
        self.raw_sizes, self.fps = raw_sizes, fps
        super().__init__(root=root, **kwargs)
