"""Padding, slots, sizes, and the steps that only training or only evaluation has."""

import fakes
import numpy as np
import pytest
import torch
from helpers import all_samples, assert_same, everything, pixels
from torchvision.transforms import v2

from robofeed.collate import (
    ActCollator,
    Gr00tCollator,
    LeRobotCollator,
    OpenPiCollator,
    OpenVlaCollator,
    WindowCollator,
)
from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import (
    CenterCrop,
    CropRotateJitter,
    Processor,
    Reorient,
    Runner,
    StateNoise,
)

FIRST, SECOND = (f"observation.images.{name}" for name in "01")
ROADS = [{}, {"cache_frames": True}, {"device": "cpu"}, {"device": "cpu", "resident": True}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"), fakes.episodes([4, 3]))


def stored_processor(data, *dataset):
    data.processor(*dataset).save("processor.json")
    return Processor.load("processor.json")


@pytest.mark.parametrize("road", ROADS)
def test_zeros_are_added_after_normalizing_and_the_robot_takes_them_off(root, road):
    plain = everything(create("aloha", root=root).predict_dataloader())
    data = create("aloha", root=root, pad_to={ACTION: 5, STATE: 3}, **road)
    batch, processor = everything(data.predict_dataloader()), stored_processor(data)
    assert_same(batch[ACTION], torch.nn.functional.pad(plain[ACTION], (0, 3)))
    assert batch["action_mask"].tolist() == [[True, True, False, False, False]] * 7
    assert batch[f"{STATE}_mask"].all()
    assert (data.action_dim, len(data.stats[ACTION]["mean"])) == (5, 2)
    for back in (processor.action(batch[ACTION][5]), data.unnormalize(ACTION, batch[ACTION][5])):
        np.testing.assert_allclose(back, [[-1, 1.5]], atol=1e-5)


@pytest.mark.parametrize("road", [*ROADS, {"images_on_device": True}])
def test_slots_rename_order_and_fill_cameras(root, road):
    slots = {"wrist": "1", "spare": None, "0": 0}
    data = create("aloha", root=root, camera_slots=slots, **road)
    batch = data.finish_batch(next(iter(data.predict_dataloader())))
    names = [f"observation.images.{slot}" for slot in slots]
    assert [key for key in batch if key in (*names, SECOND)] == names
    expected = [fakes.frame(1, 1, 1), np.zeros((*fakes.SIZE, 3)), fakes.frame(1, 1, 0)]
    assert (np.stack([pixels(batch[name][5, 0]) for name in names]) == expected).all()
    assert [batch[f"{name}_mask"].tolist() for name in names] == [
        [real] * 7 for real in (True, False, True)
    ]
    live = {FIRST: fakes.frame(1, 1, 0)[None], SECOND: fakes.frame(1, 1, 1)[None]}
    seen = stored_processor(data).observation(live)
    assert_same(seen, {key: batch[key][5] for name in names for key in (name, f"{name}_mask")})
    data.collate = ActCollator(2)
    assert (
        pixels(data.finish_batch(next(iter(data.predict_dataloader())))[0][5]) == expected
    ).all()


@pytest.mark.parametrize(
    ("collate", "ending"),
    [
        (LeRobotCollator(action_steps=2), "_padding_mask"),
        (Gr00tCollator(2), "_mask"),
        (OpenVlaCollator(1), "_mask"),
    ],
)
def test_every_models_dict_masks_its_empty_slots(root, collate, ending):
    datasets = {
        "a": create("aloha", root=root, camera_slots={"x": None, "y": 0}),
        "b": create("aloha", root=root, camera_slots={"x": 1, "y": 0}),
    }
    options = {"collate": collate, "default_task": "go", "image_size": (4, 4)}
    data, keys = (
        MixtureDataModule(datasets, **options),
        [f"observation.images.{s}{ending}" for s in "xy"],
    )
    batch = everything(data.predict_dataloader())
    assert [batch[key].tolist() for key in keys] == [[False] * 7 + [True] * 7, [True] * 14]
    seen = stored_processor(data, "a").observation({FIRST: fakes.frame(0, 0)})
    assert [seen[key].tolist() for key in keys] == [False, True]


def test_smolvla_is_told_of_a_camera_that_a_mixture_fills_in(root):
    datasets = {"a": create("aloha", root=root, cameras=[0]), "b": create("aloha", root=root)}
    data = MixtureDataModule(datasets, collate=LeRobotCollator(action_steps=2), pad=True)
    batch, key = everything(data.predict_dataloader()), f"{SECOND}_padding_mask"
    assert batch[key].tolist() == batch[f"{SECOND}_mask"].tolist() == [False] * 7 + [True] * 7
    live = {STATE: np.zeros(3), FIRST: fakes.frame(0, 0)}
    assert stored_processor(data, "a").observation(live)[key].tolist() is False
    both = live | {SECOND: fakes.frame(0, 0, 1)}
    assert stored_processor(data, "b").observation(both)[key].tolist() is True
    seen = []
    runner = Runner(stored_processor(data, "a"), lambda b: seen.append(b) or torch.zeros(1, 2, 2))
    runner.step(live)
    assert seen[0][key].tolist() == [False]


@pytest.mark.parametrize("width", [1, 2, 3, 5])
def test_only_one_dataset_of_a_mixture_may_set_pad_to(root, width):
    narrow = create("aloha", root=root, keys={STATE: "qpos[0]"}, pad_to={STATE: width})
    datasets = {"wide": create("aloha", root=root), "narrow": narrow}
    data = MixtureDataModule(datasets, pad=True, cameras=[], batch_size=14, val_batch_size=14)
    batch, key, seen = everything(data.predict_dataloader()), f"{STATE}_mask", []
    masks = {"wide": np.arange(max(3, width)) < 3, "narrow": np.arange(max(3, width)) < 1}
    assert batch[key].tolist() == [masks["wide"].tolist()] * 7 + [masks["narrow"].tolist()] * 7
    for name, mask in masks.items():
        processor, live = stored_processor(data, name), {STATE: np.zeros(mask.sum())}
        assert processor.observation(live)[key].tolist() == mask.tolist()
        Runner(processor, lambda own: seen.append(own) or torch.zeros(1, 1, 2)).step(live)
        assert seen[-1][key].tolist() == [mask.tolist()]


def test_a_filled_in_camera_has_that_mask_under_its_stored_key(tmp_path):
    root = fakes.write_lerobot(tmp_path, fakes.episodes([2, 2], cameras=1))
    table = root / "data/chunk-000/file-000.parquet"
    fakes.edit_table(table, wrist=[{"bytes": fakes.png(fakes.frame(0, 0))}] * 4)
    fakes.edit_json(
        root / "meta/info.json", features={key: {"dtype": "image"} for key in [FIRST, "wrist"]}
    )
    datasets = {"a": create("lerobot", root=root, cameras=[0]), "b": create("lerobot", root=root)}
    data = MixtureDataModule(datasets, collate=LeRobotCollator(action_steps=2), pad=True)
    batch = everything(data.predict_dataloader())
    assert batch["wrist_padding_mask"].tolist() == [False] * 4 + [True] * 4


def test_a_mixture_shares_widths_slots_and_steps_that_name_a_slot(root, tmp_path):
    other = fakes.write_zarr(tmp_path / "b.zarr", fakes.episodes([2], cameras=1))
    datasets = {
        "a": create("aloha", root=root, camera_slots={"base": 1, "wrist": 0}),
        "b": create(
            "zarr", root=other, camera_slots={"base": 0, "wrist": None}, keys={ACTION: "action[0]"}
        ),
    }
    turn = Reorient("flip_vertical", ["base"])
    data = MixtureDataModule(datasets, pad_to={ACTION: 4}, transforms=[turn], val_fraction=0)
    batch = everything(data.predict_dataloader())
    assert batch["action_mask"].sum(1).tolist() == [2] * 7 + [1] * 2
    assert batch["observation.images.wrist_mask"].tolist() == [True] * 7 + [False] * 2
    assert (pixels(batch["observation.images.base"][0, 0]) == fakes.frame(0, 0, 1)[::-1]).all()
    assert (pixels(batch["observation.images.wrist"][0, 0]) == fakes.frame(0, 0, 0)).all()
    data.datasets["b"].camera_slots = {"wrist": None, "base": 0}
    with pytest.raises(DatasetError, match="the same slots in every dataset"):
        data.setup("fit")


def test_a_default_task_fills_only_what_is_absent_or_blank(tmp_path):
    for number, attrs in enumerate([{"task": "pour"}, {}, {"task": " |  | "}]):
        fakes.write_aloha_file(tmp_path / f"{number}.hdf5", fakes.episodes([2])[0], attrs=attrs)
    options = {"default_task": "tidy", "collate": WindowCollator(features=["task"])}
    assert all_samples("aloha", tmp_path, **options)["task"] == ["pour"] * 2 + ["tidy"] * 4
    data = create("aloha", root=tmp_path, include="1.hdf5", **options)
    assert everything(data.predict_dataloader())["task"] == data.episode("1.hdf5")["task"].tolist()
    assert stored_processor(data).observation({"task": [" | ", "stir"]}) == {
        "task": ["tidy", "stir"]
    }


def test_a_chunk_spans_the_same_time_at_any_stored_rate(tmp_path):
    data = fakes.episodes([30], cameras=0)
    roots = {
        str(fps): fakes.write_lerobot(tmp_path / str(fps), data, info={"fps": fps})
        for fps in (30, 10, 5)
    }
    datasets = {name: create("lerobot", root=root) for name, root in roots.items()}
    mixture = MixtureDataModule(
        datasets, collate=WindowCollator(2, 4, fps=10), normalize={}, val_fraction=0
    )
    batch = everything(mixture.predict_dataloader())
    assert (batch[ACTION][10::30, :, 1] - 10.5).tolist() == [
        [0, 3, 6, 9],
        [0, 1, 2, 3],
        [0, 0, 1, 1],
    ]
    assert batch[STATE][10::30, :, 1].tolist() == [[7, 10], [9, 10], [9, 10]]
    root = fakes.write_stitched(tmp_path / "plain", data)
    with pytest.raises(DatasetError, match="a stored rate to resample.*`data_fps`"):
        all_samples("stitched", root, collate=WindowCollator(fps=10))
    batch = all_samples("stitched", root, collate=WindowCollator(1, 2, fps=10, data_fps=50))
    assert batch[ACTION][0, :, 1].tolist() == [0.5, 5.5]


def fitted(frame, how):
    """(12, 16) frames to (11, 8) or (12, 9), in which no pixel needs interpolating."""
    return np.pad(frame[::2, ::2][:6], ((2, 3), (0, 0), (0, 0))) if how == "pad" else frame[:, 3:12]


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize(("how", "size"), [("pad", (11, 8)), ("crop", (12, 9))])
def test_frames_and_their_depth_are_padded_or_cropped_for_one_camera(tmp_path, how, size, road):
    frame = np.random.default_rng(0).integers(1, 256, (6, 8, 3), np.uint8).repeat(2, 0).repeat(2, 1)
    (episode,) = fakes.episodes([1])
    episode.frames, depth = [frame[None]] * 2, frame[..., 0].astype(np.int16)
    root = fakes.write_aloha(tmp_path, [episode], observations__depth__0=depth[None])
    collate = WindowCollator(features=["observation.depth.0"])
    data = create("aloha", root=root, image_size={"0": size}, resize=how, collate=collate, **road)
    batch = next(iter(data.predict_dataloader()))
    assert (pixels(batch[FIRST][0, 0]) == fitted(frame, how)).all()
    assert (pixels(batch[SECOND][0, 0]) == frame).all()
    assert (batch["observation.depth.0"][0, 0].numpy() == fitted(frame, how)[..., 0]).all()
    assert_same(stored_processor(data).observation({FIRST: frame})[FIRST], batch[FIRST][0, 0])


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("how", ["pad", "crop"])
def test_frames_that_have_the_proportions_get_no_border_and_lose_none(tmp_path, how, road):
    frames = np.random.default_rng(0).integers(1, 256, (3, 6, 8, 3), np.uint8)
    (episode,) = fakes.episodes([3], cameras=0)
    episode.frames = [frames.repeat(2, 1).repeat(2, 2)]
    root = fakes.write_aloha(tmp_path, [episode])
    batch = all_samples("aloha", root, image_size=(6, 8), resize=how, **road)
    assert (pixels(batch[FIRST][:, 0]) == frames).all()


@pytest.mark.parametrize("road", [{}, {"decode_on_device": True}])
def test_each_episode_is_padded_by_its_own_shape(tmp_path, road):
    for number, size in enumerate([(16, 32), (32, 16)]):
        episode = fakes.episodes([1], cameras=1, size=size)[0]
        fakes.write_aloha_file(tmp_path / f"{number}.hdf5", episode, storage="padded")
    is_lit = (
        all_samples("aloha", tmp_path, image_size=(16, 16), resize="pad", **road)[FIRST].sum(2)[
            :, 0
        ]
        > 0
    )
    expected = np.pad(np.ones((8, 16), bool), ((4, 4), (0, 0)))
    assert (is_lit.numpy() == [expected, expected.T]).all()


@pytest.mark.parametrize("name", ["lerobot", "rlds"])
def test_a_crop_of_png_is_exactly_what_the_robot_sees(tmp_path, name):
    frame = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    (episode,) = fakes.episodes([1], cameras=0)
    episode.frames = [frame[None]]
    root = fakes.WRITERS[name](tmp_path, [episode])
    data = create(name, root=root, image_size=(10, 10), resize="crop", val_fraction=0)
    (camera,) = data.data.cameras
    assert (data.data.read(camera, 0)[0] == frame).all()
    live = data.processor().observation({camera: frame})
    assert_same(next(iter(data.predict_dataloader()))[camera][0, 0], live[camera])


def test_a_crop_of_jpeg_that_is_decoded_at_half_size_shows_what_the_robot_sees(tmp_path):
    (episode,) = fakes.episodes([1], cameras=0)
    episode.frames = [fakes.SCENE[None]]
    root = fakes.write_aloha(tmp_path, [episode], storage="padded")
    data = create("aloha", root=root, image_size=(50, 50), resize="crop")
    live = data.processor().observation({FIRST: data.episode(data.episodes[0])[FIRST]})
    assert (next(iter(data.predict_dataloader()))[FIRST][0] - live[FIRST]).abs().mean() < 2 / 255


@pytest.mark.parametrize(
    "size", [(200, 300), (480, 640), (180, 320), (301, 97), (96, 96), (144, 144)]
)
def test_padded_images_agree_with_openpis_client(tmp_path, size, reference):
    tools = pytest.importorskip("openpi_client.image_tools")
    real = create("rlds", root=reference / "samples/rlds-bridge-octo")
    frame = tools.Image.fromarray(real.data.read(real.data.cameras[0], 0)[0]).resize(size[::-1])
    (episode,) = fakes.episodes([1], cameras=0)
    episode.frames = [np.maximum(np.array(frame), 1)[None]]
    root = fakes.write_aloha(tmp_path, [episode])
    ours = pixels(all_samples("aloha", root, image_size=(224, 224), resize="pad")[FIRST][0, 0])
    theirs = tools.resize_with_pad(episode.frames[0][0], 224, 224)
    assert ((ours == 0) == (theirs == 0)).all()
    assert np.abs(ours.astype(int) - theirs)[theirs > 0].mean() < 1


@pytest.mark.parametrize("road", [{}, {"device": "cpu"}])
def test_augmentation_may_leave_a_camera_alone(root, road):
    def trained(*augment):
        return next(
            iter(create("aloha", root=root, augment=list(augment), **road).train_dataloader())
        )

    some = trained(CropRotateJitter(cameras=[0]))
    assert_same(some[FIRST], trained(CropRotateJitter())[FIRST])
    assert_same(some[SECOND], trained()[SECOND])


@pytest.mark.parametrize("road", [{}, {"device": "cpu"}])
def test_eval_transforms_run_outside_training_and_on_the_robot(root, road):
    steps = {"augment": [v2.RandomCrop(6)], "eval_transforms": [v2.CenterCrop((8, 10))]}
    data = create("aloha", root=root, val_fraction=0.5, **steps, **road)
    assert next(iter(data.train_dataloader()))[FIRST].shape[-2:] == (6, 6)
    assert next(iter(data.val_dataloader()))[FIRST].shape[-2:] == (8, 10)
    seen = stored_processor(data).observation({FIRST: fakes.frame(0, 0)})[FIRST]
    assert (pixels(seen) == fakes.frame(0, 0)[2:10, 3:13]).all()
    assert_same(everything(data.predict_dataloader())[FIRST][0, 0], seen)


def test_the_centre_crop_shows_the_middle_at_the_frames_size():
    frame = np.pad(np.full((10, 20, 3), 90, np.uint8), ((5, 5), (10, 10), (0, 0)))
    assert CenterCrop(0.5)(torch.from_numpy(frame).movedim(-1, 0)).unique().tolist() == [90]


def test_state_noise_has_its_deviation_in_training_only_and_follows_the_seed(tmp_path):
    root = fakes.write_stitched(tmp_path, fakes.episodes([4000], cameras=0))
    options = {
        "augment": [StateNoise([0.5, 0, 2])],
        "normalize": {},
        "val_fraction": 0,
        "batch_size": 100,
    }
    data = create("stitched", root=root, **options)
    batch = everything(data.train_dataloader())
    noise = batch[STATE][:, 0].numpy() - fakes.state(0, batch["frame_index"].numpy())
    np.testing.assert_allclose([noise.mean(0), noise.std(0)], [[0, 0, 0], [0.5, 0, 2]], atol=0.07)
    assert abs(np.corrcoef(noise[:, 0], noise[:, 2])[0, 1]) < 0.05
    again = create("stitched", root=root, **options | {"batch_size": 250, "device": "cpu"})
    assert_same(everything(again.train_dataloader()), batch)
    assert everything(data.predict_dataloader())[STATE][:, 0, 0].unique().tolist() == [0]
    assert data.stats[STATE]["std"][0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_to": {ACTION: 1}}, "up to 1 columns, found float32 .2,."),
        ({"pad_to": {"actions": 8}}, "Did you mean 'action'"),
        ({"pad_to": {FIRST: 8}}, "up to 8 columns"),
        ({"camera_slots": {"a": "wrist"}}, "expected 'observation.images.wrist'"),
        ({"camera_slots": {"a": None}}, "at least one slot"),
        ({"camera_slots": {"a": 0}, "cameras": [0]}, "`camera_slots` or `cameras`"),
        ({"image_size": {"top": (4, 4)}}, "image_size: expected one of"),
        ({"camera_slots": {"a": 0, "b": 0}, "image_size": {"b": (4, 4)}}, "shares one with"),
        (
            {"camera_slots": {"a": 0}, "collate": OpenPiCollator(), "default_task": "go"},
            "or the `cameras` of",
        ),
        ({"resize": "pad"}, "an `image_size` to pad to"),
        ({"resize": "fit", "image_size": (4, 4)}, "'stretch', 'pad', 'crop'"),
        ({"augment": [CropRotateJitter(cameras=["top"])]}, "cameras: expected one of"),
        ({"transforms": [StateNoise()]}, "expected it in `augment`"),
        ({"augment": [StateNoise([1, 1])]}, "a std for each column"),
        (
            {"eval_transforms": [CenterCrop()], "encoder": torch.nn.Flatten()},
            "`eval_transforms` or `encoder`",
        ),
    ],
)
def test_options_that_do_not_fit_are_named(root, options, message):
    with pytest.raises(DatasetError, match=message):
        next(iter(create("aloha", root=root, **options).train_dataloader()))


