"""Arrays that were made at their full length, and filled only in part."""

import fakes
import h5py
import numpy as np
import pytest
from fakes.d4rl import flat_arrays
from fakes.maniskill import write_maniskill
from fakes.minari import write_early_minari
from helpers import all_samples, sound_ones

from robofeed.datamodules import create
from robofeed.episodes import ACTION

DATA = fakes.episodes([6, 7, 8], cameras=1)


def blank(path, group, start, only=""):
    def clear(name, item):
        if isinstance(item, h5py.Dataset) and item.ndim and only in name:
            item[start:] = 0

    with h5py.File(path, "r+") as file:
        file[group].visititems(clear)


@pytest.mark.parametrize(
    ("name", "write", "file", "group"),
    [
        ("aloha", fakes.write_aloha, "episode_1.hdf5", "/"),
        ("arrays", fakes.write_aloha, "episode_1.hdf5", "/"),
        ("robomimic", fakes.write_robomimic, "demos.hdf5", "data/demo_1"),
        ("maniskill", write_maniskill, "trajectory.rgbd.h5", "traj_1"),
        ("minari", write_early_minari, "data/main_data.hdf5", "episode_1"),
    ],
)
def test_zeros_in_every_array_are_no_steps(tmp_path, name, write, file, group):
    blank(write(tmp_path, DATA) / file, group, 4, only="action")
    assert len(all_samples(name, tmp_path)[ACTION]) == 21
    blank(tmp_path / file, group, 4)
    assert sound_ones(name, tmp_path, "only zeros in every array from row 4 on") == [0, 2]


def test_one_array_that_moves_among_zeros_is_sound(tmp_path):
    blank(fakes.write_aloha(tmp_path, DATA) / "episode_1.hdf5", "/", 0, only="observations")
    blank(tmp_path / "episode_1.hdf5", "/", 1)
    assert all_samples("aloha", tmp_path)[ACTION][6:9, 0, 1].tolist() == [0.5, 0, 0]


@pytest.mark.parametrize("rows", [21, 17])
def test_a_replay_buffer_that_is_not_full_gives_its_recorded_rows(tmp_path, rows):
    stored = flat_arrays(fakes.episodes([6, 7, 8], cameras=0))
    padded = {key: np.zeros((40, *own.shape[1:]), own.dtype) for key, own in stored.items()}
    for key, own in stored.items():
        padded[key][:rows] = own[:rows]
    np.savez(tmp_path / "buffer.npz", **padded)
    assert sound_ones("d4rl", tmp_path, f"zeros in every array from row {rows} on") == [0, 1, 2]
    assert list(create("d4rl", root=tmp_path, skip_broken=True).skipped_episodes) == ["3"]
    served = all_samples("d4rl", tmp_path, skip_broken=True)[ACTION][:, 0]
    assert served.tolist() == stored["actions"][:rows].tolist()


@pytest.mark.parametrize("storage", ["raw", "variable", "bytes"])
def test_an_arm_may_rest_at_zero_while_its_camera_goes_on(tmp_path, storage):
    fakes.write_aloha(tmp_path, DATA, storage=storage)
    for array in ("action", "qpos"):
        blank(tmp_path / "episode_1.hdf5", "/", 4, only=array)
    assert all_samples("aloha", tmp_path)[ACTION][9:11, 0, 1].tolist() == [3.5, 0]
