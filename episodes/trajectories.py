"""Datasets of whole trajectories, and their split, in DynaMo's calling convention."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Dataset

from .errors import DatasetError
from .splits import deal


class TrajectoryDataset(Dataset, ABC):
    """Episodes whose fields are (observations, actions, *others), each with time first."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of episodes."""

    @abstractmethod
    def get_seq_length(self, idx: int) -> int:
        """The number of steps in an episode."""

    @abstractmethod
    def get_frames(self, idx: int, frames: Sequence[int]) -> Sequence[Any]:
        """The fields of an episode at the given steps."""

    def __getitem__(self, index: int) -> Sequence[Any]:
        return self.get_frames(index, range(self.get_seq_length(index)))

    def get_all_actions(self) -> torch.Tensor:
        """The actions of every episode, end to end, without any storage padding."""
        lengths = map(self.get_seq_length, range(len(self)))
        return torch.cat([torch.as_tensor(self[i][1])[:n] for i, n in enumerate(lengths)])


class TrajectorySubset(TrajectoryDataset):
    """Some episodes of a trajectory dataset."""

    def __init__(self, dataset: TrajectoryDataset, indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sequence[Any]:
        # A dataset that merely has our two methods need not support indexing.
        if getattr(type(self.dataset), "__getitem__", Dataset.__getitem__) is Dataset.__getitem__:
            return super().__getitem__(index)
        return self.dataset[self.indices[index]]

    def get_seq_length(self, idx: int) -> int:
        return self.dataset.get_seq_length(self.indices[idx])

    def get_frames(self, idx: int, frames: Sequence[int]) -> Sequence[Any]:
        return self.dataset.get_frames(self.indices[idx], frames)


def random_split_traj(
    dataset: TrajectoryDataset, lengths: Sequence[int], generator: torch.Generator | None = None
) -> list[TrajectorySubset]:
    """Split whole episodes at random into disjoint subsets of the given sizes."""
    if sum(lengths) != len(dataset) or min(lengths, default=0) < 0:
        raise DatasetError(
            f"lengths: expected sizes from 0 that add up to the dataset's {len(dataset)} "
            f"episodes, found {list(lengths)}."
        )
    return [TrajectorySubset(dataset, part) for part in deal(lengths, generator)]


def split_traj_datasets(
    dataset: TrajectoryDataset, train_fraction: float = 0.95, random_seed: int = 42
) -> tuple[TrajectorySubset, TrajectorySubset]:
    """Split into training and validation episodes. The training share rounds down."""
    size = int(train_fraction * len(dataset))
    if not (size >= 1 and train_fraction <= 1):
        raise DatasetError(
            f"train_fraction: expected a share up to 1 that leaves at least one of the "
            f"{len(dataset)} episodes for training, found {train_fraction}."
        )
    generator = torch.Generator().manual_seed(random_seed)
    train, val = random_split_traj(dataset, [size, len(dataset) - size], generator)
    return train, val
