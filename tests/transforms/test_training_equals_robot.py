"""For any collator, transforms and mixture, the robot's inputs are the batch, and back again."""

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, assert_same, everything
from hypothesis import given, settings
from hypothesis import strategies as st
from test_chain import AddSum
from torchvision.transforms import v2

from robofeed.collate import (
    ActCollator,
    HorizonCollator,
    LeRobotCollator,
    SequenceCollator,
    SliceCollator,
    WindowCollator,
)
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.pipeline import Feed, MixedFeed
from robofeed.transforms import ImageNetNormalize, Processor, RelativeActions, Reorient

LENGTH, SECOND = 7, "observation.images.1"


def recorded(name):
    """`other` has a wider state and action, other values, and only the second camera."""
    episodes = fakes.episodes([LENGTH] * 2)
    for episode in episodes if name == "other" else ():
        episode.states = np.hstack([episode.states * 3, episode.actions[:, 1:]])
        episode.actions = np.hstack([episode.actions - 5, episode.states[:, 2:3]])
    return episodes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in ("own", "other"):
        fakes.write_aloha(folder / name, recorded(name))
    return folder


def by_name(batch, _):
    return {name: v for name, v in batch.items() if name.startswith("observation")}, batch[ACTION]


def act_fields(batch, cameras):
    return {STATE: batch[1], **dict(zip(cameras, batch[0].unbind(1), strict=True))}, batch[2]


def dppo_fields(batch, cameras):
    images = zip(cameras, batch.conditions["rgb"].split(3, 2), strict=True)
    return {STATE: batch.conditions["state"], **dict(images)}, batch.actions


def slice_fields(batch, cameras):
    return dict(zip(cameras, batch[0].unbind(2), strict=True)), batch[1]


@st.composite
def collators(draw):
    """A collator, its observations' and actions' offsets, its anchors, and its fields by name."""
    seen, chunk, stride = (draw(st.integers(1, n)) for n in (3, 3, 2))
    past, ahead, every = np.arange(1 - seen, 1), np.arange(chunk), range(LENGTH)
    shift, horizon = draw(st.integers(-1, 1)), seen + chunk - 1
    around = np.arange(horizon) - seen + 1
    window = WindowCollator(seen, chunk, stride, shift)
    dppo, whole = SequenceCollator(chunk, seen, seen, True), range(LENGTH - chunk + 1)
    choices = [
        (window, past * stride, ahead * stride + shift, every, by_name),
        (HorizonCollator(horizon, seen - 1, chunk - 1), around, around, every, by_name),
        (HorizonCollator(horizon, seen - 1, chunk - 1, seen), past, around, every, by_name),
        (LeRobotCollator({ACTION: list(ahead / 10)}, 10), 0, ahead, every, by_name),
        (ActCollator(chunk, "last_action"), 0, ahead, every, act_fields),
        (dppo, past, ahead, whole, dppo_fields),
        (SliceCollator(seen, chunk), past, ahead, every, slice_fields),
    ]
    return draw(st.sampled_from(choices))


STEPS = [
    RelativeActions([0]),
    AddSum(ACTION),
    Reorient("rotate_180", [1]),
    v2.CenterCrop(6),
    ImageNetNormalize(),
]
MODES = st.sampled_from(["mean_std", "min_max", "quantile"])
OPTIONS = st.fixed_dictionaries(
    {
        "transforms": st.lists(st.sampled_from(STEPS), unique=True, max_size=4),
        "normalize": st.dictionaries(st.sampled_from([STATE, ACTION]), MODES),
        "image_size": st.sampled_from([None, (8, 10)]),
        "image_dtype": st.sampled_from([None, "uint8"]),
    }
)


