"""LeRobot video from a bucket that answers after 30 ms, with a cache an eighth of the data.

The bucket is another process on loopback that speaks S3's protocol. Each round is one whole pass.
"""

import argparse
import json
import multiprocessing
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import av
import lerobot_data
import numpy as np
from clocks import interleaved, ratio, verdict
from harness import footage

from robofeed.pipeline import Feed
from robofeed.storage.eviction import survey

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import fakes
import stores

CAMERA, STEPS, EPISODES_IN_FILE, DELAY = "observation.images.top", 300, 32, 0.03


class Bucket(stores.Handler):
    """moto reads a whole object for each range, and would take one of the two cores."""

    def answer(self) -> tuple[int, dict[str, str], bytes]:
        address, folder = urlsplit(self.path), self.server.folder
        if not address.query:
            path = folder / unquote(address.path).split("/", 2)[2]
            return self.part_of(path, stores.tag_of(path))
        top = folder / parse_qs(address.query)["prefix"][0]
        objects = "".join(
            f"<Contents><Key>{path.relative_to(folder)}</Key><Size>{path.stat().st_size}</Size>"
            f"<ETag>{stores.tag_of(path)}</ETag></Contents>"
            for path in filter(Path.is_file, top.rglob("*"))
        )
        return 200, {}, f"<ListBucketResult>{objects}</ListBucketResult>".encode()


def serve(folder: Path, caller: Any) -> None:
    server = stores.Server(Bucket, folder=folder, delay=DELAY)
    caller.send(server.url)
    while caller.recv():
        caller.send((server.bytes_of(), len(server.served)))
        server.served.clear()


def write(root: Path, episodes: int) -> int:
    """480x640 AV1 in shared files, which repeat one episode's packets. Gives the videos' bytes."""
    lerobot_data.write(root, episodes, STEPS, [])
    lerobot_data.write_video(clip := root.parent / "clip/clip.mp4", footage(STEPS, 0), "AV1")
    (first := lerobot_data.video_file(root, CAMERA)).parent.mkdir(parents=True)
    with av.open(str(clip)) as source, av.open(str(first), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for episode in range(EPISODES_IN_FILE):
            source.seek(0)
            for packet in (packet for packet in source.demux() if packet.size):
                shift = int(episode * STEPS / lerobot_data.FPS / packet.time_base + 0.5)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts + shift,
                    packet.dts + shift,
                    stream,
                )
                target.mux(packet)
    files, place = np.divmod(np.arange(episodes), EPISODES_IN_FILE)
    for number in range(1, files[-1] + 1):
        shutil.copyfile(first, first.with_name(f"file-{number:03d}.mp4"))
    spans = {
        "chunk_index": 0 * files,
        "file_index": files,
        "from_timestamp": place * STEPS / lerobot_data.FPS,
    }
    fakes.edit_table(
        root / "meta/episodes/chunk-000/file-000.parquet",
        **{f"videos/{CAMERA}/{k}": v for k, v in spans.items()},
    )
    features = json.loads((root / "meta/info.json").read_text())["features"]
    fakes.edit_json(root / "meta/info.json", features=features | {CAMERA: {"dtype": "video"}})
    return sum(path.stat().st_size for path in first.parent.iterdir())


def pass_rate(loader: Any) -> float:
    start = time.perf_counter()
    return sum(len(batch["action"]) for batch in loader) / (time.perf_counter() - start)


def compare(folder: Path, episodes: int, rounds: int, bucket: Any) -> None:
    needed, window = write(folder / "cups", episodes), episodes // 8 * 3 // 8
    options = {"image_dtype": "uint8", "val_fraction": 0, "shuffle_window": window}
    access = {"endpoint_url": bucket.recv(), "key": stores.KEY, "secret": stores.SECRET}
    bounded = {
        "cache_dir": folder / "bounded",
        "cache_limit": needed // 8,
        "storage_options": access,
    }
    local = Feed(
        "lerobot", folder / "cups", cache_dir=folder / "cache", **options
    ).train_dataloader()
    remote = Feed("lerobot", "s3://lab/cups", **bounded, **options).train_dataloader()
    fetched = []

    def remote_rate() -> float:
        rate = pass_rate(remote)
        bucket.send(True)
        fetched.append(bucket.recv())
        return rate

    theirs, ours = interleaved(
        {"local": lambda: pass_rate(local), "remote": remote_rate}, rounds
    ).values()
    (size, requests), held = (
        np.max(fetched, axis=0),
        sum(i.size for i in survey(folder / "bounded/v1")),
    )
    print(f"{needed / 1e6:.0f} MB in {episodes} episodes, shuffle_window={window}")
    print(
        f"Of the local rate: {verdict(ratio(ours, theirs), 0.85)}, at {np.median(ours):.0f} frames a second"
    )
    print(
        f"The worst pass, start included: {size / needed:.2f} times the bytes, {requests} requests"
    )
    print(f"The cache ends with {held / needed:.3f} of the data")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    stores.reach_nothing_else()
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve, args=(Path(scratch), theirs), daemon=True).start()
        compare(Path(scratch), options.episodes, options.rounds, ours)


if __name__ == "__main__":
    main()
