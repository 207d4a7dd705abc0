import json
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import fakes
import h5py
import numpy as np
import pytest
import yaml
from helpers import CAMERA, Recorder, all_samples
from PIL import Image

from robofeed.cli import main
from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import FeatureTransform


@pytest.fixture
def tool(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path / "données [1]", fakes.episodes([4, 4, 9]))


def test_inspect_gives_the_facts_and_a_config_that_trains(tool, tmp_path):
    root = fakes.write_lerobot(tmp_path)
    report = tool("inspect", root, "--json", "--data.cameras=[1]")
    assert [report[key] for key in ("format", "episodes", "steps", "fps")] == [
        "lerobot",
        12,
        78,
        30,
    ]
    assert report["lengths"] == [{"from": n, "to": n + 1, "episodes": 2} for n in range(1, 12, 2)]
    assert report["features"][STATE] == {
        "shape": [3],
        "dtype": "float32",
        "used": True,
        "stored_as": [STATE],
    }
    assert (report["features"]["task"]["used"], report["split"]["val"]) == (False, ["9"])
    Path("run.yaml").write_text(tool("inspect", root).partition("start from\n")[2])
    tool("fit", "-c", "run.yaml", "--trainer.fast_dev_run=1")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_may_have_a_bom_crlf_or_utf_16(tool, root, encoding):
    text = yaml.safe_dump(
        {"data": {"class_path": "aloha", "init_args": {"root": str(root), "max_episodes": 2}}}
    )
    Path("run.YAML").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert tool("inspect", "run.YAML", "--json")["episodes"] == 2
    tool("fit", "-c", "run.YAML", "--trainer.fast_dev_run=1")


def test_the_config_of_inspect_keeps_every_option_that_it_was_given(tool, root):
    keys = {"observation.state": ["qpos", "action"]}
    given = [f"--data.keys={json.dumps(keys)}", "--data.max_episodes=2", "--data.channel_order=bgr"]
    config = tool("inspect", root, "--json", *given, "--data.collate=ActCollator")["config"]
    assert config["data"]["init_args"].pop("collate")["class_path"].endswith("ActCollator")
    assert config["data"]["init_args"] == {
        "root": str(root),
        "cameras": ["0", "1"],
        "keys": keys,
        "max_episodes": 2,
        "channel_order": "bgr",
    }


def test_a_utf_16_config_finds_the_files_beside_it(tool, root):
    Path("runs").mkdir()
    Path("runs/data.yaml").write_text(f"class_path: aloha\ninit_args:\n  root: {root}")
    Path("runs/run.yaml").write_text("data: data.yaml\nmodel: {init_args: {lr: 1e-4}}", "utf-16")
    assert main(["fit", "-c", "runs/run.yaml", "--trainer.max_steps=1"]) == 0
    saved = yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())
    assert saved["model"]["init_args"]["lr"] == 1e-4


def test_text_from_a_dataset_cannot_steer_the_terminal(tool, tmp_path):
    fakes.write_aloha(tmp_path, fakes.episodes([2, 2]), **{"evil\x1b[2J": np.ones(2)})
    output = tool("inspect", tmp_path)
    assert "\x1b" not in output and r"evil\x1b[2J" in output


