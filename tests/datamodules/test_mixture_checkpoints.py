"""A mixture that is built again gives the batches that it trained on, or says how they differ."""

import pickle

import fakes
import pytest
from helpers import Recorder, assert_same, everything, trainer

from robofeed.collate import ActCollator
from robofeed.datamodules import AlohaDataModule, MixtureDataModule
from robofeed.episodes import ACTION, DatasetError
from robofeed.transforms import RelativeActions

CAMERAS = {"a": [0, 1], "b": [1, 0], "c": [0, 1]}


@pytest.fixture
def mixture(tmp_path):
    root = fakes.write_aloha(tmp_path, fakes.episodes([3, 3]))

    def build(names, **options):
        datasets = {name: AlohaDataModule(root, cameras=CAMERAS[name]) for name in names}
        return MixtureDataModule(datasets, val_fraction=0, **options)

    return build


def saved(module):
    (run := trainer(max_steps=1)).fit(Recorder(), module)
    run.save_checkpoint("run.ckpt")
    return "run.ckpt"


@pytest.mark.parametrize("names", ["ba", "b"])
def test_cameras_that_other_neighbours_would_swap_are_an_error(mixture, names):
    path = saved(mixture("ab", collate=ActCollator(2)))
    with pytest.raises(DatasetError, match=r"cameras were \S+\.0', \S+\.1'] and are \S+\.1'"):
        trainer().predict(Recorder(), mixture(names, collate=ActCollator(2)), ckpt_path=path)


@pytest.mark.parametrize(
    ("names", "warning"),
    [("ca", "dataset_index was 0 and is 1"), ("ab", "'a', 'c', so those of 'b' are fitted")],
)
def test_datasets_in_another_order_or_under_another_name_are_pointed_out(mixture, names, warning):
    path = saved(mixture("ac"))
    with pytest.warns(UserWarning, match=warning):
        trainer().predict(Recorder(), mixture(names), ckpt_path=path)


@pytest.mark.parametrize("way", ["pickle", "checkpoint"])
def test_an_option_that_was_set_on_one_dataset_holds(mixture, way):
    module = mixture("ac", transforms=[RelativeActions([0])], normalize={})
    module.datasets["c"].transforms = []
    if way == "pickle":
        again = pickle.loads(pickle.dumps(module))
    else:
        again = MixtureDataModule.load_from_checkpoint(saved(module))
    batch = everything(again.predict_dataloader())
    assert batch[ACTION][6:9, 0].tolist() == fakes.episodes([3])[0].actions.tolist()
    assert_same(batch, everything(module.predict_dataloader()))
    assert not batch[ACTION][:6].equal(batch[ACTION][6:])


class Counting(AlohaDataModule):
    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.count = state_dict["count"]


def test_what_a_dataset_adds_to_its_state_is_saved_and_restored(tmp_path):
    root = fakes.write_aloha(tmp_path)
    first, second = (
        MixtureDataModule({"a": Counting(root), "b": AlohaDataModule(root)}) for _ in "12"
    )
    first.datasets["a"].count = 7
    second.load_state_dict(first.state_dict())
    assert second.datasets["a"].count == 7
