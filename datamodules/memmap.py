"""HMA and 1X directories."""

from typing import Any

import numpy as np

from ..episodes import ACTION
from ..formats.memmap import MemmapReader
from ..formats.source import Roots
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class MemmapDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """HMA and 1X folders of latents, tokens or raw pixels.

    Args:
        root: A folder with `video.bin`, a list of them, or the folder above. Among several, names
            that start or end with `train`, `val` or `test` give the stored split.
        domain: The dataset's name, in place of the stored one.
        filter_interrupts: Cut episodes where the segment id changes. Else a file is one episode.
        use_raw_image_as_latent: Serve raw pixels as latents of (3, 32, 32) in [-0.5, 0.5].
    """

    reader_class = MemmapReader

    def __init__(
        self,
        root: Roots,
        *,
        domain: str | None = None,
        filter_interrupts: bool = True,
        use_raw_image_as_latent: bool = False,
        **kwargs: Any,
    ) -> None:
        self.domain, self.filter_interrupts = domain, filter_interrupts
        self.use_raw_image_as_latent = use_raw_image_as_latent
        super().__init__(root=root, **kwargs)

    @property
    def action_stat(self) -> list[list[float]]:
        """The actions' [mean, population deviation], as HMA's models take them."""
        self.data.feature(ACTION, "`action_stat`")
        stats = self.stats[ACTION]
        shrink = np.sqrt(1 - 1 / stats["count"]) if "count" in stats else 1
        return [stats["mean"].tolist(), (stats["std"] * shrink).tolist()]
