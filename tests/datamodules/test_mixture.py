from collections import Counter

import fakes
import numpy as np
import pytest
import runs
import torch
from helpers import CAMERA, all_samples, anchors, assert_same, everything
from hypothesis import given
from hypothesis import strategies as st

from robofeed.collate import (
    ActCollator,
    LeRobotCollator,
    SequenceCollator,
    SliceCollator,
    WindowCollator,
)
from robofeed.datamodules import AlohaDataModule, MixtureDataModule, create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.pipeline.order.mixed_order import MixedOrder

SECOND = "observation.images.1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`big` has 64 steps and `small` 8. `odd` is `small` with a wider action and one camera."""
    folder = tmp_path_factory.mktemp("data")
    fakes.write_aloha(folder / "big", fakes.episodes([16] * 4))
    fakes.write_zarr(folder / "small", fakes.episodes([4, 4]))
    odd = fakes.episodes([4, 4])
    for episode in odd:
        episode.actions, episode.frames = (
            np.hstack([episode.actions, episode.states[:, :1] + 9]),
            episode.frames[:1],
        )
    fakes.write_stitched(folder / "odd", odd)
    return folder


def mixture(folder, names=("big", "small"), each=(), **options):
    formats = {"big": "aloha", "small": "zarr", "odd": "stitched"}
    datasets = {
        name: create(formats[name], root=folder / name, **dict(each).get(name, {}))
        for name in names
    }
    return MixtureDataModule(datasets, **options)


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), min_size=1, max_size=4),
    st.integers(1, 5),
    st.booleans(),
    st.integers(0, 9),
)
def test_each_pass_holds_each_datasets_share_and_repeats_as_little_as_it_can(
    datasets, batch, apart, number
):
    sizes, shares = map(list, zip(*datasets, (5, 1), strict=True))
    order, unit = MixedOrder(sizes, shares, 0, apart).of_pass(number, batch), batch if apart else 1
    owners = np.cumsum(sizes).searchsorted(order, side="right")
    assert len(order) == sum(sizes) // unit * unit
    assert (owners.reshape(-1, unit) == owners[::unit, None]).all()
    for index, first in enumerate(np.cumsum([0, *sizes[:-1]])):
        uses = np.bincount(order[owners == index] - first, minlength=sizes[index])
        assert abs(uses.sum() - len(order) * shares[index] / sum(shares)) < unit
        assert uses.max() - uses.min() <= 1


@pytest.mark.parametrize("mix_batches", [True, False])
@pytest.mark.parametrize(
    ("options", "share"),
    [({}, 1 / 9), ({"weights": {"small": 3, "big": 1}}, 0.75), ({"temperature": 3}, 1 / 3)],
)
def test_shares_follow_size_weights_or_temperature(folder, options, share, mix_batches):
    module = mixture(
        folder,
        cameras=[],
        val_fraction=0,
        batch_size=8,
        batches_per_epoch=450,
        mix_batches=mix_batches,
        **options,
    )
    owners = everything(module.train_dataloader())["dataset_index"].reshape(-1, 8)
    assert owners.float().mean() == pytest.approx(share, abs=0.02)
    assert bool((owners != owners[:, :1]).any()) == mix_batches


def test_by_default_a_pass_has_every_sample_once_and_each_is_its_datasets_own(folder):
    module = mixture(folder, val_fraction=0, batch_size=8)
    batch = everything(module.train_dataloader())
    assert len(set(anchors(batch))) == 72 and module.episodes[3:] == [
        "big/episode_3.hdf5",
        "small/0",
        "small/1",
    ]
    alone = [
        all_samples(n, folder / f, normalize=None) for n, f in (("aloha", "big"), ("zarr", "small"))
    ]
    order = np.lexsort([batch["frame_index"], batch["episode_index"]])
    for key in (STATE, ACTION, CAMERA, "frame_index"):
        assert_same(batch[key][order], torch.cat([samples[key] for samples in alone]))
    assert batch["dataset_index"][order].tolist() == [0] * 64 + [1] * 8


def test_unequal_datasets_are_refused_with_the_difference_named(folder):
    with pytest.raises(
        DatasetError,
        match=f"'{SECOND}': expected it in every dataset, found it only in 'big'.*pad=True",
    ):
        mixture(folder, ["big", "odd"]).setup("fit")
    with pytest.raises(
        DatasetError, match=r"'action': .*'big': 'float32 \(1, 2\)', 'odd': 'float32 \(1, 3\)'"
    ):
        mixture(folder, ["big", "odd"], cameras=["0"]).setup("fit")
    with pytest.raises(DatasetError, match="cameras: expected the same in every dataset"):
        mixture(folder, ["big", "odd"], collate=ActCollator(2)).setup("fit")
    with pytest.raises(DatasetError, match="Give them one `image_size`"):
        mixture(folder, each={"big": {"image_size": (6, 8)}}, pad=True).setup("fit")
    with pytest.raises(DatasetError, match="expected one layout"):
        mixture(folder, each={"big": {"collate": ActCollator(2)}}).setup("fit")


