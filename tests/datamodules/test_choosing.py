"""Splits and draws by the table, and what a checkpoint keeps of them."""

from pathlib import Path

import fakes
import pytest
import torch
import yaml
from helpers import assert_same
from labelled_data import COLUMNS, labelled, mixed
from runs import SaveEverywhere, fit

from robofeed.cli import main
from robofeed.collate import ActCollator
from robofeed.datamodules import AlohaDataModule, create
from robofeed.episodes import ACTION, DatasetError


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_stitched(tmp_path_factory.mktemp("data"), fakes.episodes(cameras=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_where": "kind = 'a'", "val_fraction": 0.1}, "`val_where` or `val_fraction`"),
        ({"test_where": "kind = 'a'", "test_fraction": 0}, "`test_where` or `test_fraction`"),
        ({"fold": (0, 2), "val_fraction": 0.1}, "`fold` or `val_fraction`"),
        ({"fold": (0, 2), "val_where": "true"}, "`fold` or `val_where`"),
        ({"stratify_by": "kind", "split_method": "hash"}, "`stratify_by` or split_method"),
        ({"stratify_by": "kind", "group_by": "Kind"}, "`group_by` or `stratify_by`"),
        ({"fold": (2, 2)}, "k from 0 to n - 1"),
        ({"fold": (0, 1)}, "n from 2"),
        ({"fold": 3}, "expected .k, n."),
        ({"split_method": "hashed"}, "Did you mean 'hash'"),
        ({"where": " "}, "a condition in SQL"),
        ({"group_by": ["kind"]}, "a column's name"),
        ({"shift": {"action": 0.5}}, "whole numbers"),
    ],
)
def test_options_that_contradict_each_other_raise_at_once(options, message):
    with pytest.raises(DatasetError, match=message):
        create("stitched", root="absent", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_where": "operator < 2", "test_where": "operator = 1"}, "both for '3', '4', '5'"),
        ({"val_where": "operator = 9"}, "val_where: expected an episode that meets"),
        ({"val_where": "true"}, "a training episode, found none"),
        ({"val_where": "weight = 0", "group_by": "operator"}, "0 only partly held out"),
        ({"val_where": "weight = 0", "stratify_by": "kind"}, "a share to draw"),
        ({"group_by": "operater"}, "one of the columns 'id', .*Did you mean 'operator'"),
        ({"group_by": "note"}, "a value, found none for '0', '1'"),
        ({"group_by": "kind", "where": "kind = 'a'"}, "two groups"),
        ({"group_by": "operator", "stratify_by": "weight"}, "one value in each group"),
        ({"group_by": "kind", "fold": (0, 3)}, "3 episodes or groups, found 2"),
        ({"group_by": "operator", "fold": (3, 4), "test_fraction": 0.1}, "3 beside the test set"),
        ({"fold": (0, 12), "test_fraction": 0.25}, "found 9 beside the test set"),
        ({"balance_by": "note"}, "a value of 'note', found none for '0'"),
        ({"weight_by": "kind"}, "numbers from 0 in 'kind', found '0: b'"),
        ({"weight_by": "weight", "where": "weight = 0"}, "only zeros"),
        ({"weight_by": "weight", "changes": {"weight": [-1] * 12}}, "found '0: -1'"),
        ({"shift": {"actoin": 1}}, "Did you mean 'action'"),
        ({"shift": {"action": 12}}, "steps after `shift`, found none"),
    ],
)
def test_options_that_do_not_fit_the_table_raise_at_set_up(root, options, message):
    with pytest.raises(DatasetError, match=message):
        labelled(root, **options).setup("fit")


def test_groups_within_strata(root):
    kinds = {"kind": ["ab"[e < 6] for e in range(12)]}
    table = labelled(root, kinds, group_by="operator", stratify_by="kind", val_fraction=0.5).table
    assert table[table.split == "val"].groupby("kind").operator.nunique().tolist() == [1, 1]


