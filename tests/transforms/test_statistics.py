import json
import tracemalloc

import fakes
import h5py
import numpy as np
import pytest
import torch
from helpers import Recorder, assert_same, everything, trainer
from hypothesis import given
from hypothesis import strategies as st

from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import Normalizer
from robofeed.transforms.statistics import compute_statistics

MODES = ["mean_std", "min_max", "quantile"]


def statistics(values, rows=7):
    return compute_statistics(lambda: (values[i : i + rows] for i in range(0, len(values), rows)))


def normalized(column, mode, probe=None):
    values = np.asarray(column, np.float32)[:, None]
    normalizer = Normalizer({"x": statistics(values, 500)}, {"x": mode})
    return normalizer.normalize("x", values if probe is None else torch.tensor([[probe]]))


@given(
    st.integers(2, 700), st.integers(1, 90), st.sampled_from([(), (3,), (2, 2)]), st.integers(0, 99)
)
def test_statistics_equal_numpys_over_pooled_steps(count, rows, shape, seed):
    values = np.random.default_rng(seed).standard_t(2, (count, *shape)).astype(np.float32)
    exact, found = values.astype(np.float64), statistics(values, rows)
    expected = {
        "mean": exact.mean(0),
        "std": exact.std(0, ddof=1),
        "min": exact.min(0),
        "max": exact.max(0),
    }
    expected |= {
        "q01": np.quantile(exact, 0.01, 0),
        "q99": np.quantile(exact, 0.99, 0),
        "count": count,
    }
    assert found.keys() == expected.keys()
    for kind, value in expected.items():
        assert found[kind].shape == np.shape(value)
        np.testing.assert_allclose(found[kind], value, rtol=1e-10, atol=1e-12)


def test_a_large_mean_costs_no_precision():
    values = 1e9 + np.tile([0.0, 0.002], 500)[:, None]
    assert statistics(values)["std"][0] == pytest.approx(0.001, rel=1e-3)


def test_memory_does_not_hold_the_data():
    block = np.random.default_rng(0).normal(size=(10_000, 16)).astype(np.float32)
    tracemalloc.start()
    stats = compute_statistics(lambda: [block] * 200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * block.nbytes / 8
    assert stats["q99"][0] == pytest.approx(np.quantile(np.repeat(block[:, 0], 200), 0.99))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("mean_std", [-1.7065, 1.7065]), ("min_max", [-1, 1]), ("quantile", [-50 / 49, 50 / 49])],
)
@pytest.mark.parametrize("unit", [1, 0.003, 0.00003])
def test_each_mode_scales_data_in_any_unit(mode, expected, unit):
    assert normalized(np.arange(101) * unit, mode)[[0, -1], 0].tolist() == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("centre", "jitter"), [(0, 0), (3, 0), (0.5, 1e-6), (5000, 2e-4)])
def test_a_still_column_stays_small_even_if_it_moves_later(mode, centre, jitter):
    column = centre + jitter * np.random.default_rng(0).uniform(-1, 1, 300)
    assert normalized(column, mode).abs().max() < 0.01
    assert normalized(column, mode, centre + 0.25).item() == pytest.approx(0.25, abs=0.01)


def test_a_column_that_rarely_moves_is_scaled_by_its_range_under_quantile():
    assert normalized([0] * 999 + [500], "quantile")[[0, -1], 0].tolist() == [-1, 1]


@pytest.mark.parametrize("floors", ["robofeed", "act"])
@pytest.mark.parametrize("mode", MODES)
def test_the_inverse_is_exact_and_survives_json_and_half_precision(mode, floors, tmp_path):
    values = np.random.default_rng(0).normal(size=(200, 4)) * [1, 0.003, 0, 900] + [0, 1, 7, -3]
    normalizer = Normalizer({"x": statistics(values)}, {"x": mode}, floors)
    batch = {"x": torch.tensor(values * 3), "other": "kept"}
    scaled = normalizer(batch)
    assert scaled["other"] == "kept" and not scaled["x"].allclose(batch["x"])
    torch.testing.assert_close(normalizer.inverse(scaled)["x"], batch["x"], rtol=1e-12, atol=1e-12)
    normalizer.save(tmp_path / "normalizer.json")
    assert_same(Normalizer.load(tmp_path / "normalizer.json").half()(batch), scaled)


