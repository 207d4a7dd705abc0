"""HMA's workload: 200k latents of 4x32x32, windows of 12 with actions and masks, batches of 32."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import ONE_THREAD, OURS, Workload, original, quietly, shuffled

from robofeed.collate import MaskGitCollator
from robofeed.datamodules import MemmapDataModule

BATCH, WINDOW, EPISODE_STEPS = 32, 12, 500


def write(folder: Path, steps: int, side: int = 32) -> Path:
    (folder / "actions").mkdir(parents=True)
    random = np.random.default_rng(0)
    with (folder / "video.bin").open("wb") as file:
        block = random.normal(size=(10_000, 4, side, side)).astype(np.float16)
        for _ in range(steps // len(block)):
            block.tofile(file)
    random.standard_normal((steps, 7), np.float32).tofile(folder / "actions/actions.bin")
    (np.arange(steps, dtype=np.int32) // EPISODE_STEPS).tofile(folder / "segment_ids.bin")
    metadata = {"name": "bridge", "num_images": steps, "h": side, "w": side, "action_dim": 7}
    (folder / "metadata.json").write_text(json.dumps(metadata | {"latent_channels": 4}))
    return folder


def workloads(folder: Path) -> Iterator[Workload]:
    root = write(folder / "hma", 200_000)
    module = MemmapDataModule(root, collate=MaskGitCollator(WINDOW), batch_size=BATCH, **ONE_THREAD)
    contenders = {OURS: module.train_dataloader()}
    if hma := original("hma"):
        from load import genie_config

        dataset = quietly(hma.RawFeatureDataset, root, WINDOW, use_actions=True)
        collate = hma.get_maskgit_collator_feature(genie_config())
        found, expected = (
            next(iter(module.predict_dataloader())),
            collate([dataset[i] for i in range(BATCH)]),
        )
        for key in ("input_ids", "labels", "action_ids"):
            torch.testing.assert_close(found[key], expected[key], rtol=0, atol=0)
        contenders["original"] = shuffled(dataset, BATCH, collate_fn=collate)
    yield Workload("HMA with masks", BATCH, contenders, {"original": 3})
