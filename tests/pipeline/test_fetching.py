"""What is fetched from a store, when, and how much of it the cache keeps."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat
from pathlib import Path

import fakes
import numpy as np
import pytest
import stores
from helpers import assert_same, python

from robofeed.episodes import DatasetError
from robofeed.pipeline import Feed, MixedFeed
from robofeed.storage import Cache
from robofeed.storage.eviction import survey

EPISODES, STEPS, SIDE = 48, 24, 64
LOSSLESS = {"codec": "libx264", "qp": "0"}


def noisy(episodes=EPISODES, cameras=2):
    data, random = fakes.episodes([STEPS] * episodes, cameras=0), np.random.default_rng(0)
    for episode in data:
        episode.frames = list(random.integers(0, 256, (cameras, STEPS, SIDE, SIDE, 3), np.uint8))
    return data


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "cups"
    return fakes.write_lerobot(folder, noisy(), video=LOSSLESS, per_file=24)


@pytest.fixture
def web(videos):
    stores.reach_nothing_else()
    with stores.Server(stores.Web, folder=videos.parent) as server:
        yield server


def feed(root, **options):
    return Feed(
        "lerobot", root, **{"image_dtype": "uint8", "val_fraction": 0, "batch_size": 8} | options
    )


def size_of(folder, pattern="*.mp4"):
    return sum(path.stat().st_size for path in folder.rglob(pattern))


def cached_bytes():
    with (cache := Cache()).room.locked():
        return sum(item.size for item in survey(cache.folder))


@pytest.mark.parametrize("workers", [0, 2])
def test_data_of_eight_caches_is_fetched_about_once_a_pass(web, videos, workers):
    needed, options = size_of(videos), {"shuffle_window": 2, "num_workers": workers}
    loader = feed(f"{web.url}/cups", cache_limit=needed // 8, **options).train_dataloader()
    local = feed(videos, cache_dir="local", shuffle_window=2).train_dataloader()
    for _ in range(2):
        web.served.clear()
        for ours, theirs in zip(loader, local, strict=True):
            assert_same(ours, theirs)
            assert cached_bytes() <= needed // 8
        assert 0.85 * needed < web.bytes_of() < 1.3 * needed
        assert len(web.served) < 3 * EPISODES


def test_a_mixture_fetches_ahead_for_each_of_its_datasets(web, videos):
    def mixed(root, **options):
        parts = {"a": feed(root, max_episodes=20, **options), "b": feed(videos, **options)}
        parts["c"] = feed(root, include=list(range(20, 40)), **options)
        return MixedFeed(parts, batch_size=8, shuffle_window=3).train_dataloader()

    loader = mixed(f"{web.url}/cups")
    web.served.clear()
    assert_same(list(loader), list(mixed(videos, cache_dir="local")))
    assert len(web.served) <= 2 * 40 + 8


@pytest.mark.parametrize(
    "name", ["lerobot", "aloha", "robomimic", "zarr", "memmap", "stitched", "trajectory"]
)
def test_only_the_chosen_episodes_and_cameras_are_fetched(tmp_path, name):
    stores.reach_nothing_else()
    own = {"lerobot": {"video": LOSSLESS, "per_file": 24}, "zarr": {"rows_per_chunk": 1}}.get(
        name, {}
    )
    root = fakes.WRITERS[name](tmp_path / "served/cups", noisy(24, 1 + (name != "memmap")), **own)
    options = {"max_episodes": 4, "cameras": ["0"], "normalize": {}}
    with stores.Server(stores.Web, folder=root.parent) as web:
        loader = Feed(name, f"{web.url}/cups", **options).predict_dataloader()
        assert_same(list(loader), list(Feed(name, root, **options).predict_dataloader()))
    # These keep an episode's cameras in one piece, or have only one.
    share = 1 / 6 if name in ("memmap", "stitched", "trajectory") else 1 / 12
    assert web.bytes_of() < (share + 0.08) * size_of(root, "*")


def test_episodes_arrive_before_their_batches_are_asked_for(web, videos):
    batches = iter(feed(f"{web.url}/cups", shuffle_window=4).train_dataloader())
    first = next(batches)
    deadline = time.monotonic() + 60
    while web.bytes_of(".mp4") < size_of(videos) * 5 / EPISODES and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(set(first["episode_index"].tolist())) <= 4
    assert web.bytes_of(".mp4") >= size_of(videos) * 5 / EPISODES


def test_data_beyond_the_cache_without_a_window_warns_and_is_still_right(web, videos):
    limit = size_of(videos) // 8
    with pytest.warns(
        UserWarning, match=r"about [\d.]+ MB, .* among 48 episodes.* Set shuffle_window=2,"
    ):
        loader = feed(f"{web.url}/cups", cache_limit=limit).train_dataloader()
    local = feed(videos, cache_dir="local").train_dataloader()
    assert_same(list(islice(loader, 20)), list(islice(local, 20)))
    assert cached_bytes() <= limit
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        feed(f"{web.url}/cups", cache_limit=limit, shuffle_window=2).train_dataloader()
        feed(f"{web.url}/cups", cache_limit=limit).predict_dataloader()
        feed(f"{web.url}/cups", cache_limit=16 * limit).train_dataloader()


def test_two_loaders_that_share_a_limit_make_room_for_each_other(web, videos):
    options = {"shuffle_window": 3, "cache_limit": size_of(videos) // 6}
    loaders = [feed(f"{web.url}/cups", cameras=[c], **options).train_dataloader() for c in "01"]
    web.served.clear()
    assert len(list(zip(*loaders, strict=True))) == EPISODES * STEPS // 8
    assert web.bytes_of() < 1.6 * size_of(videos)


@pytest.mark.parametrize("kind", [True, "jpeg"])
def test_a_frame_cache_keeps_to_the_limit_while_it_is_built(web, videos, kind):
    options, peaks = {"cache_frames": kind, "cameras": ["0"]}, []
    feed(videos, cache_dir="local", **options).check()
    needed = size_of(Path("local"), "*.bin")
    with pytest.raises(DatasetError, match="cache_limit: expected room for"):
        feed(f"{web.url}/cups", cache_limit=needed * 3 // 4, **options).check()
    web.faults = (peaks.append(cached_bytes()) for _ in repeat(0))
    feed(f"{web.url}/cups", cache_limit=needed * 5 // 4, **options).check()
    assert max(*peaks, cached_bytes()) <= needed * 5 // 4


def test_videos_that_are_fetched_whole_count_once(tmp_path):
    stores.reach_nothing_else()
    matroska = LOSSLESS | {"muxer": {"format": "matroska"}}
    root = fakes.write_lerobot(tmp_path / "served/cups", noisy(16, 1), video=matroska, per_file=8)
    with stores.Server(stores.Web, folder=root.parent) as web, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loader = feed(f"{web.url}/cups", cache_limit=3 * size_of(root)).train_dataloader()
        assert_same(list(loader), list(feed(root).train_dataloader()))


RANK = """
import sys
from robofeed.pipeline import Feed
print(sum(len(batch["action"]) for batch in Feed("lerobot", sys.argv[1]).predict_dataloader()))
"""


def test_processes_that_share_a_cache_fetch_each_byte_once(web, videos):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: python("-c", RANK, f"{web.url}/cups"), range(2)))
    assert [result.stdout.strip() for result in results] == [str(EPISODES * STEPS)] * 2
    assert web.bytes_of(".mp4") < 1.25 * size_of(videos)
