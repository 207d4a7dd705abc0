import json
import pickle
from functools import partial

import cv2
import fakes
import h5py
import numpy as np
import pytest
import torch
from contract import FormatContract
from helpers import CAMERA, all_samples, anchors, everything, open_under, pixels

from robofeed.collate import ActCollator, WindowCollator
from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.formats import base_action

JPEG_STORAGES = ["padded", "padded_contiguous", "bytes", "variable"]


class TestContract(FormatContract):
    name = "aloha"


samples = partial(all_samples, "aloha")


@pytest.mark.parametrize("storage", ["raw", "contiguous", "blocks", "tiles", "gzip", "lzf"])
@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_raw_frames_in_any_storage(tmp_path, storage, order):
    data = fakes.episodes([6, 3])
    fakes.write_aloha(tmp_path, data, storage=storage, attrs={"compress": True})
    expected = np.concatenate([episode.frames[0] for episode in data])
    found = pixels(samples(tmp_path, channel_order=order)[CAMERA][:, 0])
    assert (found == (expected if order == "rgb" else expected[..., ::-1])).all()


@pytest.mark.parametrize("storage", JPEG_STORAGES)
def test_jpeg_gives_back_the_channels_that_the_recorder_encoded(tmp_path, storage):
    data = fakes.episodes([6, 3])
    fakes.write_aloha(tmp_path, data, storage=storage, attrs={}, compress_len=np.zeros((2, 99)))
    expected = np.array([cv2.imdecode(fakes.jpeg(f), 1) for e in data for f in e.frames[0]])
    found = pixels(samples(tmp_path)[CAMERA][:, 0])
    assert (found == expected).all()
    np.testing.assert_allclose(found[8, -1, -1], fakes.frame(1, 2)[-1, -1], atol=3)
    assert (
        pixels(samples(tmp_path, channel_order="bgr")[CAMERA][:, 0]) == expected[..., ::-1]
    ).all()


def test_the_encoding_is_decided_for_each_camera_of_each_file(tmp_path):
    first, second = fakes.episodes([2, 2])
    fakes.write_aloha_file(tmp_path / "a.hdf5", first, "bytes")
    with h5py.File(fakes.write_aloha_file(tmp_path / "b.hdf5", second), "r+") as file:
        del file["observations/images/1"]
        fakes.write_frames(file, "observations/images/1", second.frames[1], "variable")
    batch = samples(tmp_path)
    for camera in (0, 1):
        expected = [fakes.frame(e, t, camera)[-1, -1] for e, t in anchors(batch)]
        found = pixels(batch[f"observation.images.{camera}"])[:, 0, -1, -1]
        np.testing.assert_allclose(found, expected, atol=6)


def test_files_are_found_at_any_depth_under_either_suffix(tmp_path):
    names = ["a/b/episode_2.h5", "a/b/episode_10.HDF5", "episode_1.hdf5"]
    for name, episode in zip(names, fakes.episodes([2, 2, 2]), strict=True):
        fakes.write_aloha_file(tmp_path / name, episode)
    (tmp_path / "._episode_1.hdf5").write_bytes(b"litter")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert AlohaDataModule(tmp_path).episodes == names
    assert AlohaDataModule(tmp_path / names[0]).episodes == ["episode_2.h5"]


def test_train_and_val_folders_are_the_stored_split(tmp_path):
    fakes.write_aloha(tmp_path / "train", fakes.episodes([2] * 6))
    fakes.write_aloha(tmp_path / "val", fakes.episodes([2] * 2))
    assert AlohaDataModule(tmp_path).val_episodes == ["val/episode_0.hdf5", "val/episode_1.hdf5"]
    assert len(AlohaDataModule(tmp_path, val_fraction=0).train_episodes) == 8
    capped = AlohaDataModule(tmp_path, max_episodes=4)
    assert (len(capped.train_episodes), capped.val_episodes) == (3, ["val/episode_0.hdf5"])


