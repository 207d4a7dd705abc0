"""A second start takes from the cache what the first learned by opening files."""

import os
import sys
from functools import partial
from pathlib import Path

import fakes
import numpy as np
import pytest
from helpers import all_samples, assert_same
from hypothesis import given
from hypothesis import strategies as st
from opened_files import OpenedFiles

from robofeed.datamodules import create
from robofeed.episodes import DatasetError
from robofeed.storage.runs import from_runs, to_runs

DATA = fakes.episodes([3, 2, 4, 5])


def write_real_robot(root, data):
    steps = sum(map(len, data))
    blind = [fakes.Episode(episode.states, episode.actions, []) for episode in data]
    times = {"data/timestamp": np.arange(steps) / 30}
    fakes.write_zarr(root / "replay_buffer.zarr", blind, extra=times)
    for number, episode in enumerate(data):
        fakes.write_video(root / f"videos/{number}/0.mp4", episode.frames[0])
    return root


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
@pytest.mark.parametrize(
    ("name", "write", "pattern"),
    [
        ("aloha", fakes.write_aloha, "*.hdf5"),
        ("aloha", partial(fakes.write_aloha, storage="variable"), "*.hdf5"),
        ("robomimic", partial(fakes.write_robomimic, chunks=(1, 4, 4, 1)), "*.hdf5"),
        ("trajectory", fakes.write_trajectory, "obses/*"),
        ("lerobot", fakes.write_lerobot, "data/*/*"),
        ("lerobot", partial(fakes.write_lerobot, version="v2.1", video={}), "**/episode_*"),
        ("rlds", fakes.write_rlds, "*.tfrecord*"),
        ("zarr", write_real_robot, "videos/*/*"),
    ],
)
def test_a_second_start_needs_no_episode_file(tmp_path, name, write, pattern):
    def start():
        module = create(name, root=tmp_path, val_fraction=0.25)
        module.prepare_data()
        module.setup("fit")
        blind = all_samples(name, tmp_path, cameras=[])
        return [module.features, module.val_episodes, len(module.train_dataloader()), blind]

    write(tmp_path, DATA)
    opened = OpenedFiles(tmp_path.glob(pattern))
    with opened.events:
        first = start()
        assert opened.since()
        assert_same(start(), first)
        assert opened.since() == set()


@pytest.mark.parametrize("suffix", [".notes", ".bin", ".seal", ".data"])
@pytest.mark.parametrize("name", ["aloha", "rlds"])
def test_a_cache_with_changed_bytes_is_rebuilt(tmp_path, name, suffix):
    root = fakes.WRITERS[name](tmp_path, DATA)
    options = {"cache_frames": True, "normalize": {"action": "mean_std"}}
    expected = all_samples(name, root, **options)
    paths = list(Path(os.environ["ROBOFEED_CACHE"]).rglob(f"*{suffix}"))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes().translate(bytes.maketrans(b"34\0", b"43\1")))
    assert_same(all_samples(name, root, **options), expected)


@given(st.lists(st.integers(-3, 3) | st.just(2**40)))
def test_runs_give_their_numbers_back(gaps):
    numbers = np.cumsum(gaps, dtype=np.int64)
    assert from_runs(to_runs(numbers)).tolist() == numbers.tolist()


@pytest.mark.parametrize("cache_frames", [False, True])
def test_pyav_is_asked_for_at_set_up_unless_no_video_is_decoded(
    tmp_path, monkeypatch, cache_frames
):
    root = fakes.write_lerobot(tmp_path, DATA, video={})
    expected = all_samples("lerobot", root, cache_frames=cache_frames)
    monkeypatch.setitem(sys.modules, "av", None)
    if cache_frames:
        assert_same(all_samples("lerobot", root, cache_frames=True), expected)
    else:
        with pytest.raises(DatasetError, match=r"robofeed\[video\]"):
            create("lerobot", root=root).setup()
