"""What many videos and many datasets cost beside a few, and what the JPEG cache gives. Linux only."""

import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import dppo
import numpy as np
from clocks import ONE_THREAD, cpu_rate, interleaved, ratio, use_cores
from harness import footage

from robofeed.collate import WindowCollator
from robofeed.datamodules import MixtureDataModule, create

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import fakes

ROUNDS, STEPS, DESCRIPTORS = 9, 30, 256
AV1 = {"codec": "libsvtav1", "gop": 2, "crf": "30", "preset": "10"}


def write_videos(folder: Path, count: int, size: tuple[int, int], encoding: dict) -> Path:
    """LeRobot v2.1, with a copy of one video for each episode."""
    fakes.write_lerobot(folder, fakes.episodes([STEPS] * count, cameras=0), "v2.1")
    features = {"observation.images.0": {"dtype": "video"}}
    fakes.edit_json(folder / "meta/info.json", features=features)
    paths = [
        folder / f"videos/chunk-000/observation.images.0/episode_{n:06d}.mp4" for n in range(count)
    ]
    fakes.write_video(paths[0], list(footage(STEPS, 0, size)), **encoding)
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    return folder


def frames_loader(root: Path, **options: object) -> object:
    options |= {"image_dtype": "uint8", "val_fraction": 0, **ONE_THREAD}
    return create("lerobot", root=root, **options).train_dataloader()


def videos(folder: Path) -> None:
    for name, encoding in (("AV1", AV1), ("H.264", {})):
        roots = [write_videos(folder / f"{name} {n}", n, (224, 224), encoding) for n in (4, 1000)]
        few, many = interleaved(
            {root: cpu_rate(frames_loader(root), 0.5) for root in roots}, ROUNDS
        ).values()
        cost = 1e3 / 32 / np.median(many)
        print(
            f"{name}: a frame of 1,000 files costs {ratio(few, many):.2f} times one of 4 ({cost:.2f} ms)"
        )


def jpeg_cache(folder: Path) -> None:
    for size in ((224, 224), (480, 640)):
        root, rates, sizes = write_videos(folder / f"cached {size}", 8, size, AV1), {}, {}
        for kind in (False, True, "jpeg"):
            cache = folder / f"cache {size} {kind}"
            rates[kind] = cpu_rate(
                frames_loader(root, image_size=(224, 224), cache_frames=kind, cache_dir=cache)
            )
            sizes[kind] = max(path.stat().st_size for path in cache.rglob("*.bin"))
        rates = interleaved(rates, ROUNDS)
        print(
            f"JPEG cache at 224x224: {sizes['jpeg'] / sizes[True]:.3f} of the raw cache's size, and "
            f"{ratio(rates['jpeg'], rates[False]):.1f} times the rate of AV1 stored at {size}"
        )


def datasets(folder: Path) -> None:
    root, rates = dppo.write(folder / "states.npz", 20_000), {}
    for count in (1, 30):
        parts = {str(n): create("stitched", root=root) for n in range(count)}
        options = {"collate": WindowCollator(2, 16), "batch_size": 256, "batches_per_epoch": 10**6}
        rates[count] = cpu_rate(
            MixtureDataModule(parts, **options, **ONE_THREAD).train_dataloader(), 0.5
        )
    rates["alone"] = cpu_rate(
        create("stitched", root=root, **options, **ONE_THREAD).train_dataloader()
    )
    rates = interleaved(rates, ROUNDS)
    print(
        f"A batch of 256 from 30 datasets takes {1e3 / np.median(rates[30]):.2f} ms: "
        f"{ratio(rates[1], rates[30]):.1f} times one from a mixture of one, and "
        f"{ratio(rates['alone'], rates[30]):.1f} times one from that dataset alone"
    )


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBOFEED_CACHE"], os.environ["SVT_LOG"] = str(Path(scratch, "cache")), "0"
        use_cores(1)
        for measure in (datasets, jpeg_cache, videos):
            measure(Path(scratch))
