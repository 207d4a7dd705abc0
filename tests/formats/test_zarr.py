import json
import logging
import shutil
import sys
from functools import partial
from pathlib import Path

import fakes
import imagecodecs
import numpy as np
import pytest
import zarr
from contract import FormatContract
from helpers import CAMERA, all_samples, assert_same, everything, pixels

from robofeed.cli import main
from robofeed.collate import HorizonCollator, WindowCollator
from robofeed.datamodules import AlohaDataModule, ZarrDataModule
from robofeed.episodes import ACTION, STATE, DatasetError

needs_zarr3 = pytest.mark.skipif(zarr.__version__[0] == "2", reason="needs zarr 3")


class TestContract(FormatContract):
    name = "zarr"


samples = partial(all_samples, "zarr")


def stored_frames(data):
    return np.concatenate([episode.frames[0] for episode in data])


@pytest.mark.parametrize("rows_per_chunk", [1, 4])
@pytest.mark.parametrize(
    "stored_as",
    [
        lambda frames: frames.astype(np.float32),
        lambda frames: frames / 255,
        lambda frames: (frames / 255).astype(np.float16),
        lambda frames: np.moveaxis(frames, -1, 1),
    ],
    ids=["to_255", "to_1", "half", "channels_first"],
)
def test_images_in_any_stored_form(tmp_path, stored_as, rows_per_chunk):
    data = fakes.episodes([6, 5], cameras=1)
    data[0].frames[0][:5] = 0
    fakes.write_zarr(tmp_path, data, stored_as, rows_per_chunk=rows_per_chunk)
    assert (pixels(samples(tmp_path)[CAMERA][:, 0]) == stored_frames(data)).all()


def test_float_images_outside_their_range_are_an_error(tmp_path):
    data = fakes.episodes([6], cameras=1)
    fakes.write_zarr(tmp_path, data, lambda frames: frames * 4.0)
    with pytest.raises(DatasetError, match="episode 0, step 0: expected pixels from 0 to 255"):
        samples(tmp_path)
    assert (
        pixels(samples(tmp_path, float_image_max=1020)[CAMERA][:, 0]) == stored_frames(data)
    ).all()


@pytest.mark.parametrize("zarr_format", [2, pytest.param(3, marks=needs_zarr3)])
def test_an_absent_chunk_matters_only_where_it_is_needed(tmp_path, zarr_format):
    data = fakes.episodes([4, 3, 5], cameras=1)
    fakes.write_zarr(tmp_path, data, zarr_format=zarr_format)
    chunk = "2.0.0.0" if zarr_format == 2 else "c/2/0/0/0"
    (tmp_path / "data/0" / chunk).unlink()
    with pytest.raises(
        DatasetError, match=f"data/0: episode 2: expected the chunk '{chunk}'.*max_episodes=2"
    ):
        ZarrDataModule(tmp_path).setup("fit")
    assert (
        pixels(samples(tmp_path, max_episodes=2)[CAMERA][:, 0]) == stored_frames(data[:2])
    ).all()
    assert len(samples(tmp_path, cameras=[])[ACTION]) == 12
    assert samples(tmp_path, missing_chunks="fill")[CAMERA][8:].max() == 0


def test_shuffled_reading_decodes_no_chunk(tmp_path):
    fakes.write_zarr(tmp_path / "store")
    module = ZarrDataModule(tmp_path / "store", batch_size=8, normalize={})
    loader = module.train_dataloader()
    shutil.rmtree(tmp_path / "store")
    batch = everything(loader)
    assert (pixels(batch[CAMERA])[:, 0, -1, -1, 1] == 5 + 10 * batch["frame_index"].numpy()).all()


def test_without_a_state_the_robots_own_arrays_are_joined_and_logged(tmp_path, caplog):
    arrays = {
        "robot_joint": np.full((3, 2), 2.0),
        "robot_eef_pose": np.ones((3, 1)),
        "stage": np.arange(3),
    }
    arrays = {f"data/{key}": values for key, values in arrays.items()}
    fakes.write_zarr_arrays(tmp_path, arrays | {"meta/episode_ends": np.array([3])})
    with caplog.at_level(logging.INFO):
        batch = samples(tmp_path, collate=WindowCollator(features=["stage"]))
    assert batch[STATE][0, 0].tolist() == [1, 2, 2]
    assert batch["stage"].tolist() == [[0], [1], [2]]
    assert "'observation.state' is 'data/robot_eef_pose', 'data/robot_joint'" in caplog.text
    assert samples(tmp_path, keys={STATE: "stage"})[STATE].tolist() == [[[0]], [[1]], [[2]]]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"data/action": np.ones((5, 2))}, "action: length: expected 6 rows.*found 5"),
        ({"meta/episode_ends": np.array([6, 3])}, r"episode_ends': expected the rising.*\[6 3\]"),
    ],
)
def test_arrays_that_disagree_are_named(tmp_path, extra, message):
    with pytest.raises(DatasetError, match=message):
        samples(fakes.write_zarr(tmp_path, fakes.episodes([3, 3]), extra=extra))


