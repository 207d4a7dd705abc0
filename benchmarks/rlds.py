"""RLDS: one 256x256 JPEG frame and 16 actions, in batches of 64, beside bare decoding."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from harness import ONE_THREAD, OURS, Repeated, Workload, footage

from robofeed.collate import WindowCollator
from robofeed.datamodules import RldsDataModule
from robofeed.demo.rlds_writer import write_shards

STEPS, BATCH = 100, 64


def workloads(folder: Path) -> Iterator[Workload]:
    random = np.random.default_rng(0)
    clips = [
        [cv2.imencode(".jpg", f)[1] for f in footage(STEPS, seed, (256, 256))] for seed in range(20)
    ]
    episodes = [
        {
            "action": random.normal(size=(STEPS, 7)),
            "observation/image": [jpeg.tobytes() for jpeg in clip],
        }
        for clip in clips
    ]
    write_shards(folder / "rlds", {"train": episodes}, per_shard=5)
    options = {
        "collate": WindowCollator(action_steps=16),
        "image_dtype": "uint8",
        "batch_size": BATCH,
    }
    encoded = [jpeg for clip in clips for jpeg in clip]

    def decode() -> None:
        for index in random.integers(len(encoded), size=BATCH):
            cv2.imdecode(encoded[index], cv2.IMREAD_COLOR_RGB)

    ours = RldsDataModule(folder / "rlds", **options, **ONE_THREAD).train_dataloader()
    yield Workload(
        "RLDS one frame, uint8",
        BATCH,
        {OURS: ours, "decoding": Repeated(decode)},
        {"decoding": 0.7},
    )
