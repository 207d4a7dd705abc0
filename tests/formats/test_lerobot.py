import json
import logging
from functools import partial

import av
import fakes
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from contract import FormatContract
from fakes import numbered
from helpers import CAMERA, all_samples, anchors, assert_same, everything, open_under, pixels
from huggingface_hub import constants

from robofeed.collate import LeRobotCollator, WindowCollator
from robofeed.datamodules import LeRobotDataModule, detect
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.storage import decoders, video
from robofeed.storage.notes import Notes

samples = partial(all_samples, "lerobot")
with_task = WindowCollator(features=["task"])


class TestContract(FormatContract):
    name = "lerobot"


@pytest.mark.parametrize("version", ["v2.0", "v2.1"])
def test_version_2_gives_the_same_batches(tmp_path, version):
    expected = samples(fakes.write_lerobot(tmp_path / "3"), collate=with_task)
    assert_same(
        samples(fakes.write_lerobot(tmp_path / "2", version=version), collate=with_task), expected
    )
    assert expected["task"][:7] == ["task 0"] * 4 + ["task 1"] * 3


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    "encoding",
    [
        {"codec": "libx264", "gop": 2},
        {"codec": "libx264", "gop": 250, "bf": "3", "sc_threshold": "0"},
        {"codec": "libx264", "gop": 12, "x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"},
        {"codec": "libsvtav1", "gop": 2, "preset": "8", "crf": "15"},
        {"codec": "libsvtav1", "gop": 250, "preset": "8", "crf": "10"},
        {"codec": "mpeg4", "gop": 12, "qmax": "2"},
    ],
    ids=lambda encoding: f"{encoding['codec']}-{encoding['gop']}",
)
def test_every_frame_of_every_episode_is_its_own(tmp_path, version, encoding):
    lengths = [13, 1, 31, 9, 22]
    fakes.write_lerobot(tmp_path, numbered(lengths), version, encoding, per_file=3)
    module = LeRobotDataModule(
        tmp_path, collate=WindowCollator(2, stride=3), val_fraction=0, batch_size=4
    )
    for loader in (module.train_dataloader(), module.predict_dataloader()):
        batch = everything(loader)
        expected = [
            [sum(lengths[:e]) + max(0, t - 3), sum(lengths[:e]) + t] for e, t in anchors(batch)
        ]
        assert (
            len(expected) == 76 and fakes.frame_numbers(pixels(batch[CAMERA])).tolist() == expected
        )


class CountingSeeks:
    def __init__(self, container, seeks):
        self.container, self.seeks = container, seeks

    def __getattr__(self, name):
        self.seeks += [name] * (name == "seek")
        return getattr(self.container, name)


@pytest.mark.parametrize(
    "options", [{"bf": "3", "b_strategy": "0"}, {"x264-params": "open-gop=1:b-adapt=0"}]
)
def test_skipping_frames_on_the_way_changes_no_pixel(tmp_path, options):
    path = fakes.write_video(tmp_path / "clip.mp4", numbered([90])[0].frames[0], gop=40, **options)
    with av.open(str(path)) as container:
        decoded = list(container.decode(video=0))
    assert sum(frame.pict_type == av.video.frame.PictureType.B for frame in decoded) > 30
    expected = np.stack([frame.to_ndarray(format="rgb24") for frame in decoded])
    clip, out = video.Video(path, Notes(tmp_path)), np.empty((3, 32, 64, 3), np.uint8)
    for numbers in np.random.default_rng(0).integers(0, 90, (200, 3)):
        clip.read_into(numbers, out)
        assert (out == expected[numbers]).all()


def test_a_window_takes_one_seek(tmp_path):
    clip = video.Video(
        fakes.write_video(tmp_path / "clip.mkv", numbered([60])[0].frames[0]), Notes(tmp_path)
    )
    out, seeks = np.empty((5, 32, 64, 3), np.uint8), []
    clip.read_into(np.arange(50, 55), out)
    decoder = decoders._idle.decoders[-1]
    decoder._container = CountingSeeks(decoder._container, seeks)
    clip.read_into(np.array([11, 11, 12, 13, 14]), out)
    assert (seeks, fakes.frame_numbers(out).tolist()) == (["seek"], [11, 11, 12, 13, 14])


