import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from itertools import count
from pathlib import Path
from threading import Timer

import fakes
import pytest

from robofeed.cli import main
from robofeed.datamodules import create
from robofeed.episodes import DatasetError
from robofeed.storage.labels import Labels
from robofeed.viewer.viewer import Viewer

FILE = Path("labels.csv")


@pytest.fixture
def root(tmp_path):
    return fakes.write_lerobot(tmp_path / "lab/data", fakes.episodes(cameras=0))


@pytest.fixture
def data(root):
    return create("lerobot", root=root)


def test_labels_are_saved_at_once_for_the_option_and_for_the_next_start(serve, data, root):
    client = serve(data)
    for change in (
        ("3", "keep", False),
        ("4", "score", 5),
        ("4", "note", "=1+1"),
        ("5", "keep", True),
    ):
        client.label(*change)
    assert FILE.read_text("utf-8-sig") == "id,keep,score,note\n3,false,,\n4,,5,'=1+1\n5,true,,\n"
    labelled = create("lerobot", root=root, labels=FILE)
    assert labelled.table.note[4] == "=1+1"
    again = serve(labelled, labels=None)
    assert again.column("id", where="keep OR score > 4") == ["4", "5"]
    again.label("5", "keep", None)
    assert again.column("keep")[3:6] == client.column("keep")[3:6] == [False, None, None]


def test_the_files_other_rows_and_columns_and_its_spelling_stay(serve, root):
    before = "Batch of May\nID;Weight;Keep\n1;0,50;1\n2;N/A;0\nelsewhere;1,25;\n"
    Path("real.csv").write_text(before)
    Path("real.csv").chmod(0o640)
    FILE.symlink_to("real.csv")
    client = serve(create("lerobot", root=root, exclude=[2]))
    assert "unknown ones: 'elsewhere'" in client.get("status")["notice"]
    client.label("1", "keep", False)
    assert client.label("1", "note", "1.234") == {"keep": 0, "score": None, "note": "1.234"}
    rows = "1;0,50;0;;1.234\n2;N/A;0;;\nelsewhere;1,25;;;\n"
    assert Path("real.csv").read_text() == "Batch of May\nID;Weight;Keep;score;note\n" + rows
    assert FILE.is_symlink() and FILE.stat().st_mode & 0o777 == 0o640


def test_the_notice_of_unknown_ids_follows_the_file(serve, data):
    client = serve(data)
    FILE.write_text("id,keep\n1.00E+01,FALSE\n")
    assert "unknown ones: '1.00E+01'" in client.get("status")["notice"]
    FILE.write_text("id,keep\n10,FALSE\n")
    assert client.get("status")["notice"] is None


def test_a_note_reads_back_as_it_was_typed(serve, data):
    client = serve(data)
    for episode, note in enumerate(["None", "007", "'=x", "\uff12\u56de\u76ee", "5 cm \u2212 1"]):
        assert client.label(str(episode), "note", note)["note"] == note


def test_a_note_does_not_replace_one_that_its_writer_has_not_seen(serve, data):
    client = serve(data)
    client.label("0", "note", "first")
    assert client.label("0", "note", "second", 409)["note"] == "first"
    assert client.label("0", "note", "second", was="first")["note"] == "second"


@pytest.mark.parametrize(
    ("content", "change", "message"),
    [
        ('id,note\n0,"open\n', ("keep", True), "unexpected end of data"),
        ("id,keep\n1,maybe\n", ("keep", True), "expected to read True back"),
        ("id;score;mass\n0;0,5;\n1;;1.250\n", ("score", 1), "decimals or thousands"),
        ("id\n", ("score", 6), "from 1 to 5"),
        ("id\n", ("length", 1), "one of"),
        ("id\n", ("note", "x" * 2001), "up to 2,000"),
    ],
)
def test_a_change_that_would_spoil_the_file_is_refused(serve, data, content, change, message):
    client = serve(data)
    FILE.write_text(content)
    assert message in client.label("0", *change, 422)["error"]
    assert FILE.read_text() == content and len(client.column("id")) == 12


def test_a_read_only_file_is_not_replaced(serve, data):
    FILE.write_text("id\n")
    FILE.chmod(0o444)
    assert "read-only" in serve(data).label("0", "keep", True, 422)["error"]


def test_labels_never_go_into_the_dataset(data, root, monkeypatch):
    Path("link").symlink_to(root)
    for path in (root / "labels.csv", "link/meta/labels.csv"):
        with pytest.raises(DatasetError, match="a file outside the dataset"):
            Viewer(data.feed, path)
    assert Viewer(data.feed).labels.path.match(f"{Path.cwd()}/lab-data-*.labels.csv")
    monkeypatch.chdir(root / "meta")
    assert Viewer(data.feed).labels.path.match(f"{root.parent}/lab-data-*.labels.csv")


def test_a_config_may_name_labels_that_do_not_exist_yet(serve, root):
    serve(create("lerobot", root=root, labels="new/own.csv"), labels=None).label("0", "score", 2)
    assert Labels.read("new/own.csv").columns["score"] == {"0": 2}


def test_the_command_names_a_port_that_is_taken(root, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["view", str(root), "--port", str(taken.getsockname()[1])]) == 2
    assert "port: expected a free one" in capsys.readouterr().err


def test_two_processes_lose_nothing_and_a_kill_leaves_all_that_was_confirmed(
    serve, data, root, client_of
):
    command = [sys.executable, "-m", "robofeed.cli", "view", root, "--port=0", "--labels", FILE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            printed = process.stdout.readline() + process.stdout.readline()
            other, own = client_of(re.search(r"http://\S+", printed)[0]), serve(data)
            changes = [(own, "keep", True), (other, "score", 3)]
            with ThreadPoolExecutor(8) as pool:
                saves = [
                    pool.submit(c.label, i, *new) for i in data.episodes for c, *new in changes
                ]
            assert all(save.result() for save in saves)
            confirmed = int(other.label("0", "note", "0")["note"])
            Timer(0.2, process.kill).start()
            with suppress(OSError, HTTPException):
                for number in count(1):
                    other.label("0", "note", str(number), was=str(confirmed))
                    confirmed = number
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    labels = Labels.read(FILE).columns
    assert labels["keep"] == dict.fromkeys(data.episodes, True)
    assert labels["score"] == dict.fromkeys(data.episodes, 3)
    assert int(labels["note"]["0"]) in (confirmed, confirmed + 1)
    assert own.label("0", "score", 1)["score"] == 1


def test_datasets_whose_paths_end_alike_do_not_share_their_labels(tmp_path):
    roots = [fakes.write_stitched(tmp_path / day / "pick/data") for day in ("monday", "tuesday")]
    Viewer(create("stitched", root=roots[0]).feed).labels.set("0", "keep", False)
    kept = [Viewer(create("stitched", root=root).feed).labels_of("0")["keep"] for root in roots]
    assert kept == [False, None]
