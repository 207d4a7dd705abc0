"""`prepare` on threads, processes and a Dask cluster, against a plain start in another cache."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
import yaml
from distributed import Client, LocalCluster
from encoders import Logged, calls
from helpers import TESTS, assert_same, everything, show_to_children
from opened_files import OpenedFiles

from robofeed.cli import main
from robofeed.collate import ActCollator, WindowCollator
from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, LATENT, STATE, DatasetError
from robofeed.formats.aloha import AlohaReader
from robofeed.pipeline import Feed
from robofeed.transforms import TrimIdle, statistics

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and inotify")

DATA = fakes.episodes([5, 9, 1, 7, 12])
# With batches of 2, a part of the embeddings is one of these episodes.
EVEN = fakes.episodes([16] * 6, cameras=1)
ALL_BATCHES = [(episode, step) for episode in range(6) for step in range(0, 16, 2)]
WRITERS = fakes.WRITERS | {
    "lerobot": partial(fakes.write_lerobot, video={}, per_file=2),
    "robomimic": partial(fakes.write_robomimic, compression="gzip"),
}


def forks(count=2):
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    addresses = {"host": "127.0.0.1", "dashboard_address": None}
    addresses["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    workers = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0}
    folder = str(tmp_path_factory.mktemp("dask"))
    with (
        LocalCluster(**addresses, **workers, local_directory=folder) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def results(data):
    """All that a run gets, without a file that it would not open itself."""
    state = data.state_dict()
    stats = [own["stats"] for own in state.get("datasets", {"": state}).values()]
    return stats, everything(data.predict_dataloader())


def entries(cache):
    paths = (path for path in Path(cache).rglob("*") if path.suffix in (".bin", ".data", ".notes"))
    return {path.name: path.read_bytes() for path in paths}


def tables(cache):
    return {name: content for name, content in entries(cache).items() if ".notes" not in name}


def leftovers(cache):
    return [path for path in Path(cache).glob("*/parts/**/*") if path.is_file()]


def assert_prepares(make, executor):
    """The cache is a plain start's, byte for byte, and a start adds nothing to it."""
    expected = results(make(cache_dir="plain"))
    make(cache_dir="prepared").prepare(executor)
    assert leftovers("prepared") == []
    prepared = entries("prepared")
    assert_same(results(make(cache_dir="prepared")), expected)
    assert entries("prepared") == prepared
    assert tables("prepared") == tables("plain")


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_is_prepared_by_other_processes(tmp_path, name, caplog):
    root = WRITERS[name](tmp_path / "data", DATA)
    options = {"cache_frames": True, "encoder": Logged(str(tmp_path)), "encoder_batch_size": 2}
    make = partial(create, name, root=root, normalize={LATENT: "quantile"}, **options)
    with forks() as executor:
        assert_prepares(make, executor)
        shutil.rmtree("prepared")
        calls(tmp_path)
        make(cache_dir="prepared").prepare(executor)
    here = Counter(process == os.getpid() for process, *_ in calls(tmp_path))
    batches = -(-int(make().data.rows_of(LATENT).sum()) // 2)
    assert batches in (17, 20), "final observations are embedded too"
    assert here == {True: 1, False: batches}, "the caller only tries it on a frame"
    assert "works alone" not in caplog.text


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("aloha", "*.hdf5"), ("lerobot", "[dv]*/**/file-*"), ("rlds", "*.tfrecord*")],
)
def test_a_start_afterwards_opens_no_episode_and_calls_no_encoder(tmp_path, name, pattern):
    root = WRITERS[name](tmp_path / "data", DATA)
    make = partial(create, name, root=root, encoder=Logged(str(tmp_path)), transforms=[TrimIdle()])
    opened = OpenedFiles(root.glob(pattern))
    with opened.events, forks() as executor:
        make().prepare(executor)
        assert opened.since() and calls(tmp_path)
        (data := make()).prepare_data()
        data.setup("fit")
        assert list(data.train_dataloader()) and results(data)
        assert (opened.since(), calls(tmp_path)) == (set(), [])


