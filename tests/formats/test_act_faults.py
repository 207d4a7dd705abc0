"""The right value for each known fault of the ACT++ loader, and parity with it elsewhere."""

import os
import pickle

import fakes
import h5py
import numpy as np
import pytest
import torch
from helpers import Recorder, anchors, assert_same, everything, trainer
from test_aloha import act_batch

from robofeed.collate import ActCollator
from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.formats import base_action
from robofeed.transforms import CropRotateJitter


def with_actions(root, *columns):
    data = fakes.episodes([len(column) for column in columns])
    for episode, column in zip(data, columns, strict=True):
        episode.actions = np.array(column, np.float32)[:, None]
    return fakes.write_aloha(root, data)


def test_a1_files_are_filtered_before_the_split(tmp_path):
    fakes.write_aloha(tmp_path, fakes.episodes([2, 2]))
    module = AlohaDataModule(
        tmp_path, include=lambda name: "_1" in name, val_fraction=0, normalize={}
    )
    assert module.train_episodes == ["episode_1.hdf5"]
    assert everything(module.train_dataloader())[STATE][:, 0, 0].tolist() == [1, 1]


def test_a2_statistics_leave_validation_out(tmp_path):
    module = AlohaDataModule(with_actions(tmp_path, [0, 0], [100, 100]), val_fraction=0.5)
    expected = {"episode_0.hdf5": 0, "episode_1.hdf5": 100}[module.train_episodes[0]]
    assert module.stats[ACTION]["mean"].tolist() == [expected]


def test_a3_the_split_ignores_the_order_of_creation_and_global_seeds(tmp_path):
    for seed, order in enumerate([(0, 1, 2, 3), (3, 1, 0, 2), (2, 3, 1, 0)]):
        for number in order:
            fakes.write_aloha_file(
                tmp_path / f"{seed}/episode_{number}.hdf5", fakes.episodes([2])[0]
            )
        np.random.seed(seed), torch.manual_seed(seed)
        module = AlohaDataModule(tmp_path / str(seed), val_fraction=0.25, seed=seed)
        assert module.val_episodes == ["episode_1.hdf5"]


@pytest.mark.parametrize("sim", [True, False])
def test_a4_is_sim_is_the_files_own_mark(tmp_path, sim):
    assert AlohaDataModule(fakes.write_aloha(tmp_path, attrs={"sim": sim})).is_sim is sim


def test_a5_a_chunk_is_never_cut_to_the_longest_episode(tmp_path):
    _, _, actions, is_pad = act_batch(with_actions(tmp_path, [1, 2, 3]), chunk=5)
    assert actions[0, :, 0].tolist() == [1, 2, 3, 0, 0]
    assert is_pad[0].tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(
    "expected", [[0.2], [0.4, 0.4], [0.6, 0.6, 0.6], [0.6, 0.8, 0.8, 0.6]], ids=len
)
def test_a6_smoothing_keeps_a_short_episodes_length(tmp_path, expected):
    fakes.write_aloha(
        tmp_path, fakes.episodes([len(expected)]), base_action=np.ones((len(expected), 2))
    )
    assert act_batch(tmp_path)[2][:, 0, 2].tolist() == pytest.approx(expected)


def test_a7_a_wrong_camera_is_an_error_that_names_it(tmp_path):
    fakes.write_aloha(
        tmp_path, fakes.episodes([2]), observations__images__top=np.ones((2, 4, 4, 3), "u1")
    )
    with pytest.raises(DatasetError, match=f"{tmp_path}.*expected 'tpo'.*Did you mean 'top'"):
        AlohaDataModule(tmp_path, cameras=["tpo"]).setup("fit")


def test_a8_workers_are_an_option_and_need_no_login(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "getlogin")
    module = AlohaDataModule(
        fakes.write_aloha(tmp_path), augment=[CropRotateJitter()], num_workers=1
    )
    loader = module.train_dataloader()
    assert (loader.num_workers, len(list(loader))) == (1, 2)


def test_a9_one_episode_trains_and_no_validation_is_allowed(tmp_path):
    single, model = AlohaDataModule(with_actions(tmp_path / "one", [1, 2, 3])), Recorder()
    with pytest.warns(UserWarning, match="single episode"):
        trainer(max_epochs=2, num_sanity_val_steps=2).fit(model, single)
    assert [len(batch[ACTION]) for batch in model.seen["train"]] == [3, 3]
    assert model.seen["val"] == []
    assert AlohaDataModule(fakes.write_aloha(tmp_path / "many"), val_fraction=0).val_episodes == []
    (tmp_path / "empty").mkdir()
    with pytest.raises(DatasetError, match="empty: ALOHA episodes: expected .hdf5 or .h5 files"):
        AlohaDataModule(tmp_path / "empty").setup("fit")


@pytest.mark.parametrize(
    ("padding", "value"), [("raw_zeros", -21), ("normalized_zeros", 0), ("last_action", 1)]
)
def test_a10_padding_is_acts_by_default_and_in_range_on_request(tmp_path, padding, value):
    root = with_actions(tmp_path, [10, 11])
    *_, actions, is_pad = act_batch(
        root, collate={"padding": padding}, normalize={ACTION: "min_max"}
    )
    assert actions[1, :, 0].tolist() == pytest.approx([1, value], abs=0.01)
    assert is_pad[1].tolist() == [False, True]