def test_further_arrays_are_served_in_their_own_dtype(tmp_path):
    depth = np.arange(3 * 4 * 5, dtype=np.uint16).reshape(3, 4, 5) * 1000
    pngs = np.array([cv2.imencode(".png", image)[1].tobytes() for image in depth])
    fakes.write_aloha(
        tmp_path,
        fakes.episodes([3]),
        observations__qvel=np.full((3, 3), 2, np.float32),
        observations__effort=np.full((3, 3), 3.0),
        observations__images_depth__high=depth,
        observations__images__wrist_depth=depth + 1,
        observations__depth_images__low=pngs,
        is_edited=np.array([1]),
    )
    extra = ["velocity", "effort", "depth.high", "depth.wrist", "depth.low"]
    names = [f"observation.{name}" for name in extra]
    batch = samples(tmp_path, collate=WindowCollator(features=[*names, "is_edited"]))
    assert [batch[name].dtype for name in names] == [torch.float32, torch.float64] + [
        torch.uint16
    ] * 3
    assert batch[names[0]].unique().tolist() == [2]
    assert batch[names[1]].unique().tolist() == [3]
    for name, expected in zip(names[2:], [depth, depth + 1, depth], strict=True):
        assert (batch[name][:, 0].numpy() == expected).all()
    assert batch["is_edited"].tolist() == [1, 1, 1]
    assert AlohaDataModule(tmp_path).data.cameras == [CAMERA, "observation.images.1"]


def test_language_is_read_wherever_it_is_stored(tmp_path):
    episode = fakes.episodes([1])[0]
    fakes.write_aloha_file(tmp_path / "0/e.hdf5", episode, language_raw=["öffne".encode()])
    fakes.write_aloha_file(tmp_path / "1/e.hdf5", episode, attrs={"language_instruction": "lift"})
    fakes.write_aloha_file(tmp_path / "2/e.hdf5", episode)
    (tmp_path / "2/instructions.json").write_text(json.dumps({"instructions": ["push", "shove"]}))
    fakes.write_aloha_file(tmp_path / "3/e.hdf5", episode)
    (tmp_path / "3/expanded_instruction_gpt-4-turbo.json").write_text('{"instruction": "pour"}')
    batch = samples(tmp_path, collate=WindowCollator(features=["task"]))
    assert batch["task"] == ["öffne", "lift", "push", "pour"]


def test_keys_choose_and_join_stored_arrays_with_or_without_their_prefix(tmp_path):
    extra = {"observations__qvel": np.full((2, 1), 7), "relative_action": np.ones((2, 4))}
    fakes.write_aloha(tmp_path, fakes.episodes([2]), **extra)
    keys = {STATE: ["qvel", "/observations/qpos"], ACTION: "relative_action"}
    batch = samples(tmp_path, keys=keys | {"observation.images.top": "1"})
    assert batch[STATE][:, 0].tolist() == [[7, 0, 0, 0], [7, 0, 1, 1]]
    assert batch[ACTION].shape == (2, 1, 4)
    assert "observation.images.top" in batch and "observation.images.1" not in batch
    with pytest.raises(DatasetError, match="Did you mean 'qvel'"):
        samples(tmp_path, keys={STATE: "qvell"})


@pytest.mark.parametrize(
    ("stored", "mode", "width"),
    [(True, "auto", 4), (False, "auto", 2), (False, "always", 4), (True, "never", 2)],
)
def test_base_action_modes(tmp_path, stored, mode, width):
    extra = {"base_action": np.ones((5, 2), np.float32)} if stored else {}
    fakes.write_aloha(tmp_path, fakes.episodes([5]), **extra)
    assert AlohaDataModule(tmp_path, base_action=mode).action_dim == width
    middle = samples(tmp_path, base_action=mode)[ACTION][2, 0].tolist()
    assert middle == [0, 2.5, stored, stored][:width]


def test_a_base_in_only_some_files_needs_a_decision(tmp_path):
    fixed, mobile = fakes.episodes([5, 5])
    fakes.write_aloha_file(tmp_path / "fixed.hdf5", fixed)
    fakes.write_aloha_file(tmp_path / "mobile.hdf5", mobile, base_action=np.ones((5, 2)))
    with pytest.raises(DatasetError, match="fixed.hdf5: 'base_action'.*base_action='always'"):
        samples(tmp_path)
    assert samples(tmp_path, base_action="always")[ACTION][[2, 7], 0, 2].tolist() == [0, 1]


