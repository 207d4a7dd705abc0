"""Metadata that contradicts itself or the data."""

import os
import shutil
from functools import partial

import fakes
import h5py
import numpy as np
import psutil
import pytest
from fakes import edit_json, edit_table
from fakes.lerobot import FIRST, SECOND, TABLE
from helpers import CAMERA, all_samples, assert_same, sound_ones

from robofeed.cli import main
from robofeed.collate import WindowCollator
from robofeed.datamodules import create
from robofeed.demo.rlds_writer import write_shards
from robofeed.episodes import ACTION, DatasetError

DATA = fakes.episodes([3, 2, 4, 3], cameras=0)
samples = partial(all_samples, "lerobot")


@pytest.fixture
def root(tmp_path):
    totals = {"total_episodes": 4, "total_frames": 12}
    return fakes.write_lerobot(tmp_path / "data", DATA, per_file=2, info=totals)


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (
            lambda root: edit_table(root / TABLE, **{"data/file_index": [0, 0, 0, 7]}),
            "file_index is wrong",
        ),
        (
            lambda root: edit_table(root / TABLE, **{"data/file_index": [0, None, 1, 1]}),
            "file_index is wrong",
        ),
        (
            lambda root: edit_table(root / TABLE, **{"data/file_index": [0, np.nan, 1, 1]}),
            "file_index is wrong",
        ),
        (
            lambda root: edit_json(root / "meta/info.json", total_episodes=9),
            "9 episodes and 12 frames, but the table has 4",
        ),
        (
            lambda root: edit_table(root / SECOND, timestamp=np.r_[0:4, 0:3] / 10),
            "says 30 fps, but the rows of file-001.parquet are 0.1 s apart",
        ),
        (lambda root: edit_json(root / "meta/info.json", total_frames=5), "5 frames, but"),
        (
            lambda root: edit_table(root / TABLE, [0, 1, 1, 2, 3]),
            "lists twice count once: 1",
        ),
    ],
)
def test_what_the_data_settles_is_repaired_with_one_warning(root, caplog, spoil, warning):
    expected = samples(root)
    spoil(root)
    assert_same(samples(root), expected)
    (message,) = caplog.messages
    assert warning in message


@pytest.mark.parametrize(
    ("spoil", "message", "left"),
    [
        (
            lambda root: edit_table(root / TABLE, [0, 1]),
            "episode 2.*4 episodes and 12 frames.*2 episodes and 5",
            [0, 1],
        ),
        (
            lambda root: edit_table(root / TABLE, episode_index=[0, 1, 1, 3]),
            r"episode 1.*two, with.*\(2, 4\)",
            [0, 3],
        ),
        (
            lambda root: edit_table(root / TABLE, length=[3, None, 4, 3]),
            "episode 1: expected a length, found null",
            [0, 2, 3],
        ),
        (
            lambda root: edit_table(root / TABLE, length=[3, 2, 10**9, 3]),
            "1000000000 rows, as meta/ says, found 4",
            [0, 1, 3],
        ),
        (
            lambda root: edit_table(root / TABLE, length=[3, 0, 4, 3]),
            "0 rows, as meta/ says, found 2",
            [0, 2, 3],
        ),
        (
            lambda root: edit_table(root / FIRST, [0, 1, 2, 3, 4, 0, 1, 2]),
            "from row 0, and more from row 5",
            [1, 2, 3],
        ),
        (lambda root: edit_table(root / FIRST, [0, 1, 1, 3, 4]), "a rising frame_index", [1, 2, 3]),
        (
            lambda root: edit_table(root / FIRST, [0, 1, 2]),
            "episode 1: expected its rows, as meta/ says, found none",
            [0, 2, 3],
        ),
        (
            lambda root: edit_table(root / FIRST, action=[None, *[[-1.0, 0]] * 4]),
            "'action', from row 0.*null",
            [1, 2, 3],
        ),
        (
            lambda root: edit_table(root / SECOND, action=None),
            "'action': expected this column",
            [0, 1],
        ),
        (lambda root: os.truncate(root / FIRST, 900), "file-000.parquet: file", [2, 3]),
        (lambda root: os.truncate(root / SECOND, 900), "file-001.parquet: file", [0, 1]),
        (
            lambda root: os.truncate(root / TABLE, 900),
            "episodes/chunk-000/file-000.parquet: file",
            [0, 1, 2, 3],
        ),
        (
            lambda root: shutil.rmtree(root / "meta/episodes"),
            "episode table: expected parquet",
            [0, 1, 2, 3],
        ),
    ],
)
def test_what_it_does_not_is_an_error_of_its_episodes_alone(root, limit, spoil, message, left):
    resource = pytest.importorskip("resource")
    spoil(root)
    limit(resource.RLIMIT_DATA, psutil.Process().memory_info().data + 2**31)
    assert sound_ones("lerobot", root, message) == left


