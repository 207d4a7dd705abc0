"""ROS 2 bags and MCAP files."""

from typing import Any

from ..formats.mcap import DEFAULT_FPS, DEFAULT_MAX_AGE, MaxAge, McapReader
from ..formats.source import Roots
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class McapDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """ROS 2 bags and MCAP files, one episode each, without ROS. `keys` names topics and fields.

    Args:
        root: A folder with bags or .mcap files at any depth, one of them, or a list.
        fps: Steps in a second. Each step takes the latest message of every topic.
        max_age: The most seconds by which that message may be older than its step, or None for
            no limit. A dict gives single topics their own.
        unpack_images: Copy the images that lie in compressed chunks into the cache, still encoded.
            Otherwise each frame costs unpacking its whole chunk.
    """

    reader_class = McapReader

    def __init__(
        self,
        root: Roots,
        *,
        fps: float = DEFAULT_FPS,
        max_age: MaxAge = DEFAULT_MAX_AGE,
        unpack_images: bool = True,
        **kwargs: Any,
    ) -> None:
        self.fps, self.max_age, self.unpack_images = fps, max_age, unpack_images
        super().__init__(root=root, **kwargs)
