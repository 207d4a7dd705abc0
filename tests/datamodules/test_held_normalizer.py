"""A model that holds the normalizer loads other statistics into it, and the batches follow."""

import pickle

import fakes
import pytest
from helpers import everything

from robofeed.datamodules import AlohaDataModule, MixtureDataModule
from robofeed.episodes import ACTION
from robofeed.episodes.errors import DatasetError
from robofeed.transforms import Normalizer, RelativeActions

OPTIONS = {"normalize": {ACTION: "mean_std"}, "val_fraction": 0}
WEIGHTS = Normalizer({ACTION: {"mean": [8, 8], "std": [2, 2]}}, OPTIONS["normalize"]).state_dict()
EXPECTED = [[(value - 8) / 2 for value in row] for row in fakes.episodes([2])[0].actions.tolist()]


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path / "data", fakes.episodes([2]))


def actions(module):
    return everything(module.predict_dataloader())[ACTION][:, 0].tolist()


def mixture(root, stats_from, **of_second):
    datasets = {
        "a": AlohaDataModule(root, **OPTIONS),
        "b": AlohaDataModule(root, **OPTIONS | of_second),
    }
    return MixtureDataModule(datasets, stats_from=stats_from)


@pytest.mark.parametrize("loads_first", [True, False])
@pytest.mark.parametrize(
    "option", [("image_size", (8, 8)), ("cameras", [0]), ("allow_data_change", True)], ids=str
)
def test_they_outlast_another_option(root, option, loads_first):
    held = (module := AlohaDataModule(root, **OPTIONS)).normalizer
    steps = [lambda: held.load_state_dict(WEIGHTS), lambda: setattr(module, *option)]
    for step in steps[:: 1 if loads_first else -1]:
        step()
        module.setup()
    assert module.stats[ACTION]["mean"].tolist() == [8, 8]
    assert actions(module) == EXPECTED and module.normalizer is held


def test_they_reach_a_spawned_rank_which_opens_the_data_anew(root):
    (module := AlohaDataModule(root, **OPTIONS)).normalizer.load_state_dict(WEIGHTS)
    assert actions(module) == EXPECTED
    sent = pickle.dumps(module)
    fakes.write_aloha(root, fakes.episodes([1]))
    assert actions(pickle.loads(sent)) == EXPECTED[:1]


def test_a_feed_with_other_options_has_a_normalizer_of_its_own(root):
    own = actions(first := AlohaDataModule(root, **OPTIONS).feed)
    (second := first.with_options(image_size=(8, 8))).normalizer.load_state_dict(WEIGHTS)
    third = second.with_options(cameras=[])
    assert (actions(first), actions(second), actions(third)) == (own, EXPECTED, EXPECTED)
    assert third.normalizer is not second.normalizer


@pytest.mark.parametrize("stats_from", ["pooled", "b"])
def test_they_reach_every_dataset_of_a_mixture(root, stats_from):
    actions(module := mixture(root, stats_from))
    module.normalizer.load_state_dict(WEIGHTS)
    assert actions(module) == EXPECTED * 2
    module.batch_size = 3
    assert actions(module) == EXPECTED * 2
    module.stats_from = "each"
    assert actions(module) == actions(mixture(root, "each")) != EXPECTED * 2


def test_a_dataset_that_they_cannot_reach_is_an_error(root):
    module = mixture(root, "pooled", normalize={ACTION: "min_max"})
    module.normalizer.load_state_dict(WEIGHTS)
    with pytest.raises(DatasetError, match="b: statistics: expected those of the model's weights"):
        actions(module)


def test_what_asks_for_other_statistics_gets_them(root, tmp_path):
    own = actions(fresh := AlohaDataModule(root, **OPTIONS))
    fresh.save_stats(path := tmp_path / "stats.json")
    for ask in (
        lambda module: module.refresh(stats=True),
        lambda module: setattr(module, "stats_file", path),
        lambda module: module.load_state_dict(fresh.state_dict()),
    ):
        (module := AlohaDataModule(root, **OPTIONS)).normalizer.load_state_dict(WEIGHTS)
        ask(module)
        assert actions(module) == own != EXPECTED


def test_a_transform_that_they_did_not_follow_is_pointed_out(root):
    (module := AlohaDataModule(root, **OPTIONS)).normalizer.load_state_dict(WEIGHTS)
    module.transforms = relative = [RelativeActions([0])]
    with pytest.warns(UserWarning, match="came with the model's weights no longer fit"):
        assert actions(module) == actions(AlohaDataModule(root, transforms=relative, **OPTIONS))