def test_base_action_helpers(tmp_path):
    velocities = np.array([[1.0, 2.0], [3.0, -4.0]], np.float32)
    assert base_action.calibrate_linear_vel(velocities, 0.5).tolist() == [[0, 2], [5, -4]]
    assert base_action.calibrate_linear_vel(velocities).tolist() == [[1, 2], [3, -4]]
    assert base_action.postprocess_base_action([1.0, 2.0]).tolist() == [1, 2]
    assert base_action.postprocess_base_action(velocities, 2, 0).tolist() == [[2, 0], [6, 0]]
    fakes.write_aloha(tmp_path, fakes.episodes([2]), base_action=velocities)
    batch = samples(tmp_path, base_smoothing="raw", base_calibration=0.5)
    assert batch[ACTION][:, 0, 2:].tolist() == [[0, 2], [5, -4]]


def test_frames_of_unequal_size_need_image_size(tmp_path):
    fakes.write_aloha_file(tmp_path / "a.hdf5", fakes.episodes([2])[0])
    fakes.write_aloha_file(tmp_path / "b.hdf5", fakes.episodes([2], size=(24, 32))[0])
    with pytest.raises(DatasetError, match=r"\(24, 32\).*b.hdf5.*Set `image_size`"):
        AlohaDataModule(tmp_path).setup("fit")
    frames = pixels(samples(tmp_path, image_size=fakes.SIZE)[CAMERA])
    assert (frames[:2] == frames[2:]).all()


def damage(path, key, values=None, **options):
    with h5py.File(path, "r+") as file:
        del file[key]
        if values is not None or options:
            file.create_dataset(key, data=values, **options)


@pytest.mark.parametrize(
    ("key", "replacement", "message"),
    [
        ("observations/qpos", {"values": np.zeros((2, 3))}, "qpos': expected 3 rows.*found 2"),
        ("observations/qpos", {"values": np.zeros((3, 5))}, r"expected float32 \(3,\).*\(5,\)"),
        ("observations/images/1", {}, "images/1': expected an array, as in other episodes"),
        ("observations/images/1", {"values": np.ones((3, 50), np.uint8)}, "one encoded image"),
    ],
)
def test_a_broken_array_fails_at_setup_with_its_file_and_key(tmp_path, key, replacement, message):
    fakes.write_aloha(tmp_path, fakes.episodes([3, 3, 3]))
    damage(tmp_path / "episode_1.hdf5", key, **replacement)
    with pytest.raises(DatasetError, match=f"episode_1.hdf5.*{message}"):
        AlohaDataModule(tmp_path).setup("fit")
    assert len(samples(tmp_path, exclude="episode_1.hdf5")[ACTION]) == 6
    if "images" in key:
        assert len(samples(tmp_path, cameras=["0"])[ACTION]) == 9