@pytest.mark.parametrize("cache_frames", [True, "jpeg"])
@pytest.mark.parametrize("kind", ["none", "threads", "processes", "dask"])
def test_any_executor_gives_the_same(tmp_path, kind, cache_frames, request, caplog):
    WRITERS["lerobot"](Path("here"), DATA)
    options = {"cache_frames": cache_frames, "image_size": (6, 10), "shift": {ACTION: 1}}
    options["normalize"] = {ACTION: {"mode": "quantile", "per_step": True}, STATE: "mean_std"}
    make = partial(Feed, "lerobot", "here", collate=ActCollator(3), **options)
    if kind == "dask":
        assert_prepares(make, request.getfixturevalue("client").get_executor(pure=False))
    elif kind == "none":
        assert_prepares(make, None)
    else:
        with ThreadPoolExecutor(3) if kind == "threads" else forks() as executor:
            assert_prepares(make, executor)
    assert "works alone" not in caplog.text


@pytest.mark.parametrize("stats_from", ["each", "pooled", "b"])
def test_a_mixture(tmp_path, client, stats_from, caplog):
    roots = {"a": fakes.write_aloha(Path("a"), DATA), "b": fakes.write_zarr(Path("b"), DATA[1:])}

    def make(**cache):
        options = {"cache_frames": True, "cameras": [0], "normalize": {ACTION: "quantile"}} | cache
        kinds = zip(roots.items(), ["aloha", "zarr"], strict=True)
        datasets = {name: create(kind, root=root, **options) for (name, root), kind in kinds}
        return MixtureDataModule(datasets, stats_from=stats_from, mix_batches=False)

    expected = [feed.stats[ACTION] for feed in make(cache_dir="plain").feed.feeds.values()]
    make(cache_dir="prepared").prepare(client.get_executor())
    prepared = entries("prepared")
    mixture = make(cache_dir="prepared")
    np.testing.assert_equal([f.stats[ACTION] for f in mixture.feed.feeds.values()], expected)
    assert list(mixture.predict_dataloader()) and mixture.state_dict()
    assert entries("prepared") == prepared
    assert "works alone" not in caplog.text


class Counting(Executor):
    """Counts the tasks that it hands on, and keeps their descriptions."""

    def __init__(self, executor):
        self.executor, self.names, self.reprs = executor, Counter(), ""

    def submit(self, function):
        self.names[function.func.__name__] += 1
        self.reprs += repr(function)
        return self.executor.submit(function)


def test_quantiles_of_many_columns_are_found_in_several_tasks(tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=(500, 7)).astype(np.float32)
    root = fakes.write_stitched(tmp_path, fakes.episodes([300, 200], cameras=0), states=values)
    expected = dict(Feed("stitched", root, val_fraction=0, cache_dir="plain").stats)
    # Room for the tails of three columns. The real limit would take gigabytes of data.
    monkeypatch.setattr(statistics, "_MOST_TAIL_VALUES", 18)
    with forks() as executor:
        (feed := Feed("stitched", root, val_fraction=0)).prepare(counting := Counting(executor))
    np.testing.assert_equal(dict(feed.stats), expected)
    assert counting.names["write_part"] == (1 + 3) + (1 + 1)


def test_broken_episodes_are_skipped_or_named_as_at_any_start(tmp_path):
    root = fakes.write_aloha(tmp_path, DATA)
    (root / "episode_1.hdf5").write_bytes(b"cut")
    make = partial(create, "aloha", root=root, cache_frames=True, max_episodes=3)
    with forks() as executor:
        with pytest.raises(DatasetError, match="episode_1.hdf5"):
            make().prepare(executor)
        assert_prepares(partial(make, skip_broken=True), executor)


def test_statistics_of_another_root(tmp_path):
    roots = fakes.write_aloha(Path("a"), DATA[:2]), fakes.write_aloha(Path("b"), DATA)
    with forks() as executor:
        assert_prepares(partial(create, "aloha", root=roots[0], stats_dir=roots[1]), executor)


class LoggedReader(AlohaReader):
    def list_episodes(self):
        with (self.root / "listings").open("a") as file:
            file.write(f"{os.getpid()}\n")
        return super().list_episodes()


