"""The episode table, and conditions over it."""

import json
import logging
import socket
from pathlib import Path

import fakes
import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import python, write_labels

from robofeed.cli import main
from robofeed.datamodules import create
from robofeed.demo.rlds_writer import write_shards
from robofeed.episodes import DatasetError
from robofeed.pipeline import Feed

LENGTHS = [4, 2, 5]


def rows(table, *names):
    return table[list(names)].astype(object).where(table.notna(), None).values.tolist()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aloha")
    attributes = [
        {"success": np.True_, "operator": b"=left", "length": 9, "pose": [1, 2]},
        {"success": "False", "operator": "right", "xml": "x" * 5000, "take": np.array([2])},
        {"Operator": "right", "speed": 0.5},
    ]
    for number, episode in enumerate(fakes.episodes(LENGTHS)):
        path = folder / f"{number}.hdf5"
        fakes.write_aloha_file(path, episode, attrs=attributes[number], meta__seed=10 + number)
    return folder


def test_hdf5_attributes_and_scalars_are_columns(root):
    table = create("aloha", root=root).table
    assert rows(
        table, "id", "length", "success", "operator", "stored_length", "take", "meta/seed"
    ) == [
        ["0.hdf5", 4, True, "=left", 9, None, 10],
        ["1.hdf5", 2, False, "right", None, 2, 11],
        ["2.hdf5", 5, None, "right", None, None, 12],
    ]
    assert not {"pose", "xml", "task", "seconds", "return"} & set(table)
    assert table.dtypes[["length", "success", "take", "speed"]].tolist() == [
        "int64",
        "boolean",
        "Int64",
        "float64",
    ]


def test_robomimic_gives_attributes_returns_and_seconds(tmp_path):
    attrs = {"env_args": {"env_kwargs": {"control_freq": 20}}}
    root = fakes.write_robomimic(tmp_path, fakes.episodes(LENGTHS), attrs=attrs)
    with h5py.File(root / "demos.hdf5", "a") as file:
        for number in (0, 2):
            file[f"data/demo_{number}/rewards"] = np.arange(LENGTHS[number])
            file[f"data/demo_{number}"].attrs["success"] = number // 2
    data = create("robomimic", root=root, shift={"action": 1})
    assert rows(data.table, "length", "seconds", "success", "return") == [
        [3, 0.15, False, 6],
        [1, 0.05, None, None],
        [4, 0.2, True, 10],
    ]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_gives_episode_columns_tasks_and_outcomes(tmp_path, version):
    root = fakes.write_lerobot(tmp_path, fakes.episodes(LENGTHS), version)
    own = {"scene": ["a", "b", None], "tasks": [["task 0"], ["task 0", "task 1"], ["task 0"]]}
    if version == "v3.0":
        fakes.edit_table(root / "meta/episodes/chunk-000/file-000.parquet", **own)
    else:
        lines = map(json.loads, (path := root / "meta/episodes.jsonl").read_text().splitlines())
        edited = [row | {k: v[e] for k, v in own.items()} for e, row in enumerate(lines)]
        path.write_text("\n".join(map(json.dumps, edited)))
    for path in root.glob("data/*/*"):
        index = pd.read_parquet(path)["index"].to_numpy()
        fakes.edit_table(path, **{"next.reward": index.astype("f4"), "next.success": index == 5})
    table = create("lerobot", root=root).table
    assert table.columns.tolist() == [
        "id",
        "length",
        "split",
        "task",
        "seconds",
        "success",
        "return",
        "scene",
    ]
    assert rows(table, "task", "success", "return", "scene") == [
        ["task 0", False, 6, "a"],
        ["task 1", True, 9, "b"],
        ["task 0", False, 40, None],
    ]
    assert create("lerobot", root=root, exclude=1).table["return"].tolist() == [6, 40]


def test_zarr_gives_its_meta_arrays_and_stitched_its_returns(tmp_path):
    extra = {"meta/success": np.array([1, 0, 1]), "meta/other": np.zeros(7)}
    root = fakes.write_zarr(tmp_path / "a.zarr", fakes.episodes(LENGTHS), extra=extra)
    table = create("zarr", root=root, where="success").table
    assert (table.id.tolist(), "other" in table) == (["0", "2"], False)
    root = fakes.write_stitched(tmp_path / "b", fakes.episodes(LENGTHS), rewards=np.arange(11.0))
    assert create("stitched", root=root).table["return"].tolist() == [6, 9, 40]


