"""NumPy parses a header as Python, which some Pythons cannot do on two threads at once."""

import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from robofeed.episodes.pins import Pins
from robofeed.storage import Cache
from robofeed.storage.notes import Notes
from robofeed.storage.npz import Npz
from robofeed.storage.tensor_files import TensorFiles


@pytest.fixture
def threads_switch_while_parsing():
    """As they do by chance, when a collection runs a finalizer."""

    def switch(phase, info):
        if sys._getframe(1).f_globals.get("__name__") == "ast":
            time.sleep(0.0002)

    thresholds = gc.get_threshold()
    gc.callbacks.append(switch)
    gc.set_threshold(3, 10**9, 10**9)
    yield
    gc.set_threshold(*thresholds)
    gc.callbacks.remove(switch)


def test_many_threads_open_npz_and_npy_files_at_once(tmp_path, threads_switch_while_parsing):
    np.savez(tmp_path / "a.npz", values=[1])
    np.save(tmp_path / "small.npy", [2])
    np.save(tmp_path / "large.npy", np.full(2**14, 3))

    def first_value(name):
        if name.endswith(".npz"):
            return Npz(tmp_path / name, Cache(), Pins()).load("values")[0]
        return TensorFiles(Notes(tmp_path)).load(tmp_path / name)[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first_value, ["a.npz", "small.npy", "large.npy"] * 8)) == [1, 2, 3] * 8
