"""How well a GPU is kept fed: a training step's time, over that with a batch that is there already.

Without CUDA it runs the same cases on the CPU with tiny batches, which shows only that they work.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any

import aloha
import dppo
import lerobot_data
import numpy as np
import torch
from clocks import CORES, use_cores
from harness import once, quietly
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule, Trainer
from torchvision.models import resnet18

from robofeed.collate import LeRobotCollator, SequenceCollator
from robofeed.datamodules import create
from robofeed.transforms import CropRotateJitter

HAS_CUDA = torch.cuda.is_available()
BATCH, WARM_UP = (64, 8) if HAS_CUDA else (1, 1)
ENDLESS = {"val_fraction": 0, "batches_per_epoch": 10**6}
WAYS = {
    "default": {},
    "images_on_device": {"images_on_device": True},
    "device": {"device": "auto"},
    "decode_on_device": {"decode_on_device": True},
    "resident": {"resident": True},
}


class Timed(LightningModule):
    """ResNet-18 on all of a batch's frames, or an MLP on its first field."""

    def __init__(self, sees: bool, seconds: float) -> None:
        super().__init__()
        layers = (torch.nn.Linear(*widths) for widths in pairwise([1024] * 4))
        self.net = resnet18() if sees else torch.nn.Sequential(*layers)
        self.net.to(memory_format=torch.channels_last)
        self.sees, self.seconds, self.steps = sees, seconds, 0

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        if not self.sees:
            values = batch[0].flatten(1)
            return (
                self.net(torch.nn.functional.pad(values, (0, 1024 - values.shape[1])))
                .square()
                .mean()
            )
        is_dict = isinstance(batch, dict)
        frames = (
            torch.cat([batch[key] for key in lerobot_data.CAMERAS])
            if is_dict
            else batch[0].flatten(0, 1)
        )
        frames = frames if frames.is_floating_point() else frames / 255
        return self.net(frames.contiguous(memory_format=torch.channels_last)).square().mean()

    def on_train_batch_end(self, *_: Any) -> None:
        self.steps += 1
        if self.steps == WARM_UP:
            self.start = clocks()
        elif self.steps >= 2 * WARM_UP and time.perf_counter() > self.start[0] + self.seconds:
            self.ms, self.trainer.should_stop = (
                1e3 * (clocks() - self.start) / (self.steps - WARM_UP),
                True,
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-4)


def clocks() -> np.ndarray:
    if HAS_CUDA:
        torch.cuda.synchronize()
    return np.array([time.perf_counter(), time.process_time()])


def step_ms(source: Any, sees: bool, seconds: float) -> np.ndarray:
    """On the wall's clock, and in this process's CPU time."""
    precision = "bf16-mixed" if HAS_CUDA else "32"
    Trainer(devices=1, max_epochs=-1, barebones=True, precision=precision).fit(
        model := Timed(sees, seconds), source
    )
    return model.ms


def contenders(case: str, folder: Path) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The plain road comes first."""
    if case == "states":
        root, collate = once(dppo.write, folder / "states.npz", 200_000), SequenceCollator(16, 2)
        build = partial(create, "stitched", root=root, collate=collate, batch_size=256, **ENDLESS)
        yield from ((way, partial(build, **WAYS[way])) for way in ("default", "resident"))
    elif case == "video":
        root = once(
            lerobot_data.write,
            folder / "video",
            4,
            200 if HAS_CUDA else 5,
            lerobot_data.CAMERAS,
            "AV1",
        )
        build = partial(
            create, "lerobot", root=root, collate=LeRobotCollator(), batch_size=BATCH, **ENDLESS
        )
        yield from ((way, partial(build, **WAYS[way])) for way in ("default", "device"))
        yield (
            "JPEG cache, decode_on_device",
            partial(build, cache_frames="jpeg", decode_on_device=True),
        )
        if peer := lerobot_data.theirs(root, None, "uint8"):
            yield (
                peer.name,
                lambda: chain.from_iterable(
                    repeat(peer.loader(quietly(peer.dataset), BATCH, torch.get_num_threads()))
                ),
            )
    else:
        root, augment = (
            once(aloha.write, folder / "jpeg", True),
            [CropRotateJitter()] * (case == "jpeg+aug"),
        )
        build = partial(aloha.ours, root, batch_size=BATCH, augment=augment, **ENDLESS)
        yield from ((way, partial(build, **options)) for way, options in WAYS.items())


def decoding_difference(folder: Path) -> None:
    build = partial(
        aloha.ours, once(aloha.write, folder / "jpeg", True), batch_size=BATCH, image_dtype="uint8"
    )
    plain, there = (
        next(iter(build(decode_on_device=flag).train_dataloader()))[0] for flag in (False, True)
    )
    levels = (there.cpu().float() - plain).abs()
    print(
        f"\ndecode_on_device differs from OpenCV by {levels.mean():.2f} levels on average, "
        f"and by {levels.max():.0f} at most"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["jpeg", "jpeg+aug", "video", "states"])
    parser.add_argument("--cores", type=int, default=len(CORES))
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    use_cores(options.cores)
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name() if HAS_CUDA else 'No GPU'}, {options.cores} cores\n")
    print("| Case | Way | Step, ms | To floor | CPU ms |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBOFEED_CACHE"] = str(Path(scratch, "cache"))
        for case in options.cases:
            ways = dict(contenders(case, Path(scratch)))
            measure = partial(step_ms, sees=case != "states", seconds=options.seconds)
            batch = next(iter(ways["default"]().train_dataloader()))
            floor = measure(repeat(move_data_to_device(batch, "cuda" if HAS_CUDA else "cpu")))
            for way, (wall, cpu) in chain(
                [("floor", floor)], ((w, measure(build())) for w, build in ways.items())
            ):
                print(
                    f"| {case} | {way} | {wall:.2f} | {wall / floor[0]:.2f} | {cpu:.0f} |",
                    flush=True,
                )
        if "jpeg" in options.cases:
            decoding_difference(Path(scratch))


if __name__ == "__main__":
    main()