def test_rlds_gives_tasks_and_the_stored_split(tmp_path):
    steps = [
        fakes.rlds_steps(e) | {"language_instruction": [f"do {len(e)}"] * len(e)}
        for e in fakes.episodes(LENGTHS)
    ]
    write_shards(tmp_path, {"train": steps[:2], "val": steps[2:]})
    table = create("rlds", root=tmp_path, val_fraction=0).table
    assert rows(table, "task", "split", "stored_split")[1:] == [
        ["do 2", "train", "train"],
        ["do 5", "train", "val"],
    ]


def test_the_real_samples(reference):
    bridge = create("rlds", root=reference / "samples/rlds-bridge-octo").table
    assert bridge.file_path.str.endswith(".npy").all()
    assert bridge.has_language.tolist() == bridge.task.notna().tolist()
    gr00t = create("lerobot", root=reference / "samples/lerobot-v20-gr00t-picknplace")
    assert gr00t.table.task.tolist() == [gr00t.episode(i)["task"][0] for i in gr00t.episodes]


def test_a_reward_that_cannot_be_read_is_an_error_or_a_gap_that_is_not_cached(tmp_path, caplog):
    root = fakes.write_lerobot(tmp_path, fakes.episodes(LENGTHS), "v2.1")
    for number in (0, 2):
        path = root / f"data/chunk-000/episode_{number:06d}.parquet"
        fakes.edit_table(path, **{"next.reward": np.ones(LENGTHS[number])})
    assert rows(create("lerobot", root=root, skip_broken=True).table, "return") == [
        [4],
        [None],
        [5],
    ]
    assert "The table has 1 gaps" in caplog.text
    with pytest.raises(DatasetError, match="episode_000001.parquet: 'next.reward'"):
        _ = create("lerobot", root=root).table


def test_labels_replace_stored_values_but_not_our_own(root):
    ids = ["0.hdf5", "1.hdf5", "2.hdf5"]
    columns = {"Success": [0, None, 1], "length": LENGTHS, "split": ["val"] * 3}
    data = create("aloha", root=root, labels=write_labels("labels.csv", ids, **columns))
    assert rows(data.table, "success", "label_split") == [
        [False, "val"],
        [False, "val"],
        [True, "val"],
    ]
    assert "label_length" not in data.table
    table = data.table
    table["success"] = True
    assert data.table.success.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("NOT Success", [1]),
        ("success IS NOT FALSE", [0, 2]),
        ("operator LIKE 'r%' -- a comment", [1, 2]),
        ('"meta/seed" % 2', [1]),
        ("length >= (SELECT median(length) FROM episodes)", [0, 2]),
        ("row_number() OVER (PARTITION BY operator ORDER BY length DESC) = 1", [0, 2]),
        (lambda table: table.success, [0]),
        (lambda table: table.sort_values("length").length < 3, [1]),
        (lambda table: table.nlargest(2, "length"), [0, 2]),
        (lambda table: [False, True, True], [1, 2]),
    ],
)
def test_conditions(root, where, kept):
    assert Feed(root=root, where=where).episodes == [f"{number}.hdf5" for number in kept]


def test_episodes_that_a_missing_value_leaves_out_are_named(root, caplog):
    with caplog.at_level(logging.INFO):
        assert Feed(root=root, where="success").episodes == ["0.hdf5"]
    assert "1 episodes that lack a value: '2.hdf5'" in caplog.text
    assert "keeps 1 of 3" in caplog.text


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("sucess", "the columns 'id', 'length', 'success', .*'operator'.*sucess"),
        ("split = 'train'", "the columns 'id', 'length', 'success'"),
        ('operator = "right"', "single quotes"),
        ("length > 3 success", "one SQL condition"),
        ("true) OR (true", "one SQL condition"),
        ("true; DROP VIEW episodes", "one SQL condition"),
        ("operator > 3", "one SQL condition"),
        ("length", "true or false for each of 3 episodes, found 3 values, such as 4, 2, 5"),
        ("count(*) > 0", "one SQL condition"),
        ("unnest([true, true])", "true or false for each"),
        ("length > 99", "an episode that meets 'length > 99', found none of 3"),
        ("__import__('os').mkdir('made')", "one SQL condition"),
        (lambda table: table.sucess, "the columns 'id', 'length'"),
        ("[1, 2]", "true or false for each"),
        (lambda table: table.length > 1 and table.length < 5, "a function of .*ambiguous"),
        (lambda table: True, "true or false for each"),
        (lambda table: table.length[table.length > 2] > 0, "found 2 values"),
    ],
)
def test_a_wrong_condition_says_why(root, where, message):
    with pytest.raises(DatasetError, match=f"where: expected .*{message}"):
        Feed(root=root, where=where).check()


