"""What an export writes. benchmarks/lerobot_readers.py compares it with LeRobot's own readers."""

import json
from pathlib import Path

import av
import fakes
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from helpers import CAMERA, all_samples, assert_same, write_labels

from robofeed.collate import OpenPiCollator, WindowCollator
from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, STATE, TASK, DatasetError, TrajectoryDataset
from robofeed.formats.lerobot import writer
from robofeed.pipeline import Feed
from robofeed.storage import parts
from robofeed.transforms import DropIdle, RelativeActions, Reorient, TrimIdle

LENGTHS = [5, 9, 1, 7, 12]
VERSIONS = pytest.mark.parametrize("version", ["v3.0", "v2.1"])


@pytest.fixture(autouse=True)
def episodes_share_files(monkeypatch):
    monkeypatch.setattr(parts, "_USUAL_COUNT", 3)


def aloha(lengths=(4, 4), name="aloha", cameras=1, size=fakes.SIZE, **extra):
    return fakes.write_aloha(Path(name), fakes.episodes(lengths, cameras, size), **extra)


def meta(out, name="info"):
    return json.loads((out / f"meta/{name}.json").read_text())


def joined(feed, name):
    return np.concatenate([feed.episode(episode)[name] for episode in feed.episodes])


def rows(out):
    return pq.read_table(sorted(out.glob("data/*/*.parquet")))


