"""Threads read the next batch during the training step."""

import signal
import sys
import threading

import fakes
import numpy as np
import pytest
from helpers import CAMERA, all_samples, assert_same

from robofeed.datamodules import AlohaDataModule, MixtureDataModule
from robofeed.pipeline.loading.threads import first_alone, in_turn, later
from robofeed.transforms.frames import FrameTransform


class Watching(FrameTransform):
    """Counts frames as they pass, and holds them up until it is told to go on."""

    def __init__(self):
        self.passed, self.goes_on = threading.Semaphore(0), threading.Event()
        self.goes_on.set()

    def apply(self, frame, settings, feature):
        if frame.any():  # A blank one is only for finding the size.
            self.goes_on.wait(60)
            self.passed.release()
        return frame

    def has_passed(self, frames):
        """Whether exactly so many pass, with nobody asking for a batch."""
        arrived = all(self.passed.acquire(timeout=60) for _ in range(frames))
        return arrived and not self.passed.acquire(timeout=0.1)


class Meeting(FrameTransform):
    """Holds each thread at its first frame, until so many are there."""

    def __init__(self, threads):
        self.barrier, self.met = threading.Barrier(threads, timeout=20), set()

    def apply(self, frame, settings, feature):
        if frame.any() and (thread := threading.current_thread()) not in self.met:
            self.met.add(thread)
            self.barrier.wait()
        return frame


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path, fakes.episodes(cameras=1))


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(("prefetch_factor", "ahead"), [(None, 1), (0, 0), (3, 3)])
def test_so_many_batches_are_read_while_the_caller_holds_one(
    root, is_mixed, prefetch_factor, ahead
):
    watching, loading = Watching(), {"batch_size": 4, "prefetch_factor": prefetch_factor}
    if is_mixed:
        parts = {name: AlohaDataModule(root, augment=[watching]) for name in "ab"}
        module = MixtureDataModule(parts, **loading)
    else:
        module = AlohaDataModule(root, augment=[watching], **loading)
    batches = iter(module.train_dataloader())
    assert watching.has_passed(2 * is_mixed)  # A mixture looks at one sample of each.
    next(batches)
    assert watching.has_passed(4 * (1 + ahead))
    next(batches)
    assert watching.has_passed(4)


def test_all_threads_share_one_batch_of_small_frames(tmp_path):
    data = fakes.episodes([20, 20], cameras=1, size=(128, 128))
    root, meeting = fakes.write_aloha(tmp_path, data, storage="padded"), Meeting(4)
    found = all_samples("aloha", root, transforms=[meeting], batch_size=40, num_threads=4)
    assert len(meeting.met) == 4
    assert_same(found, all_samples("aloha", root, batch_size=40, num_threads=1))


def test_the_first_result_is_finished_before_the_second_begins():
    events = []

    def begin(number):
        events.append(f"begin {number}")
        return lambda: events.append(f"finish {number}") or number

    assert list(in_turn(first_alone(map(begin, range(3))), ahead=1)) == [0, 1, 2]
    assert events == ["begin 0", "finish 0", "begin 1", "begin 2", "finish 1", "finish 2"]


def test_batches_read_ahead_are_not_lost_when_a_loop_breaks(root):
    expected = list(AlohaDataModule(root, batch_size=4, prefetch_factor=0).train_dataloader())
    loader = AlohaDataModule(root, batch_size=4, prefetch_factor=3).train_dataloader()
    assert_same([next(iter(loader)) for _ in range(5)], expected[:5])


def test_the_switch_interval_is_short_only_while_threads_work(root):
    watching, usual = Watching(), sys.getswitchinterval()
    loader = AlohaDataModule(root, transforms=[watching], batch_size=40).predict_dataloader()
    watching.goes_on.clear()
    second = loader.dataset.begin(list(loader.sampler)[1])
    during = sys.getswitchinterval()
    watching.goes_on.set()
    assert second()[CAMERA].shape[0] == 38
    list(loader)
    assert during < 1e-4 and sys.getswitchinterval() == max(usual, 0.005)


def test_a_caller_that_waits_takes_on_tasks_that_no_thread_has_begun():
    begun, goes_on = threading.Event(), threading.Event()
    blocked = later(lambda: begun.set() or goes_on.wait(60), threads=1)
    assert begun.wait(60)
    failing, own = later(lambda: 1 / 0, threads=1), later(threading.current_thread, threads=1)
    assert own() is threading.current_thread()
    with pytest.raises(ZeroDivisionError):
        failing()
    goes_on.set()
    assert blocked() is True


def test_an_interrupt_in_another_batchs_task_reaches_the_caller_at_once():
    begun, goes_on = threading.Event(), threading.Event()
    blocked = later(lambda: begun.set() or goes_on.wait(60), threads=1)
    assert begun.wait(60)
    later(lambda: signal.default_int_handler(signal.SIGINT, None), threads=1)
    with pytest.raises(KeyboardInterrupt):
        blocked()
    goes_on.set()
    assert blocked() is True and sys.getswitchinterval() == 0.005


def test_wide_features_are_the_same_from_threads(tmp_path):
    latents = np.random.default_rng(0).normal(size=(200, 4, 64, 64)).astype(np.float16)
    fakes.write_hma(tmp_path, latents, fakes.segment_ids([100, 100]))
    found = all_samples("memmap", tmp_path, num_threads=2, prefetch_factor=2)["observation.latent"]
    assert (found[:, 0].numpy() == latents).all()
