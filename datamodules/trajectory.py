"""The DynaMo family's directories, and users' own trajectory datasets."""

from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from ..episodes import ACTION, DatasetError, Reader
from ..formats.trajectory import TrajectoryReader
from ..formats.trajectory.dataset import TrajectoryDatasetReader
from .base import FormatDataModule, Roots
from .hooks import Stage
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
        super().__init__(root=root or [], **kwargs)
        if (root is None) == (dataset is None):
            found = "neither" if root is None else "both"
            raise DatasetError(f"Expected `root` or `dataset`, found {found}.")
        if dataset is not None and (relative or action_scale):
            raise DatasetError("`relative` and `action_scale` need a `root`, found a `dataset`.")
        self.dataset, self.relative, self.action_scale = dataset, relative, action_scale

    def open_reader(self, root: Path) -> TrajectoryReader:
        return TrajectoryReader(root, self.relative, self.action_scale, self._cache)

    def get_all_actions(self, split: Stage = "train") -> torch.Tensor:
        """The actions of one split, or of all for `predict`, end to end and not normalized."""
        blocks = self.data.blocks(ACTION, self._indices(split))
        empty = torch.empty(0, *self.data.feature(ACTION).shape)
        return torch.cat([empty, *(torch.from_numpy(values) for *_, values in blocks)])

    def _open_readers(self, roots: Roots, option: str) -> list[Reader]:
        if self.dataset is not None and option == "root":
            return [TrajectoryDatasetReader(self.dataset)]
        return super()._open_readers(roots, option)
