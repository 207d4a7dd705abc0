"""What the robot hands in stays as it is, and what a processor cannot repeat is said."""

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, assert_same
from torchvision.transforms import v2

from robofeed.collate import SliceCollator
from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import FeatureTransform, Reorient


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"))


def first(data):
    return next(iter(data.predict_dataloader()))


class InPlace(FeatureTransform):
    def __init__(self, changes):
        self.changes = changes

    def forward(self, values, current):
        return values.mul_(0)

    inverse = forward


def test_a_step_that_works_in_place_leaves_the_robots_arrays_alone(root):
    steps = [InPlace(name) for name in (STATE, CAMERA, ACTION)]
    data = create("aloha", root=root, transforms=steps, image_dtype="uint8", normalize={})
    live, prediction = {STATE: torch.ones(3), CAMERA: fakes.frame(0, 0)}, torch.ones(1, 2)
    assert not any(values.any() for values in data.processor().observation(live).values())
    assert not data.processor().action(prediction).any()
    assert live[STATE].all() and live[CAMERA].all() and prediction.all()


def test_a_robot_without_cameras_gets_the_mixtures_black_frames(root):
    parts = {"a": create("aloha", root=root), "b": create("aloha", root=root, cameras=[])}
    data = MixtureDataModule(parts, pad=True)
    live, sample = (
        data.processor("b").observation({STATE: fakes.state(0, np.arange(1))}),
        data.predict_dataloader().dataset[78],
    )
    for key in (STATE, CAMERA, f"{CAMERA}_mask"):
        assert_same(live[key], sample[key])


def test_a_collators_own_transform_is_pointed_out(root):
    data = create("aloha", root=root, collate=SliceCollator(window=1, transform=list))
    with pytest.warns(UserWarning, match="a Processor does not run"):
        data.processor()


def test_a_turn_of_one_camera_needs_to_see_it(root):
    turn = Reorient("rotate_180", cameras=[1])
    with pytest.raises(DatasetError, match="outside of Compose"):
        first(create("aloha", root=root, transforms=[v2.Compose([turn])]))
    with pytest.warns(UserWarning, match="Reorient.* never run"):
        first(
            create(
                "aloha", root=root, collate=SliceCollator(window=1, obs=[CAMERA]), transforms=[turn]
            )
        )
