import gc
import random
import weakref
from collections import Counter

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, Recorder, anchors, assert_same, everything, trainer
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

from robofeed.datamodules import AlohaDataModule
from robofeed.episodes.draws import shuffled_in_piles
from robofeed.pipeline.order.samplers import EvalSampler, TrainSampler
from robofeed.pipeline.order.stream import Mark, Pace, Shuffled
from robofeed.transforms import CropRotateJitter, ImageNetNormalize


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"))


def train_requests(size, batch_size, rank, world_size, start=0):
    sampler = TrainSampler(Shuffled(size, 0), batch_size, lambda: (rank, world_size), None)
    sampler.start = sampler.pace.advance(Mark(), start)
    requests = list(sampler)
    assert len(requests) == len(sampler)
    return requests


@given(st.integers(4, 60), st.integers(1, 9), st.integers(1, 4), st.integers(0, 30))
def test_ranks_share_the_stream_of_one_rank_with_their_joint_batch_size(size, batch, ranks, start):
    shards = [train_requests(size, batch, rank, ranks, start) for rank in range(ranks)]
    joint = min(batch, size // ranks) * ranks
    for whole, *parts in zip(train_requests(size, joint, 0, 1, start), *shards, strict=True):
        assert {len(part.indices) for part in parts} == {joint // ranks}
        drawn = sorted(pair for p in parts for pair in zip(p.numbers, p.indices, strict=True))
        assert drawn == list(zip(whole.numbers, whole.indices, strict=True))


@given(st.integers(1, 60), st.integers(1, 9))
def test_a_pass_repeats_no_sample_and_drops_less_than_a_batch(size, batch):
    indices = np.concatenate([request.indices for request in train_requests(size, batch, 0, 1)])
    assert len(set(indices)) == len(indices) == (size if size < batch else size - size % batch)


@given(st.integers(1, 30), st.integers(0, 30), st.integers(0, 90), st.integers(0, 40))
def test_jumping_ahead_equals_stepping(batch, spare, sample, batches):
    pace = Pace(batch + spare, batch)
    mark = start = pace.advance(Mark(0, sample), 0)
    for _ in range(batches):
        mark = pace.advance(mark, 1)
        assert mark.sample % pace.pass_size + batch <= pace.pass_size
    assert pace.advance(start, batches) == mark


@given(st.integers(4, 60), st.integers(1, 9), st.integers(1, 4))
def test_evaluation_counts_each_sample_once_in_equally_many_batches(size, batch, ranks):
    shards = [list(EvalSampler([size], batch, lambda r=rank: (r, ranks))) for rank in range(ranks)]
    assert len({len(shard) for shard in shards}) == 1
    assert all(1 <= len(request.indices) <= max(batch, 2) for shard in shards for request in shard)
    assert sorted(i for shard in shards for request in shard for i in request.indices) == list(
        range(size)
    )


def test_every_pass_and_every_seed_has_its_own_order():
    orders = [
        Shuffled(50, seed).of_pass(number).tolist() for seed in range(3) for number in range(3)
    ]
    assert len(set(map(tuple, orders))) == 9
    assert Shuffled(50, 2).of_pass(2).tolist() == orders[-1]


def test_each_iteration_and_each_new_loader_continues_the_stream(root):
    unbroken = list(AlohaDataModule(root, batch_size=8, batches_per_epoch=30).train_dataloader())
    module = AlohaDataModule(root, batch_size=8)
    loader = module.train_dataloader()
    pieces = [next(iter(loader)), *loader, *loader, *module.train_dataloader()]
    assert len(pieces) == 25
    assert_same(pieces, unbroken[:25])


def test_a_trainer_gets_what_a_manual_loop_gets_and_a_second_trainer_starts_afresh(root):
    options = {"batch_size": 8, "augment": [CropRotateJitter()]}
    manual = list(AlohaDataModule(root, batches_per_epoch=17, **options).train_dataloader())
    module = AlohaDataModule(root, **options)
    for _ in range(2):
        trainer(max_epochs=2).fit(model := Recorder(), module)
        assert_same(model.seen["train"], manual[:16])
    assert_same(next(iter(module.train_dataloader())), manual[16])


def test_the_seed_changes_the_order_but_not_the_validation_set(root):
    first, second = AlohaDataModule(root, seed=1), AlohaDataModule(root, seed=2)
    assert anchors(everything(first.train_dataloader())) != anchors(
        everything(second.train_dataloader())
    )
    assert (
        first.val_episodes
        == second.val_episodes
        != AlohaDataModule(root, split_seed=1).val_episodes
    )


def noisy(images):
    return images + random.random() + np.random.rand() + torch.rand(())


def test_workers_and_threads_change_nothing_and_global_generators_stay_as_they_were(tmp_path):
    root = fakes.write_aloha(tmp_path, fakes.episodes([5, 4], size=(480, 640)))
    augment = [CropRotateJitter(), v2.RandomCrop(40), noisy]

    def stream(**options):
        module = AlohaDataModule(root, augment=augment, batch_size=4, val_fraction=0, **options)
        loader = module.train_dataloader()
        return [*loader, *loader]

    def draws(work):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return work(), (random.random(), np.random.rand(), torch.rand(()))

    expected, after = draws(lambda: stream(num_workers=0, num_threads=1, prefetch_factor=0))
    assert after == draws(list)[1]
    for options in (
        {"num_threads": 1},
        {"num_workers": 0, "num_threads": 3, "prefetch_factor": 4},
        {"num_workers": 0, "pin_memory": True},
        {"num_workers": 2, "prefetch_factor": 3},
    ):
        batches, after = draws(lambda options=options: stream(**options))
        assert_same(batches, expected)
        assert after == draws(list)[1]


def test_a_batch_that_passed_the_chain_is_freed_without_the_garbage_collector(root):
    batches = iter(AlohaDataModule(root, transforms=[ImageNetNormalize()]).predict_dataloader())
    gc.disable()
    try:
        first = weakref.ref(next(batches)[CAMERA])
        next(batches)
        assert first() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("image_dtype", ["uint8", "float32"])
def test_a_buffer_is_reused_only_once_nothing_refers_to_it(tmp_path, image_dtype):
    root = fakes.write_aloha(tmp_path, fakes.episodes([24], cameras=1, size=(480, 640)))
    loader = AlohaDataModule(
        root, batch_size=2, val_fraction=0, image_dtype=image_dtype
    ).predict_dataloader()
    assert len({batch[CAMERA].data_ptr() for batch in loader}) <= 5
    keepers = [
        lambda t: t[0, 0, 1, -1],
        lambda t: t.numpy()[0, 0, 1, -1],
        lambda t: t.detach()[0, 0, 1, -1],
    ]
    views = [keepers[number % 3](batch[CAMERA]) for number, batch in enumerate(loader)]
    scale = 1 if image_dtype == "uint8" else 255
    assert [round(float(view[-1]) * scale) for view in views] == [5 + 20 * n for n in range(12)]


@given(st.integers(1, 3000), st.integers(1, 300))
def test_shuffling_in_piles_gives_each_number_once(size, block):
    assert sorted(shuffled_in_piles(size, np.random.default_rng(0), block)) == list(range(size))


def test_shuffling_in_piles_makes_all_orders_equally_likely():
    generator = np.random.default_rng(0)
    counts = Counter(tuple(shuffled_in_piles(4, generator, block=3)) for _ in range(4800))
    # Chi-squared with 23 degrees of freedom exceeds 50 once in a thousand times.
    assert len(counts) == 24 and sum((n - 200) ** 2 / 200 for n in counts.values()) < 50


def test_the_order_of_a_large_dataset_stays_what_checkpoints_count_in():
    order = Shuffled(3_000_000, 42).of_pass(1)
    assert order.dtype == np.int32 and (np.bincount(order) == 1).all()
    assert order[[0, 1, -1]].tolist() == [432375, 1614751, 650078]
