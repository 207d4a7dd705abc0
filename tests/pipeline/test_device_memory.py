"""What the road to a device holds, and for how long."""

import gc
import pickle
from functools import partial

import fakes
import numpy as np
import pytest
import torch
from device_roads import on_each_device, scenes
from helpers import CAMERA, Recorder, assert_same, trainer
from torch.utils._python_dispatch import TorchDispatchMode

from robofeed.collate import (
    WindowCollator,
)
from robofeed.datamodules import create
from robofeed.episodes import DatasetError
from robofeed.pipeline import Feed
from robofeed.storage.buffers import BufferPool


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(
        tmp_path_factory.mktemp("jpeg"), scenes(), storage="padded", language_raw=[b"push"]
    )


@on_each_device
def test_large_batches_never_change_while_they_are_held(tmp_path, device):
    build = partial(
        Feed,
        "aloha",
        fakes.write_aloha(tmp_path, scenes(size=(240, 400))),
        batch_size=4,
        image_dtype="uint8",
    )
    held = [
        batch[CAMERA][1:] for batch in build(device=device, batches_per_epoch=20).train_dataloader()
    ]
    expected = [batch[CAMERA][1:] for batch in build(batches_per_epoch=20).train_dataloader()]
    assert_same([images.cpu() for images in held], expected)


def test_resident_data_is_let_go_with_the_files_and_is_never_pickled(root, caplog):
    (feed := Feed("aloha", root, resident=True, device="cpu")).train_dataloader()
    assert len(pickle.dumps(feed)) < 33 * 48 * 64 * 3
    feed.val_dataloader()
    assert caplog.text.count("Keeping") == 1
    feed.close()
    feed.val_dataloader()
    assert caplog.text.count("Keeping") == 2


def test_resident_data_states_its_size_first_and_must_fit(root, caplog, tmp_path):
    Feed("aloha", root, resident=True, image_size=(1000, 1000), device="meta").train_dataloader()
    assert "Keeping 0.20 GB" in caplog.text
    with pytest.raises(DatasetError, match="resident: expected 1980.00 GB free on cpu"):
        Feed(
            "aloha", root, resident=True, image_size=(10**5, 10**5), device="cpu"
        ).train_dataloader()


def test_resident_data_may_be_unsigned_or_hold_for_a_whole_episode(tmp_path):
    extra = {"counts": np.full((4, 2), 60000, "u2"), "scene": np.ones((1, 3))}
    fakes.write_aloha(tmp_path, fakes.episodes([4, 4]), **extra)
    build = partial(
        Feed, "aloha", tmp_path, collate=WindowCollator(features=list(extra)), val_fraction=0
    )
    assert_same(
        *(list(feed.train_dataloader()) for feed in (build(resident=True, device="cpu"), build()))
    )


def test_shares_of_many_sizes_take_few_buffers():
    asked = []
    pool = BufferPool(lambda size: asked.append(size) or np.empty(size, np.uint8))
    for samples in np.random.default_rng(0).integers(17, 65, 200).tolist():
        assert pool.empty((samples, 128, 128), "float32").shape == (samples, 128, 128)
    assert sorted(asked) == [2**21, 2**22]


@pytest.mark.parametrize(("size", "travels_as"), [((24, 32), (48, 64)), ((12, 16), (12, 16))])
def test_frames_that_shrink_a_lot_travel_small(tmp_path, size, travels_as):
    class Arrivals(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if torch.is_tensor(result) and result.is_meta and result.ndim == 5:
                sizes.append(tuple(result.shape[-2:]))
            return result

    feed, sizes = (
        Feed("aloha", fakes.write_aloha(tmp_path, scenes()), image_size=size, device="meta"),
        [],
    )
    with Arrivals():
        assert next(iter(feed.train_dataloader()))[CAMERA].shape[-2:] == size
    assert max(sizes) == travels_as


def test_a_trainers_loaders_keep_no_resident_data_but_still_work(root):
    def tables():
        gc.collect()
        return sum(
            type(own) is torch.Tensor and own.shape == (33, 7, 9, 3) for own in gc.get_objects()
        )

    options = {"root": root, "image_size": (7, 9), "resident": True, "device": "cpu"}
    (first := trainer(max_epochs=1)).fit(model := Recorder(), create("aloha", **options))
    assert tables() == 0
    assert_same(list(first.val_dataloaders), model.seen["val"])
    assert tables() == 2
