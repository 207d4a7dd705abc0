"""Statistics that are written as another project's file."""

import json
import re
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import fakes
import numpy as np
import pytest
from foreign_files import (
    FILES,
    HIGH,
    SIX,
    module,
    write_arm,
)
from helpers import all_samples, assert_same

from robofeed.cli import main
from robofeed.datamodules import create
from robofeed.episodes import ACTION, DatasetError


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm"))


@pytest.mark.parametrize("owner", FILES)
def test_each_style_is_written_as_its_owner_lays_it_out(root, owner):
    skip = "--data.normalize={action: {mode: quantile, skip: [3]}}"
    assert main(["stats", str(root), "--style", owner, "--data.val_fraction=0", skip]) == 0
    written, expected = json.loads(Path("stats.json").read_text()), FILES[owner]
    if owner == "openvla":
        assert written[root.name].pop("num_trajectories") == 2
        written, expected = written[root.name], expected["bridge"]
        assert written.pop("num_transitions") == 34
    if owner == "openpi":
        written, expected = written["norm_stats"], expected["norm_stats"]
    assert written.keys() == expected.keys() - {"num_transitions"}
    for name, stats in written.items():
        assert stats.keys() == expected[name].keys() - (
            {"min", "max"} if owner == "openpi" else set()
        )
        for kind, values in stats.items():
            np.testing.assert_allclose(values, expected[name][kind], rtol=1e-6)
    assert module(root, stats_file="stats.json").normalizer.floors == owner


@pytest.mark.parametrize(
    ("owner", "entry", "columns"),
    [
        ("openpi", {"mode": "quantile"}, "1, 2"),
        ("openpi", {"mode": "mean_std", "skip": [0]}, "0"),
        ("gr00t", {"mode": "mean_std"}, "2"),
        ("gr00t", {"mode": "quantile"}, "1"),
        ("openvla", {"mode": "quantile", "skip": [0]}, "1"),
        ("openvla", {"mode": "quantile", "skip": [1]}, None),
        ("lerobot", {"mode": "mean_std"}, None),
    ],
)
def test_columns_that_the_owner_would_scale_otherwise_are_named(tmp_path, owner, entry, columns):
    # A column that moves, a gripper that closes once, and a flat one.
    values = np.c_[np.arange(300), np.arange(300) == 9, np.full(300, 3)].astype("f4")
    root = fakes.write_lerobot(tmp_path / "data", [fakes.Episode(values, values, [])])

    def named(data):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            data.save_stats("stats.json", style=owner)
        said = " ".join(str(each.message) for each in caught)
        return re.findall(r"scales the columns \[(.*?)\] of 'action'", said)

    assert named(module(root, normalize={ACTION: entry})) == [columns] * bool(columns)
    assert named(module(root, normalize={ACTION: entry["mode"]}, stats_file="stats.json")) == []


def test_lerobots_own_loader_reads_our_file(root):
    module(root).save_stats("meta/stats.json", style="lerobot")
    pytest.importorskip("lerobot.datasets.utils")
    home = "io_utils" if find_spec("lerobot.datasets.io_utils") else "utils"
    loaded = import_module(f"lerobot.datasets.{home}").load_stats(Path())
    np.testing.assert_allclose(loaded[ACTION]["std"], SIX["std"], rtol=1e-6)


def test_openpis_own_loader_reads_our_file(root):
    module(root).save_stats("norm_stats.json", style="openpi")
    loaded = pytest.importorskip("openpi.shared.normalize").load(".")
    np.testing.assert_allclose(loaded["actions"].q99, HIGH, rtol=1e-6)


@pytest.mark.parametrize("owner", FILES)
def test_reordered_columns_come_back_in_every_style(root, owner):
    data = module(root, keys={ACTION: "action[3, 0:3]"})
    data.save_stats("stats.json", style=owner)
    again = module(root, keys={ACTION: "action[3, 0:3]"}, stats_file="stats.json")
    again.save_stats("ours.json")
    for own in (again, module(root, keys={ACTION: "action[3, 0:3]"}, stats_file="ours.json")):
        assert own.stats[ACTION]["mean"].tolist() == data.stats[ACTION]["mean"].tolist()


@pytest.mark.parametrize("owner", ["openvla", "gr00t"])
def test_statistics_without_a_range_make_no_file_that_needs_one(root, owner):
    module(root).save_stats("openpi.json", style="openpi")
    with pytest.raises(DatasetError, match="expected 'min' and 'max', found 'mean'"):
        module(root, stats_file="openpi.json").save_stats("other.json", style=owner)
    assert not Path("other.json").exists()


@pytest.mark.parametrize("style", ["gr00t", "lerobot"])
def test_keys_with_an_underscore_are_no_features(tmp_path, style):
    root, path = fakes.write_aloha(tmp_path / "data"), tmp_path / "stats.json"
    create("aloha", root=root).save_stats(path, style=style)
    expected = all_samples("aloha", root, normalize=None, stats_file=path)
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"__fingerprints__": {"action": "ab"}})
    )
    assert_same(all_samples("aloha", root, normalize=None, stats_file=path), expected)


def test_a_datasets_name_may_start_with_an_underscore(tmp_path):
    own = {n: {"action": {"mean": [m, m], "std": [1, 1]}} for n, m in (("_mine", 1), ("other", 2))}
    (path := tmp_path / "stats.json").write_text(json.dumps(own | {"_comment": "two"}))
    root, options = fakes.write_aloha(tmp_path / "data"), {"normalize": {"action": "mean_std"}}
    module = create("aloha", root=root, stats_file=f"{path}#_mine", **options)
    assert module.stats["action"]["mean"].tolist() == [1, 1]
