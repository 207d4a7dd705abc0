"""DynaMo's workloads: episodes of 500 steps, windows and chunks of 5, batches of 256."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from harness import ONE_THREAD, OURS, Workload, bare_gather, first_samples, original, shuffled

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


def workloads(folder: Path) -> Iterator[Workload]:
    dataset = Views(400)
    for name, encoder, target in [
        ("60-d states", None, 25),
        ("512-d embeddings", torch.nn.Linear(60, 512), 250),
    ]:
        options = {
            "collate": SliceCollator(WINDOW, WINDOW),
            "encoder": encoder,
            "batch_size": BATCH,
        }
        module = TrajectoryDataModule(dataset=dataset, **options, **ONE_THREAD)
        contenders = {OURS: module.train_dataloader()}
        if dynamo := original("dynamo"):
            source = dynamo.TrajectoryEmbeddingDataset(encoder, dataset) if encoder else dataset
            slices = dynamo.TrajectorySlicerDataset(source, WINDOW, WINDOW)
            found = next(iter(module.predict_dataloader()))
            torch.testing.assert_close(list(found), first_samples(slices, BATCH))
            contenders["original"] = shuffled(slices, BATCH)
        if encoder:
            embeddings = encoder(dataset.fields[0]).detach().flatten(0, 1).numpy()
            contenders["bare gather"] = bare_gather(embeddings.copy(), BATCH, WINDOW)
        yield Workload(f"DynaMo {name}", BATCH, contenders, {"original": target})