def test_missing_statistics_and_a_wrong_width_are_errors():
    stats = {"action": statistics(np.eye(3))}
    with pytest.raises(
        DatasetError, match="expected statistics for 'actoin'.*Did you mean 'action'"
    ):
        Normalizer(stats, {"actoin": "mean_std"})
    with pytest.raises(DatasetError, match=r"ends in \(3,\), found \(5, 1\)"):
        Normalizer(stats, {"action": "mean_std"}).unnormalize("action", torch.zeros(5, 1))


@pytest.mark.parametrize("floors", ["robofeed", "act"])
@pytest.mark.parametrize("mode", MODES)
def test_a_normalizer_uses_and_saves_the_state_that_its_model_loaded(mode, floors, tmp_path):
    values = np.random.default_rng(0).normal(size=(200, 3)) * [1, 0, 900] + [0, 7, -3]
    source, target = (
        Normalizer({"x": statistics(part)}, {"x": mode}, floors) for part in (values, values / 2)
    )
    torch.nn.Sequential(target).load_state_dict(torch.nn.Sequential(source).state_dict())
    assert_same(target.normalize("x", values), source.normalize("x", values))
    target.save(tmp_path / "normalizer.json")
    found = Normalizer.load(tmp_path / "normalizer.json").normalize("x", values)
    torch.testing.assert_close(found, source.normalize("x", values), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_normalizer_that_validation_made_and_used_serves_a_later_loss(device):
    with torch.inference_mode():
        normalizer = Normalizer(
            {"x": statistics(4 * np.eye(2))}, {"x": {"mode": "min_max", "skip": [1]}}
        )
        normalizer.unnormalize("x", torch.zeros(2, device=device))
    prediction = torch.zeros(2, device=device, requires_grad=True)
    normalizer.unnormalize("x", prediction).sum().backward()
    assert prediction.grad.is_meta or prediction.grad.tolist() == [2, 1]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("mode", MODES)
def test_a_normalizer_can_be_traced_and_exported(mode):
    normalizer = Normalizer({"x": statistics(np.eye(3))}, {"x": mode})
    example, other = {"x": torch.ones(2, 3)}, {"x": torch.arange(6.0).reshape(2, 3)}
    assert_same(torch.jit.trace(normalizer, (example,), strict=False)(other), normalizer(other))
    assert_same(torch.export.export(normalizer, (example,)).module()(other), normalizer(other))


def test_a_misspelt_name_is_refused_and_one_that_is_not_normalized_passes(root):
    AlohaDataModule(root, normalize={ACTION: "min_max"}).normalizer.save("normalizer.json")
    loaded, values = Normalizer.load("normalizer.json"), torch.zeros(3)
    by_hand = Normalizer(loaded.stats, loaded.modes)
    for normalizer, wrong in [(loaded, "actions"), (loaded, "qpos"), (by_hand, "actions")]:
        assert normalizer.unnormalize(STATE, values) is values
        assert normalizer.unnormalize("action_is_pad", values) is values
        for way in (normalizer.normalize, normalizer.unnormalize):
            with pytest.raises(DatasetError, match=f"found '{wrong}'"):
                way(wrong, values)


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(
        tmp_path / "data", fakes.episodes([4, 4, 4], cameras=0), reward=np.arange(4.0)
    )


@pytest.fixture
def other(tmp_path):
    return fakes.write_aloha(tmp_path / "other", fakes.episodes([8, 8], cameras=1))


def test_normalize_replaces_the_default_and_further_statistics_come_on_demand(root):
    module = AlohaDataModule(root, normalize={ACTION: "min_max"}, val_fraction=0)
    batch = everything(module.predict_dataloader())
    assert batch[ACTION][[0, -1], 0].tolist() == [[1, -1], [-1, 1]]
    assert batch[STATE][-1, 0].tolist() == [2, 3, 203]
    assert module.stats["reward"]["mean"] == 1.5
    with pytest.raises(DatasetError, match="Did you mean 'observation.state'"):
        AlohaDataModule(root, normalize={"observation.stat": "min_max"}).setup("fit")


def test_stats_dir_uses_all_episodes_of_other_datasets(root, other):
    assert AlohaDataModule(root, stats_dir=other).stats[ACTION]["mean"].tolist() == [-0.5, 4]
    assert AlohaDataModule(root, stats_dir=[root, other]).stats[ACTION]["count"] == 28


def test_a_saved_file_gives_the_same_batches(root, other, tmp_path):
    AlohaDataModule(other, val_fraction=0).save_stats(tmp_path / "stats.json")
    from_file = everything(
        AlohaDataModule(root, stats_file=tmp_path / "stats.json").val_dataloader()
    )
    assert_same(from_file, everything(AlohaDataModule(root, stats_dir=other).val_dataloader()))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c["stats"].pop(STATE), "expected statistics for 'observation.state'"),
        (
            lambda c: c["stats"][ACTION].update(std=[1, float("nan")]),
            "std of 'action': expected finite",
        ),
        (lambda c: c["stats"][ACTION].update(std=[1]), "statistics of one shape"),
        (lambda c: c.update(robofeed_statistics=2), "Upgrade robofeed"),
        (lambda c: c.clear(), "Write it with a DataModule's `save_stats`"),
    ],
)
def test_a_wrong_statistics_file_fails_at_setup(root, tmp_path, edit, message):
    AlohaDataModule(root).save_stats(path := tmp_path / "stats.json")
    edit(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    with pytest.raises(DatasetError, match=message):
        AlohaDataModule(root, stats_file=path).setup("fit")


def test_statistics_are_cached_for_each_split(root, tmp_path):
    def cache_files(**options):
        _ = AlohaDataModule(root, cache_dir=tmp_path / "cache", **options).stats
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.data")}

    first = cache_files()
    assert first and cache_files() == first
    assert len(cache_files(val_fraction=0)) == len(first) + 2


@pytest.mark.parametrize("value", [np.inf, 1e300])
def test_infinity_is_found_in_validation_episodes_too(root, value):
    with h5py.File(root / AlohaDataModule(root).val_episodes[0], "r+") as file:
        del file["observations/qpos"]
        file["observations/qpos"] = np.where(np.arange(12).reshape(4, 3) == 7, value, 0)
    with pytest.raises(
        DatasetError, match=r"feature 'observation.state', step 2.*inf at index \[1\]"
    ):
        AlohaDataModule(root).setup("fit")


def test_a_checkpoints_statistics_win_and_a_named_source_must_agree(root, other, tmp_path):
    trained, run = AlohaDataModule(root), trainer(max_epochs=1)
    run.fit(Recorder(), trained)
    run.save_checkpoint(path := tmp_path / "run.ckpt")
    trainer().validate(model := Recorder(), AlohaDataModule(other), ckpt_path=path, verbose=False)
    raw = everything(AlohaDataModule(other, normalize={}).val_dataloader())[ACTION]
    assert model.seen["val"][0][ACTION].equal(trained.normalizer.normalize(ACTION, raw))

    for name in ("stats.json", "stats.pkl"):
        trained.save_stats(tmp_path / name)
        trainer(max_epochs=2).fit(
            Recorder(), AlohaDataModule(root, stats_file=tmp_path / name), ckpt_path=path
        )
    with pytest.raises(DatasetError, match="other: statistics: expected those of the checkpoint"):
        trainer(max_epochs=2).fit(
            Recorder(), AlohaDataModule(root, stats_dir=other), ckpt_path=path
        )
