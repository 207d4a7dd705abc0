"""Files as people really have them, files that lie, and machines that run short."""

import gc
import json
import os
import shutil
from pathlib import Path

import fakes
import h5py
import numpy as np
import psutil
import pytest
from helpers import all_samples, assert_same

from robofeed.datamodules import AlohaDataModule, create, detect
from robofeed.episodes import DatasetError

resource = pytest.importorskip("resource")
DATA = fakes.episodes([3, 1, 4])


@pytest.fixture
def limit():
    """Lowers one of this process's limits for the rest of the test."""
    before = {}

    def lower(kind, value):
        before[kind] = resource.getrlimit(kind)
        resource.setrlimit(kind, (value, before[kind][1]))

    yield lower
    for kind, values in before.items():
        resource.setrlimit(kind, values)


@pytest.mark.parametrize("name", fakes.WRITERS)
def test_litter_links_and_a_trailing_slash_change_nothing(tmp_path, name):
    root = fakes.WRITERS[name](tmp_path / "data", DATA)
    expected = all_samples(name, root)
    for path in list(root.rglob("*")):
        for litter in (f"._{path.name}", ".DS_Store", "Thumbs.db"):
            path.with_name(litter).write_bytes(b"\0\5\26\7 litter")
    # As the Hugging Face cache and git-annex have it: real folders of linked files.
    linked = shutil.copytree(root, tmp_path / "linked", copy_function=os.symlink)
    (tmp_path / "link").symlink_to(linked)
    assert detect(f"{tmp_path}/link/") == name
    assert_same(all_samples(name, f"{tmp_path}/link/"), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["lerobot", "memmap", "rlds"])
def test_json_may_have_a_bom_crlf_utf_16_and_numbers_as_strings(tmp_path, name, encoding):
    root = (
        fakes.write_lerobot(tmp_path, DATA, "v2.1")
        if name == "lerobot"
        else fakes.WRITERS[name](tmp_path, DATA)
    )
    expected = all_samples(name, root)
    for path in root.rglob("*.json*"):
        lines = [
            json.dumps(json.loads(line, parse_int=str)) for line in path.read_text().splitlines()
        ]
        path.write_bytes("".join(f"{line}\r\n" for line in lines).encode(encoding))
    assert_same(all_samples(name, root), expected)


@pytest.mark.parametrize("name", ["aloha", "robomimic", "zarr"])
def test_big_endian_doubles_in_fortran_order(tmp_path, name):
    odd = [
        fakes.Episode(
            np.asfortranarray(e.states, ">f8"), np.asfortranarray(e.actions, ">f8"), e.frames
        )
        for e in DATA
    ]
    assert_same(
        *(
            all_samples(name, fakes.WRITERS[name](tmp_path / f, d))
            for f, d in (("odd", odd), ("plain", DATA))
        )
    )


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("aloha", "episode_0.hdf5"),
        ("stitched", "train.npz"),
        ("trajectory", "states.pth"),
        ("trajectory", "seq_lengths.pkl"),
        ("lerobot", "data/chunk-000/file-000.parquet"),
        ("robomimic", "demos.hdf5"),
        ("rlds", "demo-train.tfrecord-00000-of-00001"),
        ("memmap", "video.bin"),
        ("zarr", "data/state/0.0"),
    ],
)
def test_a_git_lfs_pointer_is_called_that(tmp_path, name, file):
    (fakes.WRITERS[name](tmp_path, DATA) / file).write_text(
        "version https://git-lfs.github.com/spec/v1\nsize 9\n"
    )
    with pytest.raises(DatasetError, match=f"{file}.*Git LFS pointer. Run `git lfs pull`"):
        all_samples(name, tmp_path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def declare(path, key, shape, dtype):
    with h5py.File(path, "r+") as file:
        del file[key]
        file.create_dataset(key, shape, dtype, chunks=(1,) * len(shape))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("memmap", lambda root: os.truncate(root / "metadata.json", 2**33), "over the limit"),
        ("memmap", lambda root: (root / "metadata.json").write_text("[" * 10**6), "expected JSON"),
        ("memmap", lambda root: edit_json(root / "metadata.json", num_images=10**12), "size"),
        (
            "aloha",
            lambda root: declare(root / "episode_0.hdf5", "action", (10**12, 2), "f4"),
            "1,000,000,000 steps",
        ),
        (
            "aloha",
            lambda root: declare(root / "episode_0.hdf5", "action", (3, 2), "f4"),
            "6 written chunks, found 0",
        ),
        (
            "aloha",
            lambda root: declare(
                root / "episode_0.hdf5", "observations/images/0", (3, 10**5, 10**5, 3), "u1"
            ),
            "a step of up to",
        ),
        (
            "zarr",
            lambda root: edit_json(root / "data/state/.zarray", shape=[8, 10**12]),
            "about as many as files",
        ),
    ],
)
def test_sizes_past_the_limits_are_refused_in_little_memory(tmp_path, limit, name, spoil, message):
    spoil(fakes.WRITERS[name](tmp_path, DATA))
    limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 2**30)
    with pytest.raises(DatasetError, match=message):
        create(name, root=tmp_path).setup("fit")


def test_a_full_disk_keeps_the_old_statistics_and_leaves_no_partial_file(tmp_path, limit):
    root = fakes.write_aloha(tmp_path / "data")
    (module := AlohaDataModule(root)).save_stats(path := tmp_path / "stats.json")
    before, usual = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    limit(resource.RLIMIT_FSIZE, 100)
    try:
        with pytest.raises(OSError, match="too large"):
            module.save_stats(path)
        with pytest.raises(DatasetError, match="cannot build this cache file"):
            all_samples("aloha", root, cache_dir=tmp_path / "cache")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert path.read_bytes() == before and list(tmp_path.rglob("*.partial")) == []
    assert_same(
        all_samples("aloha", root, cache_dir=tmp_path / "cache"), all_samples("aloha", root)
    )


def test_5000_files_work_with_128_more_descriptors(tmp_path, limit):
    first = fakes.write_aloha_file(
        tmp_path / "episode_0.hdf5", fakes.episodes([1], cameras=1)[0], "gzip"
    )
    for number in range(1, 5000):
        shutil.copyfile(first, tmp_path / f"episode_{number}.hdf5")
    gc.collect()
    limit(resource.RLIMIT_NOFILE, psutil.Process().num_fds() + 120)
    assert all_samples("aloha", tmp_path)["episode_index"].tolist() == list(range(5000))


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs /proc")
def test_descriptors_stay_flat_over_20_epochs_with_workers(tmp_path):
    known = set(psutil.Process().children())
    loader, counts = (
        AlohaDataModule(
            fakes.write_aloha(tmp_path, storage="gzip"), num_workers=2, batch_size=8
        ).train_dataloader(),
        [],
    )
    for _ in range(20):
        assert sum(1 for _ in loader) == 8
        counts.append(
            sum(
                process.num_fds()
                for process in {psutil.Process(), *psutil.Process().children()} - known
            )
        )
    assert max(counts[15:]) <= max(counts[2:7]) + 10