def test_episodes_that_were_taken_out_of_the_table_and_its_totals_are_named(root, caplog):
    edit_table(root / TABLE, [0, 1, 2])
    edit_json(root / "meta/info.json", total_episodes=3, total_frames=9)
    assert create("lerobot", root=root).episodes == ["0", "1", "2"]
    assert caplog.messages == [f"{root}: left out episodes that the table does not list: 3"]


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2]], ids=["in bulk", "row by row"])
def test_a_renumbered_table_over_rows_with_their_old_episodes(tmp_path, order):
    fakes.write_lerobot(tmp_path, fakes.episodes([2] * 4, cameras=0))
    edit_table(tmp_path / FIRST, [0, 1, 4, 5, 6, 7], index=np.arange(6))
    edit_table(tmp_path / TABLE, order, dataset_from_index=2 * np.array(order))
    assert sound_ones("lerobot", tmp_path, "episode 1, whose dataset_from_index is 2") == [0]
    with pytest.raises(DatasetError, match="is 4: expected episode_index 2 in the row.*found 3"):
        samples(tmp_path, include=[2])


@pytest.mark.parametrize(
    ("index", "starts"),
    [
        (range(8), [4, 6, 8]),
        (range(2, 10), [0, 2, 4]),
        ([0, 1] * 4, [0, 0, 0]),
        (range(8), [2, None, 0]),
    ],
)
def test_counts_that_restart_or_have_gaps_dispute_nothing(tmp_path, index, starts):
    fakes.write_lerobot(tmp_path, fakes.episodes([2] * 4, cameras=0))
    edit_table(tmp_path / FIRST, index=np.array(index))
    edit_table(tmp_path / TABLE, [0, 1, 2], dataset_from_index=starts)
    assert samples(tmp_path)[ACTION][::2, 0, 0].tolist() == [0, -1, -2]


def test_a_shard_with_more_records_than_declared(tmp_path):
    fakes.write_rlds(tmp_path, DATA)
    edit_json(tmp_path / "dataset_info.json", splits=[{"name": "train", "shardLengths": ["3"]}])
    assert sound_ones("rlds", tmp_path, "expected 3, as dataset_info.json says, found 4") == [
        0,
        1,
        2,
    ]


def test_robomimics_counts_give_way_to_its_arrays_and_a_killed_demo_is_left_out(tmp_path, caplog):
    with h5py.File(fakes.write_robomimic(tmp_path, DATA) / "demos.hdf5", "r+") as file:
        file["data/demo_0"].attrs["num_samples"] = 10**9
        file["data/demo_1_flipped"] = file["data/demo_1"]
        del file["data/demo_3/actions"]
    assert sound_ones("robomimic", tmp_path, "'actions': expected an array") == [0, 1, 2]
    assert "num_samples is 1000000000, but there are 3 actions" in caplog.text
    assert "left out 'demo_1_flipped'" in caplog.text


def test_an_unused_array_of_another_length_does_no_harm(tmp_path):
    for rows in (13, 161):
        root = fakes.write_zarr(
            tmp_path / str(rows), DATA, extra={"data/audio": np.ones((rows, 2))}
        )
        assert len(all_samples("zarr", root)[ACTION]) == 12


