"""DPPO's workloads, in batches of 256: 1M steps of states, and 20k steps of two 96x96 cameras."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import (
    ONE_THREAD,
    OURS,
    Workload,
    bare_gather,
    first_samples,
    original,
    quietly,
    shuffled,
)

from robofeed.collate import SequenceCollator, TransitionCollator
from robofeed.datamodules import StitchedDataModule

BATCH, EPISODE_STEPS = 256, 500


def write(path: Path, steps: int, images: bool = False) -> Path:
    random = np.random.default_rng(0)
    arrays = {
        "states": random.standard_normal((steps, 23), np.float32),
        "actions": random.standard_normal((steps, 7), np.float32),
        "rewards": random.random(steps, np.float32),
        "terminals": np.arange(steps) % (2 * EPISODE_STEPS) == EPISODE_STEPS - 1,
        "traj_lengths": np.full(steps // EPISODE_STEPS, EPISODE_STEPS),
    }
    if images:
        arrays["images"] = random.integers(0, 256, (steps, 6, 96, 96), np.uint8)
    np.savez(path, **arrays)
    return path


def workloads(folder: Path) -> Iterator[Workload]:
    states, images = write(folder / "states.npz", 10**6), write(folder / "images.npz", 20_000, True)
    returns = {"discount_factor": 0.99, "get_mc_return": True}
    frames = {"cond_steps": 2, "img_cond_steps": 2, "use_img": True}
    for name, path, options, target in [
        ("states", states, {}, 50),
        ("transitions with returns", states, returns, 50),
        ("images", images, frames, 4.5),
    ]:
        is_q = options is returns
        collate = (TransitionCollator if is_q else SequenceCollator)(horizon_steps=4, **options)
        module = StitchedDataModule(path, collate=collate, batch_size=BATCH, **ONE_THREAD)
        contenders = {OURS: module.train_dataloader()}
        if dppo := original("dppo"):
            kind = dppo.StitchedSequenceQLearningDataset if is_q else dppo.StitchedSequenceDataset
            dataset = quietly(kind, str(path), horizon_steps=4, device="cpu", **options)
            found, expected = next(iter(module.predict_dataloader())), first_samples(dataset, BATCH)
            torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)
            contenders["original"] = shuffled(dataset, BATCH)
        if options is frames:
            contenders["bare gather"] = bare_gather(np.load(path)["images"], BATCH, 2)
        yield Workload(f"DPPO {name}", BATCH, contenders, {"original": target})