def test_a_damaged_chunk_is_named(tmp_path):
    (fakes.write_zarr(tmp_path, fakes.episodes([6])) / "data/state/1.0").write_bytes(b"junk" * 9)
    with pytest.raises(DatasetError, match="data/state: rows from 4: expected chunks that decode"):
        samples(tmp_path)


def test_a_codec_that_would_run_code_is_refused(tmp_path):
    path = fakes.write_zarr(tmp_path, fakes.episodes([3])) / "data/state/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(DatasetError, match="could run code"):
        samples(tmp_path)


def test_without_the_library_the_error_gives_the_install_command(tmp_path, monkeypatch):
    fakes.write_zarr(tmp_path, fakes.episodes([3]))
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(DatasetError, match=r"pip install 'robofeed\[zarr\]'"):
        samples(tmp_path)


def test_the_wrong_datamodule_names_the_right_one(tmp_path):
    with pytest.raises(DatasetError, match="holds the format 'zarr': use that in place of Aloha"):
        AlohaDataModule(fakes.write_zarr(tmp_path, fakes.episodes([3]))).setup("fit")


def test_pusht_equals_a_direct_read(pusht):
    batch, group = (
        samples(pusht, max_episodes=25, image_dtype="uint8"),
        zarr.open(str(pusht), mode="r"),
    )
    rows = int(group["meta/episode_ends"][24])
    assert (batch[STATE][:, 0].numpy() == group["data/state"][:rows]).all()
    assert (batch[ACTION][:, 0].numpy() == group["data/action"][:rows]).all()
    assert (pixels(batch["observation.images.img"][:, 0]) == group["data/img"][:rows]).all()
    assert len(samples(pusht, cameras=[])[ACTION]) == 25650
    with pytest.raises(DatasetError, match="episode 25: expected the chunk '20.0.0.0'"):
        ZarrDataModule(pusht).setup("fit")


class TestZipContract(FormatContract):
    name = "zarr"

    def write(self, root, data=None):
        folder = fakes.write_zarr(root.with_name(f"{root.name}_unzipped"), data, rows_per_chunk=1)
        return Path(shutil.make_archive(f"{root}.zarr", "zip", folder))


@needs_zarr3
def test_format_3_and_a_zipped_folder(tmp_path):
    expected = samples(fakes.write_zarr(tmp_path / "two"))
    assert_same(samples(fakes.write_zarr(tmp_path / "three.zarr", zarr_format=3)), expected)
    assert_same(
        samples(shutil.make_archive(tmp_path / "x", "zip", tmp_path, "three.zarr")), expected
    )


@pytest.mark.parametrize("codec", ["jpeg2k", "jpegxl"])
def test_chunks_that_are_image_files(tmp_path, codec):
    data = fakes.episodes([3, 2], cameras=1)
    folder = fakes.write_zarr(tmp_path / "store", data, rows_per_chunk=1) / "data/0"
    metadata = json.loads((folder / ".zarray").read_text())
    compressor = {"id": f"imagecodecs_{codec}", "level": 50, "an_option_of_another_version": None}
    (folder / ".zarray").write_text(json.dumps(metadata | {"compressor": compressor}))
    for row, frame in enumerate(stored_frames(data)):
        options = {"lossless": True} if codec == "jpegxl" else {"reversible": True}
        (folder / f"{row}.0.0.0").write_bytes(
            getattr(imagecodecs, f"{codec}_encode")(frame, **options)
        )
    for root in (
        tmp_path / "store",
        shutil.make_archive(tmp_path / "store.zarr", "zip", tmp_path / "store"),
    ):
        assert (pixels(samples(root, num_workers=1)[CAMERA][:, 0]) == stored_frames(data)).all()


