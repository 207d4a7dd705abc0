"""The table, splits and draws of a mixture."""

from collections import Counter

import fakes
import pytest
from helpers import anchors, everything, write_labels
from labelled_data import IDS, labelled, mixed

from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, DatasetError
from robofeed.pipeline import Feed, MixedFeed


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_stitched(tmp_path_factory.mktemp("data"), fakes.episodes(cameras=0))


def drawn(data, column):
    values = data.table[column].tolist()
    return Counter(values[e] for e, _ in anchors(everything(data.train_dataloader())))


def test_a_mixture_has_one_table_and_its_filter_adds_to_each_datasets(root):
    data = mixed(root, where="operator = 0 OR id = 'y/11'", val_where="dataset = 'y' AND job = 'r'")
    assert data.episodes == data.table.id.tolist() == ["x/0", "x/2", "y/0", "y/1", "y/11"]
    assert data.table.split.tolist() == ["train"] * 4 + ["val"]
    assert data.table.kind.isna().tolist() == [False, False, True, True, True]
    assert data.episode("y/11")[ACTION][0].tolist() == [-11, 0.5]
    with pytest.raises(DatasetError, match="val_where: expected an episode that meets"):
        mixed(root, val_where="job = 'z'").setup("fit")
    with pytest.raises(DatasetError, match="`val_where` or `val_fraction`"):
        mixed(root, val_where="job = 'r'", val_fraction=0.1)
    data = mixed(root, val_where="operator = 0", train_only=["x"])
    assert data.val_episodes == ["y/0", "y/1"]


def test_labels_of_a_mixture_name_their_dataset(root):
    feeds, labels = {"x": Feed(root=root)}, write_labels("a.csv", ["x/0", "1"], keep=[1, 1])
    with pytest.raises(DatasetError, match="unknown ones: '1'"):
        _ = MixedFeed(feeds, labels=labels).table


@pytest.mark.parametrize("seed", range(6))
def test_a_mixture_keeps_a_group_on_one_side_in_all_datasets(root, seed):
    table = mixed(root, group_by="operator", val_fraction=0.3, split_seed=seed).table
    assert set(table.groupby("operator").split.nunique()) == {1}
    assert set(table.split) == {"train", "val"}


def test_a_mixture_balances_and_weights_over_all_datasets(root):
    options = {"val_fraction": 0}
    assert drawn(mixed(root, balance_by="job", **options), "job") == pytest.approx(
        dict.fromkeys("pqr", 49), abs=1
    )
    assert drawn(mixed(root, balance_by="dataset", **options), "dataset") == pytest.approx(
        {"x": 73.5, "y": 73.5}, abs=0.5
    )
    expected = {"x": 147 * 69 / 225, "y": 147 * 156 / 225}
    assert drawn(mixed(root, weight_by="weight", **options), "dataset") == pytest.approx(
        expected, abs=1
    )
    fixed = mixed(root, balance_by="job", weights={"x": 4, "y": 3}, **options)
    assert drawn(fixed, "job") == {"p": 105, "q": 21, "r": 21}


def test_a_datasets_own_balance_holds_in_a_mixture(root):
    data = MixtureDataModule({"x": labelled(root, balance_by="kind")}, val_fraction=0, batch_size=1)
    assert drawn(data, "kind") == {"a": 39, "b": 39}


def test_a_value_is_one_whether_a_dataset_has_it_as_a_number_or_as_text(root):
    def beside_text(**options):
        numbers = write_labels("x.csv", IDS, operator=[0, 1, 2] * 4)
        texts = write_labels("y.csv", IDS, operator=[2, 1, 0, "guest"] * 3)
        files = {"x": numbers, "y": texts}
        datasets = {n: create("stitched", root=root, labels=own) for n, own in files.items()}
        return MixtureDataModule(datasets, normalize={}, batch_size=1, **options)

    for seed in range(4):
        table = beside_text(group_by="operator", val_fraction=0.25, split_seed=seed).table
        assert set(table.groupby("operator").split.nunique()) == {1}
    counts = drawn(beside_text(balance_by="operator", val_fraction=0), "operator")
    assert len(counts) == 4
    assert max(counts.values()) - min(counts.values()) <= 2


def test_a_datasets_own_column_called_dataset_stays_in_a_mixture(root):
    table = MixtureDataModule({"x": labelled(root, {"dataset": list("ab") * 6})}).table
    assert (list(table.dataset), list(table.stored_dataset)) == (["x"] * 12, list("ab") * 6)
