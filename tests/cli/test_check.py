"""`robofeed check`, and its advice."""

import json

import fakes
import h5py
import numpy as np
import pytest
import yaml
from helpers import CAMERA, all_samples

from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, STATE, DatasetError


@pytest.fixture
def spoiled(tmp_path):
    data = fakes.episodes([6] * 9 + [2, 900, 6])
    data[1].actions[[2, 4], 0] = np.nan
    data[2].states = data[2].states[:5]
    data[4].frames[0][:] = 0
    data[5].frames[1][:] = data[5].frames[1][0]
    data[6] = data[0]
    data[10].states[7, 1] = 1e7
    for episode in data:
        episode.states[:, 0] = 1
    root = fakes.write_aloha(tmp_path / "train", data[:11], storage="padded").parent
    fakes.write_aloha(root / "val", [data[8], data[11]], storage="padded")
    (root / "train/episode_3.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    with h5py.File(root / "train/episode_7.hdf5", "r+") as file:
        file["observations/images/0"][3] = 0
    return root


def test_check_reports_every_fault_by_episode_and_step(tool, spoiled):
    window = [
        "--data.collate=WindowCollator",
        "--data.collate.action_steps=3",
        "--data.collate.pad=false",
    ]
    report = tool("check", spoiled, "--json", *window, status=1)
    found = {
        (f["severity"], f["kind"], f["episode"], f["feature"], *f["steps"])
        for f in report["findings"]
    }
    episode = "train/episode_{}.hdf5".format
    assert found == {
        ("error", "not finite", episode(1), ACTION, 2, 4),
        ("error", "unreadable", episode(2), STATE),
        ("error", "unreadable", episode(3), None),
        ("warning", "black camera", episode(4), CAMERA),
        ("warning", "frozen camera", episode(5), "observation.images.1", *range(6)),
        ("warning", "duplicate", episode(6), None),
        ("error", "unreadable", episode(7), CAMERA, 3),
        ("warning", "too short", episode(9), None),
        ("warning", "extreme value", episode(10), STATE, 7),
        ("warning", "constant column", None, STATE),
        ("error", "duplicate across splits", "val/episode_0.hdf5", None),
    }
    text = tool("check", spoiled, status=1)
    assert "Git LFS pointer" in text and f"{episode(1)} (steps 2 4)" in text
    exclude = yaml.safe_load(text.splitlines()[-1])["exclude"]
    assert tool("check", spoiled, "--json", "--data.exclude", json.dumps(exclude))["errors"] == 0
    assert len(all_samples("aloha", spoiled, exclude=exclude)[ACTION]) == 6 * 6 + 902


@pytest.mark.parametrize("name", fakes.WRITERS)
def test_check_finds_nothing_in_sound_data(tool, tmp_path, name):
    assert (
        tool("check", fakes.WRITERS[name](tmp_path, fakes.episodes([4, 5, 6])), "--json")[
            "findings"
        ]
        == []
    )


@pytest.mark.parametrize(
    ("name", "errors", "warnings"),
    [
        ("zarr-pusht-cchi", {"unreadable": 181}, set()),
        ("lerobot-v21-unitree-g1", {"unreadable": 98}, set()),
        ("lerobot-v20-gr00t-picknplace", {}, {"absent camera", "constant column"}),
        ("lerobot-v30-cosmos-droid", {}, {"absent camera", "constant column"}),
        ("lerobot-v30-images", {}, set()),
        ("lerobot-v30-shared-video", {}, set()),
        ("rlds-bridge-octo", {"duplicate across splits": 25}, {"black camera"}),
    ],
)
def test_check_finds_what_is_really_in_the_samples(tool, reference, name, errors, warnings):
    findings = tool("check", reference / "samples" / name, "--json", status=int(bool(errors)))[
        "findings"
    ]
    kinds = [finding["kind"] for finding in findings if finding["severity"] == "error"]
    assert {kind: kinds.count(kind) for kind in kinds} == errors
    assert {finding["kind"] for finding in findings if finding["severity"] == "warning"} == warnings


def test_broken_episodes_are_skipped_only_on_request_and_counted(spoiled, caplog):
    with pytest.raises(DatasetError, match="episode_3.hdf5"):
        AlohaDataModule(spoiled).setup("fit")
    module = AlohaDataModule(spoiled / "train", skip_broken=True, max_episodes=3)
    module.setup("fit")
    assert sorted(module.skipped_episodes) == [f"episode_{n}.hdf5" for n in (1, 2, 3)]
    assert module.episodes == [f"episode_{n}.hdf5" for n in (0, 4, 5)]
    assert "Skipped 3 broken episodes" in caplog.text and "'action' holds NaN" in caplog.text


def test_check_offers_other_options_in_place_of_excluding_every_episode(tool, tmp_path):
    data = fakes.episodes([4, 5, 6])
    data[2].actions[0] = np.nan
    with h5py.File(fakes.write_robomimic(tmp_path, data, attrs={}) / "demos.hdf5", "r+") as file:
        file["data/demo_1/obs/eef_matrix"] = np.ones((15, 3))
        del file["data/demo_0/obs/1"]
    report = tool("check", tmp_path, "--json", status=1)
    parts = ["obs/robot0_eef_pos", "obs/robot0_gripper_qpos"]
    assert report["options"] == {"cameras": ["0"], "keys": {STATE: parts}}
    assert report["exclude"] == ["demos.hdf5/demo_2"]
    batch = all_samples("robomimic", tmp_path, exclude=report["exclude"], **report["options"])
    assert len(batch[ACTION]) == 9
    assert 'cameras: ["0"]' in tool("check", tmp_path, status=1)


def test_check_keeps_a_camera_that_few_episodes_lack_and_what_was_excluded(tool, tmp_path):
    fakes.write_lerobot(tmp_path, fakes.numbered([3] * 4, 2), "v2.1", {})
    for path in [*tmp_path.glob("videos/*/*.0/*.mp4"), *tmp_path.glob("videos/*/*.1/*2.mp4")]:
        path.write_bytes(b"")
    report = tool("check", tmp_path, "--json", '--data.exclude=["0"]', status=1)
    assert (report["options"], report["exclude"]) == ({"cameras": ["1"]}, ["0", "2"])


def test_no_duplicate_is_left_for_the_new_split_to_part(tool, tmp_path):
    fakes.write_lerobot(tmp_path, fakes.episodes([3] * 10, cameras=0) * 2, "v2.1")
    command = "check", tmp_path, "--json", "--data.val_fraction=0.2"
    exclude = tool(*command, status=1)["exclude"]
    assert sorted(int(episode) % 10 for episode in exclude) == list(range(10))
    assert tool(*command, "--data.exclude", json.dumps(exclude))["errors"] == 0


def test_check_names_short_videos_unlisted_episodes_and_repairs(tool, tmp_path):
    fakes.write_lerobot(
        tmp_path, fakes.numbered([3, 3, 3, 3]), video={}, info={"total_episodes": 4}
    )
    fakes.write_numbered_video(next(tmp_path.rglob("*.mp4")), range(8))
    table = tmp_path / "meta/episodes/chunk-000/file-000.parquet"
    fakes.edit_table(table, [0, 1, 2], **{"data/file_index": [0, 5, 0]})
    report = tool("check", tmp_path, "--json", status=1)
    assert sorted(report["exclude"]) == ["2", "3"]
    assert [f["kind"] for f in report["findings"] if "file_index" in f["message"]] == ["remark"]
    assert len(all_samples("lerobot", tmp_path, exclude=report["exclude"])[ACTION]) == 6


def test_check_gives_up_a_camera_that_few_episodes_have(tool, tmp_path):
    fakes.write_robomimic(tmp_path, fakes.episodes([3] * 4))
    with h5py.File(tmp_path / "demos.hdf5", "a") as file:
        for number in range(3):
            del file[f"data/demo_{number}/obs/1"]
    report = tool("check", tmp_path, "--json", status=1)
    assert (report["options"], report["exclude"]) == ({"cameras": ["0"]}, [])


def test_check_fails_where_the_first_batch_would(tool, tmp_path):
    small = fakes.write_aloha(tmp_path / "small")
    large = fakes.write_aloha(tmp_path / "large", fakes.episodes(size=(64, 64)))
    crop = "[{class_path: torchvision.transforms.v2.RandomCrop, init_args: {size: 200}}]"
    assert "Required crop size" in tool("check", small, "--data.augment", crop, status=1)
    datasets = {
        root.name: {"class_path": "aloha", "init_args": {"root": str(root)}}
        for root in (small, large)
    }
    section = {"class_path": "mixture", "init_args": {"datasets": datasets}}
    (config := tmp_path / "both.yaml").write_text(yaml.safe_dump({"data": section}))
    assert "expected one shape in every dataset" in tool("check", config, status=1)