def test_frames_that_were_never_written_are_not_black(tmp_path):
    fakes.write_aloha(tmp_path, fakes.episodes([3]))
    options = {"shape": (3, *fakes.SIZE, 3), "dtype": "uint8", "chunks": (1, *fakes.SIZE, 3)}
    damage(tmp_path / "episode_0.hdf5", "observations/images/0", **options)
    with pytest.raises(DatasetError, match="expected 3 written chunks, found 0"):
        samples(tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cut_jpeg_names_its_step_and_statistics_decode_no_image(tmp_path, workers):
    fakes.write_aloha(tmp_path, fakes.episodes([3]), storage="padded")
    with h5py.File(tmp_path / "episode_0.hdf5", "r+") as file:
        file["observations/images/0"][:, -20:] = 0
    assert AlohaDataModule(tmp_path, val_fraction=0).stats[ACTION]["max"].tolist() == [0, 2.5]
    with pytest.raises(DatasetError, match="episode_0.hdf5: 'observations/images/0', step 0.*cut"):
        samples(tmp_path, num_workers=workers)


def test_a_cut_file_is_named_and_can_be_excluded_unopened(tmp_path):
    path = fakes.write_aloha(tmp_path, fakes.episodes([3, 3])) / "episode_1.hdf5"
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(DatasetError, match="episode_1.hdf5: file: expected a whole HDF5 file"):
        samples(tmp_path)
    assert AlohaDataModule(tmp_path, exclude=["*_1.hdf5"]).episodes == ["episode_0.hdf5"]


@pytest.mark.parametrize("storage", ["raw", "gzip"])
def test_at_most_64_files_are_open_and_teardown_closes_them(tmp_path, storage):
    fakes.write_aloha(tmp_path, fakes.episodes([2] * 100, cameras=1), storage=storage)
    module = AlohaDataModule(tmp_path, num_threads=4)
    counts = [len(open_under(tmp_path)) for _ in module.predict_dataloader()]
    assert len(counts) == 7 and max(counts) <= 64
    module.teardown("predict")
    assert open_under(tmp_path) == []


def act_batch(root, chunk=2, collate=(), **options):
    options = {"normalize": {}, "val_fraction": 0} | options
    module = AlohaDataModule(root, collate=ActCollator(chunk, **dict(collate)), **options)
    return everything(module.predict_dataloader())


@pytest.mark.parametrize(
    ("attrs", "shifts", "first_steps"),
    [
        ({"sim": True}, True, [0, 1, 2]),
        ({"sim": False}, True, [0, 0, 1]),
        ({}, True, [0, 0, 1]),
        ({"sim": "False"}, True, [0, 0, 1]),
        ({"sim": False}, False, [0, 1, 2]),
    ],
)
def test_a_real_robots_actions_start_one_step_early(tmp_path, attrs, shifts, first_steps):
    fakes.write_aloha(tmp_path, fakes.episodes([3]), attrs=attrs)
    images, qpos, actions, is_pad = act_batch(tmp_path, collate={"shift_real_actions": shifts})
    assert (actions[:, 0, 1] - 0.5).tolist() == first_steps
    assert is_pad[:, 1].tolist() == [step == 2 for step in first_steps]
    assert qpos[:, 1].tolist() == [0, 1, 2]
    assert (pixels(images[2]) == [fakes.frame(0, 2, 0), fakes.frame(0, 2, 1)]).all()


class TestActStatisticsFile:
    @pytest.fixture
    def module(self, tmp_path):
        fakes.write_aloha(tmp_path / "data", fakes.episodes([3, 3]))
        options = {"val_fraction": 0, "base_action": "always", "normalize": {ACTION: "min_max"}}
        return lambda **more: AlohaDataModule(
            tmp_path / "data", collate=ActCollator(2), **options | more
        )

    def test_it_is_written_as_acts_scripts_expect(self, module, tmp_path):
        module().save_stats(tmp_path / "dataset_stats.pkl")
        content = (tmp_path / "dataset_stats.pkl").read_bytes()
        stats = pickle.loads(content)
        assert b"numpy._core" not in content
        assert {array.dtype for array in stats.values()} == {np.dtype(np.float32)}
        assert stats["example_qpos"].tolist() == fakes.state(1, np.arange(3)).tolist()
        np.testing.assert_allclose(stats["qpos_mean"], [0.5, 1, 51])
        np.testing.assert_allclose(stats["qpos_std"][:2], np.sqrt([0.3, 0.8]), rtol=1e-6)
        np.testing.assert_allclose(stats["action_mean"], [-0.5, 1.5, 0, 0])
        np.testing.assert_allclose(stats["action_std"][2:], [0.01, 0.01])
        np.testing.assert_allclose(stats["action_min"], [-1.0001, 0.4999, -1e-4, -1e-4], rtol=1e-6)
        np.testing.assert_allclose(stats["action_max"], [1e-4, 2.5001, 1e-4, 1e-4], rtol=1e-6)

    def test_reading_it_back_does_not_widen_the_range_twice(self, module, tmp_path):
        module().save_stats(tmp_path / "stats.pkl")
        expected = everything(module().predict_dataloader())[2]
        assert everything(module(stats_file=tmp_path / "stats.pkl").predict_dataloader())[2].equal(
            expected
        )

    def test_the_original_acts_file_has_no_range_and_no_base(self, module, tmp_path):
        stats = {"action_mean": np.ones(2), "action_std": np.full(2, 2.0)}
        stats |= {"qpos_mean": np.zeros(3), "qpos_std": np.ones(3)}
        (path := tmp_path / "stats.pkl").write_bytes(pickle.dumps(stats))
        loaded = module(stats_file=path, base_action="never", normalize=None)
        assert everything(loaded.predict_dataloader())[2][0, 0].tolist() == [-0.5, -0.25]
        with pytest.raises(DatasetError, match="expected 'min', 'max' for min_max"):
            module(stats_file=path).setup("fit")
        with pytest.raises(DatasetError, match=r"expected shape \(4,\), found \(2,\).*base_action"):
            module(stats_file=path, normalize=None).setup("fit")


def test_a_link_to_a_folder_that_is_gone_is_named(tmp_path):
    root = fakes.write_aloha(tmp_path / "data", fakes.episodes([2, 3]))
    (root / "2024.05").symlink_to(tmp_path / "unmounted")
    with pytest.warns(UserWarning, match=r"2024\.05 links to nothing"):
        assert len(all_samples("aloha", root)[ACTION]) == 5


def test_a_dropped_frame_that_compress_len_shows_is_refused_at_set_up(tmp_path):
    sizes = np.array([[9, 0, 9, 0], [9, 9, 9, 9]], np.float32)
    fakes.write_aloha(tmp_path, fakes.episodes([3, 3]), storage="padded", compress_len=sizes)
    with h5py.File(tmp_path / "episode_0.hdf5", "r+") as file:
        file["observations/images/1"][1] = 0
    with pytest.raises(DatasetError, match="images/1', step 1: expected an image, found none"):
        AlohaDataModule(tmp_path).setup("fit")
    assert AlohaDataModule(tmp_path, skip_broken=True).episodes == ["episode_1.hdf5"]
    assert len(samples(tmp_path, cameras=["0"])[CAMERA]) == 6


def test_the_pixels_decide_whether_a_camera_called_depth_is_one(tmp_path):
    (episode,) = data = fakes.episodes([2])
    depth = np.full((2, 12, 16), 3000, np.uint16)
    extra = {"observations/images/depth": depth, "observations/images/depth_cam": episode.frames[0]}
    module = AlohaDataModule(fakes.write_aloha(tmp_path, data, **extra))
    found = module.episode("episode_0.hdf5")
    assert found["observation.depth.depth"].tolist() == depth.tolist()
    assert "observation.images.depth_cam" in found and "observation.images.depth" not in found


def test_a_velocity_of_one_row_is_no_constant(tmp_path):
    fakes.write_aloha(tmp_path, fakes.episodes([3, 2]), observations__qvel=np.ones((1, 3)))
    keys = {"observation.state": ["observations/qpos", "observations/qvel"]}
    with pytest.raises(DatasetError, match="'observations/qvel': expected 3 rows.*found 1"):
        AlohaDataModule(tmp_path, keys=keys).setup("fit")


@pytest.mark.parametrize("changing", [[0], [0, 2]])
def test_an_instruction_may_change_within_an_episode(tmp_path, changing):
    expected = []
    for number, episode in enumerate(fakes.episodes([3, 3, 3])):
        texts = ["pick", "", "place"] if number in changing else ["push", "", ""]
        expected += ["pick", "pick", "place"] if number in changing else ["push"] * 3
        path = tmp_path / f"episode_{number}.hdf5"
        fakes.write_aloha_file(path, episode, language_instruction=np.array(texts, "S"))
    for _ in ("first start", "from notes"):
        assert (
            all_samples("aloha", tmp_path, collate=WindowCollator(features=["task"]))["task"]
            == expected
        )
    module = AlohaDataModule(tmp_path)
    assert list(module.episode("episode_0.hdf5")["task"]) == ["pick", "pick", "place"]
