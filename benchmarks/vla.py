"""What the steps for a VLA cost: a loader's rate with them, over that without. On one thread."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import aloha
import numpy as np
from clocks import ONE_THREAD, cpu_rate, interleaved, ratio, use_cores

from robofeed.collate import OpenPiCollator, WindowCollator
from robofeed.datamodules import create
from robofeed.transforms import ConvertRotation, RelativePoses, StateNoise

SLOTS = dict(zip(["base", "left", "right"], aloha.CAMERAS, strict=True))
PLAIN = {"collate": WindowCollator(1, 50), "image_size": (224, 224), "image_dtype": "uint8"}
POSES = [RelativePoses([0, 7])]
IN_6D = [ConvertRotation("action", [at, at + 3], "axis_angle", "rot6d_rows") for at in (10, 3)]
QUANTILES = {"mode": "quantile", "skip": [6, -1], "clip": True, "per_step": True}
EACH_ON_VALUES = {
    "relative poses": {"transforms": POSES},
    "6D rotations": {"transforms": IN_6D},
    "state noise": {"augment": [StateNoise()]},
    "per-step quantiles": {"normalize": {"action": QUANTILES}},
    "padded widths": {"pad_to": {"action": 32, "observation.state": 32}},
}
ON_VALUES = {name: value for own in EACH_ON_VALUES.values() for name, value in own.items()}
ON_VALUES["transforms"] = POSES + IN_6D
ON_IMAGES = {"resize": "pad", "camera_slots": SLOTS}
OPENPI = {
    "collate": OpenPiCollator(tokenizer=lambda text: list(text.encode())),
    "default_task": "fold",
}
CACHED = {"cache_frames": True}
BLIND = {"cameras": [], "image_size": None}
SMALL = {"root": "small", "cameras": aloha.CAMERAS[:1], "image_size": None}
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "poses, rotations, noise, per-step quantiles, padded widths": ({}, ON_VALUES),
    "padded frames in slots": ({}, ON_IMAGES),
    "cropped frames": ({}, {"resize": "crop"}),
    "all but the crop, with OpenPiCollator": ({}, ON_VALUES | OPENPI),
    "the same with device='cpu'": ({"device": "cpu"}, ON_VALUES | OPENPI),
    "the steps on values, with one camera of 256x256": (SMALL, ON_VALUES),
    "the steps on values, from a raw frame cache": (CACHED, ON_VALUES),
    **{f"{name} alone, from that cache": (CACHED, own) for name, own in EACH_ON_VALUES.items()},
    "the steps on values, without cameras": (BLIND, ON_VALUES),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=aloha.STEPS, help="in each of 4 episodes")
    arguments = parser.parse_args()
    use_cores(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBOFEED_CACHE"] = str(Path(scratch, "cache"))
        for folder, size in (("large", (480, 640)), ("small", (256, 256))):
            aloha.write(Path(scratch, folder), True, size, arguments.steps)
        for name, (shared, steps) in CASES.items():
            options = PLAIN | ONE_THREAD | shared
            root = Path(scratch, options.pop("root", "large"))
            loaders = (create("aloha", root=root, **options | own) for own in ({}, steps))
            rates = {place: cpu_rate(data.train_dataloader()) for place, data in enumerate(loaders)}
            plain, stepped = interleaved(rates, arguments.rounds).values()
            print(
                f"{name}: {ratio(stepped, plain):.2f} ({np.median(stepped):,.1f} batches a CPU second)"
            )


if __name__ == "__main__":
    main()