def test_a_condition_reaches_no_file_host_or_variable(root):
    Path("secret.csv").write_text("a\n1\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.csv"
        for source in ["'secret.csv'", "read_text('secret.csv')", "glob('*')", f"'{url}'", "frame"]:
            with pytest.raises(DatasetError, match="one SQL condition"):
                Feed(root=root, where=f"EXISTS (SELECT * FROM {source})").check()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_random_condition_is_the_same_in_every_run(tmp_path):
    root = fakes.write_stitched(tmp_path, fakes.episodes([2] * 40, cameras=0))
    first, second = (Feed(root=root, where="random() < 0.5").episodes for _ in range(2))
    assert first == second
    assert 5 < len(first) < 35


def test_without_these_options_no_table_is_made_and_no_library_imported(root):
    program = f"""
import sys
from robofeed.pipeline import Feed
feed = Feed(root={str(root)!r}, split_method="hash", fold=(0, 2))
list(feed.predict_dataloader()), feed.state_dict()
print("table" in vars(feed._opened), "pandas" in sys.modules, "duckdb" in sys.modules)
"""
    assert python("-c", program).stdout == "False False False\n"


def test_inspect_prints_and_saves_the_table(root, capsys):
    assert main(["inspect", str(root), "--episodes", "--data.where", "length > 2"]) == 0
    header, *lines = map(str.split, capsys.readouterr().out.splitlines())
    assert header[:4] == ["id", "length", "split", "success"]
    assert [line[:2] + line[3:4] for line in lines] == [
        ["0.hdf5", "4", "True"],
        ["2.hdf5", "5", "-"],
    ]
    table = create("aloha", root=root).table
    for name in ("table.csv", "table.parquet"):
        assert main(["inspect", str(root), "--episodes", "--out", name]) == 0
        again = create("aloha", root=root, labels=name).table
        pd.testing.assert_frame_equal(again.drop(columns="label_split"), table)
    assert ",'=left," in Path("table.csv").read_text()
    assert pd.read_parquet("table.parquet").operator.tolist() == ["=left", "right", "right"]


def test_inspect_writes_neither_into_the_dataset_nor_over_the_labels(root, capsys):
    labels = write_labels("labels.csv", ["0.hdf5"], keep=[1])
    for out, message in [
        (root / "a.csv", "outside"),
        (labels, "would lose"),
        ("a.xlsx", ".csv or"),
    ]:
        assert main(["inspect", str(root), "--out", str(out), "--data.labels", labels]) == 2
        assert message in capsys.readouterr().err
    assert main(["inspect", str(root), "--out", labels]) == 2
    assert "would lose 'keep'" in capsys.readouterr().err
    judged = write_labels("judged.csv", ["0.hdf5"], success=[False])
    assert main(["inspect", str(root), "--out", judged]) == 2
    assert Path(labels).read_text() == "id,keep\n0.hdf5,1\n"


def test_check_names_failed_episodes(root, capsys):
    assert main(["check", str(root), "--json"]) == 0
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert [f["episode"] for f in findings if f["kind"] == "failed episode"] == ["1.hdf5"]


def test_a_narrow_float_meets_its_own_threshold(tmp_path):
    scores, data = np.float32([0.7, 0.6, 2**30]), fakes.episodes(LENGTHS)
    for number, episode in enumerate(data):
        path = tmp_path / "aloha" / f"{number}.hdf5"
        fakes.write_aloha_file(path, episode, attrs={"score": scores[number]})
    zarr = fakes.write_zarr(tmp_path / "a.zarr", data, extra={"meta/score": scores})
    pd.DataFrame({"id": range(3), "score": scores}).to_parquet("labels.parquet")
    labelled = Feed(root=fakes.write_stitched(tmp_path / "b", data), labels="labels.parquet")
    for feed in (Feed(root=tmp_path / "aloha"), Feed(root=zarr), labelled):
        assert feed.with_options(where="score >= 0.7").table.score.tolist() == [0.7, 2**30]
    rewards = np.float32([0, 0, 0, 0.7, 0, 0.6, 0, 0, 0, 0.2, 0.2])
    paid = fakes.write_stitched(tmp_path / "c", data, rewards=rewards)
    assert Feed(root=paid, where='"return" >= 0.7').episodes == ["0"]


def test_the_saved_table_as_labels_changes_nothing(tmp_path):
    for number, episode in enumerate(fakes.episodes(LENGTHS)):
        attributes = {"began": 17 * 10**17 + number, "version": ["1.1", "1.10", "2"][number]}
        fakes.write_aloha_file(tmp_path / "data" / f"{number}.hdf5", episode, attrs=attributes)
    main(["inspect", str(tmp_path / "data"), "--episodes", "--out", "saved.csv"])
    table = Feed(root=tmp_path / "data", labels="saved.csv").table
    assert table.began.tolist() == [17 * 10**17 + number for number in range(3)]
    assert table.version.tolist() == ["1.1", "1.10", "2"]
