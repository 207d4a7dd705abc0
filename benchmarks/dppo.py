"""DPPO's workloads, in batches of 256: 1M steps of states, and 20k steps of two 96x96 cameras."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import floors
import numpy as np
from harness import Peer, Workload, once, original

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
    states = once(write, folder / "states.npz", 10**6)
    images = once(write, folder / "images.npz", 20_000, True)
    returns = {"discount_factor": 0.99, "get_mc_return": True}
    frames = {"cond_steps": 2, "img_cond_steps": 2, "use_img": True}
    for name, path, options, observed, targets in [
        ("states", states, {}, {"state": ("states", [0])}, {"peer": 70}),
        (
            "transitions with returns",
            states,
            returns,
            {"state": ("states", [0]), "next_state": ("states", [4])},
            {"peer": 70},
        ),
        (
            "images, uint8",
            images,
            frames,
            {"rgb": ("images", [-1, 0])},
            {"peer": 4.5, "floor": 0.7},
        ),
    ]:
        is_q, peer = options is returns, None
        collate = (TransitionCollator if is_q else SequenceCollator)(horizon_steps=4, **options)
        if dppo := original("dppo"):
            kind = dppo.StitchedSequenceQLearningDataset if is_q else dppo.StitchedSequenceDataset
            peer = Peer("DPPO", partial(kind, str(path), horizon_steps=4, device="cpu", **options))
        yield Workload(
            f"DPPO {name}",
            BATCH,
            partial(StitchedDataModule, path, collate=collate),
            partial(floor, path, [("actions", range(4)), *observed.values()]),
            lambda batch, keys=observed: [batch.actions, *map(batch.conditions.get, keys)],
            peer,
            targets,
        )


def floor(path: Path, windows: list[tuple[str, Any]]) -> floors.Floor:
    with np.load(path) as file:
        tables = {key: file[key] for key, _ in windows}
    return floors.copying(*((tables[key], offsets) for key, offsets in windows))
