"""A replay buffer shaped as Push-T's: 24,000 steps with 96x96 images, in windows of 16.

robofeed unpacks the images into its cache once. Diffusion Policy copies them into memory, or reads
them from the store with no cache. Without it, the peer for the last is a plain read through zarr.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import floors
import numpy as np
import zarr
from harness import Peer, Workload, footage, installed, once
from torch.utils.data import Dataset

from robofeed.collate import HorizonCollator
from robofeed.datamodules import ZarrDataModule

EPISODES, STEPS, HORIZON, BEFORE, AFTER = 150, 160, 16, 1, 7
OFFSETS = range(-BEFORE, HORIZON - BEFORE)


def write(root: Path) -> None:
    random, steps = np.random.default_rng(0), EPISODES * STEPS
    # Few levels, since Push-T's drawn scene compresses well.
    clips = [frame & 0xC0 for seed in range(EPISODES) for frame in footage(STEPS, seed, (96, 96))]
    arrays = {
        "data/img": np.array(clips),
        "data/state": random.standard_normal((steps, 5), np.float32),
        "data/action": random.standard_normal((steps, 2), np.float32),
        "meta/episode_ends": STEPS * np.arange(1, EPISODES + 1),
    }
    version = {"zarr_format": 2} if int(zarr.__version__[0]) >= 3 else {}
    group = zarr.open_group(str(root), mode="w", **version)
    for key, values in arrays.items():
        create = group.create_array if version else group.create_dataset
        chunks = (73 if key == "data/img" else len(values), *values.shape[1:])
        create(key, shape=values.shape, dtype=values.dtype, chunks=chunks)[...] = values


class Sampled(Dataset):
    """Diffusion Policy's sampler, with nothing around it."""

    def __init__(self, root: Path, keys: list[str], in_memory: bool) -> None:
        from diffusion_policy.common.sampler import ReplayBuffer, SequenceSampler

        load = partial(ReplayBuffer.copy_from_path, keys=keys)
        buffer = (load if in_memory else ReplayBuffer.create_from_path)(str(root))
        self.sampler, self.keys = SequenceSampler(buffer, HORIZON, BEFORE, AFTER, keys), keys

    def __len__(self) -> int:
        return len(self.sampler)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        return list(map(self.sampler.sample_sequence(index).get, self.keys))


class PlainWindows(Dataset):
    def __init__(self, root: Path, keys: list[str]) -> None:
        self.arrays = [zarr.open(str(root / "data" / key), mode="r") for key in keys]
        self.starts = range(-BEFORE, STEPS - HORIZON + AFTER + 1)

    def __len__(self) -> int:
        return EPISODES * len(self.starts)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        episode, start = divmod(index, len(self.starts))
        rows = episode * STEPS + (self.starts[start] + np.arange(HORIZON)).clip(0, STEPS - 1)
        return [array[rows[0] : rows[-1] + 1][rows - rows[0]] for array in self.arrays]


def as_stored(batch: Any) -> list[Any]:
    vectors, images = (
        [batch["observation.state"], batch["action"]],
        batch.get("observation.images.img"),
    )
    return vectors if images is None else [*vectors, images.movedim(2, -1)]


def workloads(folder: Path) -> Iterator[Workload]:
    root = once(write, folder / "replay.zarr")
    vectors, everything = ["state", "action"], ["state", "action", "img"]
    module = partial(
        ZarrDataModule, root, collate=HorizonCollator(HORIZON, BEFORE, AFTER), normalize={}
    )
    datasets = installed("diffusion_policy.dataset.pusht_image_dataset")

    def table(key: str) -> np.ndarray:
        return zarr.open(str(root / "data" / key), mode="r")[...]

    for name, batch, keys, in_memory, targets in [
        ("states", 256, vectors, True, {}),
        ("images, uint8", 16, everything, True, {"floor": 0.7}),
        ("images, uint8, peer in place", 16, everything, False, {"peer": 20}),
    ]:
        sampled = partial(Sampled, root, keys, in_memory)
        title = "Diffusion Policy" if datasets else "plain zarr"
        peer = Peer(
            title if in_memory else f"{title} (no cache)",
            sampled if datasets else partial(PlainWindows, root, keys),
            lambda found, expected: (as_stored(found), expected),
        )
        yield Workload(
            f"Push-T {name}",
            batch,
            partial(module, image_dtype="uint8", cameras=None if "img" in keys else []),
            lambda keys=keys: floors.copying(*((table(key), OFFSETS) for key in keys)),
            as_stored,
            peer if datasets or not in_memory else None,
            targets,
        )
    peer = datasets and Peer(
        "Diffusion Policy (float64)",
        partial(datasets.PushTImageDataset, str(root), HORIZON, BEFORE, AFTER),
        lambda found, expected: (found["observation.images.img"], expected["obs"]["image"].float()),
        tolerance=1e-6,
    )
    yield Workload(
        "Push-T images, float32",
        16,
        module,
        lambda: floors.scaling(table("img"), OFFSETS),
        lambda batch: as_stored(batch)[2:],
        peer,
    )