def test_a_mirrored_copy_follows_its_source(tmp_path):
    root = fakes.write_aloha(tmp_path, fakes.episodes([2] * 6, cameras=0))
    for number, episode in enumerate(fakes.episodes([2] * 6, cameras=0)):
        fakes.write_aloha_file(root / f"mirror_episode_{number}.hdf5", episode)
    for options in [
        {"val_where": "id = 'episode_2.hdf5'"},
        {"fold": (1, 3)},
        {"fold": (1, 2), "split_method": "hash"},
    ]:
        split = create("aloha", root=root, **options).table.split.tolist()
        assert split[:6] == split[6:]
        assert "val" in split


def test_an_option_that_is_set_later_takes_effect(root):
    data = labelled(root)
    data.setup("fit")
    data.where, data.val_where = "operator > 1", "weight = 2"
    assert (data.train_episodes, data.val_episodes) == (["6", "7", "9", "10"], ["8", "11"])


CHOICES = {"where": "operator < 3", "balance_by": "kind", "weight_by": "weight", "fold": (0, 4)}


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_weighted_run_resumes_exactly(root, is_mixed):
    def data():
        if is_mixed:
            return mixed(root, balance_by="job", batches_per_epoch=3)
        return labelled(root, batch_size=16, **CHOICES)

    unbroken = fit(data(), callbacks=[saver := SaveEverywhere("saved")], max_epochs=3)["train"]
    for path, done in list(saver.saved.items())[::2]:
        assert_same(fit(data(), ckpt_path=path, max_epochs=3)["train"], unbroken[done:])


@pytest.fixture
def checkpoint(root):
    data = labelled(root, batch_size=8, **CHOICES)
    fit(data, callbacks=[SaveEverywhere("saved")], max_steps=1)
    return "saved/0.ckpt"


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {"note": ["odd"] + [None] * 11},
            {},
            "'note' of '11' was 'late' and is None, 'note' of '0' was None and is 'odd'",
        ),
        (
            {"operator": [3, *COLUMNS["operator"][1:]]},
            {},
            "'operator' of '0' was 0 and is 3.*episodes removed: '0'",
        ),
        ({"keep": [1] * 12}, {}, "labels changed: added 'keep'"),
        ({}, {"balance_by": None}, "balance_by was 'kind' and is None"),
        ({}, {"where": "operator < 2"}, "where was 'operator < 3' and is 'operator < 2'"),
        ({}, {"fold": (1, 4)}, r"fold was \[0, 4\] and is \[1, 4\]"),
    ],
)
def test_resuming_with_other_choices_says_what_changed(root, checkpoint, changes, options, message):
    options = CHOICES | options | {"batch_size": 8}
    with pytest.raises(DatasetError, match=message):
        fit(labelled(root, changes, **options), ckpt_path=checkpoint, max_steps=2)
    data = labelled(root, changes, allow_data_change=True, **options)
    assert len(fit(data, ckpt_path=checkpoint, max_steps=2)["train"]) == 1


def test_the_same_choices_in_other_words_resume_and_the_checkpoint_is_plain(root, checkpoint):
    stored = torch.load(checkpoint, weights_only=True)["StitchedDataModule"]["data"]["choices"]
    assert (stored["options"]["where"], stored["labels"]["note"]) == (
        "operator < 3",
        {"11": "late"},
    )
    data = labelled(root, batch_size=8, **CHOICES | {"where": lambda table: table.operator <= 2})
    assert type(data).load_from_checkpoint(checkpoint).train_episodes == data.train_episodes
    Path("other.csv").write_text("Title\n" + Path("labels.csv").read_text().replace(",", ";"))
    data.labels = "other.csv"
    assert len(fit(data, ckpt_path=checkpoint, max_steps=2)["train"]) == 1