@pytest.fixture
def spoiled(tmp_path):
    data = fakes.episodes([6] * 9 + [2, 900, 6])
    data[1].actions[[2, 4], 0] = np.nan
    data[2].states = data[2].states[:5]
    data[4].frames[0][:] = 0
    data[5].frames[1][:] = data[5].frames[1][0]
    data[6] = data[0]
    data[10].states[7, 1] = 1e7
    for episode in data:
        episode.states[:, 0] = 1
    root = fakes.write_aloha(tmp_path / "train", data[:11], storage="padded").parent
    fakes.write_aloha(root / "val", [data[8], data[11]], storage="padded")
    (root / "train/episode_3.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    with h5py.File(root / "train/episode_7.hdf5", "r+") as file:
        file["observations/images/0"][3] = 0
    return root


def test_check_reports_every_fault_by_episode_and_step(tool, spoiled):
    window = [
        "--data.collate=WindowCollator",
        "--data.collate.action_steps=3",
        "--data.collate.pad=false",
    ]
    report = tool("check", spoiled, "--json", *window, status=1)
    found = {
        (f["severity"], f["kind"], f["episode"], f["feature"], *f["steps"])
        for f in report["findings"]
    }
    episode = "train/episode_{}.hdf5".format
    assert found == {
        ("error", "not finite", episode(1), ACTION, 2, 4),
        ("error", "unreadable", episode(2), STATE),
        ("error", "unreadable", episode(3), None),
        ("warning", "black camera", episode(4), CAMERA),
        ("warning", "frozen camera", episode(5), "observation.images.1", *range(6)),
        ("warning", "duplicate", episode(6), None),
        ("error", "unreadable", episode(7), CAMERA, 3),
        ("warning", "too short", episode(9), None),
        ("warning", "extreme value", episode(10), STATE, 7),
        ("warning", "constant column", None, STATE),
        ("error", "duplicate across splits", "val/episode_0.hdf5", None),
    }
    text = tool("check", spoiled, status=1)
    assert "Git LFS pointer" in text and f"{episode(1)} (steps 2 4)" in text
    exclude = yaml.safe_load(text.splitlines()[-1])["exclude"]
    assert tool("check", spoiled, "--json", "--data.exclude", json.dumps(exclude))["errors"] == 0
    assert len(all_samples("aloha", spoiled, exclude=exclude)[ACTION]) == 6 * 6 + 902


@pytest.mark.parametrize("name", fakes.WRITERS)
def test_check_finds_nothing_in_sound_data(tool, tmp_path, name):
    assert (
        tool("check", fakes.WRITERS[name](tmp_path, fakes.episodes([4, 5, 6])), "--json")[
            "findings"
        ]
        == []
    )


@pytest.mark.parametrize(
    ("name", "errors", "warnings"),
    [
        ("zarr-pusht-cchi", {"unreadable": 181}, set()),
        ("lerobot-v21-unitree-g1", {"unreadable": 98}, set()),
        ("lerobot-v20-gr00t-picknplace", {}, {"absent camera", "constant column"}),
        ("lerobot-v30-cosmos-droid", {}, {"absent camera", "constant column"}),
        ("lerobot-v30-images", {}, set()),
        ("lerobot-v30-shared-video", {}, set()),
        ("rlds-bridge-octo", {"duplicate across splits": 25}, {"black camera"}),
    ],
)
def test_check_finds_what_is_really_in_the_samples(tool, reference, name, errors, warnings):
    findings = tool("check", reference / "samples" / name, "--json", status=int(bool(errors)))[
        "findings"
    ]
    kinds = [finding["kind"] for finding in findings if finding["severity"] == "error"]
    assert {kind: kinds.count(kind) for kind in kinds} == errors
    assert {finding["kind"] for finding in findings if finding["severity"] == "warning"} == warnings


def test_broken_episodes_are_skipped_only_on_request_and_counted(spoiled, caplog):
    with pytest.raises(DatasetError, match="episode_3.hdf5"):
        AlohaDataModule(spoiled).setup("fit")
    module = AlohaDataModule(spoiled / "train", skip_broken=True, max_episodes=3)
    module.setup("fit")
    assert sorted(module.skipped_episodes) == [f"episode_{n}.hdf5" for n in (1, 2, 3)]
    assert module.episodes == [f"episode_{n}.hdf5" for n in (0, 4, 5)]
    assert "Skipped 3 broken episodes" in caplog.text and "'action' holds NaN" in caplog.text


def test_preview_draws_frames_and_marks_padding(tool, root):
    tool("preview", root, "--samples=1", "--data.max_episodes=1", "--data.cameras=[1]")
    picture = np.asarray(Image.open("preview.png"))
    assert len(picture) == 168
    assert picture[150, 200, [0, 2]].tolist() == [10, 120] and picture[10, 10].tolist() == [255] * 3
    assert (picture[13, 290].tolist(), picture[13, 600].tolist()) == ([250] * 3, [215] * 3)


def test_preview_names_the_real_columns_and_the_axes(tool, tmp_path, monkeypatch):
    written, put_text = [], cv2.putText
    monkeypatch.setattr(cv2, "putText", lambda *a: (written.append(a[1]), put_text(*a)))
    features = {ACTION: {"dtype": "float32", "shape": [2], "names": ["lift", "grip"]}}
    root = fakes.write_lerobot(tmp_path, fakes.episodes([4, 4], 0), info={"features": features})
    tool("preview", root, "--samples=1", "--data.pad_to={action: 5}")
    steps = [*map(str, range(0, 16, 2)), "step in the chunk"]
    assert written[3:] == [*steps, "action, normalized", "lift", "grip", "padding"]
    written.clear()
    tool("preview", root, "--samples=1", "--data.normalize={}", "--data.max_episodes=1")
    assert written[:3] == ["-3.5", "0", "3.5"] and "action" in written
    tool("preview", root, "--data.collate=robofeed.collate.WindowCollator")
    assert written[-5:] == ["0", "step in the chunk", "action, normalized", "lift", "grip"]


def test_preview_plays_an_episode(tool, root):
    tool("preview", root, "--episode", "episode_2.hdf5")
    with Image.open("episode.gif") as gif:
        gif.seek(8)
        assert (gif.n_frames, gif.convert("RGB").getpixel((200, 150))) == (9, (30, 85, 40))
    tool("preview", root, "--episode", "episode_2.hdf5", "--out", "episode.mp4")
    with av.open("episode.mp4") as video:
        assert len(list(video.decode(video=0))) == 9
    tool("preview", root, "--episode", "episode_9.hdf5", status=2)


def test_stats_prints_and_saves_a_stats_file(tool, root):
    assert tool("stats", root, "--json", "--data.val_fraction=0")[ACTION]["max"] == [0, 8.5]
    assert AlohaDataModule(root, stats_file="stats.json").stats[ACTION]["count"] == 17
    assert "column  mean" in tool("stats", root, "--out", "dataset_stats.pkl")


def test_bench_attributes_time_only_to_stages_that_run(tool, root, tmp_path):
    def stages(source, *options):
        report = tool("bench", source, "--json", "--seconds=0.05", *options)
        assert report["samples_per_second"] > 0 and report["memory_mb"] > 0
        assert sum(report["time_shares"].values()) == pytest.approx(1)
        return {stage for stage, share in report["time_shares"].items() if share} - {
            "other",
            "read",
        }

    assert stages(root, "--data.image_dtype=uint8") == set()
    jpeg = fakes.write_aloha(tmp_path / "jpeg", storage="padded")
    assert stages("act_diffusion", "--data.root", jpeg) == {"decode", "augment", "convert"}


def test_bench_counts_a_resize_within_a_decode_once(tool, tmp_path):
    jpeg = fakes.write_aloha(tmp_path, storage="padded")
    options = ["--data.image_size=[900, 900]", "--data.batch_size=2", "--data.image_dtype=uint8"]
    shares = tool("bench", jpeg, "--json", "--seconds=0.05", *options)["time_shares"]
    # Reading is what remains of a gather, so a resize that counted twice would leave none.
    assert min(shares["read"], shares["decode"], shares["resize"]) > 0


def test_without_a_writable_home_the_cache_is_temporary(root, tmp_path, monkeypatch):
    (tmp_path / "home").write_text("not a folder")
    monkeypatch.delenv("ROBOFEED_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert len(all_samples("aloha", root)[ACTION]) == 17 and list(
        tmp_path.glob("robofeed-*/v1/*.bin")
    )


@pytest.mark.parametrize(
    "line",
    [
        *("inspect", "check", "stats", "preview", "bench --seconds=0.05", "view --port=0"),
        *("prepare --workers=1", "export --out=out --fps=10 --codec=png --workers=1"),
    ],
)
def test_every_tool_takes_the_formats_name(tool, root, line, monkeypatch, caplog):
    def press_ctrl_c(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("robofeed.cli.view.time", SimpleNamespace(sleep=press_ctrl_c))
    caplog.set_level(0, "robofeed.pipeline.choosing")  # `view` changes it, and this restores it.
    command, *options = line.split()
    root = min(root.iterdir())  # Several files with unknown names would be `arrays`.
    with h5py.File(root, "r+") as file:
        file.move("observations", "seen")
    tool(command, root, *options, status=2)
    keys = json.dumps({STATE: "seen/qpos", CAMERA: "seen/images/0"})
    output = tool(command, root, "--format", "aloha", f"--data.keys={keys}", *options)
    assert output or Path("out/meta/info.json").exists()


def test_check_offers_other_options_in_place_of_excluding_every_episode(tool, tmp_path):
    data = fakes.episodes([4, 5, 6])
    data[2].actions[0] = np.nan
    with h5py.File(fakes.write_robomimic(tmp_path, data, attrs={}) / "demos.hdf5", "r+") as file:
        file["data/demo_1/obs/eef_matrix"] = np.ones((15, 3))
        del file["data/demo_0/obs/1"]
    report = tool("check", tmp_path, "--json", status=1)
    parts = ["obs/robot0_eef_pos", "obs/robot0_gripper_qpos"]
    assert report["options"] == {"cameras": ["0"], "keys": {STATE: parts}}
    assert report["exclude"] == ["demos.hdf5/demo_2"]
    batch = all_samples("robomimic", tmp_path, exclude=report["exclude"], **report["options"])
    assert len(batch[ACTION]) == 9
    assert 'cameras: ["0"]' in tool("check", tmp_path, status=1)


def test_check_keeps_a_camera_that_few_episodes_lack_and_what_was_excluded(tool, tmp_path):
    fakes.write_lerobot(tmp_path, fakes.numbered([3] * 4, 2), "v2.1", {})
    for path in [*tmp_path.glob("videos/*/*.0/*.mp4"), *tmp_path.glob("videos/*/*.1/*2.mp4")]:
        path.write_bytes(b"")
    report = tool("check", tmp_path, "--json", '--data.exclude=["0"]', status=1)
    assert (report["options"], report["exclude"]) == ({"cameras": ["1"]}, ["0", "2"])


def test_no_duplicate_is_left_for_the_new_split_to_part(tool, tmp_path):
    fakes.write_lerobot(tmp_path, fakes.episodes([3] * 10, cameras=0) * 2, "v2.1")
    command = "check", tmp_path, "--json", "--data.val_fraction=0.2"
    exclude = tool(*command, status=1)["exclude"]
    assert sorted(int(episode) % 10 for episode in exclude) == list(range(10))
    assert tool(*command, "--data.exclude", json.dumps(exclude))["errors"] == 0


def test_check_names_short_videos_unlisted_episodes_and_repairs(tool, tmp_path):
    fakes.write_lerobot(
        tmp_path, fakes.numbered([3, 3, 3, 3]), video={}, info={"total_episodes": 4}
    )
    fakes.write_numbered_video(next(tmp_path.rglob("*.mp4")), range(8))
    table = tmp_path / "meta/episodes/chunk-000/file-000.parquet"
    fakes.edit_table(table, [0, 1, 2], **{"data/file_index": [0, 5, 0]})
    report = tool("check", tmp_path, "--json", status=1)
    assert sorted(report["exclude"]) == ["2", "3"]
    assert [f["kind"] for f in report["findings"] if "file_index" in f["message"]] == ["remark"]
    assert len(all_samples("lerobot", tmp_path, exclude=report["exclude"])[ACTION]) == 6


class Sleeper(Recorder):
    def __init__(self, seconds: float):
        super().__init__()
        self.seconds = seconds

    def training_step(self, batch, batch_idx):
        time.sleep(self.seconds)
        return self.weight**2


class Dawdle(FeatureTransform):
    changes = CAMERA

    def forward(self, values, current):
        time.sleep(0.1)
        return values.mul_(1.0)  # The trial with uint8 fails here, and must not end the command.


@pytest.mark.parametrize("slow", ["model", "loader"])
def test_bench_says_who_sets_the_pace(tool, root, slow):
    data = {
        "root": str(root),
        "transforms": [{"class_path": f"{__name__}.Dawdle"}] * (slow == "loader"),
    }
    model = {"class_path": f"{__name__}.Sleeper", "init_args": {"seconds": 0.5 * (slow == "model")}}
    Path("run.yaml").write_text(
        json.dumps({"model": model, "data": {"class_path": "aloha", "init_args": data}})
    )
    found = tool("bench", "run.yaml", "--seconds=0.01", "--json")["pace"]
    assert (found["model"], found["set_by"]) == ("Sleeper", slow)


def test_check_gives_up_a_camera_that_few_episodes_have(tool, tmp_path):
    fakes.write_robomimic(tmp_path, fakes.episodes([3] * 4))
    with h5py.File(tmp_path / "demos.hdf5", "a") as file:
        for number in range(3):
            del file[f"data/demo_{number}/obs/1"]
    report = tool("check", tmp_path, "--json", status=1)
    assert (report["options"], report["exclude"]) == ({"cameras": ["0"]}, [])