def test_an_empty_slot_has_its_own_size_and_other_cameras_keep_the_collators(root):
    data = create(
        "aloha", root=root, camera_slots={"a": 0, "b": None}, image_size={"a": (8, 8), "b": (4, 6)}
    )
    assert next(iter(data.predict_dataloader()))["observation.images.b"].shape[-2:] == (4, 6)
    assert stored_processor(data).observation({FIRST: fakes.frame(0, 0)})[
        "observation.images.b"
    ].shape == (3, 4, 6)
    collate = OpenPiCollator({"base_0_rgb": 0, "left_wrist_0_rgb": 1}, 2, fps=10, data_fps=20)
    batch = all_samples("aloha", root, collate=collate, default_task="go", image_size={"1": (8, 8)})
    assert [images.shape[1] for images in batch["image"].values()] == [224, 8, 224]
    assert batch["actions"][0, :, 1].tolist() == [0.5, 2.5]


def test_an_empty_slot_of_another_size_cannot_be_stacked(root):
    options = {"camera_slots": {"a": 0, "b": None}, "image_size": {"a": (4, 4), "b": (8, 8)}}
    with pytest.raises(DatasetError, match=r"one size, since they are stacked.*\(8, 8\)"):
        all_samples("aloha", root, collate=ActCollator(2), **options)


@pytest.mark.parametrize("check", [True, False])
def test_trainings_whole_list_may_name_slots_on_the_robot_too(root, check):
    steps = [Reorient("flip_vertical", ["0"])]
    data = create("aloha", root=root, camera_slots={"0": 1, "1": 0}, eval_transforms=steps)
    data.processor().save("processor.json")
    live = {FIRST: fakes.frame(0, 0, 0), SECOND: fakes.frame(0, 0, 1)}
    for processor in (data.processor(), Processor.load("processor.json", None, steps, check)):
        seen = processor.observation(live)
        assert (pixels(seen[FIRST]) == live[SECOND][::-1]).all()
        assert (pixels(seen[SECOND]) == live[FIRST]).all()
