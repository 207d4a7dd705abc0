"""HMA's workload: 200k latents of 4x32x32, windows of 12 with actions and masks, batches of 32."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import floors
import numpy as np
import torch
from harness import Peer, Workload, once, original

from robofeed.collate import MaskGitCollator
from robofeed.datamodules import MemmapDataModule

BATCH, WINDOW, EPISODE_STEPS = 32, 12, 500
STRIDE, SCALE = 2, 0.18215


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


def floor(root: Path) -> floors.Floor:
    """The latents widened to float32, once and with their channels left first."""
    latents = np.fromfile(root / "video.bin", np.float16).reshape(-1, 4, 32, 32)
    copying, buffers = (
        floors.copying((latents, range(0, WINDOW * STRIDE, STRIDE))),
        floors.Buffers(),
    )

    def read(indices: np.ndarray) -> Iterator[np.ndarray]:
        for halves in copying(indices):
            out = torch.from_numpy(buffers(halves.shape, np.float32))
            yield out.copy_(torch.from_numpy(halves)).numpy()

    return floors.Floor(len(latents), read)


def theirs(root: Path) -> Peer | None:
    if (hma := original("hma")) is None:
        return None
    from load import genie_config

    def comparable(*batches: Any) -> tuple[Any, ...]:
        return tuple([batch[k] for k in ("input_ids", "labels", "action_ids")] for batch in batches)

    return Peer(
        "HMA",
        partial(hma.RawFeatureDataset, root, WINDOW, use_actions=True),
        comparable,
        collate=lambda: hma.get_maskgit_collator_feature(genie_config()),
    )


def workloads(folder: Path) -> Iterator[Workload]:
    root = once(write, folder / "hma", 200_000)
    yield Workload(
        "HMA latents with masks",
        BATCH,
        partial(MemmapDataModule, root, collate=MaskGitCollator(WINDOW)),
        partial(floor, root),
        lambda batch: [batch["labels"].reshape(-1, WINDOW, 32, 32, 4).movedim(-1, 2) / SCALE],
        theirs(root),
        {"peer": 4},
    )
