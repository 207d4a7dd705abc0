"""DynaMo's workloads: episodes of 500 steps, windows and chunks of 5, batches of 256."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import floors
import torch
from harness import Peer, Workload, original

from robofeed.collate import SliceCollator
from robofeed.datamodules import TrajectoryDataModule
from robofeed.episodes import TrajectoryDataset

BATCH, WINDOW, EPISODE_STEPS = 256, 5, 500


class Views(TrajectoryDataset):
    """Gives whole episodes as views, which is the original slicer's best case."""

    def __init__(self, episodes: int, width: int = 60) -> None:
        generator = torch.Generator().manual_seed(0)
        self.fields = [
            torch.rand(episodes, EPISODE_STEPS, n, generator=generator) for n in (width, 9)
        ]

    def __len__(self) -> int:
        return len(self.fields[0])

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        return [field[index] for field in self.fields]

    def get_seq_length(self, idx: int) -> int:
        return EPISODE_STEPS

    def get_frames(self, idx: int, frames: Sequence[int]) -> list[torch.Tensor]:
        return [field[idx, frames] for field in self.fields]


def floor(dataset: Views, encoder: torch.nn.Module | None) -> floors.Floor:
    states, actions = (field.flatten(0, 1) for field in dataset.fields)
    observed = encoder(states).detach() if encoder else states
    return floors.copying(
        (observed.numpy().copy(), range(1 - WINDOW, 1)), (actions.numpy().copy(), range(WINDOW))
    )


def slices(dynamo: Any, dataset: Views, encoder: torch.nn.Module | None) -> Any:
    source = dynamo.TrajectoryEmbeddingDataset(encoder, dataset) if encoder else dataset
    return dynamo.TrajectorySlicerDataset(source, WINDOW, WINDOW)


def workloads(folder: Path) -> Iterator[Workload]:
    dataset, dynamo = Views(400), original("dynamo")
    for name, encoder, target in [
        ("60-d states", None, 35),
        ("512-d embeddings", torch.nn.Linear(60, 512), 250),
    ]:
        collate = SliceCollator(WINDOW, WINDOW)
        yield Workload(
            f"DynaMo {name}",
            BATCH,
            partial(TrajectoryDataModule, dataset=dataset, collate=collate, encoder=encoder),
            partial(floor, dataset, encoder),
            list,
            dynamo and Peer("DynaMo", partial(slices, dynamo, dataset, encoder), tolerance=1e-5),
            {"peer": target},
        )
