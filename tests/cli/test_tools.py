import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import fakes
import h5py
import numpy as np
import pytest
import yaml
from helpers import CAMERA, all_samples
from PIL import Image

from robofeed.cli import main
from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, STATE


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


def test_no_tool_replaces_a_file_of_the_dataset(tool, root, tmp_path):
    lerobot = fakes.write_lerobot(tmp_path / "lerobot")
    for data, own in ((lerobot, lerobot / "meta/info.json"), (root, root / "episode_0.hdf5")):
        before = own.read_bytes()
        tool("stats", data, "--out", own, "--data.exclude", "[episode_0.hdf5, 0]", status=2)
        assert own.read_bytes() == before
    for _ in range(2):
        for name in ("meta/mine.json", "dataset_stats.pkl"):
            tool("stats", root, "--out", root / name)
        for name in ("previews/mine.png", "take_2.png"):
            tool("preview", root, "--out", root / name)
    for name in ("wrist.mp4", "run/wrist.mp4"):
        before = fakes.write_numbered_video(root / name, range(4)).read_bytes()
        tool("preview", root, "--episode", "episode_0.hdf5", "--out", root / name, status=2)
        assert (root / name).read_bytes() == before


@pytest.mark.parametrize("line", ["stats a.json", "preview a.png", "inspect a.csv"])
def test_a_tool_saves_into_a_new_folder_but_not_to_a_url(tool, root, line):
    command, name = line.split()
    tool(command, root, "--out", f"memory://lab/{name}", status=2)
    tool(command, root, "--out", f"new/{name}")
    assert [path.as_posix() for path in Path().glob(f"*/**/{name}")] == [f"new/{name}"]


def test_a_config_means_to_the_tools_what_it_means_to_fit(tool, root):
    section = {"class_path": "aloha", "init_args": {"root": str(root)}}
    Path("runs").mkdir()
    Path("runs/data.yaml").write_text(yaml.safe_dump(section))
    Path("runs/a.yaml").write_text("data: data.yaml\ndata.init_args.val_fraction: 0.5\n")
    rows = tool("inspect", "runs/a.yaml", "--episodes", "--json")
    assert sorted(row["split"] for row in rows) == ["train", "val", "val"]
    Path("b.yaml").write_text(yaml.safe_dump({"data": section, "val_fraction": 0.5}))
    with pytest.warns(UserWarning, match="'val_fraction' stand outside `data`"):
        tool("inspect", "b.yaml")


def test_stats_says_when_its_numbers_come_from_a_file(tool, root, caplog):
    tool("stats", root)
    assert "not the data's own" not in caplog.text
    tool("stats", root, "--data.stats_file", "stats.json", "--out", "other.json")
    assert "stats.json, not the data's own" in caplog.text


def test_a_mixtures_stats_replace_no_file_of_a_dataset(tool, root):
    part = {"class_path": "aloha", "init_args": {"root": str(root)}}
    config = {"data": {"class_path": "mixture", "init_args": {"datasets": {"a": part}}}}
    Path("mix.yaml").write_text(yaml.safe_dump(config))
    (theirs := root / "notes_a.json").write_text("{}")
    tool("stats", "mix.yaml", "--out", root / "notes.json", status=2)
    assert theirs.read_text() == "{}"