def test_a_worker_opens_the_dataset_once_and_no_task_shows_a_secret(tmp_path):
    root = fakes.write_aloha(tmp_path, DATA)
    with forks(1) as executor:
        feed = Feed(LoggedReader, root, cache_frames=True, storage_options={"secret": "hunter2"})
        feed.prepare(counting := Counting(executor))
        worker = executor.submit(os.getpid).result()
    assert (root / "listings").read_text().split().count(str(worker)) == 1
    assert [counting.names[name] for name in ("index", "check")] == [5, 5]
    assert "hunter2" not in counting.reprs


def test_what_cannot_be_sent_runs_in_the_caller(tmp_path, caplog):
    root, lock = fakes.write_aloha(tmp_path / "data", DATA), threading.Lock()
    (encoder := Logged(str(tmp_path))).lock = lock
    make = partial(create, "aloha", root=root, cache_frames=True)
    with forks() as executor:
        assert_prepares(partial(make, include=lambda _: not lock.locked()), executor)
        assert "works alone on a dataset, since its options do not pickle" in caplog.text
        (data := make(encoder=encoder)).prepare(counting := Counting(executor))
    assert {process for process, *_ in calls(tmp_path)} == {os.getpid()}
    assert counting.names["write_part"] >= 10, "workers still decode the frames"
    assert results(data) and calls(tmp_path) == []


SCALE = [1.0]


def scaled(frames):
    return frames * SCALE[0]


def test_workers_with_other_code_leave_it_to_the_caller(tmp_path, caplog):
    root, encoder = fakes.write_aloha(tmp_path, DATA), torch.nn.AvgPool2d(4)
    with forks() as executor:
        executor.submit(int).result()
        SCALE[0] += 1
        make = partial(create, "aloha", root=root, encoder=encoder, transforms=[scaled])
        assert_same(
            results(make(cache_dir="plain")), (make().prepare(executor), results(make()))[1]
        )
    assert "since workers find other code" in caplog.text


def test_workers_that_see_other_folders_are_named(tmp_path):
    """`/proc/self/cwd` is one path that leads each process to a folder of its own."""
    for place in (Path(), tmp_path):
        fakes.write_aloha(place / "data", DATA)
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, os.chdir, (tmp_path,)) as executor:
        with pytest.raises(DatasetError, match="expected workers that share this cache folder"):
            Feed("aloha", "data", cache_dir="/proc/self/cwd/cache").prepare(executor)
        with pytest.raises(DatasetError, match="expected workers to see the caller's episodes"):
            Feed("aloha", "/proc/self/cwd/data").prepare(executor)
    with pytest.raises(DatasetError, match=r"found a int.*get_executor\(pure=False\)"):
        Feed("aloha", "data").prepare(4)


def embedding(folder, **options):
    encoder = Logged(str(folder), fatal=(3, 6))
    options |= {"encoder": encoder, "encoder_batch_size": 2, "collate": WindowCollator()}
    return create("aloha", root=folder / "data", **options)


def batches_embedded(folder):
    return Counter((e, step) for process, e, step in calls(folder) if process != os.getpid())


