"""Objects that are edited after a feed has used them."""

from types import SimpleNamespace

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, assert_same, write_labels
from torchvision.transforms import v2

from robofeed.collate import ActCollator, HorizonCollator, WindowCollator
from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, LATENT, STATE, DatasetError
from robofeed.pipeline import Feed, MixedFeed
from robofeed.transforms import ConvertRotation, FeatureTransform, Processor


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"))


def first(data):
    return next(iter(data.predict_dataloader()))


class Scale(FeatureTransform):
    changes = ACTION
    by = property(lambda self: self._by, lambda self, value: setattr(self, "_by", value))

    def __init__(self):
        self._by, self.shift, self.more = 1, torch.zeros(2), SimpleNamespace(shift=0)

    def forward(self, values, current):
        return values * self._by + self.shift + self.more.shift


@pytest.mark.parametrize("build", [create, Feed])
def test_statistics_follow_a_property_and_a_tensor(root, build):
    data = build("aloha", root=root, cameras=[], transforms=[step := Scale()], val_fraction=0)
    for edit, highest in (
        (int, 11.5),
        (lambda: setattr(step, "by", 2), 23),
        (lambda: step.shift.add_(1), 24),
        (lambda: setattr(step.more, "shift", 2), 26),
    ):
        edit()
        assert data.stats[ACTION]["max"][1] == highest


@pytest.mark.filterwarnings("ignore:.*shares statistics")
@pytest.mark.parametrize("source", ["pooled", "a"])
def test_an_edit_to_one_dataset_reaches_the_statistics_that_all_share(root, source):
    own = Feed("aloha", root, cameras=[], transforms=[step := Scale()], val_fraction=0)
    mixed = MixedFeed({"b": own.with_options(transforms=[]), "a": own}, stats_from=source)
    first(mixed)
    step.by = 2
    assert mixed.stats[ACTION]["max"][1] == 23
    assert [feed.stats[ACTION]["max"][1] for feed in mixed.feeds.values()] == [23, 23]


def test_a_statistics_file_is_read_again_when_the_option_is_set_again(root):
    options = {"root": root, "cameras": [], "val_fraction": 0}
    create("aloha", **options, max_episodes=1).save_stats("stats.json")
    data = create("aloha", **options, stats_file="stats.json")
    assert data.stats[ACTION]["count"] == len(fakes.episodes()[0])
    create("aloha", **options).save_stats("stats.json")
    data.stats_file = "stats.json"
    assert data.stats[ACTION]["count"] == sum(map(len, fakes.episodes()))


def module(is_mixed, root, **options):
    if not is_mixed:
        return create("aloha", root=root, cameras=[], val_fraction=0, **options)
    return MixtureDataModule({"a": module(False, root)}, **options)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_setting_the_option_again_shows_even_a_private_edit(root, is_mixed):
    data = module(is_mixed, root, transforms=[step := Scale()])
    assert data.stats[ACTION]["max"][1] == 11.5
    step._by = 2
    data.transforms = [step]
    assert data.stats[ACTION]["max"][1] == 23


@pytest.mark.parametrize("is_mixed", [False, True])
def test_so_it_does_for_a_collator_a_condition_and_a_file_of_labels(tmp_path, is_mixed):
    root, hidden = fakes.write_aloha(tmp_path / "data", fakes.episodes([2, 3, 4])), {"least": 1}
    ids = [f"{'a/' * is_mixed}episode_{number}.hdf5" for number in range(3)]

    class Chunks(WindowCollator):
        def windows(self, data):
            return WindowCollator(1, hidden["least"]).windows(data)

    def is_good(row):
        return row["good"] >= hidden["least"]

    path = write_labels("labels.csv", ids, good=[1, 2, 2])
    data = module(is_mixed, root, collate=(collate := Chunks()), labels=path, where=is_good)
    assert first(data)[ACTION].shape[:2] == (9, 1)
    hidden["least"], data.collate = 2, collate
    assert first(data)[ACTION].shape[1] == 2
    hidden["least"], data.where = 1, is_good
    assert len(data.episodes) == 3
    data.labels = write_labels(path, ids, good=[0, 0, 1])
    assert len(data.episodes) == 1


@pytest.mark.parametrize("build", [create, Feed])
def test_the_stored_processor_follows_an_edited_torchvision_transform(root, build):
    step = v2.Normalize([0.5] * 3, [0.5] * 3)
    (data := build("aloha", root=root, transforms=[v2.Compose([step])])).state_dict()
    step.mean = [0.0] * 3
    torch.save(data.state_dict(), "state.pt")
    live = Processor.from_checkpoint("state.pt").observation({CAMERA: fakes.frame(0, 0)})
    assert_same(live[CAMERA], first(data)[CAMERA][0, 0])
    assert live[CAMERA][0, 0, 0] == 2


