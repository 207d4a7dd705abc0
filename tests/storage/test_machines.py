"""Machines that run short, refuse to write, or kill the process."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fakes
import h5py
import numpy as np
import psutil
import pytest
from helpers import all_samples, assert_same, python
from warm_starts import warm_python

from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import DatasetError

resource = pytest.importorskip("resource")
DATA = fakes.episodes([3, 1, 4])
needs_linux = pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs Linux")


def last_actions(*roots, before=(), **environment):
    """From a new process, each dataset's last action."""
    script = """
import sys
from robofeed.pipeline import Feed
for root in sys.argv[1:]:
    (batch,) = Feed(root=root, normalize={}).predict_dataloader()
    print(batch["action"][-1, 0].tolist())
"""
    run = subprocess.run(
        [*before, sys.executable, "-c", script, *roots],
        env={name: str(value) for name, value in (os.environ | environment).items() if value},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


@needs_linux
def test_a_read_only_dataset_and_home_folder(tmp_path):
    # Permissions bind root only once it has given up the right to override them.
    bound = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    bound *= os.geteuid() == 0
    if bound and (not shutil.which("setpriv") or subprocess.run([*bound, "true"]).returncode):
        pytest.skip("root needs setpriv to be bound by permissions")
    locked, spare = tmp_path / "locked", tmp_path / "temporary"
    roots = [write(locked / name, DATA) for name, write in fakes.WRITERS.items()]
    spare.mkdir()
    subprocess.run(["chmod", "-R", "a-w", locked], check=True)
    places = {"HOME": locked, "TMPDIR": spare, "ROBOFEED_CACHE": "", "XDG_CACHE_HOME": ""}
    assert last_actions(*roots, before=bound, **places) == ["[-2.0, 3.5]"] * len(roots)
    assert list(spare.glob("robofeed-*/v1/*.data"))


@needs_linux
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_hdf5_on_a_file_system_without_locks(tmp_path):
    # HDF5 asks for shared locks to read, and the cache for exclusive ones.
    source = f"""
#include <errno.h>
#include <stdio.h>
int flock(int file, int operation) {{
    if (!(operation & 1)) return 0;
    fclose(fopen("{tmp_path}/refused", "w"));
    errno = ENOLCK;
    return -1;
}}
"""
    command = ["cc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "no_locks.so", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    roots = [
        fakes.write_aloha(tmp_path / "aloha", DATA, storage="gzip"),
        fakes.write_robomimic(tmp_path / "robomimic", DATA),
    ]
    assert last_actions(*roots, LD_PRELOAD=tmp_path / "no_locks.so") == ["[-2.0, 3.5]"] * 2
    assert (tmp_path / "refused").exists()


def test_a_full_disk_keeps_the_old_statistics_and_leaves_no_partial_file(tmp_path, limit):
    root = fakes.write_aloha(tmp_path / "data")
    (module := AlohaDataModule(root)).save_stats(path := tmp_path / "stats.json")
    before, usual = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    limit(resource.RLIMIT_FSIZE, 100)
    try:
        with pytest.raises(DatasetError, match="stats.json.*too large"):
            module.save_stats(path)
        with pytest.raises(DatasetError, match="cannot build this cache file"):
            all_samples("aloha", root, cache_dir=tmp_path / "cache")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert path.read_bytes() == before and list(tmp_path.rglob("*.partial")) == []
    assert_same(
        all_samples("aloha", root, cache_dir=tmp_path / "cache"), all_samples("aloha", root)
    )


@pytest.mark.parametrize("while_writing", ["cache", "statistics"])
def test_a_kill_in_the_middle_of_a_write_loses_nothing(tmp_path, while_writing):
    root, cache = fakes.write_aloha(tmp_path / "data"), tmp_path / "cache"
    options = {"cache_dir": cache} if while_writing == "statistics" else {}
    AlohaDataModule(root, **options).save_stats(path := tmp_path / "stats.json")
    before = path.read_bytes()
    # The kernel kills a process at the write that would take a file past this size.
    script = """
import resource, signal, sys
from robofeed.pipeline import Feed
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[4]),) * 2)
feed = Feed("aloha", sys.argv[1], cache_dir=sys.argv[2], cache_frames=sys.argv[4] != "100")
feed.fill_cache() if feed.options.cache_frames else feed.save_stats(sys.argv[3])
"""
    size = 100 if options else 30_000
    assert python("-B", "-c", script, root, cache, path, size).returncode == -signal.SIGXFSZ
    assert [part.stat().st_size for part in tmp_path.rglob("*.partial")] == [size]
    assert path.read_bytes() == before
    found = all_samples("aloha", root, cache_dir=cache, cache_frames=True)
    assert_same(found, all_samples("aloha", root))
    assert list(cache.rglob("*.partial")) == []


def test_1000_files_work_under_a_limit_of_128_descriptors(tmp_path):
    episode = fakes.episodes([1], cameras=1)[0]
    first = fakes.write_aloha_file(tmp_path / "episode_0.hdf5", episode, "gzip")
    for number in range(1, 1000):
        shutil.copyfile(first, tmp_path / f"episode_{number}.hdf5")
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
from robofeed.pipeline import Feed
loader = Feed("aloha", sys.argv[1], num_threads=16).predict_dataloader()
print([episode for batch in loader for episode in batch["episode_index"].tolist()])
"""
    run = warm_python("-c", script, tmp_path)
    assert run.stdout.strip() == str(list(range(1000))), run.stderr


@needs_linux
def test_memory_and_descriptors_stay_flat_over_20_epochs_with_workers(tmp_path):
    root = fakes.write_aloha(tmp_path, fakes.episodes(size=(96, 128)), storage="gzip")
    known, descriptors, memory = set(psutil.Process().children()), [], []
    loader = AlohaDataModule(root, num_workers=2, batch_size=8).train_dataloader()
    for _ in range(20):
        sizes = [batch["observation.images.0"].nbytes for batch in loader]
        processes = {psutil.Process(), *psutil.Process().children()} - known
        descriptors.append(sum(process.num_fds() for process in processes))
        memory.append(sum(process.memory_info().rss for process in processes))
    assert max(descriptors[15:]) <= max(descriptors[2:7]) + 10
    # That is the images of one epoch.
    assert max(memory[15:]) <= max(memory[2:7]) + 2 * sum(sizes)


@needs_linux
def test_a_dataset_larger_than_the_memory_allowed_trains(tmp_path):
    # Sparse files of 2 GB each, of which training reads 400 MB or more, with 256 MB to spare.
    steps = len(blind := fakes.episodes([2**11], cameras=0)[0])
    with h5py.File(fakes.write_aloha_file(tmp_path / "aloha/0.hdf5", blind), "r+") as file:
        file.create_dataset("observations/images/0", (steps, 512, 640, 3), "u1")[-1] = 255
    latents = np.ones((1, 4, 512, 256), np.float16)
    fakes.write_hma(tmp_path / "memmap", latents, [0] * steps, blind.actions, num_images=steps)
    with (tmp_path / "memmap/video.bin").open("wb") as file:
        file.seek((steps - 1) * latents.nbytes)
        file.write(latents.data)
    script = """
import resource, sys, numpy, psutil, pytest
from helpers import Recorder, create, trainer
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**28,) * 2)
pytest.raises(MemoryError, numpy.empty, 2**29, "u1")

class Forgetful(Recorder):
    def training_step(self, batch, batch_idx):
        return super().training_step(None, batch_idx)

for name in ("aloha", "memmap"):
    module = create(name, root=f"{sys.argv[1]}/{name}", val_fraction=0, batch_size=4, num_threads=2)
    (run := trainer(max_steps=100)).fit(Forgetful(), module)
    print(run.global_step)
"""
    run = warm_python("-c", script, tmp_path)
    assert run.stdout.split() == ["100", "100"], run.stderr
