from functools import partial

import fakes
import h5py
import numpy as np
import pytest
from contract import FormatContract
from helpers import CAMERA, all_samples, assert_same, pixels
from hypothesis import given
from hypothesis import strategies as st

from robofeed.collate import HorizonCollator, WindowCollator
from robofeed.datamodules import RobomimicDataModule
from robofeed.episodes import ACTION, STATE, DatasetError

samples = partial(all_samples, "robomimic")


class TestContract(FormatContract):
    name = "robomimic"


def test_compressed_frames_and_a_file_as_root(tmp_path):
    path = fakes.write_robomimic(tmp_path / "gzip", compression="gzip") / "demos.hdf5"
    assert_same(samples(path), samples(fakes.write_robomimic(tmp_path / "plain")))
    assert RobomimicDataModule(path).episodes[1:3] == ["demo_1", "demo_2"]
    assert samples(path, keys={STATE: ["object", "obs/robot0_eef_pos"]})[STATE][1, 0].tolist() == [
        1,
        1,
        1,
        1,
        0,
        1,
    ]


def test_masks_are_the_split_or_a_filter(tmp_path, caplog):
    masks = {
        "train": range(9),
        "valid": [10, 9],
        "better": [1, 2, 10],
        "half": [0, 1, 2],
        "half_train": [0, 2],
        "half_valid": [1],
    }
    path = fakes.write_robomimic(tmp_path, masks=masks) / "demos.hdf5"

    def split(**options):
        module = RobomimicDataModule(path, **options)
        return [
            [int(demo[5:]) for demo in part]
            for part in (module.train_episodes, module.val_episodes)
        ]

    assert (
        split() == [list(range(9)), [9, 10]]
        and "left out 1 demos that no split names" in caplog.text
    )
    assert split(mask="better") == [[1, 2], [10]]
    assert split(mask="half") == [[0, 2], [1]]
    assert split(mask="valid") == [[9], [10]]
    with pytest.raises(DatasetError, match="Did you mean 'better'"):
        split(mask="beter")


@pytest.mark.parametrize(
    ("orientation", "move"),
    [("none", lambda f: f), ("flip", np.flipud), ("rotate", lambda f: f[::-1, ::-1])],
)
def test_libero_is_a_folder_of_tasks_whose_frames_are_upside_down(tmp_path, orientation, move):
    for task in ("open it", "shut it"):
        attrs = {
            "problem_info": {"language_instruction": task},
            "env_args": {"env_kwargs": {"control_freq": 20}},
        }
        fakes.write_robomimic(tmp_path, fakes.episodes([1, 1]), f"{task}_demo.hdf5", attrs=attrs)
    batch = samples(tmp_path, orientation=orientation, collate=WindowCollator(features=["task"]))
    assert batch["task"] == ["open it"] * 2 + ["shut it"] * 2
    assert (pixels(batch[CAMERA][0, 0]) == move(fakes.frame(0, 0))).all()
    module = RobomimicDataModule(tmp_path, orientation=orientation)
    assert (module.episodes[2], module.data.traits.fps) == ("shut it_demo.hdf5/demo_0", 20)
    assert_same(
        module.processor().observation({CAMERA: fakes.frame(0, 0)})[CAMERA], batch[CAMERA][0, 0]
    )


def test_isaac_labs_nested_groups_and_mimicgens_odd_lengths(tmp_path):
    with h5py.File(tmp_path / "isaac.hdf5", "w") as file:
        arrays = {
            "actions": 1,
            "obs/actions": 2,
            "obs/policy/joint_pos": 3,
            "obs/eef_pos": 4,
            "states/articulation/robot/joint_position": 5,
        }
        for key, value in arrays.items():
            file[f"data/demo_3/{key}"] = np.full((3, 1), value)
        file["data/demo_3/obs/terms/grasped"] = np.array([False, True, True])
        file["data/demo_3/initial_state/cube"], file["data/demo_3/src_demo_inds"] = (
            np.ones((1, 2)),
            np.arange(2),
        )
    batch = samples(
        tmp_path, collate=WindowCollator(features=["terms.grasped", "initial_state.cube"])
    )
    assert (batch[STATE][0].tolist(), batch[ACTION][0].tolist()) == ([[4, 3]], [[1]])
    assert (batch["terms.grasped"].tolist(), batch["initial_state.cube"].shape) == (
        [[False], [True], [True]],
        (3, 2),
    )
    with pytest.raises(DatasetError, match="demo_3/src_demo_inds': expected 3 rows"):
        samples(tmp_path, collate=WindowCollator(features=["src_demo_inds"]))


def test_a_raw_demo_file_says_what_it_lacks(tmp_path):
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        file["data/demo_0/actions"] = file["data/demo_0/states"] = np.ones((2, 2))
    with pytest.raises(DatasetError, match="expected the group 'obs', found 'actions', 'states'"):
        samples(tmp_path)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_robomimic(
        tmp_path_factory.mktemp("robomimic"), fakes.episodes([9, 2, 5], cameras=0)
    )


