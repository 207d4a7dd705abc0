"""Statistics from a checkpoint or a file never outlive the steps that they were fitted after."""

import warnings

import fakes
import pytest
import torch
from helpers import TESTS, Recorder, trainer

from robofeed.collate import ActCollator, WindowCollator
from robofeed.datamodules import AlohaDataModule, create
from robofeed.episodes import ACTION, LATENT, STATE, DatasetError
from robofeed.pipeline import Feed
from robofeed.transforms import FeatureTransform, RelativeActions, Reorient


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"), fakes.episodes([4, 4, 4]))


def scaling(expression, factor=1):
    """A step of one name and description, as a user's file holds it before and after an edit."""

    class Scale(FeatureTransform):
        changes = ACTION

        def __init__(self, factor):
            self._factor = factor

        forward = eval(f"lambda self, values, current: {expression}", {})

    return Scale(factor)


def restored(root, then, now):
    state = Feed("aloha", root, val_fraction=0, **then).state_dict()
    (feed := Feed("aloha", root, val_fraction=0, **now)).load_state_dict(state)
    return feed


CHANGED_STEPS = {
    "added": ([], [scaling("values * 2")]),
    "removed": ([scaling("values * 2")], []),
    "a setting": ([RelativeActions()], [RelativeActions([0])]),
    "its code": ([scaling("values * 2")], [scaling("values * 3")]),
    "a private attribute": tuple([scaling("values * self._factor", f)] for f in (2, 3)),
    "the order": (
        [RelativeActions(), scaling("values * 2")],
        [scaling("values * 2"), RelativeActions()],
    ),
}


@pytest.mark.parametrize("change", CHANGED_STEPS)
def test_other_steps_are_refused_or_else_fitted_anew(root, change):
    then, now = ({"transforms": steps} for steps in CHANGED_STEPS[change])
    with pytest.raises(DatasetError, match=r"statistics of 'action'.*allow_data_change"):
        restored(root, then, now).predict_dataloader()
    with pytest.warns(UserWarning, match="statistics of 'action'.*fitted anew"):
        found = restored(root, then, now | {"allow_data_change": True}).stats[ACTION]["mean"]
    assert (
        found.tolist() == Feed("aloha", root, val_fraction=0, **now).stats[ACTION]["mean"].tolist()
    )


@pytest.mark.parametrize("change", CHANGED_STEPS)
def test_a_statistics_file_refuses_them_too(root, change):
    then, now = CHANGED_STEPS[change]
    Feed("aloha", root, transforms=then).save_stats("stats.json")
    Feed("aloha", root, transforms=then, stats_file="stats.json").check()
    with pytest.raises(DatasetError, match=r"stats\.json"):
        Feed("aloha", root, transforms=now, stats_file="stats.json").check()


def test_the_same_steps_pass_in_silence_and_keep_the_checkpoints_statistics(root, tmp_path):
    def feed(folder):
        return Feed("aloha", folder, val_fraction=0, transforms=[scaling("values * 2")])

    other = feed(fakes.write_aloha(tmp_path, fakes.episodes([20])))
    other.load_state_dict(feed(root).state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        other.predict_dataloader()
    assert other.stats[ACTION]["mean"].tolist() == [-2, 4]


def test_the_latents_statistics_follow_the_encoder(root):
    then, now = (
        {"cameras": [], "encoder": torch.nn.Linear(3, 1), "normalize": {LATENT: "mean_std"}}
        for _ in range(2)
    )
    assert len(restored(root, then, then).predict_dataloader().dataset) == 12
    with pytest.raises(DatasetError, match=r"statistics of 'observation\.latent'"):
        restored(root, then, now).predict_dataloader()


ACT = {"collate": ActCollator(2)}
SPOILING = {
    "'action' was normalized by mean_std and is by min_max": (
        {},
        {"normalize": {STATE: "mean_std", ACTION: "min_max"}},
    ),
    "'action' was normalized by mean_std and is by None": ({}, {"normalize": {STATE: "mean_std"}}),
    "was normalized by None": ({"normalize": {}}, {}),
    "with act's floors": (ACT, {"collate": WindowCollator()}),
    "the cameras were": (ACT, ACT | {"cameras": [1, 0]}),
}


@pytest.mark.parametrize(
    ("message", "stage"),
    [(m, "train") for m in SPOILING] + [(m, "predict") for m in SPOILING if "floors" not in m],
)
def test_batches_that_the_model_would_misread_are_refused(root, message, stage):
    then, now = SPOILING[message]
    with pytest.raises(DatasetError, match=message):
        getattr(restored(root, then, now), f"{stage}_dataloader")()
    with pytest.warns(UserWarning, match=message):
        getattr(restored(root, then, now | {"allow_data_change": True}), f"{stage}_dataloader")()


@pytest.mark.parametrize(
    ("now", "message"),
    [
        ({"image_size": (6, 8)}, r"image_size was None and is \[6, 8\]"),
        ({"image_dtype": "uint8"}, "image_dtype was float32 and is uint8"),
        ({"transforms": [Reorient("rotate_180")]}, "are now.*rotate_180"),
        ({"cameras": [0]}, "the cameras were"),
        ({"default_task": "pour"}, "default_task was None and is 'pour'"),
    ],
)
def test_other_inputs_are_pointed_out(root, now, message):
    with pytest.warns(UserWarning, match=message):
        restored(root, {}, now).predict_dataloader()


def test_fine_tuning_may_change_the_mode_but_resuming_may_not(root):
    (first := trainer(max_steps=1)).fit(Recorder(), AlohaDataModule(root))
    first.save_checkpoint("run.ckpt")
    options = {"normalize": {ACTION: "min_max"}}
    with pytest.raises(DatasetError, match="is by min_max"):
        trainer(max_steps=2).fit(Recorder(), AlohaDataModule(root, **options), ckpt_path="run.ckpt")
    (module := AlohaDataModule(root, **options)).adopt_checkpoint("run.ckpt")
    with pytest.warns(UserWarning, match="is by min_max"):
        trainer(max_steps=1).fit(model := Recorder(), module)
    assert model.seen["train"][0][ACTION].abs().max() == 1


@pytest.mark.parametrize("transforms", [[], [RelativeActions()]])
def test_the_first_releases_files_are_compared_too(root, transforms):
    """They were fitted after `RelativeActions([0])`."""
    folder, options = TESTS / "fixtures/v1", {"transforms": transforms, "cameras": [0]}
    (feed := Feed("aloha", root, **options)).adopt_checkpoint(folder / "state.ckpt")
    for each in (feed, Feed("aloha", root, stats_file=folder / "stats.json", **options)):
        with pytest.raises(DatasetError, match=r"RelativeActions\(absolute=\[0\]"):
            _ = each.stats


def test_acts_checkpoint_may_be_looked_at_under_another_collator(tmp_path):
    root = fakes.write_aloha(tmp_path / "data")
    data = create("aloha", root=root)
    data.load_state_dict(create("aloha", root=root, collate=ActCollator(2)).state_dict())
    with pytest.warns(UserWarning, match="by mean_std with act's floors and is by mean_std"):
        data.predict_dataloader()
