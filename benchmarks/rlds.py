"""RLDS: one 256x256 JPEG frame and 16 actions, in batches of 64."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import floors
import numpy as np
from harness import Workload, footage, frames_of, once

from robofeed.collate import WindowCollator
from robofeed.datamodules import RldsDataModule
from robofeed.demo.rlds_writer import write_shards

STEPS, BATCH = 100, 64


def clips() -> Iterator[list[np.ndarray]]:
    for seed in range(20):
        yield [cv2.imencode(".jpg", frame)[1] for frame in footage(STEPS, seed, (256, 256))]


def write(folder: Path) -> None:
    actions = np.random.default_rng(0).normal(size=(STEPS, 7))
    episodes = [{"action": actions, "observation/image": list(map(bytes, c))} for c in clips()]
    write_shards(folder, {"train": episodes}, per_shard=5)


def workloads(folder: Path) -> Iterator[Workload]:
    options = {"collate": WindowCollator(action_steps=16), "image_dtype": "uint8"}
    yield Workload(
        "RLDS JPEG, uint8",
        BATCH,
        partial(RldsDataModule, once(write, folder / "rlds"), **options),
        lambda: floors.decoding([[jpeg] for c in clips() for jpeg in c], cv2.IMREAD_COLOR_RGB),
        lambda batch: frames_of(batch["observation.images.image"]),
        targets={"floor": 0.85},
    )
