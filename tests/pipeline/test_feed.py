"""A bare PyTorch loop, without Lightning."""

import gc
import itertools

import fakes
import h5py
import pytest
import torch
from helpers import CAMERA, assert_same, everything, python
from torch.utils.data import DataLoader

from robofeed.collate import ActCollator, SequenceCollator, WindowCollator
from robofeed.datamodules import AlohaDataModule, MixtureDataModule, create
from robofeed.episodes import ACTION, DatasetError
from robofeed.formats.aloha import AlohaReader
from robofeed.pipeline import Feed, MixedFeed
from robofeed.transforms import CropRotateJitter


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"), language_raw=[b"push"])


def take(feed, count):
    loader = feed.train_dataloader()
    return list(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), count))


def test_a_loop_trains_saves_and_deploys_without_importing_lightning(root):
    code = f"""
import sys, torch
from robofeed.pipeline import Feed
from robofeed.transforms import Processor
feed = Feed("aloha", {str(root)!r}, base_action="always", batch_size=4)
batch = next(iter(feed.train_dataloader()))
torch.save({{"data": feed.state_dict()}}, "loop.ckpt")
command = Processor.from_checkpoint("loop.ckpt").action(batch["action"])
print(tuple(command.shape), [name for name in sys.modules if "lightning" in name])
"""
    result = python("-c", code)
    assert result.stdout.strip() == "(4, 1, 4) []", result.stderr


@pytest.mark.parametrize("is_mixed", [False, True])
def test_it_resumes_exactly_from_every_batch(root, is_mixed):
    def feed():
        own = Feed("aloha", root, augment=[CropRotateJitter()], max_episodes=4, batch_size=4)
        return MixedFeed({"a": own, "b": own}, batch_size=8) if is_mixed else own

    unbroken = take(feed(), 12)
    for done in range(9):
        take(first := feed(), done)
        (second := feed()).load_state_dict(first.state_dict())
        assert_same(take(second, 3), unbroken[done : done + 3])


def test_a_mixed_feed_gives_a_mixtures_batches_and_state(root, tmp_path):
    roots = {"aloha": root, "zarr": fakes.write_zarr(tmp_path)}
    options = {"weights": {"aloha": 1, "zarr": 3}, "stats_from": "pooled", "seed": 3}
    feed = MixedFeed({name: Feed(name, path) for name, path in roots.items()}, **options)
    module = MixtureDataModule({n: create(n, root=path) for n, path in roots.items()}, **options)
    assert_same(take(feed, 3), take(module, 3))
    assert feed.state_dict() == module.state_dict()


def test_other_options_make_another_feed_that_goes_on_in_the_stream(root):
    samples = everything(take(Feed(AlohaReader, root, batch_size=1), 12))
    take(feed := Feed("aloha", root, batch_size=4), 1)
    wider = feed.with_options(batch_size=8)
    assert feed.with_options(batch_size=4) is feed and wider.data is feed.data
    assert_same(take(wider, 1)[0], {key: values[4:] for key, values in samples.items()})
    assert (feed.with_options(base_action="always").action_dim, feed.action_dim) == (4, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda root: Feed("alhoa", root), "Did you mean 'aloha'"),
        (lambda root: Feed(), "a format's name or a `root`"),
        (lambda root: Feed("aloha", root, batch_sise=2), "Did you mean 'batch_size'"),
        (lambda root: Feed("aloha", root, base_action="often"), "base_action: expected one of"),
        (lambda root: Feed("lerobot"), "`root` or `repo_id`, found neither"),
        (lambda root: Feed("aloha", root).with_options(camera=[]), "Did you mean 'cameras'"),
        (lambda root: setattr(Feed("aloha", root), "batch_size", 2), "with_options"),
        (lambda root: setattr(Feed("aloha", root), "base_action", "never"), "with_options"),
        (lambda root: MixedFeed({"a": AlohaDataModule(root)}), "a dict of feeds"),
    ],
)
def test_a_mistake_is_named_at_once(root, mistake, message):
    with pytest.raises(DatasetError, match=message):
        mistake(root)


@pytest.mark.parametrize(
    "options",
    [
        {"collate": WindowCollator(2, 3, features=["task"])},
        {"collate": ActCollator(2)},
        {"collate": SequenceCollator(2, use_img=True)},
        {"images_on_device": True},
    ],
    ids=str,
)
def test_a_loaders_dataset_gives_single_samples(root, options):
    feed = Feed("aloha", root, batch_size=5, **options)
    dataset = (loader := feed.predict_dataloader()).dataset
    batches = list(map(feed.finish_batch, loader))
    assert_same(list(DataLoader(dataset, batch_size=5)), batches)
    assert_same(dataset[-1], dataset[len(dataset) - 1])
    with pytest.raises(IndexError):
        dataset[len(dataset)]


def test_a_mixtures_dataset_does_too(root):
    feeds = {name: Feed("aloha", root, normalize={}) for name in "ab"}
    sample = MixedFeed(feeds).predict_dataloader().dataset[sum(fakes.LENGTHS) + 6]
    assert (sample[ACTION].tolist(), sample["dataset_index"].item()) == ([[-1, 1.5]], 1)


@pytest.mark.parametrize("size", [(12, 16), (300, 300)])
def test_kept_batches_of_workers_do_not_exhaust_descriptors(tmp_path, limit, size):
    psutil, resource = map(pytest.importorskip, ["psutil", "resource"])
    root = fakes.write_aloha(tmp_path, fakes.episodes([20], cameras=1, size=size))
    options = {"batch_size": 1, "batches_per_epoch": 260, "val_fraction": 0}
    expected = list(Feed("aloha", root, **options).train_dataloader())
    limit(resource.RLIMIT_NOFILE, psutil.Process().num_fds() + 200)
    kept = list(Feed("aloha", root, num_workers=2, **options).train_dataloader())
    assert_same(kept, expected)
    assert kept[0][CAMERA].is_shared() == (size[0] == 300), "a large tensor is not copied"


def test_a_loader_that_was_built_before_other_statistics_were_loaded_refuses(root):
    state, feed = Feed("aloha", root, max_episodes=4).state_dict(), Feed("aloha", root)
    early = feed.val_dataloader()
    feed.load_state_dict(feed.state_dict())
    assert_same(list(early), list(feed.val_dataloader()))
    feed.load_state_dict(state)
    with pytest.raises(DatasetError, match="built before they were loaded"):
        next(iter(early))
    assert torch.is_tensor(next(iter(feed.predict_dataloader()))[ACTION])


def test_a_dropped_feed_lets_go_of_its_files_at_once(tmp_path):
    root = fakes.write_aloha(tmp_path, storage="variable")
    gc.disable()
    try:
        feed = Feed(root=root, where="length > 1", balance_by="length", pad_to={"action": 4})
        list(feed.predict_dataloader()), feed.table, feed.state_dict()
        del feed
        assert not [
            file
            for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)
            if str(root).encode() in file.name
        ]
    finally:
        gc.enable()
