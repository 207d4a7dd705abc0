"""The cache's limit, its leases, and `robofeed cache`."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import fakes
import numpy as np
import pytest
import stores
from helpers import all_samples, assert_same, everything

from robofeed.cli import main
from robofeed.datamodules import create
from robofeed.episodes import DatasetError
from robofeed.storage import Cache
from robofeed.storage.eviction import UNFINISHED, bytes_in
from robofeed.storage.parts import Parts

HOLDER = """
import sys
from robofeed.storage import Cache
cache = Cache()
cache.file("held", lambda file: file.write(b"h" * 1000))
print(flush=True)
cache.file("begun", lambda file: (file.write(b"b" * 1000), file.flush(), print(flush=True), input()))
"""


def add(name, limit=10**9):
    """A table of 1,000 bytes that says its name. The cache that holds it is given back."""
    cache = Cache(limit=limit)
    cache.array(name, (1000,), "uint8", lambda: [np.full(1000, ord(name), np.uint8)])
    return cache


def kept():
    files = [path for pattern in ("*.bin", "*.partial") for path in Cache().folder.rglob(pattern)]
    return "".join(sorted(path.read_text()[0] for path in files))


def report(capsys, *arguments):
    assert main(["cache", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        (5, 5),
        ("200GB", 200e9),
        (" 200 gb", 200e9),
        ("1.5TiB", 1.5 * 2**40),
        ("500m", 5e8),
        (2e16, 2e16),
    ],
)
def test_a_size_is_read_as_people_type_it(typed, size):
    assert bytes_in(typed) == size


@pytest.mark.parametrize("typed", ["1,5GB", "-1", "lots", True, "GB", float("inf")])
def test_another_size_is_refused_at_once(typed):
    with pytest.raises(DatasetError, match="cache_limit: expected bytes, or a size such as"):
        create("aloha", root="absent", cache_limit=typed)


def test_what_was_used_longest_ago_goes_first():
    for name in "abcad":
        add(name, 3500)
    assert kept() == "acd"


def test_what_is_in_use_stays_and_an_entry_that_cannot_fit_is_refused():
    held = [add(name, 2500) for name in "ab"]
    with pytest.raises(
        DatasetError, match="cache_limit: expected room for 1 kB more, .* found 2.5 kB"
    ):
        add("c", 2500)
    assert kept() == "ab"
    del held[1]
    gc.collect()
    add("c", 2500)
    assert kept() == "ac"


def test_another_process_keeps_what_it_uses_or_writes_until_it_is_killed(capsys):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        holder.stdout.readline(), holder.stdout.readline()
        add("a")
        assert report(capsys, "prune")["freed"] >= 1000
        assert kept() == "bh"
        holder.kill()
    assert report(capsys, "prune")["contents"] == []
    assert kept() == ""


def test_a_forked_child_neither_drops_nor_keeps_its_parents_leases(capsys):
    cache = add("a")
    if not (child := os.fork()):
        del cache
        gc.collect()
        os._exit(0)
    os.waitpid(child, 0)
    report(capsys, "prune")
    assert kept() == "a"


def test_pruning_heeds_a_size_and_an_age_and_leaves_other_files(capsys):
    for name in "abc":
        add(name)
    (theirs := Cache().folder / "notes.txt").write_text("mine")
    assert report(capsys, "prune", "--older-than", "1")["freed"] == 0
    for mistake in (["--keep", ""], ["--older-than", "nan"], ["--older-than", "-1"]):
        assert (main(["cache", "prune", *mistake]), kept()) == (2, "abc")
    report(capsys, "prune", "--keep", "2.5kB")
    assert kept() == "bc"
    report(capsys, "prune")
    assert (kept(), theirs.read_text()) == ("", "mine")
    assert main(["cache", "--keep", "1GB"]) == 2


def test_the_list_names_each_fetched_dataset_and_a_run_survives_pruning(tmp_path, capsys):
    stores.reach_nothing_else()
    root = fakes.write_aloha(tmp_path / "served/cups")
    with stores.Server(stores.Web, folder=root.parent) as web:
        loader = create("aloha", root=f"{web.url}/cups", normalize={}).predict_dataloader()
        batches = everything(loader)
        listed = report(capsys)
        sizes = {own["what"]: own["bytes"] for own in listed["contents"]}
        assert sizes[f"{web.url}/cups"] == web.bytes_of()
        assert listed["bytes"] == sum(
            p.stat().st_size for p in Cache().folder.rglob("*") if p.is_file()
        )
        assert main(["cache"]) == 0
        assert f"{web.url}/cups" in capsys.readouterr().out
        left = {own["what"]: own["bytes"] for own in report(capsys, "prune")["contents"]}
        assert left == {own["what"]: own["in_use"] for own in listed["contents"] if own["in_use"]}
        assert_same(everything(loader), batches)
    assert_same(batches, all_samples("aloha", root))


def test_the_parts_of_a_preparation_stay_until_it_has_ended(capsys):
    parts = Parts(Cache(), "facts", np.array([0, 1, 2]), lambda *_: [np.zeros(9)])
    parts.write(0, 1)
    report(capsys, "prune")
    assert parts.missing() == [(1, 2)]
    del parts
    assert [own["what"] for own in report(capsys)["contents"]] == ["parts of a preparation"]
    assert report(capsys, "prune")["contents"] == []


def test_an_absent_cache_is_empty_and_is_not_made(capsys):
    assert report(capsys, "prune", "--dir", "absent")["bytes"] == 0
    assert not Path("absent").exists()


def test_a_new_entry_lists_only_the_folder_of_unfinished_ones(monkeypatch):
    cache, listed = Cache(), set()
    for name in ("scandir", "listdir"):
        lister = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, own=lister: listed.add(Path(path)) or own(path))
    assert [cache.json(number, lambda n=number: -n) for number in range(3)] == [0, -1, -2]
    assert listed <= {cache.folder / UNFINISHED}
    assert list(os.scandir(cache.folder)) and cache.folder in listed