def test_decoders_are_bounded_open_only_chosen_cameras_and_work_after_a_fork(tmp_path):
    decoders._idle.decoders.clear()  # Those of earlier tests would serve these files too.
    fakes.write_lerobot(tmp_path, numbered([1] * 70, cameras=2), "v2.1", video={})
    module = LeRobotDataModule(tmp_path, cameras=["0"], normalize={})
    expected = everything(module.predict_dataloader())
    opened = open_under(tmp_path)
    assert 0 < len(opened) <= 64 and all(CAMERA in path for path in opened)
    module.num_workers = 2
    assert_same(everything(module.predict_dataloader()), expected)
    module.teardown()
    assert open_under(tmp_path) == []


def test_files_that_break_the_spec_but_are_clear(tmp_path):
    data = numbered([3, 4, 2])
    expected = samples(fakes.write_lerobot(tmp_path / "good", data, video={}), collate=with_task)
    bare = fakes.write_lerobot(
        tmp_path / "bare", data, video={}, per_file=2, drop=("data/", "videos/", "frame_index")
    )
    found = samples(bare, collate=with_task)
    assert fakes.frame_numbers(pixels(found.pop(CAMERA))).ravel().tolist() == list(range(9))
    assert_same(found, {key: value for key, value in expected.items() if key != CAMERA})
    info = {
        "data_path": "data/chunk-{episode_index:03d}/episode_{episode_index:06d}.parquet",
        "fps": "30",
    }
    info["video_path"] = (
        "videos/chunk-{chunk_index:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    )
    odd = fakes.write_lerobot(
        tmp_path / "odd", data, "v2.1", {"rate": 7}, info=info, drop=("task_index", "timestamp")
    )
    found = samples(odd, collate=with_task)
    assert fakes.frame_numbers(pixels(found[CAMERA])).ravel().tolist() == list(range(9))
    assert found["task"] == expected["task"]


def test_stored_splits_may_outrun_the_episodes(tmp_path):
    module = LeRobotDataModule(
        fakes.write_lerobot(tmp_path, info={"splits": {"train": "0:10", "val": "10:99"}})
    )
    assert module.val_episodes == ["10", "11"]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("held_out", [{"test": "10:"}, {"Test": "10:12"}, {"test ": "10 : 12"}])
def test_stored_splits_as_people_type_them(tmp_path, version, held_out):
    splits = {"Train": ":9", "val": "9:10"} | held_out
    module = LeRobotDataModule(
        fakes.write_lerobot(tmp_path, None, version, info={"splits": splits})
    )
    assert (module.val_episodes, module.test_episodes) == (["9"], ["10", "11"])


@pytest.mark.parametrize("text", ["10-12", [10, 12]])
def test_a_held_out_split_that_is_no_range_is_named(tmp_path, caplog, text):
    fakes.write_lerobot(tmp_path, info={"splits": {"train": "0:10", "test": text}})
    LeRobotDataModule(tmp_path).setup("fit")
    assert f"the split 'test' of meta/info.json is '{text}' and no range" in caplog.text


def test_a_range_without_an_end_takes_no_held_out_episodes(tmp_path):
    fakes.write_lerobot(tmp_path, info={"splits": {"val": "10:12", "train": "0:"}})
    assert LeRobotDataModule(tmp_path).val_episodes == ["10", "11"]


def test_absent_videos_matter_only_if_they_are_asked_for(tmp_path):
    fakes.write_lerobot(tmp_path, numbered([2, 2], cameras=2), "v2.1", video={})
    for path in tmp_path.glob("videos/*/*.1/*"):
        path.unlink()
    assert [key for key in samples(tmp_path) if "images" in key] == [CAMERA, f"{CAMERA}_is_pad"]
    with pytest.raises(DatasetError, match="images.1/episode_000000.mp4.*no such file"):
        samples(tmp_path, cameras=["1"])
    fakes.write_video(next(tmp_path.rglob("*1.mp4")), [fakes.numbered_frame(0)])
    with pytest.raises(
        DatasetError, match="episode_000001.mp4.*each of its 2 rows, found 1 frames"
    ):
        samples(tmp_path)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"storage_format": "lance"}, "in lance"),
        ({"codebase_version": "v1.6"}, "expected v2 or v3"),
        ({"fps": None}, "expected codebase_version, fps"),
        ({"data_path": "../{episode_index}.parquet"}, "a path inside the dataset"),
        ({"data_path": "/data/{episode_index}.parquet"}, "a path inside the dataset"),
        ({"data_path": "{shard}.parquet"}, "found {shard}"),
    ],
)
def test_metadata_that_cannot_be_followed_is_named(tmp_path, info, message):
    with pytest.raises(DatasetError, match=message):
        samples(fakes.write_lerobot(tmp_path, fakes.episodes([2]), info=info))


