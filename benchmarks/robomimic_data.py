"""robomimic: 200 demos of 115 steps, windows of 10, without and with two raw 84x84 cameras."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import torch
from harness import ONE_THREAD, OURS, Workload, first_samples, peer, quietly, shuffled

from robofeed.collate import HorizonCollator
from robofeed.datamodules import RobomimicDataModule

STEPS, WINDOW = 115, 10
VECTORS = {"object": 10, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
CAMERAS = ["agentview_image", "robot0_eye_in_hand_image"]


def write(path: Path) -> Path:
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(200):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs["num_samples"], demo["actions"] = STEPS, random.normal(size=(STEPS, 7))
            for key, width in VECTORS.items():
                demo[f"obs/{key}"] = random.normal(size=(STEPS, width))
            for camera in CAMERAS:
                demo[f"obs/{camera}"] = random.integers(0, 256, (STEPS, 84, 84, 3), np.uint8)
    return path


def workloads(folder: Path) -> Iterator[Workload]:
    path, robomimic = write(folder / "demos.hdf5"), peer("robomimic.utils.dataset")
    for name, cameras, batch, cache, target in [
        ("low-dimensional", [], 256, "all", 20),
        ("two cameras, uint8", CAMERAS, 16, "low_dim", 6),
    ]:
        options = {
            "collate": HorizonCollator(WINDOW, 0, WINDOW - 1),
            "normalize": {},
            "image_dtype": "uint8",
        }
        options |= {
            "keys": {"observation.state": list(VECTORS)},
            "cameras": cameras,
            "batch_size": batch,
        }
        module = RobomimicDataModule(path, **options, **ONE_THREAD)
        contenders = {OURS: module.train_dataloader()}
        if robomimic:
            modalities = {"obs": {"low_dim": list(VECTORS), "rgb": CAMERAS}}
            quietly(robomimic.ObsUtils.initialize_obs_utils_with_obs_specs, modalities)
            settings = {"seq_length": WINDOW, "hdf5_cache_mode": cache, "load_next_obs": False}
            dataset = quietly(
                robomimic.SequenceDataset, str(path), [*VECTORS, *cameras], ["actions"], **settings
            )
            found, expected = next(iter(module.predict_dataloader())), first_samples(dataset, batch)
            pairs = [(found["action"], expected["actions"].float())]
            pairs += [
                (
                    found["observation.state"],
                    torch.cat([expected["obs"][k] for k in VECTORS], -1).float(),
                )
            ]
            pairs += [
                (found[f"observation.images.{c}"].movedim(2, -1), expected["obs"][c])
                for c in cameras
            ]
            torch.testing.assert_close(*zip(*pairs, strict=True), rtol=0, atol=0)
            contenders["SequenceDataset"] = shuffled(dataset, batch)
        yield Workload(f"robomimic {name}", batch, contenders, {"SequenceDataset": target})
