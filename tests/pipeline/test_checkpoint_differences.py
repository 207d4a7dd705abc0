"""Statistics that are lent, loaded or restored stay with the values that they describe."""

import fakes
import pytest
import torch
from helpers import Recorder, assert_same, trainer

from robofeed.collate import WindowCollator
from robofeed.datamodules import AlohaDataModule, MixtureDataModule, create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import RelativeActions


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"))


def first(data):
    return next(iter(data.predict_dataloader()))


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    data = [fakes.Episode(e.states, 10 * e.actions + 5, e.frames) for e in fakes.episodes()]
    return fakes.write_aloha(tmp_path_factory.mktemp("wider"), data)


def test_statistics_that_came_with_a_models_weights_are_saved(root, wider):
    data, lent = (create("aloha", root=each, cameras=[]) for each in (wider, root))
    data.normalizer.load_state_dict(lent.normalizer.state_dict())
    (resumed := create("aloha", root=wider, cameras=[])).load_state_dict(data.state_dict())
    assert_same(first(resumed), first(data))
    assert data.stats[ACTION]["mean"] == pytest.approx(lent.stats[ACTION]["mean"])


def test_a_normalizers_file_records_its_transforms(root):
    create("aloha", root=root, transforms=[RelativeActions()]).normalizer.save("n.json")
    assert create(
        "aloha", root=root, transforms=[RelativeActions()], stats_file="n.json"
    ).normalizer.modes
    with pytest.raises(DatasetError, match="found .*RelativeActions"):
        first(create("aloha", root=root, stats_file="n.json"))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"keys": {STATE: "qpos"}}, "keys were {} and are"),
        ({"collate": WindowCollator(action_offset=3)}, "'action' had the steps 0 and has 3"),
    ],
)
def test_other_keys_or_windows_than_the_checkpoints_warn(root, option, message):
    (data := create("aloha", root=root, **option)).load_state_dict(
        create("aloha", root=root).state_dict()
    )
    with pytest.warns(UserWarning, match=message):
        first(data)


def test_embedded_cameras_in_another_order_are_refused(root):
    options = {"root": root, "encoder": torch.nn.AdaptiveAvgPool2d(1)}
    parts = {"a": create("aloha", **options), "b": create("aloha", cameras=[1, 0], **options)}
    with pytest.raises(DatasetError, match="embedded ones in one order"):
        first(MixtureDataModule(parts))
    parts["b"].load_state_dict(parts["a"].state_dict())
    with pytest.raises(DatasetError, match="the cameras were"):
        first(parts["b"])


def test_a_mixture_cannot_share_statistics_that_were_restored_for_each(root, wider):
    parts = {"a": create("aloha", root=root), "b": create("aloha", root=wider)}
    (pooled := MixtureDataModule(parts, stats_from="pooled")).load_state_dict(
        MixtureDataModule(parts).state_dict()
    )
    for use in (first, lambda data: data.normalizer):
        with pytest.raises(DatasetError, match="expected the checkpoint's 'each', found 'pooled'"):
            use(pooled)


def test_sharing_statistics_across_other_transforms_warns(root):
    parts = {
        "a": create("aloha", root=root),
        "b": create("aloha", root=root, transforms=[RelativeActions()]),
    }
    with pytest.warns(UserWarning, match="'action' shares statistics, but not its transforms"):
        first(MixtureDataModule(parts, stats_from="a"))


def test_a_models_first_hook_sees_the_statistics_of_another_classs_checkpoint(root, wider):
    class Other(AlohaDataModule):
        pass

    class Model(Recorder):
        def on_fit_start(self):
            self.mean = self.trainer.datamodule.stats[ACTION]["mean"].tolist()

    (run := trainer(max_steps=1)).fit(Recorder(), data := create("aloha", root=root))
    run.save_checkpoint("run.ckpt")
    with pytest.warns(UserWarning, match="with changes"):
        trainer(max_steps=2).fit(
            model := Model(), Other(wider, allow_data_change=True), ckpt_path="run.ckpt"
        )
    assert model.mean == data.stats[ACTION]["mean"].tolist()
