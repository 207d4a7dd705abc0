import cv2
import fakes
import h5py
import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as F
from fakes import SCENE
from helpers import CAMERA, all_samples, assert_same, everything, pixels
from torchvision.transforms import v2

from robofeed.collate import ActCollator, WindowCollator
from robofeed.datamodules import AlohaDataModule
from robofeed.demo.rlds_writer import write_shards
from robofeed.episodes import DatasetError
from robofeed.transforms import CropRotateJitter
from robofeed.transforms.crop_rotate_jitter import Settings
from robofeed.transforms.frames import convert_into

SCENE_TENSOR = torch.from_numpy(SCENE).permute(2, 0, 1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Every frame of both cameras shows the same scene."""
    data = fakes.episodes([6, 6])
    for episode in data:
        episode.frames = [np.stack([SCENE] * 6)] * 2
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"), data)


@pytest.mark.parametrize(
    "augment",
    [
        [CropRotateJitter()],
        [v2.RandomCrop(90), v2.ColorJitter(0.5)],
        [v2.CenterCrop(90), CropRotateJitter()],
    ],
    ids=["ours", "torchvision", "both"],
)
@pytest.mark.parametrize(
    "collate", [WindowCollator(obs_steps=2), ActCollator(1)], ids=["window", "act"]
)
def test_one_draw_for_a_sample_a_new_one_for_each_and_none_in_validation(root, augment, collate):
    def frames(loader):
        batch = everything(loader)
        return (
            batch[0]
            if isinstance(batch, tuple)
            else torch.cat([batch[CAMERA], batch["observation.images.1"]], 1)
        )

    module = AlohaDataModule(root, augment=augment, collate=collate, val_fraction=0.5)
    trained = torch.cat([frames(module.train_dataloader()), frames(module.train_dataloader())])
    assert (trained == trained[:, :1]).all()
    assert len(trained[:, 0].unique(dim=0)) == 12
    for loader in (module.val_dataloader(), module.predict_dataloader()):
        assert (pixels(frames(loader)) == SCENE).all()


def test_torchvision_transforms_run_in_every_stage_on_the_chosen_dtype(root):
    steps = [v2.Resize((30, 40)), v2.Normalize([0.5] * 3, [0.25] * 3)]
    module = AlohaDataModule(root, transforms=steps, val_fraction=0.5)
    for loader in (module.train_dataloader(), module.val_dataloader()):
        torch.testing.assert_close(
            next(iter(loader))[CAMERA][0, 0], v2.Compose(steps)(SCENE_TENSOR / 255)
        )
    steps = [v2.JPEG((50, 50)), v2.Grayscale()]
    batch = next(
        iter(AlohaDataModule(root, transforms=steps, image_dtype="uint8").val_dataloader())
    )
    assert_same(batch[CAMERA][0, 0], v2.Compose(steps)(SCENE_TENSOR))


def test_cameras_of_different_sizes_share_a_draw(tmp_path):
    data = fakes.episodes([16])
    data[0].frames[1] = fakes.episodes([16], size=(8, 8))[0].frames[0]
    module = AlohaDataModule(
        fakes.write_aloha(tmp_path, data), augment=[v2.RandomHorizontalFlip()], val_fraction=0
    )
    batch = everything(module.train_dataloader())
    flipped = [batch[name][:, 0, 0, 0, -1] == 1 for name in (CAMERA, "observation.images.1")]
    assert flipped[0].equal(flipped[1]) and 0 < flipped[0].sum() < 16


def test_resizing_averages_areas_and_floats_are_divided_by_255(root):
    small = next(
        iter(AlohaDataModule(root, image_size=(30, 40), image_dtype="uint8").val_dataloader())
    )
    expected = torch.nn.functional.avg_pool2d(SCENE_TENSOR.float(), 4)
    assert (small[CAMERA][0, 0] - expected).abs().max() <= 0.5
    assert_same(
        next(iter(AlohaDataModule(root).val_dataloader()))[CAMERA][0, 0], SCENE_TENSOR / 255
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"transforms": [v2.Normalize([0.5] * 3, [0.2] * 3)], "augment": [CropRotateJitter()]},
            "Put those before",
        ),
        (
            {"augment": [lambda images: images[0]]},
            r"expected it to return a tensor of \(2, channels",
        ),
        ({"augment": [v2.RandomResize(20, 90)]}, "every sample one shape"),
    ],
)
def test_transforms_that_cannot_work_say_why(root, options, message):
    with pytest.raises(DatasetError, match=message):
        next(iter(AlohaDataModule(root, **options).train_dataloader()))


class TestCropRotateJitter:
    @pytest.mark.parametrize("degrees", [0, 4, -5])
    def test_the_warp_equals_torchvisions_three_steps(self, degrees):
        found = CropRotateJitter().apply(SCENE, Settings(0.3, 0.99, degrees, []))
        expected = F.resize(F.crop(SCENE_TENSOR, 2, 8, 114, 152), [120, 160])
        expected = pixels(F.rotate(expected, degrees, F.InterpolationMode.BILINEAR))
        difference = np.abs(found.astype(int) - expected)
        assert difference[12:-12, 12:-12].max() <= 3
        assert difference.max() <= 2 if degrees == 0 else (found[0, 0] == 0).all()

    @pytest.mark.parametrize("factors", [(1.3, 0.6, 1.5), (0.7, 1.4, 0.5)])
    def test_the_colours_equal_torchvisions(self, factors):
        colours = list(zip(["saturation", "contrast", "brightness"], factors, strict=True))
        expected = SCENE_TENSOR / 255
        for name, factor in colours:
            expected = getattr(F, f"adjust_{name}")(expected, factor)
        found = CropRotateJitter(crop=1).apply(SCENE, Settings(0, 0, 0, colours))
        assert np.abs(found.astype(int) - pixels(expected)).max() <= 2

    def test_draws_cover_act_plus_plus_ranges_in_every_order(self):
        generator = np.random.default_rng(0)
        draws = [CropRotateJitter().draw(generator) for _ in range(1000)]
        values = np.array(
            [[d.degrees, *(factor for _, factor in sorted(d.colours))] for d in draws]
        )
        np.testing.assert_allclose(values.min(0), [-5, 0.7, 0.6, 0.5], atol=0.05)
        np.testing.assert_allclose(values.max(0), [5, 1.3, 1.4, 1.5], atol=0.05)
        assert len({tuple(name for name, _ in draw.colours) for draw in draws}) == 6

    def test_it_can_be_called_on_tensors(self):
        stack = torch.stack([SCENE_TENSOR] * 2)
        as_bytes = CropRotateJitter()(stack, np.random.default_rng(1))
        assert_same(CropRotateJitter()(stack / 255, np.random.default_rng(1)), as_bytes / 255)
        assert not as_bytes.equal(stack) and stack[0].equal(SCENE_TENSOR)


@pytest.mark.parametrize("loading", [{"num_threads": 3}, {"num_workers": 2}])
def test_large_jpeg_frames_equal_opencvs_own_decoding(tmp_path, loading):
    data = fakes.episodes([9, 9], size=(480, 640))
    fakes.write_aloha(tmp_path, data, storage="variable")
    expected = [cv2.imdecode(fakes.jpeg(frame), 1) for e in data for frame in e.frames[0]]
    for options in ({"num_threads": 1, "prefetch_factor": 0}, loading):
        batch = all_samples("aloha", tmp_path, image_dtype="uint8", batch_size=3, **options)
        assert (pixels(batch[CAMERA][:, 0]) == expected).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda frame: fakes.jpeg(frame[:240]), r"an image of shape \(240, 640, 3\)"),
        (lambda frame: fakes.jpeg(frame.swapaxes(0, 1)), r"an image of shape \(640, 480, 3\)"),
        (lambda frame: fakes.jpeg(np.vstack([frame] * 2)), r"an image of shape \(960, 640, 3\)"),
        (lambda frame: np.delete(fakes.jpeg(frame), slice(20, 700)), "bytes that do not decode"),
        (lambda frame: fakes.jpeg(frame)[:-900], "a JPEG that is cut short"),
    ],
)
def test_a_large_frame_that_does_not_decode_leaves_no_old_pixels_in_a_batch(
    tmp_path, spoil, message
):
    (episode,) = fakes.episodes([8], cameras=1, size=(480, 640))
    fakes.write_aloha(tmp_path, [episode], storage="variable")
    with h5py.File(tmp_path / "episode_0.hdf5", "r+") as file:
        file["observations/images/0"][7] = spoil(episode.frames[0][7])
    with pytest.raises(DatasetError, match=f"step 7.*found {message}"):
        all_samples("aloha", tmp_path, image_dtype="uint8", batch_size=2)


@pytest.mark.parametrize(
    ("stored", "size", "flag"),
    [
        ((840, 840), (420, 420), cv2.IMREAD_REDUCED_COLOR_2),
        ((96, 128), (48, 64), cv2.IMREAD_REDUCED_COLOR_2),
        ((96, 128), (20, 30), cv2.IMREAD_REDUCED_COLOR_4),
        ((96, 128), (12, 16), cv2.IMREAD_REDUCED_COLOR_8),
        ((96, 128), (49, 16), cv2.IMREAD_COLOR),
        ((97, 128), (24, 32), cv2.IMREAD_COLOR),
    ],
)
@pytest.mark.parametrize("name", ["aloha", "rlds"])
def test_jpeg_is_decoded_at_the_smallest_size_that_covers_the_one_asked_for(
    tmp_path, name, stored, size, flag
):
    (episode,) = fakes.episodes([3], cameras=1, size=stored)
    if name == "aloha":
        fakes.write_aloha(tmp_path, [episode], storage="padded")
    else:
        steps = fakes.rlds_steps(episode, lambda frame: fakes.jpeg(frame).tobytes())
        write_shards(tmp_path, {"train": [steps]}, per_shard=1)
    found = pixels(all_samples(name, tmp_path, image_size=size)[CAMERA][:, 0])
    found = found[..., ::-1] if name == "rlds" else found
    for frame, original in zip(found, episode.frames[0], strict=True):
        decoded = cv2.imdecode(fakes.jpeg(original), flag)
        assert (frame == cv2.resize(decoded, size[::-1], interpolation=cv2.INTER_AREA)).all()


@pytest.mark.parametrize("side", [16, 256])
@pytest.mark.parametrize("is_planar", [False, True])
def test_every_level_is_divided_by_255_exactly(side, is_planar):
    frames = np.resize(np.arange(257).astype(np.uint8), (2, side, side, 3))
    batch = np.zeros((2, 2, 3, side, side) if is_planar else (2, 2, side, side, 3), np.float32)
    batch = np.moveaxis(batch, 2, -1) if is_planar else batch
    convert_into(frames, batch[:, 1])
    assert torch.from_numpy(batch[:, 1]).equal(torch.from_numpy(frames) / 255)
    assert not batch[:, 0].any()
    with pytest.raises(ValueError, match="broadcast"):
        convert_into(frames[:, 1:], batch[:, 1])
