"""The files and formulas of other projects, read as `stats_file`."""

import json
import warnings
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
from foreign_files import (
    FILES,
    HIGH,
    LOW,
    MASK,
    PLAIN,
    SIX,
    VALUES,
    actions,
    module,
    stretched,
    write,
    write_arm,
)
from helpers import assert_same
from safetensors.numpy import save_file

from robofeed.collate import Gr00tCollator, OpenPiCollator, OpenVlaCollator, WindowCollator
from robofeed.datamodules import create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import Normalizer, Processor, RelativeActions


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm"))


FLAT = np.arange(4) == 2


@pytest.mark.parametrize(
    ("owner", "mode", "expected"),
    [
        ("openpi", None, (VALUES - SIX["mean"]) / (SIX["std"] + 1e-6)),
        ("openpi", "quantile", stretched(1e-6)),
        ("lerobot", None, (VALUES - SIX["mean"]) / (SIX["std"] + 1e-8)),
        ("lerobot", "quantile", stretched(1e-8 * FLAT)),
        ("gr00t", None, np.where(FLAT, 0, stretched(0).clip(-1, 1))),
        ("gr00t", "mean_std", np.where(FLAT, VALUES, (VALUES - SIX["mean"]) / (SIX["std"] + FLAT))),
        ("openvla", None, np.where(FLAT, 0, np.where(MASK, stretched(1e-8).clip(-1, 1), VALUES))),
    ],
)
def test_each_file_is_applied_with_its_owners_formula(root, owner, mode, expected):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        data = module(
            root, stats_file=write("stats.json", FILES[owner]), normalize=mode and {ACTION: mode}
        )
        batch = actions(data)
    np.testing.assert_allclose(batch[:, 0], expected, atol=1e-5)
    torch.save(data.state_dict(), "state.pt")
    back, inside = Processor.from_checkpoint("state.pt").action(batch)[:, 0], np.abs(expected) < 1
    np.testing.assert_allclose(back[inside], VALUES[inside], atol=1e-6)
    (restored := module(root)).load_state_dict(torch.load("state.pt"))
    assert_same(actions(restored), batch)
    data.save_stats("ours.json")
    assert_same(actions(module(root, stats_file="ours.json")), batch)


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    episode = fakes.Episode(VALUES, VALUES, [np.zeros((34, 4, 4, 3), np.uint8)])
    root = fakes.write_aloha(tmp_path_factory.mktemp("filmed"), [episode])
    return lambda collate, content: create(
        "aloha",
        root=root,
        collate=collate,
        default_task="go",
        stats_file=write("s.json", content),
        val_fraction=0,
    )


@pytest.mark.parametrize(
    ("collate", "owner", "expected"),
    [
        (OpenPiCollator(tokenizer=list, state_bins=256), "openpi", stretched(1e-6)),
        (
            OpenPiCollator(),
            "gr00t",
            np.where(FLAT, 3, (VALUES - SIX["mean"]) / (SIX["std"] + FLAT)),
        ),
        (Gr00tCollator(), "lerobot", stretched(1e-8 * FLAT).clip(-1, 1)),
        (OpenVlaCollator(), "openpi", stretched(1e-6).clip(-1, 1)),
    ],
)
def test_a_models_collator_decides_the_mode_and_the_file_the_formula(
    filmed, collate, owner, expected
):
    normalizer = filmed(collate, FILES[owner]).normalizer
    np.testing.assert_allclose(normalizer.normalize(ACTION, VALUES), expected, atol=1e-5)


def test_a_file_that_names_another_mode_than_the_models_gives_a_warning(filmed):
    filmed(WindowCollator(), FILES["openpi"]).save_stats("ours.json")
    data = filmed(Gr00tCollator(), json.loads(Path("ours.json").read_text()))
    with pytest.warns(UserWarning, match="by mean_std, but Gr00tCollator's quantile applies"):
        assert data.normalizer.modes[ACTION] == "quantile"


