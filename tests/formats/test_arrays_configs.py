"""The shipped configs for RoboTwin's and DROID's files."""

import json

import fakes
import pytest
import yaml
from fakes.arrays import (
    joints,
    write_arrays,
    write_droid,
    write_robotwin,
    write_robotwin_xpolicy,
)
from helpers import (
    TESTS,
    assert_colours,
    assert_same,
    everything,
    pixels,
)
from opened_files import OpenedFiles

from robofeed.collate import WindowCollator
from robofeed.datamodules import create, detect
from robofeed.episodes import ACTION, STATE, DatasetError


def shipped(config, root, **options):
    """A shipped config's options, with single steps and the task."""
    given = yaml.safe_load((TESTS.parent / f"configs/{config}.yaml").read_text())
    ours = {
        "root": root,
        "collate": WindowCollator(features=["task"]),
        "normalize": {},
        "val_fraction": 0,
    }
    return create("arrays", **given["data"]["init_args"] | ours | options)


def served(module):
    return everything(module.predict_dataloader())


class TestShippedConfigs:
    @pytest.mark.parametrize(
        ("config", "write"),
        [("robotwin", write_robotwin), ("robotwin_xpolicy", write_robotwin_xpolicy)],
    )
    def test_robotwin(self, tmp_path, config, write, caplog):
        assert detect(write(tmp_path, [4, 3])) == "arrays"
        module = shipped(config, tmp_path)
        batch, steps = served(module), [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]
        assert batch[STATE][:, 0].tolist() == [joints(e, t).tolist() for e, t in steps]
        assert batch[ACTION][:, 0].tolist() == [joints(e, t + 1).tolist() for e, t in steps]
        assert batch["task"] == [f"lift pot {e}" for e, _ in steps]
        assert len(module.data.cameras) == 3
        for number, camera in enumerate(module.data.cameras):
            assert_colours(batch[camera], [fakes.frame(e, t, number) for e, t in steps])
        assert "the config" not in caplog.text
        assert len(create("arrays", root=tmp_path).episodes) == 2
        assert f"the config {config!r}" in caplog.text

    def test_marked_and_unmarked_jpegs_in_one_batch_for_a_device(self, tmp_path):
        options = {"device": "cpu", "decode_on_device": True, "cameras": ["cam_head"]}
        write_robotwin_xpolicy(tmp_path, [3, 3])
        for size in (2, 4):
            batch = served(shipped("robotwin_xpolicy", tmp_path, val_batch_size=size, **options))
            expected = [fakes.frame(e, t) for e in (0, 1) for t in (0, 1)]
            assert_colours(batch["observation.images.cam_head"], expected)

    def test_droid(self, tmp_path, s3):
        root = write_droid(tmp_path / "droid", [7, 6])
        assert detect(root) == "arrays"
        module = shipped("droid_raw", root, image_size=None)
        batch, rows = served(module), [(0, 1), (0, 2), (0, 4), (0, 5), (1, 1), (1, 2), (1, 4)]
        assert batch[STATE][:, 0].tolist() == [joints(*row)[:8].tolist() for row in rows]
        assert (batch[ACTION] == -batch[STATE]).all()
        for number, camera in enumerate(["wrist", "exterior_1", "exterior_2"]):
            frames = pixels(batch[f"observation.images.{camera}"][:, 0])
            assert fakes.frame_numbers(frames).tolist() == [
                80 * number + 10 * e + t for e, t in rows
            ]
        assert batch["task"] == [f"Move object {e}" for e, _ in rows]
        assert module.table[["success", "lab"]].values.tolist() == [[True, "LAB"], [False, "LAB"]]
        assert module.data.traits.fps == 15
        poses = module.episode(module.episodes[1])["observation.camera_extrinsics.exterior_2_left"]
        assert poses.tolist() == joints(1, [1, 2, 4])[:, :6].tolist()
        remote = shipped("droid_raw", s3.upload(root), image_size=None, storage_options=s3.options)
        assert_same(served(remote), batch)
        with pytest.raises(DatasetError, match="expected 7 frames.*found 6.*set drop_last=1"):
            served(shipped("droid_raw", root, drop_last=0))

    def test_droids_json_may_be_edited_or_absent_but_leads_to_no_other_folder(self, tmp_path):
        first, second = sorted(write_droid(tmp_path, [7, 6]).rglob("*.json"))
        options = {"image_size": None, "cameras": ["wrist"], "cache_frames": True}

        def first_frame():
            batch = served(shipped("droid_raw", tmp_path, **options))
            return fakes.frame_numbers(pixels(batch["observation.images.wrist"][0, 0]))

        assert first_frame() == 1
        fakes.edit_json(first, wrist_cam_serial=json.loads(first.read_text())["ext1_cam_serial"])
        assert first_frame() == 81
        fakes.edit_json(second, wrist_cam_serial="../other")
        with pytest.raises(DatasetError, match="a name for {wrist_cam_serial}, found '../other'"):
            first_frame()
        second.unlink()
        assert len(shipped("droid_raw", tmp_path, collate=None, skip_broken=True).episodes) == 1

    @pytest.mark.parametrize("write", [write_arrays, write_droid])
    def test_a_second_start_opens_no_file(self, tmp_path, write):
        def start():
            config = "droid_raw" if write is write_droid else "arrays"
            shipped(config, tmp_path, collate=None, normalize=None).setup("fit")

        opened = OpenedFiles(write(tmp_path).rglob("*.*"))
        with opened.events:
            start()
            assert opened.since()
            start()
            assert opened.since() == set()
