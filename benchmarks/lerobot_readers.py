"""Whether LeRobot's own readers give what an export was given. It ends with 1 if one does not.

Each --python is that of an environment with lerobot, which needs no robofeed. lerobot 0.3 reads the
exports in v2.1, and later releases those in v3.0. Up to 0.4, its PyAV backend needs torchvision
0.25 or older.

    python benchmarks/lerobot_readers.py --python old/bin/python new/bin/python --roots DIR ...
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

MOST_ROWS, CHUNK = 40, 4
# Of 255. Builds of FFmpeg round colours differently, and video is lossy.
MOST_FROM_OUR_DECODING, MOST_MEAN_FROM_SOURCE = 3, 6


def made_up(folder: Path) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each with a feed, and the options of its export."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import fakes

    from robofeed.pipeline import Feed

    # So many that episodes share their files.
    many = fakes.write_lerobot(folder / "many", fakes.numbered([1, 2, 3] * 42 + [4]), video={})
    for codec in ("h264", "av1", "png"):
        yield f"changing tasks, {codec}", Feed(root=many), {"codec": codec, "fps": 29.97}
    random = np.random.default_rng(0)
    extra = {
        "double": random.normal(size=(6, 2)),
        "half": random.normal(size=6).astype("f2"),
        "single": random.integers(2**62, size=(6, 1)),
        "flag": np.arange(6) == 5,
        "pose": random.normal(size=(6, 4, 4)).astype("f4"),
        "depth": random.integers(2**16, size=(6, 45, 63), dtype="u2"),
        "image_age": np.arange(6, dtype="u1"),
        "word": np.array(list("abcdef"), "S"),
    }
    odd = fakes.write_aloha(folder / "odd", fakes.episodes([6, 6], size=(45, 63)), **extra)
    yield "odd sizes and dtypes", Feed(root=odd, default_task="déjà, 'vu'\n"), {"fps": 50}
    for name, write in fakes.WRITERS.items():
        yield name, Feed(root=write(folder / name, fakes.episodes([5, 9, 1]))), {"fps": 30}


def real(roots: list[Path], episodes: int) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    from robofeed.pipeline import Feed

    for root in roots:
        feed = Feed(root=root, max_episodes=episodes, skip_broken=True)
        yield root.name, feed, {"fps": feed.data.traits.fps or 10}


def expect(source: Any, out: Path) -> None:
    """Beside the export, what some rows should hold, among them each episode's first and last."""
    from robofeed.formats.lerobot.writer import COUNTERS
    from robofeed.pipeline import Feed

    data, copy = source.data, Feed(root=out).data
    rows = [(e, t) for e, length in enumerate(data.lengths.tolist()) for t in range(length)]
    edges = [row for row, (e, t) in enumerate(rows) if t in (0, data.lengths[e] - 1)]
    spread = np.linspace(0, len(rows) - 1, MOST_ROWS).astype(int).tolist()
    chosen = [(row, *rows[row]) for row in sorted({*edges, *spread})]

    def values(store: Any, name: str, offsets: range = range(1)) -> np.ndarray:
        steps = ((e, np.minimum(np.add(offsets, t), data.lengths[e] - 1)) for _, e, t in chosen)
        found = np.stack([store.read(name, *own) for own in steps])
        return found.astype(str) if found.dtype == object else found

    names = json.loads((out / "meta/info.json").read_text())["features"].keys() - COUNTERS
    arrays = {name: values(data, name)[:, 0] for name in names | {"task"} & data.features.keys()}
    arrays["action"] = values(data, "action", range(CHUNK))
    arrays |= dict(zip(["index", "episode_index", "frame_index"], np.array(chosen).T, strict=True))
    decoded = {f"decoded {name}": values(copy, name)[:, 0] for name in data.cameras}
    np.savez(f"{out}.npz", **arrays, **decoded)


def compare(out: Path, backend: str) -> str:
    """In LeRobot's environment."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    expected, info = dict(np.load(f"{out}.npz")), json.loads((out / "meta/info.json").read_text())
    chunk = {"action": [step / info["fps"] for step in range(CHUNK)]}
    dataset = LeRobotDataset("local/export", out, delta_timestamps=chunk, video_backend=backend)
    assert len(dataset) == expected["index"][-1] + 1, "the length"
    assert dataset.meta.stats["action"]["count"] == len(dataset), "the statistics"
    items, worst, loss = [dataset[row] for row in expected["index"].tolist()], 0, 0.0
    for name, values in expected.items():
        if name.startswith("decoded "):
            continue
        found = np.stack([np.asarray(item[name]) for item in items])
        if name not in dataset.meta.camera_keys:
            # LeRobot makes tensors of Python's numbers, so all floats become float32.
            values = values.astype(found.dtype) if values.dtype.kind == "f" else values
            np.testing.assert_array_equal(found.reshape(values.shape), values, name)
            continue
        frames, is_video = np.rint(np.moveaxis(found, 1, -1) * 255), name in dataset.meta.video_keys
        worst = max(worst, int(np.abs(frames - expected[f"decoded {name}"]).max()))
        loss = max(loss, np.abs(frames - values).mean(axis=(1, 2, 3)).max())
        assert worst <= MOST_FROM_OUR_DECODING * is_video, f"{name}: {worst} from our decoding"
        assert loss <= MOST_MEAN_FROM_SOURCE * is_video, f"{name}: {loss:.1f} from the source"
        assert dataset.meta.stats[name]["mean"].shape == (3, 1, 1), f"{name}: the statistics"
    return f"{len(items)} of {len(dataset)} | same | {worst} | {loss:.1f}"


def read_all(folder: Path, backend: str) -> int:
    warnings.simplefilter("ignore")
    release, failures = version("lerobot"), 0
    own = "v2.1" if release.startswith("0.3.") else "v3.0"
    for out in sorted(filter(Path.is_dir, (folder / own).iterdir())):
        try:
            result = compare(out, backend)
        except Exception as error:  # Whatever the reader raises is a finding.
            result, failures = f"| FAILS: {error!r:.600} | |", failures + 1
        print(f"| {release} | {own} | {out.name} | {result} |", flush=True)
    return int(failures > 0)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--python", nargs="+", default=[], help="of environments with lerobot")
    parser.add_argument("--roots", nargs="+", type=Path, default=[], help="default: made-up data")
    parser.add_argument("--episodes", type=int, default=2, help="of each root")
    parser.add_argument("--backend", default="pyav", help="LeRobot's video_backend")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        return read_all(options.read, options.backend)
    if not options.python:
        parser.error("expected --python")
    logging.getLogger("robofeed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ROBOFEED_CACHE=f"{folder}/cache", HF_HOME=f"{folder}/hub")
        os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
        sources = real(options.roots, options.episodes) if options.roots else made_up(Path(folder))
        for name, feed, chosen in sources:
            for own in ("v2.1", "v3.0"):
                expect(feed, feed.export(Path(folder, own, name), own, **chosen))
        print(
            "| lerobot | Format | Data | Rows | Numbers and tasks | Most from our pixels | Mean loss |"
        )
        print("|---|---|---|--:|---|--:|--:|", flush=True)
        reading = ["-I", __file__, "--read", folder, "--backend", options.backend]
        runs = [subprocess.run([python, *reading]) for python in options.python]
    return int(any(run.returncode for run in runs))


if __name__ == "__main__":
    sys.exit(main())
