"""Where an export may write, who does the work, and how it goes on after a kill."""

import multiprocessing
import os
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import fakes
import numpy as np
import pytest
import yaml
from filelock import FileLock

from robofeed.cli import main
from robofeed.episodes import DatasetError
from robofeed.formats.aloha import AlohaReader
from robofeed.formats.lerobot import writer
from robofeed.formats.registry import detect
from robofeed.pipeline import Feed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")

DATA = fakes.episodes([5, 9, 1, 7], cameras=1)


def files(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def forks():
    return ProcessPoolExecutor(2, multiprocessing.get_context("fork"))


class MortalReader(AlohaReader):
    """Notes whose frames it reads. While `victim` exists, the third episode's kill the process."""

    def read(self, episode, key, steps, out):
        if "images" in key and len(steps) == episode.length:
            with Path("read").open("a") as log:
                log.write(episode.id[-6])
            if episode.id == "episode_2.hdf5" and Path("victim").exists():
                os.kill(os.getpid(), signal.SIGKILL)
        super().read(episode, key, steps, out)


def mortal(version="v3.0", fps=5, crf=None, **options):
    return Feed(MortalReader, "data", num_threads=1, **options).export("out", version, fps, crf=crf)


def kill(work, *arguments):
    Path("victim").touch()
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    Path("victim").unlink()


def assert_no_dataset(folder):
    assert not Path(folder, "meta").exists()
    with pytest.raises(DatasetError, match="format: expected one of"):
        detect(folder)


@pytest.fixture
def root():
    return fakes.write_aloha(Path("data"), DATA)


@pytest.mark.parametrize("version", ["v3.0", "v2.1"])
def test_a_killed_export_is_no_dataset_and_goes_on_to_the_same_bytes(root, version):
    kill(mortal, version)
    assert_no_dataset("out")
    assert Path("read").read_text() == "012"
    mortal(version)
    assert Path("read").read_text() == "01223"
    assert files("out") == files(Feed(root=root).export("whole", version, 5))


def test_a_finished_part_that_has_lost_a_file_is_written_again(root):
    kill(mortal)
    next(Path("out").rglob("file-000.mp4")).write_bytes(b"")
    assert files(mortal()) == files(Feed(root=root).export("whole", fps=5))
    assert Path("read").read_text() == "012023"


@pytest.mark.parametrize("moved", [1, 2])
def test_a_kill_while_the_folders_move_into_place(root, moved):
    def work():
        def rename(path, target):
            if len(list(Path("out").glob("[!.]*"))) == moved:
                os.kill(os.getpid(), signal.SIGKILL)
            os.rename(path, target)  # noqa: PTH104

        Path.rename = rename
        Feed(root=root).export("out", fps=5)

    kill(work)
    assert_no_dataset("out")
    feed = Feed(root=root)
    assert files(feed.export("out", fps=5)) == files(feed.export("whole", fps=5))


def test_other_options_or_data_are_noticed_and_the_finished_parts_stay(root):
    kill(mortal)
    before = {path: content for path, content in files("out").items() if path.name != "lock"}
    for options, what in [
        ({"version": "v2.1"}, "the version"),
        ({"fps": 6}, "the rate"),
        ({"crf": 30}, "the codec or crf"),
        ({"image_size": (6, 8)}, "the features"),
        ({"default_task": "stack"}, "the tasks"),
        ({"shift": {"action": 1}}, "the episodes"),
        ({"keys": {"action": "action[1,0]"}}, "the source"),
    ]:
        with pytest.raises(DatasetError, match=f"a change of {what}.*delete .*out/.unfinished"):
            mortal(**options)
    edited = fakes.Episode(DATA[0].states, DATA[0].actions, [DATA[0].frames[0] // 2])
    fakes.write_aloha_file(root / "episode_0.hdf5", edited)
    with pytest.raises(DatasetError, match=r"a change of the source\."):
        mortal()
    assert before.items() <= files("out").items()


def test_a_broken_frame_is_named_and_leaves_no_dataset():
    root = fakes.write_lerobot(Path("data"), DATA)
    column = [{"bytes": fakes.png(fakes.frame(0, 0)), "path": None}] * 21
    cut = {"bytes": column[0]["bytes"][:40], "path": None}
    fakes.edit_table(next(root.glob("data/*/*")), **{"observation.images.0": [*column, cut]})
    with pytest.raises(DatasetError, match="step 6: expected an encoded image"):
        Feed(root=root).export("out")
    assert_no_dataset("out")


@pytest.mark.parametrize("limit_in", ["rows", "video"])
def test_a_full_disk_is_an_error_and_the_export_goes_on_afterwards(limit, limit_in):
    import resource

    data = fakes.episodes([4], 0)
    data[0].frames = [np.random.default_rng(0).integers(0, 256, (4, 96, 96, 3), np.uint8)]
    feed, usual = Feed(root=fakes.write_aloha(Path("data"), data)), resource.RLIMIT_FSIZE
    whole = feed.export("whole", fps=5, crf=0)
    before = resource.getrlimit(usual)
    limit(usual, 1000 if limit_in == "rows" else 20_000)
    with pytest.raises(DatasetError, match="to write there.*too large.*Finished parts are kept"):
        try:
            feed.export("out", fps=5, crf=0)
        finally:
            resource.setrlimit(usual, before)
    assert files(feed.export("out", fps=5, crf=0)) == files(whole)


def test_two_exports_do_not_share_a_folder(root):
    Path("out/.unfinished").mkdir(parents=True)
    with FileLock("out/.unfinished/lock"), pytest.raises(DatasetError, match="another running"):
        mortal()


# A loose file of these formats makes no dataset of its folder.
@pytest.mark.parametrize(
    "name", sorted(fakes.WRITERS.keys() - {"robomimic", "d4rl", "maniskill", "arrays"})
)
def test_it_writes_into_no_dataset(root, name):
    before = files(other := fakes.WRITERS[name](Path.cwd() / "other", DATA))
    Path("link").symlink_to(other)
    for out in ("other", "other/new/export", "link/export"):
        with pytest.raises(DatasetError, match="a folder of its own, found .*the dataset .*other"):
            Feed(root=root).export(out, fps=5)
    assert files(other) == before


def test_it_writes_into_no_folder_that_its_source_links_to():
    root = fakes.write_robomimic(Path("data"), DATA)
    (other_disk := Path("other disk").absolute()).mkdir()
    (root / "more").symlink_to(other_disk)
    with pytest.raises(DatasetError, match="one inside the dataset .*data"):
        Feed(root=root).export("data/more/export", fps=5)
    assert not any(other_disk.iterdir())


def test_it_writes_neither_into_its_source_nor_over_files_but_beside_them():
    root = fakes.write_robomimic(Path("data"), DATA)
    Path("used").mkdir()
    Path("used/notes.txt").write_text("mine")
    for out, message in [
        ("data/export", "one inside the dataset"),
        ("used", "no files, found 'notes.txt'"),
        ("used/notes.txt", "a folder, found a file"),
        ("used/notes.txt/out", "to write there"),
        ("s3://bucket/out", "a folder's path, found a URL"),
        ("", "a folder's path, found none"),
    ]:
        with pytest.raises(DatasetError, match=message):
            Feed(root=root).export(out, fps=5)
    assert files("used") == {Path("notes.txt"): b"mine"}
    (out := Path("data/données [1]")).mkdir()
    (out / ".gitattributes").write_text("mine")
    assert detect(Feed(root=root / "demos.hdf5").export(out, fps=5)) == "lerobot"
    assert (out / ".gitattributes").read_text() == "mine"


def test_processes_a_bucket_and_options_that_cannot_travel_give_the_same_bytes(s3, caplog):
    root = fakes.write_lerobot(Path("data").absolute(), DATA, video={}, per_file=2)
    expected = files(Feed(root=root, num_threads=1).export("plain"))
    remote = Feed("lerobot", s3.upload(root), storage_options=s3.options)
    with forks() as executor:
        assert files(remote.export("remote", executor=executor)) == expected
        local = Feed(root=root, include=lambda _, lock=threading.Lock(): True)  # noqa: B008
        assert files(local.export("local", executor=executor)) == expected
    assert "export: this process works alone" in caplog.text


def test_a_long_episode_is_never_held_whole(monkeypatch):
    monkeypatch.setattr(writer, "BLOCK_BYTES", 2**17)
    data = fakes.episodes([600], 1, (64, 64))
    feed = Feed(root=fakes.write_aloha(Path("data"), data), num_threads=1)
    feed.export("first", fps=30)
    tracemalloc.start()
    try:
        feed.export("out", fps=30, codec="png")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A file's write buffer is the same for any length.
    assert peak - 2**23 < data[0].frames[0].nbytes / 4


def test_the_command_takes_a_config_and_every_option(root, capsys, caplog):
    options = {"root": "data", "val_fraction": 0.25, "default_task": "stack"}
    Path("config.yaml").write_text(
        yaml.safe_dump({"data": {"class_path": "aloha", "init_args": options}})
    )
    command = ["export", "config.yaml", "--out", "out", "--version", "v2.1", "--workers=2"]
    assert main(command) == 2
    assert "--fps" in capsys.readouterr().err
    command += [
        "--fps=50",
        "--crf=30",
        "--split=train",
        "--features",
        "action",
        "--data.max_episodes=3",
    ]
    assert main(command) == 0
    assert "Wrote 2 episodes" in caplog.text
    chosen = {"crf": 30, "split": "train", "features": ["action"]}
    assert files("out") == files(
        Feed(**options, max_episodes=3).export("same", "v2.1", 50, **chosen)
    )
    assert main(command) == 2
    assert "found the dataset" in capsys.readouterr().err
