"""Datasets inside a zip or tar file."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fakes
import numpy as np
import pytest
from helpers import all_samples

from robofeed.datamodules import create
from robofeed.episodes import ACTION, DatasetError
from robofeed.storage.remote import clients, located


def packed(folder, kind, name="cups"):
    """Its URL. All its files have one time, as in an archive that is made to be reproduced."""
    for path in folder.rglob("*"):
        os.utime(path, (10**9, 10**9))
    return f"{kind}://{name}::file://{shutil.make_archive(str(folder), kind, folder, name)}"


def filled(folder, first=0):
    (folder / "cups").mkdir(parents=True, exist_ok=True)
    for number in range(16):
        (folder / "cups" / str(number)).write_bytes(bytes([first + number]) * 2**16)
    return folder


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_threads_get_each_files_own_bytes(tmp_path, kind):
    client = clients.client_for(packed(filled(tmp_path / "a"), kind), {})
    found = client.find(client.root())
    names = [f"cups/{number}" for number in range(16)] * 40
    with ThreadPoolExecutor(16) as pool:
        contents = pool.map(lambda name: set(client.read(name, found[name], 0, 2**16)), names)
    assert list(contents) == [{number} for number in range(16)] * 40


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_that_is_written_again_gives_an_error_and_then_the_new_data(tmp_path, kind):
    root = located(url := packed(filled(tmp_path / "a"), kind), "root")
    assert (root / "0").read_bytes()[0] == 0
    packed(filled(tmp_path / "a", first=100), kind)
    with pytest.raises(DatasetError, match="replaced or removed"):
        (root / "1").read_bytes()
    assert (located(url, "root") / "0").read_bytes()[0] == 100


def test_two_archives_with_the_same_names_sizes_and_times_are_two_datasets(tmp_path):
    urls = []
    for number, episode in enumerate(fakes.episodes([4, 4], cameras=0)):
        fakes.write_aloha(tmp_path / str(number) / "cups", [episode])
        urls.append(packed(tmp_path / str(number), "tar"))
    firsts = [all_samples("aloha", root)[ACTION][::4, 0, 0] for root in (*urls, urls)]
    assert np.concatenate(firsts).tolist() == [0, -1, 0, -1]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("simplecache::memory://cups", "drop `simplecache::`"),
        ("zip://feature_cache::a.zip", "BadZipFile"),
    ],
)
def test_a_url_that_cannot_work_is_not_taken_for_an_outage(url, message):
    Path("a.zip").write_text("no archive")
    with pytest.raises(DatasetError, match=f"that fsspec takes, found .*{message}"):
        create("aloha", root=url).setup("fit")