def test_a_length_that_the_rows_contradict_is_an_error(tmp_path):
    path = fakes.write_lerobot(tmp_path, fakes.episodes([3]), "v2.1") / "meta/episodes.jsonl"
    path.write_text(json.dumps({"episode_index": 0, "length": 2}))
    with pytest.raises(DatasetError, match="episode 0: expected 2 rows, as meta/ says, found 3"):
        samples(tmp_path)


def test_a_repo_id_is_resolved_through_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "datasets--lab--cups"
    root = fakes.write_lerobot(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/v3.0").write_text("a" * 40)
    assert_same(samples(repo_id="lab/cups", revision="v3.0"), samples(root))
    absent = LeRobotDataModule(repo_id="lab/absent")
    with pytest.raises(DatasetError, match="expected the dataset 'lab/absent'"):
        absent.prepare_data()


class TestCollator:
    def test_only_listed_keys_get_a_time_axis_and_a_mask(self, tmp_path):
        collate = LeRobotCollator({ACTION: [-1 / 30, 0, 0.1], CAMERA: [0]})
        batch = samples(
            fakes.write_lerobot(tmp_path, numbered([2, 5], 2), video={}),
            collate=collate,
            exclude=[0],
        )
        shapes = {key: tuple(np.shape(value)[1:]) for key, value in batch.items()}
        scalars = dict.fromkeys(
            ["timestamp", "frame_index", "index", "episode_index", "task_index", "task"], ()
        )
        images = dict.fromkeys([CAMERA, "observation.images.1"], (3, 32, 64))
        assert (
            shapes
            == {STATE: (3,), ACTION: (3, 2), "action_is_pad": (3,), f"{CAMERA}_is_pad": (1,)}
            | scalars
            | images
        )
        assert batch[ACTION][2, :, 1].tolist() == [1.5, 2.5, 4.5] and batch["action_is_pad"][
            2
        ].tolist() == [False, False, True]
        assert (batch["episode_index"].tolist(), batch["index"].tolist()) == (
            [1] * 5,
            [2, 3, 4, 5, 6],
        )

    def test_fps_must_agree_with_a_stored_rate(self, tmp_path):
        root = fakes.write_lerobot(tmp_path)
        batch = samples(root, collate=LeRobotCollator({ACTION: [0, 0.1]}, fps=30))
        assert batch[ACTION][0, :, 1].tolist() == [0.5, 3.5]
        with pytest.raises(DatasetError, match="fps: expected the stored 30, found 10"):
            samples(root, collate=LeRobotCollator({ACTION: [0, 0.1]}, fps=10))

    def test_another_format_needs_a_rate_and_offsets_must_be_whole_steps(self, tmp_path):
        root = fakes.write_aloha(tmp_path, fakes.episodes([2, 2]))
        batch = all_samples("aloha", root, collate=LeRobotCollator({ACTION: [0.02]}, fps=50))
        assert (batch["timestamp"].tolist(), batch["index"].tolist()) == (
            pytest.approx([0, 0.02] * 2),
            [0, 1, 2, 3],
        )
        for collate, message in [
            (LeRobotCollator(), "Give it `fps`"),
            (LeRobotCollator({ACTION: [0.03]}, 50), "multiples of 1/50 s"),
            (LeRobotCollator({"actoin": [0]}, 50), "Did you mean 'action'"),
        ]:
            with pytest.raises(DatasetError, match=message):
                all_samples("aloha", root, collate=collate)


class TestSamples:
    @pytest.mark.parametrize(
        "name",
        [
            "v20-gr00t-picknplace",
            "v21-unitree-g1",
            "v30-cosmos-droid",
            "v30-images",
            "v30-shared-video",
        ],
    )
    def test_columns_equal_pyarrows(self, reference, name, caplog):
        root = reference / f"samples/lerobot-{name}"
        rows = [
            row for path in sorted(root.glob("data/*/*")) for row in pq.read_table(path).to_pylist()
        ]
        with caplog.at_level(logging.INFO):
            batch = samples(root, cameras=[], collate=with_task)
        assert detect(root) == "lerobot" and len(batch["task"]) == len(rows) and all(batch["task"])
        for feature in (STATE, ACTION):
            keys = sorted(key for key in rows[0] if key == feature or key.startswith(f"{feature}."))
            assert_same(
                batch[feature][:, 0],
                torch.tensor(np.array([np.hstack([r[k] for k in keys]) for r in rows], "f4")),
            )
        assert ("`keys` overrides" in caplog.text) == ("cosmos" in name)

    @pytest.mark.parametrize(
        ("name", "episode", "pattern"),
        [
            ("v20-gr00t-picknplace", 3, "*3.mp4"),
            ("v21-unitree-g1", 2, "*2.mp4"),
            ("v30-cosmos-droid", 0, "*.mp4"),
        ],
    )
    def test_shuffled_frames_equal_a_sequential_decode(self, reference, name, episode, pattern):
        root = reference / f"samples/lerobot-{name}"
        with av.open(str(next(root.rglob(pattern)))) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        module = LeRobotDataModule(
            root, include=[episode], val_fraction=0, image_dtype="uint8", batch_size=6
        )
        (camera,) = module.data.cameras
        batch = next(iter(module.train_dataloader()))
        assert (pixels(batch[camera][:, 0]) == [frames[t] for t in batch["frame_index"]]).all()
        ends = module.data.gather(camera, np.array([0]), np.array([[len(frames) - 1, 0]]))
        assert (
            module.data.lengths.tolist() == [len(frames)]
            and (ends[0] == [frames[-1], frames[0]]).all()
        )

    @pytest.mark.parametrize("name", ["v30-images", "v30-shared-video"])
    def test_lerobots_own_frames_spell_their_episode_and_step(self, reference, name):
        module = LeRobotDataModule(
            reference / f"samples/lerobot-{name}", val_fraction=0, batch_size=61, collate=with_task
        )
        batch = everything(module.train_dataloader())
        assert batch["task"] == [
            ["pick up the cube", "open the drawer"][e % 2] for e, _ in anchors(batch)
        ]
        for camera, corner in (("top", 0), ("wrist", 1)):
            frames = pixels(batch[f"observation.images.{camera}"][:, 0])
            spelled = (frames[..., 0][:, [48, 80], 8::16] > 127) @ (1 << np.arange(8))[::-1]
            assert list(map(tuple, spelled.tolist())) == anchors(batch) and len(frames) == 122
            assert ((frames[:, 16, [16, 112]] > 127) == [[1, 0, 0], [corner] * 3]).all()


def test_a_last_task_that_is_no_json_is_named(tmp_path):
    fakes.write_lerobot(tmp_path, version="v2.1")
    with (tmp_path / "meta/tasks.jsonl").open("a") as file:
        file.write('\n{"task_index": 99, "task": "the "red" cube"}')
    with pytest.warns(UserWarning, match=r"tasks.jsonl: line \d+: expected JSON"):
        LeRobotDataModule(tmp_path).episode("0")["task"]


@pytest.mark.parametrize("drop", [(), ["task_index"]])
def test_an_episodes_tasks_may_be_indices(tmp_path, caplog, drop):
    fakes.write_lerobot(tmp_path, fakes.episodes([2, 2], cameras=0), drop=drop)
    fakes.edit_table(tmp_path / "meta/episodes/chunk-000/file-000.parquet", tasks=[[0], [1]])
    module = LeRobotDataModule(tmp_path, where="task = 'task 1'")
    assert (module.episodes, list(module.episode("1")["task"])) == (["1"], ["task 1"] * 2)
    assert "lists" not in caplog.text


def test_an_absent_task_table_is_named(tmp_path, caplog):
    (fakes.write_lerobot(tmp_path) / "meta/tasks.parquet").unlink()
    assert set(LeRobotDataModule(tmp_path).episode("1")["task"]) == {"task 1"}
    assert "has no table of tasks" in caplog.text


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_the_task_may_come_from_an_annotation_column(tmp_path, version):
    fakes.write_lerobot(tmp_path, fakes.episodes([3], cameras=0), version)
    fakes.edit_table(
        next(tmp_path.glob("data/*/*")), **{(key := "annotation.human.step"): [1, 0, 1]}
    )
    module = LeRobotDataModule(
        tmp_path, keys={"task": key}, collate=WindowCollator(features=["task"])
    )
    assert everything(module.predict_dataloader())["task"] == ["task 1", "task 0", "task 1"]
    assert LeRobotDataModule(tmp_path).episode("0")[key].tolist() == [1, 0, 1]
    with pytest.raises(DatasetError, match="at least one stored key for 'task'"):
        LeRobotDataModule(tmp_path, keys={"task": None}).setup("fit")


def test_unused_parts_of_a_state_are_pointed_out(tmp_path, caplog):
    fakes.write_lerobot(tmp_path, fakes.episodes([3], cameras=0), drop=["observation.state"])
    fakes.edit_table(next(tmp_path.glob("data/*/*")), **{"states.arm": [1.0, 2.0, 3.0]})
    LeRobotDataModule(tmp_path).setup("fit")
    assert "no 'observation.state'. `keys` can make it of 'states.arm'" in caplog.text
