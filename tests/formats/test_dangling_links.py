"""A link to nothing must not pass for a file that the dataset never had."""

import shutil

import fakes
import numpy as np
import pytest
from fakes.d4rl import write_d4rl
from fakes.lerobot import write_lerobot
from helpers import all_samples

from robofeed.datamodules import create
from robofeed.episodes import DatasetError


def write_v2(root):
    return write_lerobot(root, version="v2.1")


@pytest.mark.parametrize(
    ("name", "write", "file"),
    [
        ("stitched", fakes.write_stitched, "normalization.npz"),
        ("d4rl", write_d4rl, "hopper-val.hdf5"),
        ("trajectory", fakes.write_trajectory, "seq_lengths.pkl"),
        ("aloha", fakes.write_aloha, "instructions.json"),
        ("lerobot", write_v2, "meta/tasks.jsonl"),
    ],
)
def test_in_place_of_an_optional_file(tmp_path, name, write, file):
    (link := write(tmp_path) / file).unlink(missing_ok=True)
    link.symlink_to("gone")
    with pytest.raises(DatasetError, match=f"{file}: .*a link to gone, which is not there"):
        all_samples(name, tmp_path)
        create(name, root=tmp_path).table  # noqa: B018


def test_in_place_of_a_shard(tmp_path):
    fakes.write_memmap(tmp_path / "a")
    (tmp_path / "b").symlink_to("gone")
    with pytest.warns(UserWarning, match="b links to nothing"):
        assert len(create("memmap", root=tmp_path).episodes) == 12


@pytest.mark.parametrize("folder", ["train/obses", "val"])
def test_in_place_of_a_folder_of_frames_or_of_a_split(tmp_path, folder):
    fakes.write_trajectory(tmp_path / "train")
    shutil.rmtree(tmp_path / folder, ignore_errors=True)
    (tmp_path / folder).symlink_to("gone")
    with pytest.warns(UserWarning, match=f"{folder} links to nothing"):
        assert len(create("trajectory", root=tmp_path).episodes) == 12


@pytest.mark.parametrize("folder", ["videos", "videos/0"])
def test_in_place_of_a_replay_buffers_videos(tmp_path, folder):
    root = fakes.write_zarr(tmp_path / "replay_buffer.zarr")
    (link := tmp_path / folder).parent.mkdir(exist_ok=True)
    link.symlink_to("gone")
    with pytest.warns(UserWarning, match=f"{folder} links to nothing"):
        assert len(create("zarr", root=root).episodes) == 12


def test_in_place_of_a_kitchens_goals(tmp_path):
    for name, shape in {
        "actions_seq": (4, 2, 9),
        "observations_seq": (4, 2, 60),
        "existence_mask": (4, 2),
    }.items():
        np.save(tmp_path / f"{name}.npy", np.ones(shape))
    (tmp_path / "onehot_goals.pth").symlink_to("gone")
    with pytest.raises(DatasetError, match="onehot_goals.pth: .*a link to gone"):
        all_samples("trajectory", tmp_path)