def test_new_weights_in_an_encoder_that_has_embedded_are_pointed_out(root):
    data = create("aloha", root=root, cameras=[], encoder=(encoder := torch.nn.Linear(3, 1)))
    first(data)
    encoder.load_state_dict({"weight": torch.zeros(1, 3), "bias": torch.ones(1)})
    with pytest.raises(DatasetError, match="weights have changed"):
        data.processor()
    with pytest.warns(UserWarning, match="weights have changed"):
        first(data)
    data.encoder = encoder
    assert first(data)[LATENT].unique().tolist() == [1]


@pytest.mark.parametrize(
    "edit",
    [
        lambda norm: norm.running_var.mul_(2),
        lambda norm: norm.weight.data.mul_(2),
        lambda norm: setattr(norm, "bias", torch.nn.Parameter(torch.ones(3))),
    ],
)
def test_so_are_weights_that_change_in_other_ways(root, edit):
    data = create("aloha", root=root, cameras=[], encoder=(encoder := torch.nn.BatchNorm1d(3)))
    first(data)
    data.processor()
    edit(encoder)
    with pytest.raises(DatasetError, match="weights have changed"):
        data.processor()


@pytest.mark.parametrize("is_mixed", [False, True])
def test_with_options_gives_a_feed_with_a_place_of_its_own(root, is_mixed):
    feed = Feed("aloha", root, cameras=[], batch_size=np.int64(4), seed=np.int64(1))
    feed = MixedFeed({"a": feed}, batch_size=4) if is_mixed else feed
    other = feed.with_options(val_batch_size=2)
    assert_same(next(iter(feed.train_dataloader())), next(iter(other.train_dataloader())))
    assert feed.state_dict()["stream"] == {"batches": 1, "sample": 4}


def test_other_episodes_after_a_checkpoint_keep_its_statistics_and_say_so(root):
    (data := create("aloha", root=root, cameras=[])).load_state_dict(data.state_dict())
    before, data.max_episodes = data.stats[ACTION]["count"], 2
    with pytest.warns(UserWarning, match=r"statistics stay in force, although \['max_episodes'\]"):
        assert data.stats[ACTION]["count"] == before


def test_cached_statistics_follow_a_corrected_rate(tmp_path):
    root = fakes.write_aloha(tmp_path, fakes.episodes([9], cameras=0))
    options = {"collate": WindowCollator(1, 2, fps=10), "val_fraction": 0}
    options |= {"normalize": {ACTION: {"per_step": True}}, "keys": {STATE: "observations/qpos"}}
    for fps, second in [(10, 1.5), (30, 3.5)]:
        stats = create("arrays", root=root, fps=fps, **options).stats[ACTION]
        assert stats["min"][:, 1].tolist() == [0.5, second]


@pytest.mark.parametrize(("name", "value"), [("where", "length > 3"), ("labels", "labels.csv")])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_so_do_other_choices_and_those_of_a_mixture(root, is_mixed, name, value):
    data = module(is_mixed, root)
    write_labels("labels.csv", data.episodes[:1], good=[1])
    data.load_state_dict(data.state_dict())
    setattr(data, name, value)
    with pytest.warns(UserWarning, match=rf"statistics stay in force, although \['{name}'\]"):
        assert data.episodes


def test_embeddings_do_not_depend_on_their_first_callers_autocast(root):
    encoder = torch.nn.Linear(3, 4)
    with torch.autocast("cpu"):
        latent = first(create("aloha", root=root, cameras=[], encoder=encoder, normalize={}))[
            LATENT
        ]
    states = first(create("aloha", root=root, cameras=[], normalize={}))[STATE]
    torch.testing.assert_close(latent, encoder(states).detach())


def test_a_bare_feeds_widths_follow_an_edit(root):
    step = ConvertRotation(STATE, [0, 3], "euler_xyz", "rot6d_rows")
    assert (feed := Feed("aloha", root, transforms=[step])).state_dim == 6
    step.target = "quat_xyzw"
    assert feed.state_dim == 4


@pytest.mark.parametrize("make", [Feed, create])
@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (HorizonCollator, "horizon", 4),
        (ActCollator, "padding", "zeros"),
        (WindowCollator, "stride", 0),
    ],
)
def test_an_edit_that_the_constructor_would_refuse_is_refused(root, make, kind, name, value):
    data = make("aloha", root=root, collate=(collate := kind()))
    setattr(collate, name, value)
    with pytest.raises(DatasetError, match=name):
        data.train_dataloader()