def test_gr00ts_collator_keeps_its_files_steps_and_an_older_files_range(filmed):
    groups = {"arm": {kind: PLAIN[kind] for kind in ("min", "max")}}
    older = filmed(Gr00tCollator(2), {"robot": {"state": groups, "action": groups}})
    assert older.normalizer.modes == {STATE: "min_max", ACTION: "min_max"}
    groups, steps = {"arm": PLAIN}, {"arm": {kind: [own] * 2 for kind, own in PLAIN.items()}}
    content = {"robot": {"state": groups, "action": groups, "relative_action": steps}}
    assert filmed(Gr00tCollator(2), content).normalizer.entries[ACTION]["per_step"]


@pytest.mark.parametrize("mode", ["mean_std", "min_max", "quantile"])
@pytest.mark.parametrize("owner", ["gr00t", "openvla"])
def test_a_models_weights_bring_their_flat_and_raw_columns(owner, mode):
    mine = SIX | {"mask": np.array(MASK)}
    other = {kind: values[::-1] for kind, values in mine.items()}
    for stats in (other, mine | {"mask": other["mask"]}):
        source, target = (
            Normalizer({ACTION: own}, {ACTION: {"mode": mode, "skip": [1]}}, owner)
            for own in (stats, mine)
        )
        target.half().load_state_dict(source.state_dict())
        expected = source.normalize(ACTION, VALUES + 0.25)
        assert_same(target.normalize(ACTION, VALUES + 0.25), expected)
        stored = Normalizer.from_plain(target.to_plain())
        torch.testing.assert_close(stored.normalize(ACTION, VALUES + 0.25), expected)


def test_only_gr00t_clips_a_prediction(root):
    far = torch.tensor([3.0, 0, 0, 0])
    for owner, reach in (("gr00t", 1), ("openvla", 2)):
        back = module(root, stats_file=write("stats.json", FILES[owner])).unnormalize(ACTION, far)
        assert back[0] == pytest.approx(LOW[0] + reach * (HIGH[0] - LOW[0]))


def test_a_column_far_outside_the_file_is_named(root):
    moved = {
        kind: [values[0] + 50 * (kind != "std"), *values[1:]] for kind, values in PLAIN.items()
    }
    path = write("stats.json", {"norm_stats": {"state": PLAIN, "actions": moved}})
    with pytest.warns(
        UserWarning, match="column x of 'action' runs from -1.983 .*far outside the file's 48.02"
    ) as caught:
        module(root, stats_file=path).setup("fit")
    assert len(caught) == 1


def test_stored_columns_follow_selectors_and_padding_is_taken_off(root):
    path = write("stats.json", FILES["lerobot"])
    for selector, columns in (("action[grip, x]", [3, 0]), ("action[::-1]", [3, 2, 1, 0])):
        data = module(root, stats_file=path, keys={ACTION: selector})
        assert data.stats[ACTION]["mean"].tolist() == SIX["mean"][columns].tolist()
        data.save_stats("again.json", style="lerobot")
        assert_same(
            actions(module(root, stats_file="again.json", keys={ACTION: selector})), actions(data)
        )
    wide = {kind: values + [0] * 28 for kind, values in PLAIN.items()}
    path = write("wide.json", {"norm_stats": {"state": wide, "actions": wide}})
    assert module(root, stats_file=path).stats[ACTION]["mean"].tolist() == PLAIN["mean"]
    with pytest.raises(DatasetError, match="expected shape .2,., found .32,."):
        module(root, stats_file=path, keys={ACTION: "action[0:2]"}).setup("fit")


@pytest.mark.parametrize("file", ["statistics.json", "own.safetensors", "policy_preprocessor.json"])
def test_a_models_file_is_in_the_order_that_keys_brings_the_data_to(root, file):
    keys, order = {ACTION: "action[3, 0:3]"}, [3, 0, 1, 2]
    group = {"all": {kind: values[order].tolist() for kind, values in SIX.items()}}
    write("statistics.json", {"arm": {"state": group, "action": group}})
    module(root, keys=keys).save_stats("own.safetensors", style="lerobot")
    step = {"registry_name": "normalizer_processor", "state_file": "own.safetensors"}
    write(
        "policy_preprocessor.json",
        {"steps": [step | {"config": {"norm_map": {"ACTION": "MEAN_STD"}}}]},
    )
    for own in (keys, None):
        found = module(root, keys=own, stats_file=file).stats[ACTION]["mean"]
        np.testing.assert_allclose(found, SIX["mean"][order], rtol=1e-6)