@pytest.mark.parametrize("in_yaml", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {
            "where": "kind = 'a' AND note IS DISTINCT FROM 'x: y'",
            "fold": [1, 3],
            "stratify_by": "weight",
        },
        {"val_where": "operator = 1", "test_where": "operator = 2", "balance_by": "kind"},
        {
            "split_method": "hash",
            "group_by": "operator",
            "weight_by": "weight",
            "val_fraction": 0.3,
        },
        {"keys": {"action": ["states[2]", "states[0:1]"]}, "shift": {"action": 1}},
    ],
)
def test_every_option_works_from_yaml_and_the_command_line(root, options, in_yaml):
    expected = labelled(root, **options).state_dict()
    options = {"root": str(root), "labels": "labels.csv"} | options
    Path("a.yaml").write_text(
        yaml.safe_dump({"data": {"class_path": "stitched", "init_args": options}})
    )
    flags = [f"--data.{name}={value}" for name, value in options.items()]
    given = ["--config", "a.yaml"] if in_yaml else flags
    assert main(["fit", "--data", "stitched", *given, "--trainer.max_steps=1"]) == 0
    (path,) = Path().rglob("*.ckpt")
    assert torch.load(path, weights_only=True)["StitchedDataModule"]["data"] == expected["data"]


def test_drop_idle_works_from_yaml(root, caplog):
    step = "{class_path: DropIdle, init_args: {drop_last: 1}}"
    assert (
        main(["fit", f"--data.root={root}", f"--data.transforms+={step}", "--trainer.max_steps=1"])
        == 0
    )
    assert "keeps 66 of 78 samples" in caplog.text


def test_a_subclass_may_use_the_newer_names_for_its_own_ends(tmp_path):
    class Own(AlohaDataModule):
        where = "the lab"

        def __init__(self, root, fold, **options):
            self.fold = fold
            super().__init__(root, **options)
            self.labels, self.table = {"a": 1}, "oak"

    root = fakes.write_aloha(tmp_path)
    with pytest.warns(UserWarning, match="Own has an attribute 'labels' of its own"):
        data = Own(root, 3)
    assert (data.fold, data.labels, data.where, data.table) == (3, {"a": 1}, "the lab", "oak")
    assert data.val_episodes == create("aloha", root=root).val_episodes
    assert len(Own(root, 3, where="length > 9").episodes) == 3


def test_a_hash_tells_the_roots_of_equal_file_names_apart(tmp_path):
    roots = [fakes.write_stitched(tmp_path / str(n), fakes.episodes([2] * 2, 0)) for n in range(30)]
    held = create("stitched", root=roots, split_method="hash", val_fraction=0.3).val_episodes
    assert all(3 < sum(name.endswith(end) for name in held) < 16 for end in ("/0", "/1"))


def test_statistics_of_other_columns_are_refused(root):
    create("stitched", root=root, keys={ACTION: "states[0:2]"}).save_stats("stats.json")
    with pytest.raises(DatasetError, match=r"those of \['states\[1, 0\]'\], found those of"):
        create(
            "stitched", root=root, keys={ACTION: "states[1, 0]"}, stats_file="stats.json"
        ).setup()


def test_acts_own_shift_on_top_of_the_option_is_pointed_out(tmp_path):
    root = fakes.write_aloha(tmp_path, attrs={"sim": False})
    with pytest.warns(UserWarning, match="on top of `shift`"):
        create("aloha", root=root, collate=ActCollator(2), shift={ACTION: 1}).setup()


def test_check_names_options_that_would_stop_a_run(root, capsys):
    assert main(["check", str(root), "--data.weight_by", "nope"]) == 1
    assert "weight_by: expected one of the columns" in capsys.readouterr().out


def test_a_condition_that_a_kept_split_overrules_is_pointed_out(root):
    before = labelled(root)
    data = labelled(root, val_where="operator = 1", allow_data_change=True)
    data.load_state_dict(before.state_dict())
    with pytest.warns(UserWarning, match=r"keep their split, although \['val_where'\]"):
        assert data.val_episodes == before.val_episodes
