"""Reading from object stores, also on their bad days."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import repeat
from pathlib import Path
from urllib.parse import unquote

import fakes
import fsspec
import numpy as np
import pytest
import stores
from helpers import all_samples, assert_same, everything

from robofeed.cli import main
from robofeed.datamodules import MixtureDataModule, create, detect
from robofeed.episodes import DatasetError
from robofeed.storage.remote import located, pieces, retries

pytestmark = pytest.mark.usefixtures("short_waits")


@pytest.fixture(params=["s3", "web"])
def store(request, root):
    server = request.getfixturevalue(request.param)
    if request.param == "s3":
        server.root = server.upload(root)
    return server


def samples(store, **options):
    return all_samples("aloha", store.root, storage_options=store.options, **options)


def test_a_path_lists_and_reads_as_a_local_one_does(store, root):
    remote = located(store.root, "root", store.options)
    for pattern in ("*", "*_1?.hdf5", "**/*.hdf5", "none/*"):
        names = [
            sorted(str(p.relative_to(top)) for p in top.glob(pattern)) for top in (remote, root)
        ]
        assert names[0] == names[1]
    content, path = (root / "episode_4.hdf5").read_bytes(), remote / "episode_4.hdf5"
    with path.open("rb") as file:
        assert (file.seek(-10, os.SEEK_END), file.read(99)) == (len(content) - 10, content[-10:])
    assert path.read_bytes() == Path(os.fspath(path)).read_bytes() == content
    assert (remote.is_dir(), path.is_dir(), (remote / "x").exists()) == (True, False, False)
    with pytest.raises(PermissionError, match="never written"):
        path.open("wb")


@pytest.mark.parametrize("faults", [[503, 500], [429, 429], ["cut", "cut"], [503, "cut", 429]])
def test_throttling_errors_and_cut_bodies_are_retried(store, root, faults):
    store.faults = iter(faults)
    assert_same(samples(store), all_samples("aloha", root))
    assert list(store.faults) == []


@pytest.mark.parametrize("skip_broken", [False, True])
def test_a_store_that_stays_down_is_an_error_and_leaves_no_verdict(store, root, skip_broken):
    all_samples("aloha", store.root, storage_options=store.options, max_episodes=3)
    store.faults = faults = iter([503] * 100)
    with pytest.raises(
        DatasetError, match=r"expected an answer, found none in 4 tries \(.*Service Unavailable"
    ):
        samples(store, skip_broken=skip_broken)
    assert 100 - len(list(faults)) in (4, 8)
    assert_same(samples(store, skip_broken=skip_broken), all_samples("aloha", root))


@pytest.mark.parametrize("name", sorted(fakes.WRITERS))
def test_an_outage_at_any_request_of_a_start_is_never_taken_for_bad_data(
    name, tmp_path, monkeypatch
):
    monkeypatch.setattr(retries, "WAITS", ())
    monkeypatch.setattr(retries, "DOWN_SECONDS", 0)
    monkeypatch.setattr(pieces, "BLOCK_BYTES", 4096)
    root = fakes.WRITERS[name](tmp_path / "served/cups", fakes.episodes([5, 6, 7]))
    expected = all_samples(name, root)
    with stores.Server(stores.Web, folder=root.parent) as web:
        run = partial(all_samples, name, f"{web.url}/cups", skip_broken=True, num_threads=1)
        run()
        for failing in range(0, count := len(web.served), max(1, count // 6)):
            web.faults = iter([None] * failing + [503])
            try:
                assert_same(run(cache_dir=f"cache{failing}"), expected)
            except DatasetError as error:
                assert "Service Unavailable" in str(error)
                assert_same(run(cache_dir=f"cache{failing}"), expected)


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_a_changed_object_gives_the_old_data_or_an_error(store, root, change, empty_fetched):
    expected, name = all_samples("aloha", root), "episode_4.hdf5"
    options = {"storage_options": store.options, "normalize": {}}
    loader = create("aloha", root=store.root, **options).predict_dataloader()
    assert_same(everything(loader), expected)
    content = bytearray((root / name).read_bytes())
    at = content.index(fakes.frame(4, 0).tobytes())
    content[at] ^= 1
    (root / name).write_bytes(content) if change == "replaced" else (root / name).unlink()
    if isinstance(store, stores.S3):
        store.send("PUT" if change == "replaced" else "DELETE", f"{root.name}/{name}", content)
    assert_same(everything(loader), expected)
    empty_fetched()
    with pytest.raises(
        DatasetError, match=f"{name}: store: .* replaced or removed since. Start again"
    ):
        everything(loader)
    assert_same(samples(store), all_samples("aloha", root))


def test_a_wrong_secret_a_missing_bucket_and_a_wrong_path_are_told_apart(s3, root):
    url = s3.upload(root)
    for wrong, options, message in [
        (url, s3.options | {"key": "another"}, "credentials are wrong"),
        (url, {"endpoint_url": s3.url}, "credentials are wrong, absent"),
        (
            "s3://no-such-bucket/cups",
            s3.options,
            "a bucket or repository, found that it does not exist",
        ),
        (f"{url}s", s3.options, "root: expected a file or folder, found nothing"),
        (url, s3.options | {"secert": "x"}, "`storage_options` that fsspec takes.*secert"),
        ("s4://lab/cups", {}, "Protocol not known"),
    ]:
        with pytest.raises(DatasetError, match=message):
            create("aloha", root=wrong, storage_options=options).setup()


def test_a_server_that_falls_silent_is_asked_again(web, root, monkeypatch):
    monkeypatch.setattr("robofeed.storage.remote.web.SILENT_SECONDS", 0.5)
    web.faults = iter(["silent"] * 4)
    with pytest.raises(DatasetError, match=r"none in 4 tries \(\w*Timeout"):
        samples(web)


def test_labels_at_a_url_are_refused_for_that_reason(web):
    with pytest.raises(DatasetError, match="labels: path: expected a file on a disk, found a URL"):
        samples(web, labels=f"{web.url}/labels.csv")


def test_a_server_without_ranges_sends_each_file_once(web, root):
    web.serves_ranges = False
    assert_same(samples(web), all_samples("aloha", root))
    assert web.bytes_of() <= 2 * sum(path.stat().st_size for path in root.iterdir())


def test_a_single_file_finds_the_files_beside_it(s3, tmp_path):
    folder = fakes.write_stitched(tmp_path / "dppo")
    ranges = {
        "obs_min": [0.0] * 3,
        "obs_max": [2.0] * 3,
        "action_min": [0.0] * 2,
        "action_max": [4.0] * 2,
    }
    np.savez(folder / "normalization.npz", **ranges)
    data = create("stitched", root=f"{s3.upload(folder)}/train.npz", storage_options=s3.options)
    assert data.data.traits.stored_ranges["action"] == ([0, 0], [4, 4])


def test_the_hub_is_read_at_the_commit_that_the_run_started_with(tmp_path, empty_fetched):
    old = fakes.write_lerobot(tmp_path / "old")
    new = fakes.write_lerobot(tmp_path / "new", fakes.episodes([4, 5]))
    with stores.Server(stores.Hub, commits={"a" * 40: old}) as hub:
        options = {"storage_options": {"endpoint": hub.url, "token": "hf_x"}, "val_fraction": 0}
        assert detect("hf://datasets/lab/cups", options["storage_options"]) == "lerobot"
        data = create("lerobot", root="hf://datasets/lab/cups", normalize={}, **options)
        assert len(data.episodes) == len(fakes.LENGTHS)
        hub.commits["b" * 40] = new
        empty_fetched()
        assert_same(everything(data.predict_dataloader()), all_samples("lerobot", old))
        for url, folder in (("lab/cups", new), (f"lab/cups@{'a' * 40}", old)):
            assert_same(
                all_samples("lerobot", f"hf://datasets/{url}", **options),
                all_samples("lerobot", folder),
            )
        with pytest.raises(DatasetError, match="does not exist"):
            create("lerobot", root="hf://datasets/lab/mugs", **options).setup()


def test_any_other_file_system_is_checked_after_each_read(root, empty_fetched):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/{root.parent.parent.name}/{p.name}": p.read_bytes() for p in root.iterdir()})
    url, expected = f"memory://{root.parent.parent.name}", all_samples("aloha", root)
    loader = create("aloha", root=url, normalize={}).predict_dataloader()
    assert_same(everything(loader), expected)
    memory.pipe(f"{url}/episode_0.hdf5", (root / "episode_1.hdf5").read_bytes())
    empty_fetched()
    with pytest.raises(DatasetError, match="replaced or removed"):
        everything(loader)
    archive = shutil.make_archive("cups", "zip", root.parent, root.name)
    for other in (f"file://{root}", f"zip://{root.name}::{archive}"):
        assert_same(all_samples("aloha", other), expected)


def test_a_mixture_and_several_roots_take_urls(s3, root, tmp_path):
    other = fakes.write_lerobot(tmp_path / "lerobot")
    twin = shutil.copytree(root, tmp_path / "twin")

    def batches(place, **options):
        datasets = {
            "a": create("aloha", root=[place(root), twin]),
            "b": create("lerobot", root=place(other)),
        }
        return list(MixtureDataModule(datasets, **options).train_dataloader())

    assert_same(batches(s3.upload, storage_options=s3.options), batches(str))


@pytest.mark.parametrize("tool", ["inspect", "check", "stats", "preview", "bench", "prepare"])
def test_every_tool_takes_a_url(s3, root, tool, capsys):
    arguments = [tool, s3.upload(root), "--data.storage_options", json.dumps(s3.options)]
    assert (
        main(
            arguments + {"bench": ["--seconds", "0.1"], "prepare": ["--workers", "1"]}.get(tool, [])
        )
        == 0
    )
    printed = "".join(capsys.readouterr())
    assert s3.bytes_of() > 0
    assert stores.SECRET not in printed


def test_a_killed_run_leaves_a_sound_cache(web, root):
    web.faults = (None if len(web.served) < 5 else "cut" for _ in repeat(0))
    code = f"from robofeed.pipeline import Feed; Feed('aloha', {web.root!r}).check()"
    with subprocess.Popen([sys.executable, "-c", code]) as run:
        while len(web.served) < 6 and run.poll() is None:
            time.sleep(0.005)
        run.send_signal(signal.SIGKILL)
    web.faults, kept = iter(()), [name for name, _ in web.served[:5]]
    web.served.clear()
    assert_same(samples(web), all_samples("aloha", root))
    assert not {name for name, _ in web.served}.intersection(kept)


def test_a_damaged_piece_is_fetched_again(web, root):
    samples(web)
    files = [
        p for p in Path(os.environ["ROBOFEED_CACHE"]).rglob("0-*") if re.fullmatch(r"0-\d+", p.name)
    ]
    assert files
    for piece in files:
        os.truncate(piece, 100)
    assert_same(samples(web), all_samples("aloha", root))


def test_roots_that_differ_only_in_their_store_keep_all_episodes(tmp_path):
    root = fakes.write_aloha(tmp_path / "cups", fakes.episodes([3], cameras=0))
    fsspec.filesystem("memory").put(str(root), str(root), recursive=True)
    found = create("aloha", root=[root, f"memory://{root}"]).episodes
    assert found == [f"{store}{root}/episode_0.hdf5" for store in ("file", "memory")]


def test_a_folders_marker_does_not_hide_its_episodes(s3, tmp_path):
    for day in ("day1", "day2"):
        fakes.write_aloha(tmp_path / "cups" / day, fakes.episodes([3], cameras=0))
    url = s3.upload(tmp_path / "cups")
    s3.send("PUT", "cups/day2")
    found = create("aloha", root=url, storage_options=s3.options).episodes
    assert found == ["day1/episode_0.hdf5", "day2/episode_0.hdf5"]


class OddPages(stores.Web):
    """Names are escaped only as HTML needs, and a folder gets its slash by a redirect."""

    def answer(self):
        path = self.server.folder / unquote(self.path).strip("/")
        if not path.is_dir():
            return super().answer()
        if not self.path.endswith("/"):
            return 301, {"Location": f"{self.path}/"}, b""
        names = [child.name.replace("&", "&amp;") for child in path.iterdir()]
        page = "".join(f'<A class=x HREF="{name}">x</A>' for name in ("..", "/", *names))
        return 200, {"Content-Type": "text/html"}, page.encode()


def test_an_index_page_may_write_its_links_in_any_valid_way(tmp_path):
    names = ["it's monday/0.hdf5", "pick&place.hdf5", "tuesday/late/0.hdf5"]
    for name in names:
        fakes.write_aloha_file(tmp_path / "cups" / name, fakes.episodes([3], cameras=0)[0])
    with stores.Server(OddPages, folder=tmp_path) as server:
        assert create("aloha", root=f"{server.url}/cups").episodes == names


def test_a_cache_dir_that_is_a_file_is_not_blamed_on_the_data(web):
    Path("taken").touch()
    with pytest.raises(DatasetError, match="cannot keep fetched data"):
        create("aloha", root=web.root, cache_dir="taken").setup("fit")