def test_padding_fills_and_masks_in_every_batch(folder):
    module = mixture(folder, ["big", "odd"], pad=True, normalize={}, batch_size=5)
    batch = everything(module.predict_dataloader())
    assert (module.action_dim, module.features[ACTION].shape) == (3, (3,))
    assert batch[ACTION][[63, 71], 0].tolist() == [[-3, 15.5, 0], [-1, 3.5, 10]]
    assert batch["action_mask"][[63, 71]].tolist() == [[True, True, False], [True] * 3]
    assert batch[f"{SECOND}_mask"].tolist() == [True] * 64 + [False] * 8
    assert batch[f"{SECOND}_is_pad"][:, 0].equal(~batch[f"{SECOND}_mask"])
    assert batch[SECOND][64:].max() == 0 < batch[SECOND][:64].min()
    assert f"{STATE}_mask" not in batch


def test_tuples_keep_their_layout_and_cameras_line_up_by_name(folder):
    options = {
        "normalize": {},
        "pad": True,
        "image_dtype": "uint8",
        "each": {"big": {"cameras": ["1", "0"]}},
    }
    images, _, actions, _ = everything(
        mixture(folder, ["big", "odd"], collate=ActCollator(2), **options).predict_dataloader()
    )
    assert images[[0, -1], :, 2, -1, -1].tolist() == [[120, 40], [0, 40]] and actions.shape == (
        72,
        2,
        3,
    )
    batch = next(
        iter(
            mixture(folder, collate=SequenceCollator(2, use_img=True), **options).train_dataloader()
        )
    )
    assert (type(batch).__name__, list(batch.conditions)) == ("Batch", ["state", "rgb"])
    assert batch.conditions["rgb"][:, 0, [2, 5], -1, -1].unique(dim=0).tolist() == [[120, 40]]


def test_batches_of_one_dataset_may_differ_in_width(tmp_path):
    module = runs.data("domains", runs.write_data(tmp_path))
    for loader in (module.train_dataloader(), module.val_dataloader(), module.predict_dataloader()):
        kinds = {
            (*set(b["domain"]), *set(b["dataset_index"].tolist()), b["action_ids"].shape[2])
            for b in loader
        }
        assert kinds == {("narrow", 0, 1), ("wide", 1, 2)}


@pytest.mark.parametrize(
    ("source", "means"), [("each", [8, 2]), ("pooled", [22 / 3] * 2), ("small", [2, 2])]
)
def test_statistics_are_each_datasets_own_pooled_or_one_datasets(folder, source, means):
    module = mixture(folder, stats_from=source, val_fraction=0)
    assert [
        dataset.stats[ACTION]["mean"][1] for dataset in module.datasets.values()
    ] == pytest.approx(means)
    first_actions = everything(module.predict_dataloader())[ACTION][[0, 64], 0]
    assert first_actions[0].equal(first_actions[1]) == (source != "each")
    if source == "each":
        with pytest.raises(DatasetError, match=r"datasets\[name\].normalizer"):
            _ = module.normalizer
    else:
        assert module.normalizer.unnormalize(ACTION, first_actions)[0].tolist() == pytest.approx(
            [0, 0.5], abs=1e-6
        )


def test_pooled_statistics_leave_validation_out_and_need_one_width(folder):
    assert mixture(folder, stats_from="pooled").stats[ACTION]["count"] == 48 + 4
    with pytest.raises(DatasetError, match="expected one shape to pool"):
        mixture(folder, ["big", "odd"], stats_from="pooled", pad=True).setup("fit")


def test_validation_is_one_loader_or_one_each_and_a_dataset_can_be_for_training_only(folder):
    assert Counter(everything(mixture(folder).val_dataloader())["dataset_index"].tolist()) == {
        0: 16,
        1: 4,
    }
    loaders = mixture(folder, val_per_dataset=True).val_dataloader()
    assert {
        name: everything(loader)["dataset_index"].tolist() for name, loader in loaders.items()
    } == {"big": [0] * 16, "small": [1] * 4}
    assert len(runs.fit(mixture(folder, val_per_dataset=True), max_epochs=1)["val"]) == 2
    module = mixture(folder, train_only=["big"], val_fraction=0.5)
    assert (len(module.train_episodes), module.val_episodes) == (5, ["small/1"])


def test_children_keep_their_options_unless_the_mixture_sets_them(folder):
    each = {"big": {"collate": WindowCollator(action_steps=3), "val_fraction": 0.5}}
    kept = mixture(folder, each=each, mix_batches=False)
    assert [batch[ACTION].shape[1] for batch in kept.val_dataloader()] == [3, 1]
    replaced = mixture(folder, each=each, collate=WindowCollator(action_steps=2), val_fraction=0.25)
    assert everything(replaced.val_dataloader())[ACTION].shape == (20, 2, 2)