@settings(max_examples=120)
@given(collators(), OPTIONS, st.sampled_from(["alone", "swapped", "padded"]), st.booleans())
def test_observations_give_the_batch_and_the_batch_gives_the_stored_actions(
    folder, collator, options, mixing, is_one_sample
):
    collate, seen, chunk, anchors, fields = collator
    options = options | {"collate": collate, "val_fraction": 0, "cache_dir": folder / "cache"}
    # Each dataset's name in the mixture, with its folder and its cameras.
    datasets = {"a": ("own", [0, 1])}
    datasets |= {"swapped": {"b": ("own", [1, 0])}, "padded": {"b": ("other", [1])}}.get(mixing, {})
    feeds = {n: Feed("aloha", folder / f, cameras=c, **options) for n, (f, c) in datasets.items()}
    feed = feeds["a"] if mixing == "alone" else MixedFeed(feeds, pad=mixing == "padded")
    torch.save(feed.state_dict(), saved := folder / "state.ckpt")
    inputs, actions = fields(everything(feed.predict_dataloader()), [CAMERA, SECOND])

    for index, (name, (source, cameras)) in enumerate(datasets.items()):
        chosen = None if mixing == "alone" else name
        processor = Processor.from_checkpoint(saved, chosen, transforms=options["transforms"])
        assert processor.cameras == [CAMERA, SECOND]
        episode, steps = recorded(source)[1], np.array(anchors)
        rows = (2 * index + 1) * len(steps) + np.arange(len(steps))
        if is_one_sample:
            steps, rows = steps[3], rows[3]
        held, acted = (np.add.outer(steps, each).clip(0, LENGTH - 1) for each in (seen, chunk))
        raw = {f"observation.images.{c}": episode.frames[c][held] for c in cameras}
        raw[STATE] = episode.states[held]

        live = processor.observation(raw)
        for feature in (each for each in inputs if not each.endswith("_is_pad")):
            assert_same(live[feature], inputs[feature][rows])
        try:
            command = processor.action(actions[rows], raw)
        except DatasetError as error:
            assert is_one_sample and np.size(seen) > 1 and "one meaning" in str(error)
            command = processor.action(actions[rows][None], {STATE: raw[STATE][None]})[0]
        np.testing.assert_allclose(command, episode.actions[acted], atol=1e-3)


def relative(folder, collate):
    return Feed(
        "aloha", folder / "own", collate=collate, transforms=[RelativeActions()], normalize={}
    )


def test_a_shape_with_two_meanings_raises(folder):
    processor = relative(folder, WindowCollator(2, 2)).processor()
    states = fakes.state(1, np.array([3, 4]))
    with pytest.raises(DatasetError, match="may be samples or steps"):
        processor.action(torch.zeros(2, 2), {STATE: states})
    assert processor.action(torch.zeros(1, 2, 2), {STATE: states[None]}).tolist() == [[[1, 4]] * 2]
    as_samples = processor.action(torch.zeros(2, 1, 2), {STATE: states[:, None]})
    assert as_samples.tolist() == [[[1, 3]], [[1, 4]]]


def test_a_history_in_which_the_current_step_cannot_be_told_raises(folder):
    processor = relative(folder, HorizonCollator(4, pad_before=1)).processor()
    history, chunk = fakes.state(1, np.arange(4))[None], torch.zeros(1, 4, 2)
    for steps in (history, history[:, :2], history[:, 1:2]):
        assert processor.action(chunk, {STATE: steps})[0, 0].tolist() == [1, 1]
    with pytest.raises(DatasetError, match="with it in row 1"):
        processor.action(chunk, {STATE: history[:, :3]})


@pytest.mark.parametrize(
    ("trained", "other"),
    [
        (RelativeActions(), RelativeActions([0])),
        (AddSum(ACTION), AddSum(STATE)),
        (v2.CenterCrop(6), v2.CenterCrop(4)),
        (lambda images: images / 2, lambda images: images / 3),
    ],
)
def test_a_replacement_for_a_stored_transform_is_checked(folder, trained, other):
    Feed("aloha", folder / "own", transforms=[trained]).processor().save("processor.json")
    Processor.load("processor.json", transforms=[trained])
    with pytest.raises(DatasetError, match=r"transforms\[0\].*check=False"):
        Processor.load("processor.json", transforms=[other])
    live = {CAMERA: fakes.frame(0, 0)}
    assert_same(
        Processor.load("processor.json", transforms=[other], check=False).observation(live),
        Feed("aloha", folder / "own", transforms=[other]).processor().observation(live),
    )


def test_the_formats_own_turn_stays_when_the_users_list_is_handed_back(tmp_path):
    transforms = [v2.CenterCrop(10), lambda images: images / 2]
    feed = Feed(
        "robomimic", fakes.write_robomimic(tmp_path), orientation="flip", transforms=transforms
    )
    feed.processor().save("processor.json")
    for handed in (transforms, transforms[1:]):
        live = Processor.load("processor.json", transforms=handed).observation(
            {CAMERA: fakes.frame(0, 0)}
        )
        assert_same(live[CAMERA], feed.predict_dataloader().dataset[0][CAMERA][0])
        assert live[CAMERA][:, -1, 0].tolist() == [0.5] * 3
