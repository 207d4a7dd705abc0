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
from robofeed.collate.openpi import OPENPI_SLOTS
from robofeed.datamodules import create, detect
from robofeed.transforms import ConvertRotation, RelativePoses, StateNoise


def spelt(text: str) -> list[int]:
    return list(text.encode())[:40]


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
OPENPI = {"collate": OpenPiCollator(tokenizer=spelt), "default_task": "fold"}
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

POSE = "observation.state.cartesian_position"
ARMS = {name: f"{name}[*_arm, *_hand]" for name in ("observation.state", "action")}
SAMPLES: dict[str, dict[str, Any]] = {
    "rlds-bridge-octo": {"cameras": ["image_0", "image_1", "image_2"]},
    "lerobot-v30-cosmos-droid": {"keys": {"action": POSE}, "val_fraction": 0},
    "lerobot-v20-gr00t-picknplace": {"keys": ARMS},
}
ON_ONE_ARM = ON_VALUES | {
    "transforms": [RelativePoses(), IN_6D[-1]],
    # Bridge's episodes are too short to have statistics for each step.
    "normalize": {"action": QUANTILES | {"per_step": False}},
}


def report(
    name: str, root: Path, shared: dict[str, Any], steps: dict[str, Any], rounds: int
) -> None:
    options = PLAIN | ONE_THREAD | shared
    loaders = (create(detect(root), root=root, **options | own) for own in ({}, steps))
    rates = {place: cpu_rate(data.train_dataloader()) for place, data in enumerate(loaders)}
    plain, stepped = interleaved(rates, rounds).values()
    print(f"{name}: {ratio(stepped, plain):.2f} ({np.median(stepped):,.1f} batches a CPU second)")


def for_openpi(root: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Every camera gets a slot, so that both loaders decode the same frames."""
    cameras = create(detect(root), root=root, **options).data.cameras
    slots = dict(zip(OPENPI_SLOTS, cameras, strict=False))
    return OPENPI | {"collate": OpenPiCollator(slots, tokenizer=spelt)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=aloha.STEPS, help="in each of 4 episodes")
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--samples", type=Path, help="holds a folder for each name in SAMPLES")
    arguments = parser.parse_args()
    use_cores(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBOFEED_CACHE"] = str(Path(scratch, "cache"))
        for folder, size in (("large", (480, 640)), ("small", (256, 256))):
            aloha.write(Path(scratch, folder), True, size, arguments.steps)
        for name, (shared, steps) in CASES.items():
            if arguments.only in name:
                root = Path(scratch, (shared := dict(shared)).pop("root", "large"))
                report(name, root, shared, steps, arguments.rounds)
        for name, shared in SAMPLES.items():
            if arguments.samples and arguments.only in name:
                steps = ON_ONE_ARM | for_openpi(root := arguments.samples / name, shared)
                report(f"all steps on one arm, from {name}", root, shared, steps, arguments.rounds)


if __name__ == "__main__":
    main()
