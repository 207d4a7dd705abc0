"""robomimic: 200 demos of 115 steps, windows of 10, without and with two raw 84x84 cameras."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import floors
import h5py
import numpy as np
import torch
from harness import Peer, Workload, installed, once

from robofeed.collate import HorizonCollator
from robofeed.datamodules import RobomimicDataModule

STEPS, WINDOW = 115, 10
VECTORS = {"object": 10, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
CAMERAS = ["agentview_image", "robot0_eye_in_hand_image"]


def write(path: Path) -> None:
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(200):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs["num_samples"], demo["actions"] = STEPS, random.normal(size=(STEPS, 7))
            for key, width in VECTORS.items():
                demo[f"obs/{key}"] = random.normal(size=(STEPS, width))
            for camera in CAMERAS:
                demo[f"obs/{camera}"] = random.integers(0, 256, (STEPS, 84, 84, 3), np.uint8)


def floor(path: Path, cameras: list[str]) -> floors.Floor:
    with h5py.File(path) as file:

        def table(key: str) -> np.ndarray:
            return np.concatenate([file[f"data/demo_{number}/{key}"] for number in range(200)])

        vectors = [np.hstack([table(f"obs/{key}") for key in VECTORS]), table("actions")]
        tables = [v.astype(np.float32) for v in vectors] + [table(f"obs/{c}") for c in cameras]
    return floors.copying(*((table, range(WINDOW)) for table in tables))


def as_stored(cameras: list[str], batch: Any) -> list[torch.Tensor]:
    frames = [batch[f"observation.images.{camera}"].movedim(2, -1) for camera in cameras]
    return [batch["observation.state"], batch["action"], *frames]


def theirs(path: Path, cameras: list[str]) -> Peer | None:
    if (robomimic := installed("robomimic.utils.dataset")) is None:
        return None

    def dataset() -> Any:
        modalities = {"obs": {"low_dim": list(VECTORS), "rgb": CAMERAS}}
        robomimic.ObsUtils.initialize_obs_utils_with_obs_specs(modalities)
        settings = {"seq_length": WINDOW, "load_next_obs": False}
        settings["hdf5_cache_mode"] = "low_dim" if cameras else "all"
        return robomimic.SequenceDataset(str(path), [*VECTORS, *cameras], ["actions"], **settings)

    def comparable(found: Any, expected: Any) -> tuple[Any, Any]:
        state = torch.cat([expected["obs"][key] for key in VECTORS], -1)
        frames = [expected["obs"][camera] for camera in cameras]
        return as_stored(cameras, found), [state.float(), expected["actions"].float(), *frames]

    return Peer("robomimic", dataset, comparable)


def workloads(folder: Path) -> Iterator[Workload]:
    path = once(write, folder / "demos.hdf5")
    options = {"collate": HorizonCollator(WINDOW, 0, WINDOW - 1), "image_dtype": "uint8"}
    options |= {"keys": {"observation.state": list(VECTORS)}, "normalize": {}}
    for name, cameras, batch, targets in [
        ("states", [], 256, {"peer": 20}),
        ("raw images, uint8", CAMERAS, 16, {"peer": 6, "floor": 0.7}),
    ]:
        yield Workload(
            f"robomimic {name}",
            batch,
            partial(RobomimicDataModule, path, cameras=cameras, **options),
            partial(floor, path, cameras),
            partial(as_stored, cameras),
            theirs(path, cameras),
            targets,
        )