def test_a_changed_dataset_or_weight_is_named_on_resuming(folder):
    next(iter((first := mixture(folder)).train_dataloader()))
    for options, message in [
        ({"temperature": 2}, "temperature was None"),
        ({"each": {"big": {"max_episodes": 3}}}, "big: episodes removed"),
    ]:
        (second := mixture(folder, **options)).load_state_dict(first.state_dict())
        with pytest.raises(DatasetError, match=message):
            next(iter(second.train_dataloader()))


@pytest.mark.parametrize(
    "options",
    [
        {"weights": {"big": 1}},
        {"weights": {"big": 0, "small": 0}},
        {"temperature": 0},
        {"train_only": ["bog"]},
        {"stats_from": "all"},
    ],
)
def test_bad_options_are_refused_at_once(folder, options):
    with pytest.raises(DatasetError, match=next(iter(options))):
        mixture(folder, **options)


def test_the_given_datamodules_are_left_alone_and_can_join_another_mixture(folder):
    def given():
        return {
            "big": create("aloha", root=folder / "big"),
            "small": create("zarr", root=folder / "small"),
        }

    datasets = given()
    options = {"stats_from": "pooled", "image_size": (6, 8), "train_only": ["small"], "seed": 1}
    first = MixtureDataModule(datasets, collate=ActCollator(2), **options)
    runs.fit(first, max_steps=2)
    for name, fresh in given().items():
        assert datasets[name].hparams == fresh.hparams
        assert datasets[name].state_dict() == fresh.state_dict()
    second, fresh = (MixtureDataModule(each).train_dataloader() for each in (datasets, given()))
    assert_same(list(second), list(fresh))
    datasets["big"].max_episodes = 1
    assert len(first.episodes) == 6


@pytest.mark.parametrize("collate", [WindowCollator(), LeRobotCollator(fps=10)])
def test_episode_index_points_into_the_mixtures_episodes(folder, collate):
    module = mixture(folder, collate=collate, normalize={})
    batch = everything(module.predict_dataloader())
    assert batch["episode_index"].bincount().tolist() == [16] * 4 + [4] * 2


def test_the_processor_pads_masks_and_unpads_as_training_did(folder):
    module = mixture(folder, ("big", "odd"), pad=True, normalize={})
    live = module.processor("odd").observation({CAMERA: fakes.frame(0, 0)})
    assert live[SECOND].shape == (3, 12, 16) and not live[SECOND].any()
    assert live[f"{SECOND}_mask"].item() is False
    assert module.action_dim == 3
    assert module.processor("big").action(torch.tensor([1.0, 2, 3])).tolist() == [1, 2]
    assert module.processor("odd").action(torch.tensor([1.0, 2, 3])).tolist() == [1, 2, 3]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    "collate",
    [
        WindowCollator(2, 3),
        ActCollator(3),
        SequenceCollator(2),
        SliceCollator(window=2, future_conditional=True, future_seq_len=1, min_future_sep=0),
    ],
)
def test_batches_that_are_built_in_groups_equal_those_built_one_by_one(tmp_path, collate, device):
    root = fakes.write_aloha(tmp_path, fakes.episodes([9, 7, 8], cameras=0))
    parts = {name: create("aloha", root=root, base_action=name) for name in ("never", "always")}
    module = MixtureDataModule(
        parts, collate=collate, pad=True, batch_size=3, resident=bool(device), device=device
    )
    loader = module.train_dataloader()
    grouped = list(loader)
    assert_same(grouped, [loader.dataset[request] for request in loader.sampler])
    assert len(grouped) > 3


def test_padding_that_would_do_nothing_is_pointed_out(folder):
    with pytest.warns(UserWarning, match="`pad` does nothing with mix_batches=False"):
        mixture(folder, pad=True, mix_batches=False).setup("fit")


def test_windows_that_no_episode_can_fill_are_named_outside_training_too(folder):
    with pytest.raises(DatasetError, match="expected one that gives a sample, found none"):
        mixture(folder, collate=SequenceCollator(20, 1, 1)).predict_dataloader()


def test_the_widths_are_those_that_a_subclass_gives(tmp_path):
    class Wide(AlohaDataModule):
        state_dim, action_dim = 9, 7

    root = fakes.write_aloha(tmp_path)
    mixture = MixtureDataModule({"wide": Wide(root), "usual": AlohaDataModule(root)})
    assert (mixture.state_dim, mixture.action_dim) == (9, 7)
    mixture.pad_to, mixture.datasets = {"action": 32}, {"other": AlohaDataModule(root)}
    assert mixture.action_dim == 32
