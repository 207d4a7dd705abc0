"""D4RL's and OGBench's offline RL datasets."""

from typing import Any

from ..formats.d4rl import D4rlReader, Layout
from ..formats.source import Roots
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class D4rlDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """Flat arrays in one HDF5 or .npz file. A `-val` file beside it is the stored split.

    Args:
        root: A file, a folder with just one, or a list of them.
        layout: With `ogbench`, the row of a `terminals` flag is only the final observation. `auto`
            takes an .npz file for that if it has no rewards, timeouts or next observations.
        max_episode_steps: The environment's step limit, for a file that has no `timeouts`.
    """

    reader_class = D4rlReader

    def __init__(
        self,
        root: Roots,
        *,
        layout: Layout = "auto",
        max_episode_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.layout, self.max_episode_steps = layout, max_episode_steps
        super().__init__(root=root, **kwargs)
