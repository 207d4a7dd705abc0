"""A forked worker inherits no lock that a thread holds."""

import multiprocessing
import os
import threading
import time

import fakes
import pytest
import torch
from helpers import assert_same

from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import TrajectoryDataset
from robofeed.episodes.cached import cached
from robofeed.episodes.locks import process_lock
from robofeed.pipeline import Feed
from robofeed.pipeline.loading.threads import later
from robofeed.transforms import FrameTransform

pytestmark = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)


def ends_in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode == 0


class Slow:
    def __init__(self, work):
        self.work = work

    @cached
    def value(self):
        return self.work()


def test_a_value_that_a_thread_is_computing_does_not_hold_a_child_up():
    begun, goes_on = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: Slow(lambda: begun.set() or goes_on.wait(60)).value)
    thread.start()
    assert begun.wait(60) and ends_in_a_fork(lambda: Slow(int).value)
    goes_on.set()
    assert (slow := Slow(object)).value is slow.value


def test_a_child_gets_a_lock_of_its_own():
    with process_lock("test"):
        assert process_lock("test").locked() and not process_lock("other").locked()
        assert ends_in_a_fork(lambda: process_lock("test").acquire())


class Locking(FrameTransform):
    """As a library that holds a lock while it decodes."""

    lock = threading.Lock()

    def apply(self, frame, settings, feature):
        assert self.lock.acquire(timeout=20)
        time.sleep(0.01)
        self.lock.release()
        return frame


def test_workers_start_while_a_half_read_loader_is_reading_ahead(tmp_path):
    options = {"root": fakes.write_aloha(tmp_path), "transforms": [Locking()], "batch_size": 8}
    forking = AlohaDataModule(num_workers=1, **options).predict_dataloader()
    half_read = iter(AlohaDataModule(prefetch_factor=3, **options).predict_dataloader())
    first = next(half_read)
    assert_same(next(iter(forking)), first)


def test_a_task_may_itself_fork():
    # A child of a pool's thread would end by joining itself, which Python counts as an error.
    assert later(lambda: ends_in_a_fork(lambda: os._exit(0)), threads=1)()


def test_a_fork_while_a_thread_is_in_a_users_dataset(monkeypatch):
    monkeypatch.setattr("robofeed.formats.trajectory.dataset.PACKED_BYTES", 0)
    inside, done = threading.Event(), threading.Event()

    class Clips(TrajectoryDataset):
        def __len__(self):
            return 2

        def get_seq_length(self, idx):
            return 9

        def get_frames(self, idx, frames):
            if threading.current_thread().name == "slow":
                inside.set()
                done.wait()
            return torch.zeros(len(frames), 3, 8, 8), torch.ones(len(frames), 2)

    store = Feed("trajectory", dataset=Clips()).data
    (thread := threading.Thread(target=store.read, args=("action", 0), name="slow")).start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(
        target=store.read, args=("action", 1), daemon=True
    )
    child.start()
    child.join(30)
    done.set()
    thread.join()
    assert child.exitcode == 0