def test_one_of_several_datasets_is_chosen_by_name(root):
    halved = {"proprio": PLAIN, "action": PLAIN | {"q99": [9, 1, 3, 1]}}
    path = write("stats.json", FILES["openvla"] | {"libero": halved})
    assert module(root, stats_file=f"{path}#libero").stats[ACTION]["q99"][0] == 9
    with pytest.raises(DatasetError, match="'bridge', 'libero'. Choose one, as stats.json#bridge"):
        module(root, stats_file=path).setup("fit")


def test_lerobots_processor_gives_its_modes_and_tensors(root):
    tensors = {
        f"{name}.{kind}": v.astype("f4") for name in (STATE, ACTION) for kind, v in SIX.items()
    }
    save_file(tensors, "step_3.safetensors")
    step = {"registry_name": "normalizer_processor", "state_file": "step_3.safetensors"}
    step["config"] = {
        "norm_map": {"VISUAL": "IDENTITY", "STATE": "IDENTITY", "ACTION": "QUANTILES"}
    }
    data = module(
        root, stats_file=write("policy.json", {"steps": [{"registry_name": "rename"}, step]})
    )
    assert data.normalizer.modes == {ACTION: "quantile"}
    np.testing.assert_allclose(actions(data)[:, 0], stretched(1e-8 * FLAT), atol=1e-5)
    data.save_stats("ours.safetensors", style="lerobot")
    assert_same(
        actions(module(root, stats_file="ours.safetensors", normalize={ACTION: "quantile"})),
        actions(data),
    )


def test_gr00ts_processor_joins_groups_and_takes_relative_ones_step_by_step(root):
    arm, hand = (
        {kind: values[part] for kind, values in PLAIN.items()} for part in (slice(3), slice(3, 4))
    )
    reach = np.array([[10], [20]]) * np.ones(3)
    relative = {kind: (reach * (-1 if kind == "min" else 1)).tolist() for kind in PLAIN}
    groups = {"arm": arm, "hand": hand}
    content = {
        "new_embodiment": {"state": groups, "action": groups, "relative_action": {"arm": relative}}
    }
    options = {"collate": WindowCollator(1, 2), "transforms": [RelativeActions(absolute=[3])]}
    batch = actions(module(root, stats_file=write("statistics.json", content), **options))
    expected = np.c_[(VALUES[4:6] - VALUES[4])[:, :3] / reach, [-1, 1]]
    np.testing.assert_allclose(batch[4], expected, atol=1e-6)


@pytest.mark.parametrize("sample", ["lerobot-v20-gr00t-picknplace", "lerobot-v30-images"])
def test_the_real_samples_own_files_are_read(reference, sample):
    path = (root := reference / "samples" / sample) / "meta/stats.json"
    data = create("lerobot", root=root, stats_file=path, cameras=[])
    assert data.normalizer.floors == ("gr00t" if "gr00t" in sample else "lerobot")
    assert data.stats[ACTION]["mean"].tolist() == json.loads(path.read_text())[ACTION]["mean"]


def test_an_action_that_is_made_of_the_state_takes_the_states_statistics(root):
    other = {kind: [value + 0.5 for value in values] for kind, values in PLAIN.items()}
    path, options = (
        write("stats.json", {STATE: PLAIN, ACTION: other}),
        {"keys": {ACTION: STATE}, "shift": {ACTION: 1}},
    )
    assert module(root, stats_file=path, **options).stats[ACTION]["mean"].tolist() == PLAIN["mean"]
    with pytest.raises(DatasetError, match="goes by stored arrays"):
        module(root, **options).save_stats("again.json", style="lerobot")


def test_our_file_with_an_owners_formula_is_held_to_its_steps_and_columns(root):
    module(root, stats_file=write("stats.json", FILES["openpi"])).save_stats("ours.json")
    assert module(root, stats_file="ours.json").normalizer.floors == "openpi"
    for other, message in [
        ({"keys": {ACTION: "action[3, 0:3]"}}, "expected the columns 'grip'"),
        ({"transforms": [RelativeActions()]}, "fitted after"),
    ]:
        with pytest.raises(DatasetError, match=message):
            module(root, stats_file="ours.json", **other).setup("fit")