def test_two_texts_for_one_task_are_refused_and_a_copied_file_is_named(tmp_path, caplog):
    fakes.write_lerobot(tmp_path, fakes.episodes([2, 2]), "v2.1")
    shutil.copy(*sorted(tmp_path.rglob("*.parquet")))
    with (tmp_path / "meta/tasks.jsonl").open("a") as file:
        file.write('{"task_index": 0, "task": "other"}\n{"task_ind')
    with pytest.raises(DatasetError, match="both 'task 0' and 'other' for 0"):
        samples(tmp_path, collate=WindowCollator(features=["task"]))
    assert "episode_000001.parquet says that its rows are of episode 0" in caplog.text


def test_a_null_index_and_images_of_another_size(root, tmp_path):
    edit_table(root / TABLE, episode_index=[0, None, 2, 3])
    assert sound_ones("lerobot", root, "expected an episode_index, found null") == [0, 1, 2, 3]
    data = [fakes.episodes([2])[0], fakes.episodes([2, 2], size=(24, 32))[1]]
    assert sound_ones(
        "lerobot", fakes.write_lerobot(tmp_path / "2", data, "v2.1"), "as in other files"
    ) == [0]


def test_a_suite_with_a_cut_file_and_an_array_for_a_demo(tmp_path):
    for name in ("a.hdf5", "b.hdf5"):
        fakes.write_robomimic(tmp_path, DATA, name)
    os.truncate(tmp_path / "a.hdf5", 5000)
    assert sound_ones("robomimic", tmp_path, "a.hdf5: file: expected a whole") == [0, 1, 2, 3]
    with h5py.File(tmp_path / "b.hdf5", "r+") as file:
        file["data/demo_9"], file["data/demo_0"].attrs["ep_meta"] = np.ones(3), '{"lang": NaN}'
    assert sound_ones("robomimic", tmp_path / "b.hdf5", "expected a group") == [0, 1, 2, 3]


def test_frames_without_bytes_and_a_virtual_array_without_a_source(tmp_path):
    data = fakes.episodes([2, 2], cameras=1)
    os.truncate(fakes.write_zarr(tmp_path / "zarr", data, rows_per_chunk=1) / "data/0/3.0.0.0", 0)
    steps = list(map(fakes.rlds_steps, data))
    steps[1]["observation/0"][1] = b""
    write_shards(tmp_path / "rlds", {"train": steps})
    with h5py.File(
        fakes.write_aloha(tmp_path / "aloha", data, storage="padded") / "episode_1.hdf5", "r+"
    ) as file:
        file["observations/images/0"][1] = 0
    for name, message in {
        "zarr": "an empty file",
        "rlds": "no bytes",
        "aloha": "its last row",
    }.items():
        assert sound_ones(name, tmp_path / name, message) == [0]
    with h5py.File(tmp_path / "aloha/episode_1.hdf5", "r+") as file:
        (layout := h5py.VirtualLayout((2, 3), "f4"))[:] = h5py.VirtualSource(".", "gone", (2, 3))
        del file["observations/qpos"]
        file.create_virtual_dataset("observations/qpos", layout)
    assert sound_ones("aloha", tmp_path / "aloha", "a link to 'gone'") == [0]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_of_splits_that_overlap_the_last_counts_with_a_warning(tmp_path, caplog, version):
    caplog.set_level("WARNING")
    splits = {"train": "0:2", "test": "3:4", "val": "1:3"}
    module = create(
        "lerobot", root=fakes.write_lerobot(tmp_path, DATA, version, info={"splits": splits})
    )
    assert (module.train_episodes, module.val_episodes) == (["0"], ["1", "2"])
    (message,) = caplog.messages
    assert "'train' (0:2) and 'val' (1:3) of meta/info.json overlap" in message


def test_a_range_that_only_sounds_held_out_gives_a_warning(tmp_path, caplog):
    caplog.set_level("WARNING")
    splits = {"train": "0:2", "val": "2:3", "test_unseen": "3:4"}
    module = create("lerobot", root=fakes.write_lerobot(tmp_path, DATA, info={"splits": splits}))
    assert module.train_episodes == ["0", "1", "3"]
    (message,) = caplog.messages
    assert "'test_unseen' (3:4) of meta/info.json holds nothing out" in message