def test_a_real_robots_rows_take_every_third_frame_of_its_videos(tmp_path):
    times = {"data/timestamp": 1.7e9 + np.r_[0:4, 50:54] / 10}
    fakes.write_zarr(
        tmp_path / "replay_buffer.zarr", fakes.episodes([4, 4], cameras=0), extra=times
    )
    for episode, frames in enumerate([12, 9]):
        fakes.write_video(
            tmp_path / f"videos/{episode}/0.mp4",
            [fakes.numbered_frame(100 * episode + n) for n in range(frames)],
        )
    numbers = fakes.frame_numbers(pixels(samples(tmp_path)[CAMERA][:, 0]))
    assert numbers.tolist() == [0, 3, 6, 9, 100, 103, 106, 108]
    assert ZarrDataModule(tmp_path).data.traits.fps == 10
    (tmp_path / "videos/1/0.mp4").unlink()
    with pytest.raises(DatasetError, match="videos/1/0.mp4.*no such file"):
        samples(tmp_path)


def test_umis_action_is_each_robots_pose_and_width(tmp_path):
    parts = {"gripper_width": 3, "eef_pos": 1, "eef_rot_axis_angle": 2, "demo_end_pose": 9}
    arrays = {
        f"data/robot{r}_{part}": np.full((2, 1), 10.0 * r + v)
        for r in (1, 0)
        for part, v in parts.items()
    }
    batch = samples(
        fakes.write_zarr_arrays(tmp_path, arrays | {"meta/episode_ends": np.array([2])})
    )
    assert batch[ACTION][0, 0].tolist() == batch[STATE][0, 0].tolist() == [1, 2, 3, 11, 12, 13]


def test_the_diffusion_policy_recipe_gives_its_windows_and_limits(tmp_path):
    data = fakes.episodes([20, 7, 9], cameras=1)
    for episode in data:
        episode.actions[:, 0] = 3
    options = {"collate": HorizonCollator(16, 1, 7, obs_steps=2), "normalize": {ACTION: "min_max"}}
    batch = samples(fakes.write_zarr(tmp_path, data), **options)
    rows = np.array(
        [
            np.arange(start, start + 16).clip(0, n - 1)
            for n in (20, 7, 9)
            for start in range(-1, n - 16 + 8)
        ]
    )
    assert len(rows) == 13 + 0 + 2 and batch[STATE][..., 1].tolist() == rows[:, :2].tolist()
    np.testing.assert_allclose(
        batch[ACTION], np.stack([0 * rows, 2 * rows / 19 - 1], -1), atol=1e-6
    )


def test_the_agents_position_alone_is_served_of_push_t_and_of_no_other_buffer(tmp_path):
    state = np.arange(20, dtype=np.float32).reshape(4, 5)
    pusht = {"data/keypoint": np.zeros((4, 9, 2)), "data/n_contacts": np.zeros((4, 1))}
    for name, extra, width in [("pusht", pusht, 2), ("other", {}, 5)]:
        root = fakes.write_zarr(
            tmp_path / name, fakes.episodes([4]), extra=extra | {"data/state": state}
        )
        assert samples(root)[STATE][:, 0].tolist() == state.tolist()
        assert samples(root, pusht_state="agent")[STATE][:, 0].tolist() == state[:, :width].tolist()


def test_the_diffusion_policy_config_hides_the_real_blocks_pose(pusht, capsys):
    assert main(["inspect", "diffusion_policy", f"--data.root={pusht}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["features"][STATE]["shape"] == [2]


def test_a_field_of_forces_is_no_camera(tmp_path):
    forces = np.random.default_rng(0).normal(0, 1e-3, (78, 7, 9, 3)).astype(np.float32)
    module = ZarrDataModule(fakes.write_zarr(tmp_path, extra={"data/tactile_force_field": forces}))
    (name,) = (name for name in module.features if "force" in name)
    assert np.array_equal(module.episode("0")[name], forces[:5])


def test_a_default_camera_of_next_frames_is_pointed_out(tmp_path, caplog):
    fakes.write_zarr(tmp_path, extra={"data/next_img": np.ones((78, 12, 16, 3), np.uint8)})
    ZarrDataModule(tmp_path, cameras=["0", "next_img"]).setup("fit")
    assert "the observations include" not in caplog.text
    ZarrDataModule(tmp_path).setup("fit")
    assert "the observations include 'data/next_img'" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{"cameras": ["view_point"]}, {"keys": {"observation.images.view_point": "view_point"}}],
)
def test_a_camera_with_a_fields_name_may_be_asked_for(tmp_path, options):
    fakes.write_zarr(tmp_path, extra={"data/view_point": np.full((78, 12, 16, 3), 0.2, np.float32)})
    frames = ZarrDataModule(tmp_path, **options).episode("0")["observation.images.view_point"]
    assert np.unique(frames[:]).tolist() == [51]
