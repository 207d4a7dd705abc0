"""A workload, its three contenders, and the check that they give the same data."""

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np
import torch
from floors import Floor
from torch.utils.data import DataLoader, default_collate

from robofeed.datamodules import RobotDataModule

SUITES = [
    "aloha",
    "dppo",
    "hma",
    "dynamo",
    "lerobot_data",
    "robomimic_data",
    "pusht",
    "rlds",
    "mcap_data",
]
CHECKED_SAMPLES = 8


@dataclass
class Peer:
    """The original loader, or another project's.

    Attributes:
        dataset: Builds its map-style dataset.
        comparable: From our batch and its own, pairs of what must be equal.
        tolerance: How far they may differ.
        collate: Builds its `collate_fn`, if it has one.
        start_worker: Its `worker_init_fn`.
    """

    name: str
    dataset: Callable[[], Any]
    comparable: Callable[[Any, Any], tuple[Any, Any]] = lambda ours, theirs: (
        list(ours),
        list(theirs),
    )
    tolerance: float = 0
    collate: Callable[[], Callable[..., Any]] = lambda: default_collate
    start_worker: Callable[[int], None] | None = None

    def loader(self, dataset: Any, batch_size: int, workers: int) -> DataLoader:
        options = {"num_workers": workers, "collate_fn": self.collate(), "drop_last": True}
        options["worker_init_fn"] = self.start_worker
        return DataLoader(dataset, batch_size, shuffle=True, timeout=60 * bool(workers), **options)

    def can_use_workers(self, dataset: Any) -> bool:
        """A batch that does not pickle, as DPPO's with returns, would leave the loader waiting."""
        try:
            pickle.dumps(self.collate()([dataset[0]]))
        except pickle.PicklingError:
            return False
        return True


@dataclass
class Workload:
    """Nothing is read before one of its functions is called.

    Attributes:
        module: Builds our DataModule from loading options.
        floor: Builds the floor.
        as_floor: From our batch, the arrays that the floor gives.
        targets: The least ratio to `peer`, to `floor` or to a variant, on one thread.
        variants: Options of ours to compare with, on one thread.
    """

    name: str
    batch_size: int
    module: Callable[..., RobotDataModule]
    floor: Callable[[], Floor]
    as_floor: Callable[[Any], Any]
    peer: Peer | None = None
    targets: dict[str, float] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)

    def ours(self, **options: Any) -> RobotDataModule:
        return self.module(**{"batch_size": self.batch_size, "val_fraction": 0} | options)

    def check(self, floor: Floor, peers_dataset: Any) -> None:
        """On the first samples, in order. Random masks and augmentation are left out."""
        ours = next(iter(self.ours(batch_size=CHECKED_SAMPLES).predict_dataloader()))
        pieces = map(_as_array, floor(np.arange(CHECKED_SAMPLES)))
        for found, expected in zip(self.as_floor(ours), pieces, strict=True):
            np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-6, atol=1e-6)
        if self.peer:
            theirs = self.peer.collate()([peers_dataset[i] for i in range(CHECKED_SAMPLES)])
            tolerance = self.peer.tolerance
            torch.testing.assert_close(
                *self.peer.comparable(ours, theirs), rtol=tolerance, atol=tolerance
            )


def _as_array(piece: Any) -> np.ndarray:
    return piece.to_ndarray(format="rgb24") if hasattr(piece, "to_ndarray") else piece


def workloads_of(suite: str, folder: Path) -> list[Workload]:
    """Writes the suite's data into `folder`, unless it is there."""
    return list(import_module(suite).workloads(folder))


def warm_page_cache(*folders: Path) -> None:
    for path in filter(Path.is_file, (path for folder in folders for path in folder.rglob("*"))):
        with path.open("rb", buffering=0) as file:
            while file.read(2**22):
                pass


def once(write: Callable[..., Any], path: Path, *arguments: Any) -> Path:
    if not path.exists():
        write(path, *arguments)
    return path


def original(name: str) -> ModuleType | None:
    """An original loader, if ROBOFEED_REFERENCE names the folder that holds them."""
    if "ROBOFEED_REFERENCE" not in os.environ:
        return None
    sys.path.append(str(Path(os.environ["ROBOFEED_REFERENCE"], "originals")))
    import load

    return load.load(name)


def installed(module: str) -> ModuleType | None:
    """Another project's loader, if it is there. None of them is a dependency."""
    try:
        return quietly(import_module, module)
    except ImportError:
        return None


def quietly(kind: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return kind(*arguments, **options)


def frames_of(images: torch.Tensor) -> torch.Tensor:
    """(..., 3, height, width) as (frames, height, width, 3)."""
    return images.movedim(-3, -1).flatten(0, -4)


def footage(steps: int, seed: int, size: tuple[int, int] = (480, 640)) -> Iterator[np.ndarray]:
    """A pan over a textured scene with sensor noise: about 30 kB a frame as ALOHA's JPEG."""
    random, (height, width) = np.random.default_rng(seed), size
    scene = np.full((height + steps, width + steps, 3), 128, np.float32)
    for cell, depth in ((96, 45), (24, 18), (6, 11)):
        texture = random.normal(0, depth, (len(scene) // cell + 1, scene.shape[1] // cell + 1, 3))
        scene += cv2.resize(
            texture.astype(np.float32), scene.shape[1::-1], None, 0, 0, cv2.INTER_CUBIC
        )
    noise = random.normal(0, 3, (8, height, width, 3)).astype(np.float32)
    for step in range(steps):
        view = scene[step : step + height, step : step + width] + noise[step % 8]
        yield view.clip(0, 255).astype(np.uint8)
