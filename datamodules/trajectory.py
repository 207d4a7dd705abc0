"""The DynaMo family's directories, and users' own trajectory datasets."""

from typing import Any

import torch
from torch.utils.data import Dataset

from ..episodes import ACTION
from ..formats.source import Roots
from ..formats.trajectory import TrajectoryReader
from ..pipeline.loading.host import Stage
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class TrajectoryDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """Push-T, block push, kitchen, LIBERO goal, Cube, DINO-WM's sets, or a `TrajectoryDataset`.

    Args:
        root: The dataset's folder, or a list of them.
        dataset: In place of `root`: anything with a length, `get_seq_length` and `get_frames`.
        relative: Read Push-T's `rel_actions.pth` in place of `abs_actions.pth`.
        action_scale: What stored actions are divided by. Default: 0.03 for block push, 100 for
            DINO-WM's Push-T, else 1. `unnormalize` undoes it.
    """

    reader_class = TrajectoryReader

    def __init__(
        self,
        root: Roots | None = None,
        *,
        dataset: Dataset | None = None,
        relative: bool = False,
        action_scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.dataset, self.relative, self.action_scale = dataset, relative, action_scale
        super().__init__(root=root or [], **kwargs)

    def get_all_actions(self, split: Stage = "train") -> torch.Tensor:
        """The actions of one split, or of all for `predict`, end to end and not normalized."""
        blocks = self.data.blocks(ACTION, self.feed.indices(split))
        empty = torch.empty(0, *self.data.feature(ACTION).shape)
        return torch.cat([empty, *(torch.from_numpy(values) for *_, values in blocks)])