@given(st.integers(1, 3), st.integers(1, 4), st.booleans(), st.booleans())
def test_the_recipe_gives_sequence_datasets_windows(root, stack, length, pads_stack, pads_length):
    collate = HorizonCollator(
        stack - 1 + length, (stack - 1) * pads_stack, (length - 1) * pads_length
    )
    expected = [
        [min(max(row, 0), steps - 1) for row in range(t - stack + 1, t + length)]
        for steps in (9, 2, 5)
        for t in range(0 if pads_stack else stack - 1, steps if pads_length else steps - length + 1)
    ]
    batch = samples(root, collate=collate)
    assert batch[STATE][..., 1].tolist() == (batch[ACTION][..., 1] - 0.5).tolist() == expected


def test_a_link_of_any_name_is_named(tmp_path, caplog):
    expected = samples(fakes.write_robomimic(tmp_path, fakes.episodes([2])))
    with h5py.File(tmp_path / "demos.hdf5", "r+") as file:
        file["data/demo_0/obs/wrist"] = h5py.ExternalLink("other.bin", "x")
    assert_same(samples(tmp_path), expected)
    assert "cannot read 'obs/wrist'" in caplog.text and "a link to 'other.bin:x'" in caplog.text


def test_a_demo_in_two_splits_is_named_with_its_side(tmp_path, caplog):
    masks = {"train": [0, 1], "valid": [1, 2], "val": [2]}
    path = fakes.write_robomimic(tmp_path, fakes.episodes([1, 1, 1]), masks=masks) / "demos.hdf5"
    module = RobomimicDataModule(path)
    assert (module.train_episodes, module.val_episodes) == (["demo_0"], ["demo_1", "demo_2"])
    assert "put 'demo_1' in several splits. They go to 'val' only" in caplog.text


def write_dangling(root, key):
    masks = {"train": [0, 1], "valid": [2]}
    path = fakes.write_robomimic(root, fakes.episodes([1, 1, 1]), masks=masks) / "demos.hdf5"
    with h5py.File(path, "r+") as file:
        file.pop(key, None)
        file[key] = h5py.ExternalLink("gone.h5", "x")
    return path


@pytest.mark.parametrize(
    ("key", "mask"),
    [("mask", None), ("mask/valid", None), ("mask/few", "few"), ("data/demo_0", None)],
)
def test_a_link_in_place_of_a_demo_or_a_mask_in_use_is_refused(tmp_path, key, mask):
    with pytest.raises(DatasetError, match=f"{key.split('/')[-1]}': expected data.*'gone.h5:x'"):
        samples(write_dangling(tmp_path, key), mask=mask)


def test_such_a_link_costs_nothing_else(tmp_path, caplog):
    path = write_dangling(tmp_path / "demo", "data/demo_0")
    assert RobomimicDataModule(path, skip_broken=True).episodes == ["demo_1", "demo_2"]
    assert RobomimicDataModule(write_dangling(tmp_path, "mask/few")).val_episodes == ["demo_2"]
    assert "left out the mask 'few'" in caplog.text


@pytest.mark.parametrize(
    ("masks", "quiet", "fix"),
    [
        ({"train": [0, 1], "valid": []}, "train", "Set mask='train'"),
        ({"valid": [0, 1]}, "valid", "with `val_where`"),
    ],
)
def test_a_lone_split_mask_is_ignored_with_a_warning(tmp_path, caplog, masks, quiet, fix):
    path = fakes.write_robomimic(tmp_path, fakes.episodes([1] * 5), masks=masks) / "demos.hdf5"
    assert RobomimicDataModule(path, mask=quiet).episodes == ["demo_0", "demo_1"]
    assert "is ignored" not in caplog.text
    assert RobomimicDataModule(path).train_episodes == [f"demo_{n}" for n in (0, 2, 3, 4)]
    assert f"only the mask '{quiet}' of demos.hdf5" in caplog.text and fix in caplog.text


def test_a_scalar_mask_is_one_demo_or_no_mask(tmp_path, caplog):
    path = fakes.write_robomimic(tmp_path, fakes.episodes([1, 1])) / "demos.hdf5"
    with h5py.File(path, "r+") as file:
        file["mask/best"], file["mask/count"] = "demo_1", 3
    assert RobomimicDataModule(path, mask="best").episodes == ["demo_1"]
    assert "left out the mask 'count'" in caplog.text and "lacks" not in caplog.text
    with pytest.raises(DatasetError, match="'mask/count': expected names of demos, found one int"):
        samples(path, mask="count")


def test_a_camera_of_jpeg_rows_is_named_and_is_no_part_of_the_state(tmp_path, caplog):
    (episode,) = data = fakes.episodes([2])
    expected = samples(fakes.write_robomimic(tmp_path, data))
    with h5py.File(tmp_path / "demos.hdf5", "r+") as file:
        fakes.write_frames(file, "data/demo_0/obs/robot0_wrist", episode.frames[0], "padded")
    assert_same(samples(tmp_path), expected)
    assert "the image files in 'obs/robot0_wrist' are not decoded" in caplog.text


def test_rewards_may_be_whole_numbers_in_most_demos(tmp_path):
    fakes.write_robomimic(tmp_path, fakes.episodes([2, 2, 2], cameras=0))
    with h5py.File(tmp_path / "demos.hdf5", "r+") as file:
        for number, rewards in enumerate([[0, 0], [0, 1], [0, 0.5]]):
            file.pop(f"data/demo_{number}/rewards", None)
            file[f"data/demo_{number}/rewards"] = rewards
    module = RobomimicDataModule(tmp_path)
    assert [module.episode(n)["next.reward"][1].item() for n in module.episodes] == [0, 1, 0.5]
