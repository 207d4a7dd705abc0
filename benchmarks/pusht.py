"""The Push-T sample's first 25 episodes with images: windows of 16, batches of 16.

Diffusion Policy is not on PyPI, so the baseline is a plain read of each window through zarr.
robofeed unpacks the images into its cache once, before the measurement.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import zarr
from harness import ONE_THREAD, OURS, Workload, first_samples, shuffled

from robofeed.collate import HorizonCollator
from robofeed.datamodules import ZarrDataModule

EPISODES, HORIZON, BEFORE, AFTER, BATCH = 25, 16, 1, 7, 16


class PlainWindows(torch.utils.data.Dataset):
    def __init__(self, root: Path) -> None:
        group = zarr.open(str(root), mode="r")
        self.arrays = [group[f"data/{key}"] for key in ("img", "state", "action")]
        ends = [0, *group["meta/episode_ends"][:EPISODES]]
        self.rows = [
            np.arange(start, start + HORIZON).clip(ends[e], ends[e + 1] - 1)
            for e in range(EPISODES)
            for start in range(ends[e] - BEFORE, ends[e + 1] - HORIZON + AFTER + 1)
        ]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        rows = self.rows[index]
        images, *others = (array[rows[0] : rows[-1] + 1][rows - rows[0]] for array in self.arrays)
        return [np.moveaxis(images, -1, 1) / np.float32(255), *others]


def workloads(folder: Path) -> Iterator[Workload]:
    if "ROBOFEED_REFERENCE" not in os.environ:
        return
    root = Path(
        os.environ["ROBOFEED_REFERENCE"], "samples/zarr-pusht-cchi/pusht_cchi_v7_replay.zarr"
    )
    options = {
        "collate": HorizonCollator(HORIZON, BEFORE, AFTER),
        "normalize": {},
        "batch_size": BATCH,
    }
    module, plain = (
        ZarrDataModule(root, max_episodes=EPISODES, **options, **ONE_THREAD),
        PlainWindows(root),
    )
    found = next(iter(module.predict_dataloader()))
    found = [found[key] for key in ("observation.images.img", "observation.state", "action")]
    torch.testing.assert_close(found, first_samples(plain, BATCH), rtol=0, atol=0)
    contenders = {OURS: module.train_dataloader(), "plain zarr": shuffled(plain, BATCH)}
    yield Workload("Push-T zarr with images, float32", BATCH, contenders, {"plain zarr": 20})