def episode_stats(out):
    if (path := out / "meta/episodes_stats.jsonl").exists():
        return [json.loads(line)["stats"] for line in path.read_text().splitlines()]
    table = pq.read_table(out / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
    stats = meta(out, "stats")
    return [{n: {k: row[f"stats/{n}/{k}"] for k in stats[n]} for n in stats} for row in table]


@VERSIONS
@pytest.mark.parametrize(("codec", "fps"), [("h264", 29.97), ("av1", None)])
def test_each_row_keeps_its_frame_its_numbers_and_its_task(version, codec, fps, monkeypatch):
    monkeypatch.setattr(writer, "BLOCK_BYTES", 300)
    monkeypatch.setattr(writer, "FILES_IN_A_CHUNK", 2)
    monkeypatch.setattr("robofeed.formats.lerobot.meta_writer.FILES_IN_A_CHUNK", 2)
    root = fakes.write_lerobot(Path("source"), fakes.numbered(LENGTHS), video={})
    source = create("lerobot", root=root, exclude=["0"])
    copy = Feed(root=(out := source.export("out", version, fps, codec=codec)))
    assert fakes.frame_numbers(joined(copy, CAMERA)).tolist() == list(range(5, 34))
    for name in (STATE, ACTION, TASK):
        np.testing.assert_array_equal(joined(copy, name), joined(source.feed, name), strict=True)
    table, steps = rows(out).to_pydict(), [t for n in LENGTHS[1:] for t in range(n)]
    assert (table["index"], table["frame_index"]) == (list(range(29)), steps)
    assert table["episode_index"] == np.repeat(range(4), LENGTHS[1:]).tolist()
    assert table["timestamp"] == (np.array(steps) / (fps or 30)).astype("f4").tolist()
    info = meta(out)
    assert [info[f"total_{kind}"] for kind in ("episodes", "frames", "tasks")] == [4, 29, 2]
    assert (info["codebase_version"], info["fps"]) == (version, fps or 30)
    assert list(info["features"]) == [STATE, ACTION, CAMERA, *writer.COUNTERS]
    assert sorted(path.name for path in out.iterdir()) == ["data", "meta", "videos"]
    for path in out.rglob("*.mp4"):
        with av.open(str(path)) as video:
            times = np.array([frame.time for frame in video.decode(video=0)])
        np.testing.assert_allclose(times, np.arange(len(times)) / (fps or 30), atol=1e-9)


def test_the_tables_are_those_that_lerobot_looks_things_up_in():
    out = Feed(root=fakes.write_lerobot(Path("source"), fakes.numbered(LENGTHS))).export("out")
    tasks = pd.read_parquet(out / "meta/tasks.parquet")
    assert tasks["task_index"].to_dict() == {"task 0": 0, "task 1": 1}
    table = pd.read_parquet(out / "meta/episodes/chunk-000/file-000.parquet")
    assert ["".join(t[-1] for t in own) for own in table["tasks"]] == ["01", "10", "0", "10", "01"]
    assert table["dataset_from_index"].tolist() == [0, 5, 14, 15, 22]
    assert table["dataset_to_index"].tolist() == [5, 14, 15, 22, 34]
    assert table["data/file_index"].tolist() == [0, 0, 1, 1, 2]
    assert (table[f"videos/{CAMERA}/from_timestamp"] * 30).round().tolist() == [0, 5, 0, 1, 0]
    assert (table[f"videos/{CAMERA}/to_timestamp"] * 30).round().tolist() == [5, 14, 1, 8, 12]


@VERSIONS
def test_numbers_keep_their_dtype_shape_and_every_bit(version):
    random = np.random.default_rng(0)
    extra = {
        "double": random.normal(size=(4, 2)),
        "half": random.normal(size=4).astype("f2"),
        "large": 2**62 + np.arange(4),
        "flag": np.arange(4) == 3,
        "pose": random.normal(size=(4, 2, 3)).astype("f4"),
        "wrist_depth": random.integers(0, 2**16, (4, 60, 80), "u2"),
        "image_age": np.arange(4, dtype="u1"),
    }
    out = Feed(root=aloha(**extra)).export("out", version, 50)
    episode, declared = Feed(root=out).episode(1), meta(out)["features"]
    for name, values in extra.items():
        np.testing.assert_array_equal(episode[name], values, strict=True)
        assert declared[name]["dtype"] == values.dtype.name
        assert declared[name]["shape"] == (list(values.shape[1:]) or [1])
    assert extra.keys() - meta(out, "stats").keys() == {"wrist_depth", "image_age"}
    assert meta(out, "stats")["flag"]["mean"] == [0.25]


@VERSIONS
def test_statistics_describe_all_written_steps_and_each_episode(version):
    data = fakes.episodes(LENGTHS, 1)
    out = Feed(root=aloha(LENGTHS), val_fraction=0.5).export("out", version, 50)
    for stats, own in zip(
        [meta(out, "stats"), *episode_stats(out)], [data, *([e] for e in data)], strict=True
    ):
        actions = np.concatenate([episode.actions for episode in own]).astype(float)
        colours = np.concatenate([e.frames[0] for e in own]).reshape(-1, 3, 1, 1) / 255
        for name, values in ((ACTION, actions), (CAMERA, colours)):
            expected = {k: getattr(values, k)(axis=0) for k in ("mean", "std", "min", "max")}
            method = "linear" if name == ACTION else "lower"
            expected |= {
                f"q{q:02}": np.quantile(values, q / 100, 0, method=method) for q in (1, 99)
            }
            assert stats[name].keys() == {"count", *expected}
            assert stats[name]["count"] == [len(actions)]
            for kind, numbers in expected.items():
                assert np.shape(stats[name][kind]) == numbers.shape
                np.testing.assert_allclose(stats[name][kind], numbers, atol=1e-9)
    assert meta(out, "stats")["index"]["max"] == [33]


def test_chosen_columns_keep_their_names_and_groups_and_the_others_stay_behind():
    info = {"features": {STATE: {"dtype": "float32", "names": ["x", "y", "grip"]}}}
    info["features"] |= {f"observation.images.{n}": {"dtype": "image"} for n in (0, 1)}
    root = fakes.write_lerobot(Path("source"), fakes.episodes([4, 4]), info=info)
    groups = {"arm": {"start": 0, "end": 2}, "hand": {"start": 2, "end": 3}}
    (root / "meta/modality.json").write_text(json.dumps({"state": groups}))
    keys = {STATE: "observation.state[hand,arm]", "my/step": "action[1]"}
    out = Feed(root=root, keys=keys, cameras=[1]).export("out", "v2.1")
    declared, modality = meta(out)["features"], meta(out, "modality")
    assert declared.keys() - writer.COUNTERS == {STATE, ACTION, "my.step", "observation.images.1"}
    assert declared[STATE]["names"] == ["grip", "x", "y"]
    assert rows(out)[STATE][5].as_py() == [101, 1, 1]
    assert rows(out)["my.step"].to_pylist() == [0.5, 1.5, 2.5, 3.5] * 2
    assert modality["state"] == {"hand": {"start": 0, "end": 1}, "arm": {"start": 1, "end": 3}}
    assert modality["video"] == {"1": {"original_key": "observation.images.1"}}
    part = Feed(root=aloha(force=np.ones((4, 6))), keys={"push": "force[0:3]"}).export(
        "part", fps=5
    )
    assert meta(part)["features"].keys() - writer.COUNTERS == {STATE, ACTION, CAMERA, "push"}
    assert not (part / "meta/modality.json").exists()


def test_what_does_not_fit_is_left_out_with_a_word_unless_it_is_asked_for(caplog):
    extra = {"timestamp": np.arange(4.0), "annotation.goal": np.arange(4), "force": np.ones(4)}
    fakes.write_aloha_file(
        aloha(**extra) / "episode_2.hdf5", fakes.episodes([4], 1)[0], **extra, rare=np.ones(4)
    )
    feed = Feed(root="aloha")
    written = meta(feed.export("all", fps=5))["features"].keys() - writer.COUNTERS
    assert written == {STATE, ACTION, CAMERA, "force"}
    assert "leaves out 3 features" in caplog.text
    few = meta(feed.export("few", fps=5, features=[ACTION]))["features"]
    assert few.keys() - writer.COUNTERS == {ACTION, CAMERA}
    for name, message in [
        ("rare", "as in other"),
        ("timestamp", "free name"),
        ("forse", "'force'"),
    ]:
        with pytest.raises(DatasetError, match=message):
            feed.export("asked", fps=5, features=[name])
    with pytest.raises(DatasetError, match="names that differ in more than /"):
        Feed(root="aloha", keys={"a/b": "force", "a.b": "force"}).export("asked", fps=5)
    assert not Path("asked").exists()


def test_it_is_cut_sized_and_turned_as_in_training_and_nothing_else_of_a_config_applies(caplog):
    data = fakes.episodes([8, 8], 1)
    data[1].states[:3] = data[1].states[3]
    depth = np.arange(8 * 12 * 16, dtype="f4").reshape(8, 12, 16)
    root = fakes.write_aloha(Path("aloha"), data, observations__depth__0=depth)
    shaping = {"shift": {ACTION: 1}, "image_size": (9, 10), "resize": "pad"}
    kept = [TrimIdle(), Reorient("rotate_90")]
    transforms = [*kept, RelativeActions(), DropIdle()]
    source = Feed(root=root, **shaping, transforms=transforms, collate=OpenPiCollator())
    copy = Feed(root=source.export("out", fps=5, codec="png"))
    assert "does not apply 'RelativeActions', 'DropIdle'" in caplog.text
    assert copy.data.lengths.tolist() == [7, 4]
    (name,) = (name for name in copy.features if "depth" in name)
    collate = WindowCollator(features=[name, STATE, ACTION, CAMERA])
    expected = all_samples("aloha", root, **shaping, transforms=kept, collate=collate)
    assert_same(all_samples("lerobot", "out", collate=collate), expected)
    assert copy.features[name].shape == (10, 9)
    whole = Feed(root=root, collate=OpenPiCollator()).export("whole", fps=5)
    assert meta(whole)["features"][CAMERA]["shape"] == [12, 16, 3]


def test_a_split_is_chosen_or_noted_and_labels_go_along():
    ids = Feed(root=aloha(LENGTHS, cameras=0)).episodes
    labels = write_labels("labels.csv", ids[1:], grade=[None, None, 3, 4], tasks=list("abcd"))
    source = Feed(root="aloha", val_fraction=0.4, labels=labels, default_task="stack")
    for version in ("v3.0", "v2.1"):
        table = Feed(root=source.export(version, version, 5)).plain_table()
        assert table.get("source_split") == source.plain_table().get("split")
        assert (table.get("grade"), table.get("task")) == ([None] * 3 + [3, 4], ["stack"] * 5)
    held_out = Feed(root=source.export("val", fps=5, split="val"))
    assert held_out.plain_table().get("source_id") == source.val_episodes
    assert [ids[int(held_out.episode(e)[STATE][0, 0])] for e in (0, 1)] == source.val_episodes
    with pytest.raises(DatasetError, match="an episode in 'test', found none"):
        source.export("test", fps=5, split="test")


def test_odd_sizes_are_kept_and_the_quality_can_be_set():
    data = fakes.episodes([4], 0)
    data[0].frames = [np.stack([fakes.SCENE[t : t + 45, :63] for t in range(4)])]
    source, errors, sizes = Feed(root=fakes.write_aloha(Path("aloha"), data)), [], []
    for crf in (0, 20, 45):
        out = source.export(f"crf{crf}", fps=5, crf=crf)
        errors.append(np.abs(joined(Feed(root=out), CAMERA).astype(int) - data[0].frames[0]).mean())
        sizes.append(next(out.rglob("*.mp4")).stat().st_size)
    assert errors[0] < 1 < errors[1] < errors[2]
    assert sizes[0] > sizes[1] > sizes[2]
    with pytest.raises(DatasetError, match=r"even sides for av1, found \(45, 63\)"):
        source.export("av1", fps=5, codec="av1")


def test_frames_of_several_sizes_need_an_image_size():
    roots = [aloha(), aloha(name="large", size=(24, 32))]
    with pytest.raises(DatasetError, match="frames of one size.*Set `image_size`"):
        Feed(root=roots).export("out", fps=5)
    copy = Feed(root=Feed(root=roots, image_size=(12, 16)).export("out", fps=5, codec="png"))
    assert (joined(copy, CAMERA) == [fakes.frame(e, t) for e in (0, 1) for t in range(4)] * 2).all()


def test_a_final_observation_is_no_row_and_the_two_flags_stay_apart():
    source = Feed(root=fakes.WRITERS["minari"](Path.cwd() / "minari", fakes.episodes([3, 2], 1)))
    assert source.features[STATE].has_final
    table = rows(source.export("out", fps=5)).to_pydict()
    assert [state[2] for state in table[STATE]] == [0, 1, 2, 100, 101]
    assert table["next.done"] != table["next.truncated"]
    for flag in ("next.done", "next.truncated"):
        assert table[flag] == joined(source, flag).tolist()


def test_a_users_dataset_of_float_frames():
    class Walks(TrajectoryDataset):
        def __len__(self):
            return 2

        def get_seq_length(self, index):
            return 3

        def get_frames(self, index, frames):
            pixels = torch.from_numpy(np.stack([fakes.frame(index, t) for t in frames]))
            actions = torch.from_numpy(fakes.action(index, np.array(frames)))
            return pixels.movedim(-1, 1)[:, None] / 255, actions, torch.ones(len(frames))

    out = create("trajectory", dataset=Walks()).export("out", fps=5, codec="png")
    expected = [fakes.frame(e, t) for e in (0, 1) for t in range(3)]
    np.testing.assert_array_equal(joined(Feed(root=out), CAMERA), expected, strict=True)


def test_a_mixture_of_formats_becomes_one_dataset_if_they_are_alike(caplog):
    other = fakes.write_lerobot(Path("other"), fakes.episodes([3, 2], 1))
    datasets = {
        "a": create("aloha", root=aloha(force=np.ones(4))),
        "b": create("lerobot", root=other),
    }
    with pytest.raises(DatasetError, match="one stored rate, found none in .*, 30.0 in"):
        MixtureDataModule(datasets).export("out")
    copy = Feed(root=MixtureDataModule(datasets).export("out", fps=30))
    assert joined(copy, STATE)[:, 2].tolist() == [0, 1, 2, 3, 100, 101, 102, 103, 0, 1, 2, 100, 101]
    assert joined(copy, TASK).tolist() == [""] * 8 + ["task 0"] * 3 + ["task 1"] * 2
    assert copy.plain_table().get("source_id")[1:3] == ["a/episode_1.hdf5", "b/0"]
    assert meta(Path("out"), "stats")[STATE]["count"] == [13]
    assert "force" not in copy.features
    assert "'force'" in caplog.text and "set `default_task`" in caplog.text
    for options, message in [
        ({"keys": {ACTION: "action[0]"}}, "'action'"),
        ({"cameras": []}, CAMERA),
    ]:
        datasets["b"] = create("lerobot", root=other, **options)
        with pytest.raises(DatasetError, match=message):
            MixtureDataModule(datasets).export("unlike", fps=30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": None}, r"found none in .*\(--fps\)"),
        ({"fps": 0}, "fps: expected 0.001 to 1000, found 0"),
        ({"fps": float("nan")}, "found nan"),
        ({"version": "2.1"}, "Did you mean 'v2.1'"),
        ({"codec": "h265"}, "codec: expected one of"),
        ({"crf": 52}, "0 to 51 for h264"),
        ({"crf": 5, "codec": "png"}, "crf: expected a video codec"),
        ({"split": "valid"}, "Did you mean 'val'"),
        ({"executor": 2}, "export: executor"),
    ],
)
def test_a_wrong_option_is_named_before_anything_is_written(options, message):
    with pytest.raises(DatasetError, match=message):
        Feed(root=aloha()).export("out", **{"fps": 5} | options)
    assert not Path("out").exists()


def test_nan_names_its_place_but_is_a_hole_in_a_depth_map():
    (force := np.ones(4))[2] = (depth := np.ones((4, 40, 40)))[2, 5] = np.nan
    feed = Feed(root=aloha(force=force, depth=depth))
    with pytest.raises(DatasetError, match="episode_0.hdf5', feature 'force', step 2"):
        feed.export("out", fps=5)
    out = feed.export("out", fps=5, features=[ACTION, "depth"])
    np.testing.assert_array_equal(rows(out)["depth"].to_pylist()[4:], depth)


def test_a_task_and_a_return_that_are_only_labels_stay_in_the_table():
    ids = ["episode_0.hdf5", "episode_1.hdf5"]
    labels = write_labels("labels.csv", ids, task=["pick", "place"], **{"return": [3, 4]})
    table = Feed(root=Feed(root=aloha(), labels=labels).export("out", fps=10)).table
    assert table[["source_task", "source_return"]].values.tolist() == [["pick", 3], ["place", 4]]
