"""ACT++'s workload: 3 cameras of 480x640, chunks of 100 actions, batches of 16."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import floors
import h5py
import numpy as np
from harness import Peer, Workload, footage, frames_of, once, original
from torch.utils.data import Subset

from robofeed.collate import ActCollator
from robofeed.datamodules import AlohaDataModule
from robofeed.transforms import CropRotateJitter

CAMERAS = ["cam_high", "cam_left_wrist", "cam_right_wrist"]
EPISODES, STEPS, CHUNK, BATCH = 4, 200, 100, 16


def write(
    folder: Path, compress: bool, size: tuple[int, int] = (480, 640), steps: int = STEPS
) -> None:
    folder.mkdir()
    for number in range(EPISODES):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=compress)
            for key in ("action", "observations/qpos", "observations/qvel"):
                file[key] = np.random.default_rng(number).normal(size=(steps, 14)).astype("f4")
            for position, camera in enumerate(CAMERAS):
                rows = list(footage(steps, 3 * number + position, size))
                if compress:
                    rows = [
                        cv2.imencode(".jpg", f, [cv2.IMWRITE_JPEG_QUALITY, 50])[1] for f in rows
                    ]
                    rows = [np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows]
                key = f"observations/images/{camera}"
                file.create_dataset(key, data=np.stack(rows), chunks=(1, *rows[0].shape))


def ours(root: Path, **options: Any) -> AlohaDataModule:
    return AlohaDataModule(root, collate=ActCollator(CHUNK), base_action="always", **options)


def theirs(root: Path, policy: str, is_uint8: bool) -> Peer | None:
    if (act := original("act")) is None:
        return None

    def dataset() -> Any:
        paths = [str(path) for path in sorted(root.iterdir())]
        stats, lengths = act.get_norm_stats(paths)
        found = act.EpisodicDataset(paths, CAMERAS, stats, range(EPISODES), lengths, CHUNK, policy)
        # It has no length of its own, and its sampler draws from all steps as a shuffle does.
        return Subset(found, range(sum(lengths)))

    def comparable(found: Any, expected: Any) -> tuple[Any, Any]:
        if policy == "Diffusion":  # It draws its augmentation, and scales actions another way.
            return found[1::2], expected[1::2]
        return [found[0] / 255 if is_uint8 else found[0], *found[1:]], expected

    return Peer("ACT++ (float32)" if is_uint8 else "ACT++", dataset, comparable, tolerance=1e-5)


def stored(root: Path) -> list[tuple[np.ndarray, ...]]:
    """Each step's row of each camera."""
    steps = []
    for path in sorted(root.iterdir()):
        with h5py.File(path) as file:
            steps += zip(*(file[f"observations/images/{c}"][()] for c in CAMERAS), strict=True)
    return steps


def warping(floor: floors.Floor) -> floors.Floor:
    matrix = cv2.getRotationMatrix2D((320, 240), 3, 1.05)

    def read(indices: np.ndarray) -> Iterator[np.ndarray]:
        for frame in floor(indices):
            cv2.warpAffine(frame, matrix, (640, 480))
            yield frame

    return floors.Floor(floor.samples, read)


def workloads(folder: Path) -> Iterator[Workload]:
    raw, jpeg = once(write, folder / "raw", False), once(write, folder / "jpeg", True)
    augment = {"augment": [CropRotateJitter()]}

    def decoding(flags: int = cv2.IMREAD_COLOR) -> floors.Floor:
        return floors.decoding(stored(jpeg), flags)

    def scaled(floor: floors.Floor) -> floors.Floor:
        return floors.then_scaling(floor, BATCH * len(CAMERAS))

    def as_floor(root: Path, batch: Any) -> Any:
        frames = frames_of(batch[0])
        return frames if root == jpeg else [frames.reshape(-1, 1, len(CAMERAS), 480, 640, 3)]

    for name, root, options, dtype, floor, targets in [
        ("raw", raw, {}, "uint8", lambda: floors.copying((np.array(stored(raw)), [0])), (25, 0.7)),
        ("raw", raw, {}, "float32", lambda: floors.scaling(np.array(stored(raw))), (6,)),
        ("JPEG", jpeg, {}, "uint8", decoding, (4, 0.85)),
        ("JPEG", jpeg, {}, "float32", lambda: scaled(decoding()), ()),
        ("JPEG augmented", jpeg, augment, "uint8", lambda: warping(decoding()), (10,)),
        ("JPEG augmented", jpeg, augment, "float32", lambda: scaled(warping(decoding())), (10,)),
    ]:
        yield Workload(
            f"ALOHA {name}, {dtype}",
            BATCH,
            partial(ours, root, image_dtype=dtype, **options),
            floor,
            partial(as_floor, root),
            theirs(root, "Diffusion" if options else "ACT", dtype == "uint8"),
            dict(zip(("peer", "floor"), targets, strict=False)),
        )
    yield Workload(
        "ALOHA JPEG at half size, uint8",
        BATCH,
        partial(ours, jpeg, image_dtype="uint8", image_size=(240, 320)),
        partial(decoding, cv2.IMREAD_REDUCED_COLOR_2),
        partial(as_floor, jpeg),
        targets={"full size": 1.5, "floor": 0.85},
        variants={"full size": {"image_size": None}},
    )