def test_an_episode_with_an_unknown_task_is_refused_or_skipped(root):
    edit_table(root / FIRST, task_index=[0, 0, 0, 0, 9])
    collate = WindowCollator(features=["task"])
    with pytest.raises(DatasetError, match="a task of meta/"):
        create("lerobot", root=root, collate=collate).setup("fit")
    for _ in ("first start", "later start"):
        batch = all_samples("lerobot", root, skip_broken=True, collate=collate)
        assert batch[ACTION][:, 0, 0].unique().tolist() == [-3, -2, 0]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_listed_task_that_the_rows_contradict_is_named(tmp_path, caplog, capsys, version):
    caplog.set_level("WARNING", "robofeed")
    root = fakes.write_lerobot(tmp_path, DATA, version, per_file=2)
    assert create("lerobot", root=root, where="task == 'task 1'").episodes == ["1", "3"]
    assert not caplog.messages
    path = max(root.glob("data/*/*"))
    edit_table(path, task_index=[0] * (3 if version == "v2.1" else 7))
    assert create("lerobot", root=root, where="task == 'task 1'").episodes == ["1", "3"]
    (message,) = caplog.messages
    assert "lists ['task 1'] for episode 3, but its task_index says 'task 0'" in message
    for _ in ("first start", "later start"):
        main(["check", str(root), "--json"])
        assert "its task_index says 'task 0'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("declared", "stored", "is_camera"),
    [
        ({"info": {"video.pix_fmt": "gray16le"}}, "gray16le", False),
        ({"shape": [32, 64, 1]}, "gray16le", False),
        ({"shape": [32, 64, 1]}, "gray", True),
    ],
)
def test_a_grey_video_of_16_bits_is_no_camera(tmp_path, caplog, declared, stored, is_camera):
    features = {CAMERA: {"dtype": "video"} | declared}
    fakes.write_lerobot(tmp_path, fakes.numbered([2]), video={}, info={"features": features})
    fakes.write_grey_video(next(tmp_path.rglob("*.mp4")), stored)
    assert (CAMERA in samples(tmp_path)) == is_camera
    assert (f"left out '{CAMERA}': depth videos" in caplog.text) != is_camera


def test_a_whole_data_file_that_neither_table_nor_totals_know_is_named(root, caplog):
    edit_table(root / TABLE, [0, 1])
    edit_json(root / "meta/info.json", total_episodes=2, total_frames=5)
    assert create("lerobot", root=root).episodes == ["0", "1"]
    assert "episodes that the table does not list: 2, 3" in caplog.text


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_videos_that_no_feature_declares_are_named(tmp_path, caplog, version):
    fakes.write_lerobot(tmp_path, fakes.numbered([2, 2]), version, {})
    shutil.copytree(
        folder := next(tmp_path.rglob(CAMERA)), folder.with_name("observation.images.b")
    )
    samples(tmp_path)
    assert "left out the videos of 'observation.images.b'" in caplog.text


@pytest.mark.parametrize(
    ("name", "pattern", "content", "message"),
    [
        (
            "rlds",
            "*.tfrecord*",
            None,
            "shards: expected the .* that dataset_info.json lists, found none",
        ),
        ("minari", "data/metadata.json", None, "metadata.json: metadata: expected this file"),
        ("zarr", "data/state/.zarray", "{", r"zarray: .*Copy the store again\.$"),
        ("trajectory", "states.pth", "", r"^(?!.*exclude).*states.pth: "),
    ],
)
def test_a_fault_of_the_whole_dataset_blames_no_episode(tmp_path, name, pattern, content, message):
    fakes.WRITERS[name](tmp_path, DATA)
    for path in list(tmp_path.glob(pattern)):
        path.unlink() if content is None else path.write_text(content)
    with pytest.raises(DatasetError, match=message):
        create(name, root=tmp_path).setup("fit")
