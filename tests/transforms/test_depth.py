"""A depth map's pixels stay on those of its camera."""

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, assert_same, everything
from torchvision.transforms import v2

from robofeed.collate import WindowCollator
from robofeed.episodes import DatasetError
from robofeed.pipeline import Feed
from robofeed.transforms import CropRotateJitter, Reorient

DEPTH, NEAR, FAR = "observation.depth.0", 300, 40000
SIZE = (48, 64)


@pytest.fixture(scope="module", params=[SIZE, (*SIZE, 1)])
def stored(request):
    """Near where the frames are white."""
    is_white = (fakes.frame(0, 0, size=SIZE) == 255).all(-1)
    return np.where(is_white, NEAR, FAR).astype(np.uint16).reshape(request.param)


@pytest.fixture(scope="module")
def feed_of(stored, tmp_path_factory):
    root, maps = tmp_path_factory.mktemp("depth"), np.stack([stored] * 4)
    fakes.write_aloha(root, fakes.episodes([4, 4], size=SIZE), observations__depth=maps)
    fixed = {"keys": {DEPTH: "observations/depth"}, "val_fraction": 0, "batch_size": 8}
    collate = WindowCollator(obs_steps=2, features=[DEPTH])
    return lambda **options: Feed("aloha", root, collate=collate, **fixed | options)


def share_that_agrees(batch):
    is_white = batch[CAMERA].amin(2) > 0.6
    is_near = batch[DEPTH].float().reshape(is_white.shape) == NEAR
    assert is_near.any()
    return ((is_white & is_near).sum() / (is_white | is_near).sum()).item()


FIXED = [
    {"image_size": (24, 16)},
    {"image_size": (24, 16), "cache_frames": True},
    {"transforms": [Reorient("rotate_90")]},
    {"transforms": [Reorient("flip_vertical", [1])]},
    {"transforms": [v2.CenterCrop(40), Reorient("rotate_180", [0])]},
    {"transforms": [v2.Resize((12, 16), antialias=False)], "images_on_device": True},
]


@pytest.mark.parametrize("options", FIXED)
def test_it_is_resized_and_turned_with_its_camera_in_training_and_on_the_robot(
    feed_of, stored, options
):
    feed = feed_of(**options)
    batch = feed.finish_batch(next(iter(feed.predict_dataloader())))
    assert share_that_agrees(batch) == 1
    assert batch[DEPTH].float().unique().tolist() == [NEAR, FAR]
    live = feed.processor().observation({DEPTH: stored, CAMERA: fakes.frame(0, 0, size=SIZE)})
    assert_same(live[DEPTH], batch[DEPTH][0, 0])


@pytest.mark.parametrize(
    "augment",
    [
        CropRotateJitter(0.85, 15, 0, 0, 0),
        v2.RandomHorizontalFlip(),
        v2.Compose([v2.RandomCrop((44, 56)), v2.RandomVerticalFlip()]),
    ],
)
@pytest.mark.parametrize("images_on_device", [False, True])
def test_it_shares_its_cameras_draw(feed_of, augment, images_on_device):
    feed = feed_of(augment=[augment], images_on_device=images_on_device)
    batch = feed.finish_batch(next(iter(feed.train_dataloader())))
    assert share_that_agrees(batch) > 0.9
    assert len(batch[DEPTH].float().unique(dim=0)) > 1
    assert set(batch[DEPTH].float().unique().tolist()) <= {0, NEAR, FAR}


def test_colours_leave_it_alone(feed_of):
    augment = [CropRotateJitter(1, 0), v2.ColorJitter(0.5), v2.RandomInvert(1)]
    plain, jittered = (everything(feed_of(augment=a).train_dataloader()) for a in ([], augment))
    assert_same(jittered[DEPTH], plain[DEPTH])
    assert not torch.equal(jittered[CAMERA], plain[CAMERA])


def test_a_function_that_it_cannot_follow_is_pointed_out_or_refused(feed_of):
    with pytest.warns(UserWarning, match="depth.0.* will not follow"):
        loader = feed_of(transforms=[lambda images: images[..., :8]]).train_dataloader()
    with pytest.raises(DatasetError, match="resizes the camera alone"):
        next(iter(loader))
