"""Diffusion Policy replay buffers."""

from typing import Any, ClassVar

from ..formats.source import Roots
from ..formats.zarr import MissingChunks, PushTState, ZarrReader
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class ZarrDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """A Diffusion Policy replay buffer. Needs the `zarr` extra.

    Args:
        root: A .zarr folder, a .zarr.zip file, a real robot's folder with `replay_buffer.zarr` and
            `videos`, or a list of them.
        float_image_max: The value of white in images that are stored as floats. Default: 1 or
            255, by the values.
        missing_chunks: A needed chunk that has no file is an `error`. Choose `fill` for a store
            whose writer leaves out chunks that hold only the fill value.
        pusht_state: In Push-T's buffer, `all` five columns, or the `agent`'s position without the
            block's pose, which an image policy must not see.
    """

    reader_class = ZarrReader
    _once_otherwise: ClassVar = {"pusht_state": ("agent", "all")}

    def __init__(
        self,
        root: Roots,
        *,
        float_image_max: float | None = None,
        missing_chunks: MissingChunks = "error",
        pusht_state: PushTState = "all",
        **kwargs: Any,
    ) -> None:
        self.float_image_max, self.missing_chunks = float_image_max, missing_chunks
        self.pusht_state = pusht_state
        super().__init__(root=root, **kwargs)