@pytest.mark.parametrize("folder", ["", "mirrored/"])
def test_a11_a_mirror_shares_its_sources_split(tmp_path, folder):
    for number, episode in enumerate(fakes.episodes([2] * 6)):
        fakes.write_aloha_file(tmp_path / f"episode_{number}.hdf5", episode)
        fakes.write_aloha_file(tmp_path / f"{folder}mirror_episode_{number}.hdf5", episode)
    for seed in range(5):
        options = {"val_fraction": 0.3, "test_fraction": 0.3, "split_seed": seed}
        both = AlohaDataModule(tmp_path, **options)
        plain = AlohaDataModule(tmp_path, skip_mirrored_data=True, **options)
        for split in ("train_episodes", "val_episodes", "test_episodes"):
            sources = getattr(plain, split)
            assert len(sources) == 2
            assert getattr(both, split) == sources + [f"{folder}mirror_{name}" for name in sources]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0.6, 0.8, 1, 0.8, 0.6]), ({"base_smoothing": "edge_padded"}, [1] * 5)],
)
def test_a12_smoothing_at_the_ends(tmp_path, options, expected):
    fakes.write_aloha(tmp_path, fakes.episodes([5]), base_action=np.ones((5, 2)))
    assert act_batch(tmp_path, **options)[2][:, 0, 3].tolist() == pytest.approx(expected)


def test_a13_a_single_step_has_the_floor_as_its_deviation(tmp_path):
    module = AlohaDataModule(with_actions(tmp_path, [5]), collate=ActCollator(1), val_fraction=0)
    assert module.normalizer.unnormalize(ACTION, torch.tensor([[0.0], [100.0]])).tolist() == [
        [5],
        [6],
    ]


def test_a14_a_file_is_skipped_for_its_content_and_not_its_name(tmp_path):
    fakes.write_aloha_file(tmp_path / "new_features_0.hdf5", fakes.episodes([2])[0])
    with h5py.File(tmp_path / "cached.hdf5", "w") as file:
        file["features/top"] = np.zeros((2, 512))
    assert AlohaDataModule(tmp_path, max_episodes=1).episodes == ["new_features_0.hdf5"]


def test_a15_validation_is_finite_and_complete(tmp_path):
    fakes.write_aloha(tmp_path, fakes.episodes([5, 5]))
    loader = AlohaDataModule(tmp_path, val_fraction=0.5, val_batch_size=2).val_dataloader()
    assert (len(loader.dataset), len(loader)) == (5, 3)
    assert anchors(everything(loader)) == [(1, step) for step in range(5)]


class TestParity:
    LENGTHS = (9, 14, 6, 11)

    @pytest.fixture(params=["raw", "padded"])
    def paths(self, tmp_path, request):
        """Simulated and real episodes, with and without a base, and a joint that never moves."""
        random, paths = np.random.default_rng(0), []
        for number, length in enumerate(self.LENGTHS):
            states, actions = random.normal(size=(2, length, 14)).astype(np.float32)
            states[:, 3], actions[:, 5] = 0.5, 0.25
            frames = list(random.integers(0, 256, (2, length, 16, 24, 3), np.uint8))
            extra = {"observations__qvel": states}
            if number < 2:
                extra["base_action"] = random.normal(size=(length, 2)).astype(np.float32)
            attrs = {"sim": number % 2 == 0, "compress": request.param == "padded"}
            path, episode = (
                tmp_path / f"episode_{number}.hdf5",
                fakes.Episode(states, actions, frames),
            )
            paths.append(str(fakes.write_aloha_file(path, episode, request.param, attrs, **extra)))
        return paths

    @pytest.mark.parametrize("policy", ["ACT", "Diffusion"])
    def test_every_sample_equals_the_originals(self, originals, paths, policy, tmp_path):
        act = originals.load("act")
        stats, lengths = act.get_norm_stats(paths)
        theirs = act.EpisodicDataset(paths, ["1", "0"], stats, range(4), lengths, 8, policy)
        theirs.augment_images = False
        expected = tuple(torch.utils.data.default_collate([theirs[i] for i in range(sum(lengths))]))

        modes = {STATE: "mean_std", ACTION: "min_max"} if policy == "Diffusion" else None
        options = {"cameras": ["1", "0"], "base_action": "always", "normalize": modes}
        computed = act_batch(tmp_path, 8, **options)
        assert computed[0].equal(expected[0])
        torch.testing.assert_close(computed, expected, rtol=1e-6, atol=1e-6)
        (tmp_path / "dataset_stats.pkl").write_bytes(pickle.dumps(stats))
        assert_same(
            act_batch(tmp_path, 8, stats_file=tmp_path / "dataset_stats.pkl", **options), expected
        )

    def test_the_written_statistics_equal_the_originals(self, originals, paths, tmp_path):
        expected, _ = originals.load("act").get_norm_stats(paths)
        AlohaDataModule(tmp_path, base_action="always", val_fraction=0).save_stats("stats.pkl")
        with open("stats.pkl", "rb") as file:  # noqa: PTH123
            torch.testing.assert_close(pickle.load(file), expected, rtol=1e-6, atol=1e-7)

    def test_the_base_helpers_equal_the_originals(self, originals):
        act, values = originals.load("act"), np.random.default_rng(0).normal(size=(9, 2))
        for name in ("smooth_base_action", "preprocess_base_action", "calibrate_linear_vel"):
            torch.testing.assert_close(
                getattr(base_action, name)(values), getattr(act, name)(values)
            )
        assert (
            base_action.calibrate_linear_vel(values, 0.19) == act.calibrate_linear_vel(values, 0.19)
        ).all()
        assert (
            base_action.postprocess_base_action(values[0]) == act.postprocess_base_action(values[0])
        ).all()
