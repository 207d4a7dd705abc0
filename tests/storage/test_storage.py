import os
import pickle
import threading
from pathlib import Path, PureWindowsPath

import fakes
import numpy as np
import pytest
from fakes import MakesAFolder
from hypothesis import given
from hypothesis import strategies as st

from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, DatasetError
from robofeed.storage import Cache, store
from robofeed.storage.columns import TableColumn
from robofeed.storage.files import atomic_write, inside
from robofeed.storage.images import peek
from robofeed.storage.pickles import load_plain_pickle


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_pickles_load_in_every_protocol(tmp_path, protocol):
    content = {
        "a": np.arange(6.0).reshape(2, 3).T,
        "b": [np.int64(3), "x", (1.5, None)],
        "c": np.zeros(0),
    }
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(content, protocol))
    np.testing.assert_equal(load_plain_pickle(tmp_path / "x.pkl"), content)


def test_a_pickle_cannot_run_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.pkl").write_bytes(pickle.dumps([MakesAFolder()]))
    with pytest.raises(DatasetError, match="x.pkl: pickle: expected only arrays.*mkdir"):
        load_plain_pickle(tmp_path / "x.pkl")
    assert not (tmp_path / "made").exists()


def test_a_failed_build_leaves_nothing_and_a_damaged_entry_is_rebuilt(tmp_path):
    def interrupted():
        yield np.ones(2)
        raise KeyboardInterrupt

    cache = Cache(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        cache.array("key", (4,), "float64", interrupted)
    assert {path.suffix for path in cache.folder.rglob("*.*")} == {".lock"}
    assert cache.array("key", (4,), "float64", lambda: [np.arange(4)]).tolist() == [0, 1, 2, 3]
    assert cache.array("key", (4,), "float64", interrupted).tolist() == [0, 1, 2, 3]
    assert cache.json("key", lambda: [1234]) == [1234]
    for path in [*cache.folder.glob("*.bin"), *cache.folder.glob("*.data")]:
        path.write_bytes(
            path.read_bytes().replace(b"1234", b"1235") if path.suffix == ".data" else b""
        )
    assert cache.array("key", (4,), "float64", lambda: [np.ones(4)]).tolist() == [1] * 4
    assert cache.json("key", lambda: [7]) == [7]


@pytest.mark.parametrize("size", [5000, 2**20 + 1, 2**26])
def test_a_page_that_a_power_cut_lost_is_noticed(tmp_path, size):
    cache = Cache(tmp_path)
    for place in np.random.default_rng(size).integers(size, size=3).tolist():
        path = cache.file("key", lambda file: file.write(b"a" * size))
        with path.open("r+b") as file:
            file.seek(place)
            file.write(bytes(min(4096, size - place)))
        assert cache.file("key", lambda file: file.write(b"rebuilt")).read_bytes() == b"rebuilt"
        path.with_suffix(".seal").write_bytes(b"")


def test_a_long_file_is_whole_or_absent_whichever_sync_fails(tmp_path, monkeypatch):
    def write(path):
        with atomic_write(path) as file:
            for number in range(3):
                file.write(bytes([number]) * 2**24)

    write(whole := tmp_path / "whole")
    assert np.fromfile(whole, "u1")[2**24 - 1 :: 2**24].tolist() == [0, 1, 2]
    # As the system does, it reports the fault once. The first sync is a thread's.
    faults = [OSError("the disk failed")]

    def sync(descriptor):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match="the disk failed"):
        write(tmp_path / "lost")
    assert list(tmp_path.iterdir()) == [whole]
    assert not [thread for thread in threading.enumerate() if "robofeed-sync" in thread.name]


def test_an_array_larger_than_the_disk_is_refused_with_its_size(tmp_path):
    with pytest.raises(DatasetError, match="expected 1000000.0 GB free.*cache_dir"):
        Cache(tmp_path).array("key", (10**15,), "uint8", list)


@given(
    st.sampled_from(["float32", ">f8", "uint8"]),
    st.sampled_from([(), (3,), (2, 40)]),
    st.sampled_from([[0], [0, 1, 2], [0, 2, 4], [-1, 0], [2, 0, 1]]),
    st.sampled_from([1, 300]),
    st.booleans(),
)
def test_gathering_from_tables_equals_plain_indexing(dtype, shape, offsets, batch, is_unaligned):
    random = np.random.default_rng(0)
    values = random.integers(0, 255, (60, *shape)).astype(dtype)
    table = np.frombuffer(b"\0" * is_unaligned + values.tobytes(), dtype, offset=int(is_unaligned))
    episodes = random.integers(0, 2, batch)
    steps = (random.integers(0, 30, batch)[:, None] + offsets).clip(0, 29)
    out = np.empty((*steps.shape, *shape), np.float32)
    TableColumn([table.reshape(values.shape)] * 2, np.array([0, 30])).gather(episodes, steps, out)
    assert (out == values[30 * episodes[:, None] + steps]).all()


@pytest.mark.parametrize("rows", [1, 3, 4, 7, 100])
def test_blocks_hold_each_step_of_the_chosen_episodes_once(tmp_path, monkeypatch, rows):
    data = AlohaDataModule(fakes.write_aloha(tmp_path, fakes.episodes([4, 2, 1, 1, 9, 3]))).data
    monkeypatch.setattr(store, "BLOCK_BYTES", rows * (data.features[ACTION].step_bytes + 32))
    blocks = list(data.blocks(ACTION, np.array([0, 2, 3, 4])))
    episodes, steps, values = map(np.concatenate, zip(*blocks, strict=True))
    assert len(blocks) == -(-15 // rows)
    assert episodes.tolist() == [0] * 4 + [2, 3] + [4] * 9
    assert steps.tolist() == [*range(4), 0, 0, *range(9)]
    assert (values == fakes.action(episodes, steps)).all()


@given(st.lists(st.sampled_from(["/", "\\", ".", "..", "a", "C:"]), max_size=5).map("".join))
def test_a_named_path_stays_inside_on_any_system(name):
    root, on_windows = Path("data"), PureWindowsPath(name)
    if on_windows.anchor or ".." in on_windows.parts:
        with pytest.raises(DatasetError, match="a path inside the dataset"):
            inside(root, name)
    elif ":" not in name:
        assert inside(root, name) == root.joinpath(*on_windows.parts)


def test_jpeg_frames_that_begin_almost_alike_keep_their_own_shapes():
    shapes = [(8, 9, 3), (9, 8, 3), (8, 9), (8, 9, 3), (9, 8, 3)]
    files = [fakes.jpeg(np.zeros(shape, np.uint8)).tobytes() for shape in shapes]
    assert [peek(file) for file in files] == [(shape, "uint8") for shape in shapes]
