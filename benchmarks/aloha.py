"""ACT++'s workload: 3 cameras of 480x640, chunks of 100 actions, batches of 16."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
import torch
from harness import ONE_THREAD, OURS, Workload, first_samples, footage, original, quietly
from torch.utils.data import DataLoader

from robofeed.collate import ActCollator
from robofeed.datamodules import AlohaDataModule
from robofeed.transforms import CropRotateJitter

CAMERAS = ["cam_high", "cam_left_wrist", "cam_right_wrist"]
EPISODES, STEPS, CHUNK, BATCH = 4, 200, 100, 16


def write(folder: Path, compress: bool) -> Path:
    folder.mkdir()
    for number in range(EPISODES):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=compress)
            for key in ("action", "observations/qpos", "observations/qvel"):
                file[key] = np.random.default_rng(number).normal(size=(STEPS, 14)).astype("f4")
            for position, camera in enumerate(CAMERAS):
                rows = list(footage(STEPS, 3 * number + position))
                if compress:
                    rows = [
                        cv2.imencode(".jpg", f, [cv2.IMWRITE_JPEG_QUALITY, 50])[1] for f in rows
                    ]
                    rows = [np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows]
                key = f"observations/images/{camera}"
                file.create_dataset(key, data=np.stack(rows), chunks=(1, *rows[0].shape))
    return folder


def ours(root: Path, **options: Any) -> AlohaDataModule:
    defaults = {"batch_size": BATCH, **ONE_THREAD}
    collate = ActCollator(CHUNK)
    return AlohaDataModule(root, collate=collate, base_action="always", **defaults | options)


def theirs(root: Path, policy: str) -> dict[str, DataLoader]:
    if (act := original("act")) is None:
        return {}
    paths = [str(path) for path in sorted(root.iterdir())]
    stats, lengths = act.get_norm_stats(paths)
    dataset = quietly(
        act.EpisodicDataset, paths, CAMERAS, stats, range(EPISODES), lengths, CHUNK, policy
    )
    if policy == "ACT":
        first = first_samples(dataset, BATCH)
        found = next(iter(ours(root).predict_dataloader()))
        torch.testing.assert_close(list(found), first, rtol=1e-5, atol=1e-5)
    return {"original": DataLoader(dataset, batch_sampler=act.BatchSampler(BATCH, [lengths], None))}


def workloads(folder: Path) -> Iterator[Workload]:
    raw, jpeg = write(folder / "raw", compress=False), write(folder / "jpeg", compress=True)
    augment = {"augment": [CropRotateJitter()]}
    for name, root, options, policy, target in [
        ("raw, uint8", raw, {"image_dtype": "uint8"}, "ACT", 25),
        ("raw, float32", raw, {}, "ACT", 6),
        ("JPEG, uint8", jpeg, {"image_dtype": "uint8"}, "ACT", 4),
        ("JPEG, float32", jpeg, {}, "ACT", None),
        ("JPEG augmented, uint8", jpeg, {"image_dtype": "uint8", **augment}, "Diffusion", 8),
        ("JPEG augmented, float32", jpeg, augment, "Diffusion", 8),
    ]:
        contenders = {OURS: ours(root, **options).train_dataloader(), **theirs(root, policy)}
        yield Workload(f"ALOHA {name}", BATCH, contenders, {"original": target} if target else {})
