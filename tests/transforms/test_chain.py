"""A user's own step, on any feature, and the loader's shortcuts against the plain chain."""

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, assert_same, everything, pixels
from torchvision.transforms import v2

from robofeed.collate import ActCollator, WindowCollator
from robofeed.episodes import ACTION, STATE, TASK, DatasetError, Draws
from robofeed.pipeline import Feed
from robofeed.storage.sizing import Sizing
from robofeed.transforms import (
    CropRotateJitter,
    FeatureTransform,
    ImageNetNormalize,
    Processor,
    RelativeActions,
    Reorient,
)
from robofeed.transforms.chain import compile_chain
from robofeed.transforms.flow import Flow

SECOND = "observation.images.1"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aloha")
    return fakes.write_aloha(folder, fakes.episodes([4, 4, 4]), language_raw=[b"push"])


def feed_of(root, *transforms, **options):
    return Feed("aloha", root, transforms=list(transforms), **{"val_fraction": 0} | options)


class AddSum(FeatureTransform):
    def __init__(self, changes):
        self.changes = changes

    def forward(self, values, current):
        return torch.cat([values, values.sum(-1, keepdim=True)], -1)

    def inverse(self, values, current):
        return values[..., :-1]


class Shout(FeatureTransform):
    changes, needs = TASK, (STATE,)

    def forward(self, values, current):
        pairs = zip(values[:, 0], current[STATE][:, 0, 0].tolist(), strict=True)
        return [[f"{text.upper()} {episode:g}"] for text, episode in pairs]


class LeftHalf(FeatureTransform):
    changes = CAMERA

    def forward(self, values, current):
        return values[..., : values.shape[-1] // 2]


def test_a_step_widens_a_feature_for_batches_statistics_dimensions_and_the_robot(root):
    feed = feed_of(root, AddSum(ACTION), AddSum(STATE), normalize={ACTION: "min_max"})
    assert (feed.state_dim, feed.action_dim, feed.features[ACTION].shape) == (4, 3, (3,))
    assert feed.stats[ACTION]["min"].tolist() == [-2, 0.5, -1.5]
    assert feed.stats[ACTION]["max"].tolist() == [0, 3.5, 3.5]
    sample = feed.predict_dataloader().dataset[7]
    assert sample[STATE].tolist() == [[1, 3, 103, 107]]
    assert sample[ACTION][0].tolist() == pytest.approx([0, 1, 0.6])
    feed.processor().save("processor.json")
    processor = Processor.load("processor.json", transforms=[AddSum(ACTION), AddSum(STATE)])
    assert processor.observation({STATE: fakes.state(1, 3)})[STATE].tolist() == [1, 3, 103, 107]
    assert processor.action(sample[ACTION]).tolist() == [[-1, 3.5]]


def test_steps_of_one_feature_run_in_order_and_are_undone_in_reverse(root):
    feed = feed_of(root, AddSum(ACTION), RelativeActions(), normalize={})
    action = feed.predict_dataloader().dataset[7][ACTION]
    assert action.tolist() == [[-1 - 1, 3.5 - 3, 2.5 - 103]]
    assert feed.processor().action(action, {STATE: fakes.state(1, 3)}).tolist() == [[-1, 3.5]]


def test_a_step_changes_text(root):
    feed = feed_of(root, Shout(), collate=WindowCollator(features=[TASK]), batch_size=5)
    assert everything(feed.predict_dataloader())[TASK] == [f"PUSH {i // 4}" for i in range(12)]
    live = {TASK: "pull", STATE: fakes.state(7, 0)}
    assert feed.processor().observation(live)[TASK] == "PULL 7"


@pytest.mark.parametrize("options", [{}, {"images_on_device": True}, {"cache_frames": True}])
def test_a_step_changes_one_camera_at_its_place_in_the_list(root, options):
    feed = feed_of(root, LeftHalf(), Reorient("flip_horizontal"), **options)
    sample, frame = feed.predict_dataloader().dataset[7], fakes.frame(1, 3)
    assert (pixels(sample[CAMERA][0]) == frame[:, 7::-1]).all()
    assert (pixels(sample[SECOND][0]) == fakes.frame(1, 3, 1)[:, ::-1]).all()
    assert_same(feed.processor().observation({CAMERA: frame[None]})[CAMERA], sample[CAMERA])


def test_stacked_cameras_that_a_step_leaves_unequal_are_refused(root):
    with pytest.raises(DatasetError, match="Let the transforms change them alike"):
        next(iter(feed_of(root, LeftHalf(), collate=ActCollator(2)).train_dataloader()))


def test_a_step_must_keep_samples_and_steps_and_have_an_inverse_for_the_robot(root):
    class Half(FeatureTransform):
        changes = ACTION

        def forward(self, values, current):
            return values[:, :1] / 2

    with pytest.raises(DatasetError, match=r"inverse.*Define it"):
        feed_of(root, Half()).processor().action(torch.zeros(2))
    with pytest.raises(DatasetError, match="samples and steps"):
        feed_of(root, Half(), collate=WindowCollator(action_steps=2)).train_dataloader()


@pytest.mark.parametrize(
    "transforms",
    [
        [],
        [Reorient("rotate_90", [0]), CropRotateJitter(), ImageNetNormalize()],
        [CropRotateJitter(), v2.RandomErasing(1), CropRotateJitter(), LeftHalf()],
    ],
)
@pytest.mark.parametrize("size", [None, (8, 10)])
@pytest.mark.parametrize("options", [{"num_threads": 3}, {"cache_frames": True}])
def test_the_loaders_shortcuts_give_what_the_plain_chain_does(root, transforms, size, options):
    names, collate = [CAMERA, SECOND], WindowCollator(obs_steps=2)
    stored = everything(feed_of(root, collate=collate, image_dtype="uint8").predict_dataloader())
    feed = feed_of(root, *transforms, collate=collate, image_size=size, batch_size=5, **options)
    values, draws = {name: stored[name] for name in names}, Draws(42, np.arange(12), 0)
    flow = Flow(values, {name: name for name in names}, draws, None)
    compile_chain(feed.data.features, Sizing(size), "float32", transforms).forward(flow)
    batch = everything(feed.predict_dataloader())
    assert_same({name: batch[name] for name in names}, flow.values)