def finished_episodes():
    names = (path.name.partition("-") for path in leftovers(os.environ["ROBOFEED_CACHE"]))
    return {int(start) // 16 for start, _, stop in names if start.isdigit() and stop.isdigit()}


def test_a_lost_worker_loses_only_its_task(tmp_path, client):
    fakes.write_aloha(tmp_path / "data", EVEN)
    (tmp_path / "victim").touch()
    embedding(tmp_path).prepare(client.get_executor(pure=False))
    lost = [(3, 0), (3, 2), (3, 4), (3, 6)]
    assert batches_embedded(tmp_path) == Counter(ALL_BATCHES + lost)
    assert_same(results(embedding(tmp_path)), results(embedding(tmp_path, cache_dir="plain")))


def test_a_broken_pool_says_so_and_the_next_run_goes_on(tmp_path):
    fakes.write_aloha(tmp_path / "data", EVEN)
    (tmp_path / "victim").touch()
    with forks(1) as executor, pytest.raises(DatasetError, match="Finished parts are kept"):
        embedding(tmp_path).prepare(executor)
    assert calls(tmp_path) and finished_episodes() == {0, 1, 2}
    with forks() as executor:
        embedding(tmp_path).prepare(executor)
    assert batches_embedded(tmp_path) == Counter(ALL_BATCHES[24:])
    assert leftovers(os.environ["ROBOFEED_CACHE"]) == []


@pytest.mark.parametrize("where", ["--dask", "--workers"])
def test_a_killed_command_goes_on_where_it_stopped(tmp_path, client, where, capsys):
    root = fakes.write_aloha(tmp_path / "data", EVEN)
    encoder = {"class_path": "encoders.Logged"}
    encoder["init_args"] = {"folder": str(tmp_path), "fatal": [3, 6]}
    options = {"root": str(root), "encoder": encoder, "encoder_batch_size": 2}
    config = {"data": {"class_path": "aloha", "init_args": options}}
    Path("config.yaml").write_text(yaml.safe_dump(config))
    command = ["prepare", "config.yaml", where]
    command.append(client.scheduler.address if where == "--dask" else "2")
    show_to_children(TESTS)
    run = subprocess.Popen([sys.executable, "-m", "robofeed.cli", *command], stdout=subprocess.PIPE)
    (tmp_path / "victim").write_text(str(run.pid))
    run.communicate(timeout=120)  # It returns once the local workers have ended too.
    assert run.returncode == -signal.SIGKILL
    assert (finished := finished_episodes())

    assert main(command) == 0
    assert capsys.readouterr().out.startswith("Prepared 6 episodes, 96 steps, in ")
    counts = Counter((e, step) for process, e, step in calls(tmp_path) if process != run.pid)
    assert sorted(counts) == ALL_BATCHES
    assert {count for (episode, _), count in counts.items() if episode in finished} == {1}
    found = results(embedding(tmp_path))
    assert calls(tmp_path) == []
    assert_same(found, results(embedding(tmp_path, cache_dir="plain")))
    assert list(Path(os.environ["ROBOFEED_CACHE"]).rglob("*.parcel")) == []


def test_a_bucket(tmp_path, s3, caplog, monkeypatch):
    monkeypatch.setenv("CUPS", s3.upload(WRITERS["lerobot"](tmp_path, DATA)))
    make = partial(Feed, "lerobot", "$CUPS", cache_frames=True, storage_options=s3.options)
    with forks() as executor:
        make().prepare(executor)
    s3.served.clear()
    assert_same(results(make()), results(Feed("lerobot", tmp_path, cache_dir="plain")))
    assert s3.served == [] and "works alone" not in caplog.text


def test_without_room_for_parts_the_caller_fills_the_cache(tmp_path, caplog):
    root = fakes.write_aloha(tmp_path, fakes.episodes([10, 10], cameras=1))
    make = partial(Feed, "aloha", root, cache_frames=True, image_size=(100, 100))
    with forks() as executor:
        make(cache_dir="prepared", cache_limit=900_000).prepare(executor)
        assert 600_000 in map(len, tables("prepared").values())
        assert "works alone on caching frames, since there is no room for parts" in caplog.text
        with pytest.raises(DatasetError, match="cache_limit: expected room for 600 kB"):
            make(cache_limit=500_000).prepare(executor)


class MortalReader(AlohaReader):
    def read(self, episode, key, steps, out):
        if "images" in key:
            with (self.root / "decoded").open("a") as file:
                file.write(episode.id.removeprefix("episode_")[0])
            if episode.id == "episode_4.hdf5" and (self.root / "victim").exists():
                (self.root / "victim").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        super().read(episode, key, steps, out)


@pytest.mark.parametrize("cache_frames", [True, "jpeg"])
def test_a_plain_start_goes_on_with_the_frames_of_a_killed_run(tmp_path, cache_frames):
    root = fakes.write_aloha(tmp_path, EVEN, storage="padded")
    (root / "victim").touch()
    make = partial(Feed, MortalReader, root, cache_frames=cache_frames)
    with forks(1) as executor, pytest.raises(DatasetError, match="Finished parts are kept"):
        make().prepare(executor)
    found = results(make())
    assert sorted((root / "decoded").read_text()) == list("0123445")
    assert_same(found, results(make(cache_dir="plain", num_threads=1)))
