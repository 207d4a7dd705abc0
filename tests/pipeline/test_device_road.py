"""The road to a device gives the plain road's batches. It is the same code on the CPU and on CUDA."""

from collections import UserDict
from functools import partial
from types import SimpleNamespace

import fakes
import numpy as np
import pytest
import torch
from device_roads import WAYS, assert_close, on_each_device, on_each_way, scenes, tensors_of
from helpers import CAMERA, Recorder, assert_same, everything, trainer
from runs import SaveEverywhere
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import v2

from robofeed.collate import (
    ActCollator,
    LeRobotCollator,
    SequenceCollator,
    SliceCollator,
    WindowCollator,
)
from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.pipeline import Feed, MixedFeed
from robofeed.pipeline.batching.nested import map_tensors
from robofeed.transforms import (
    CropRotateJitter,
    ImageNetNormalize,
    RelativeActions,
    Reorient,
    TrimIdle,
)
from robofeed.transforms.encoding import own_gpu


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(
        tmp_path_factory.mktemp("jpeg"), scenes(), storage="padded", language_raw=[b"push"]
    )


def through_numpy(frames):
    return torch.from_numpy(frames.numpy()[..., ::-1].copy())


class SometimesJitter(CropRotateJitter):
    def draw(self, generator):
        settings = super().draw(generator)
        return settings._replace(colours=settings.colours[: generator.integers(4)])


OPTIONS = {
    "plain": {},
    "act": {"collate": ActCollator(4), "augment": [CropRotateJitter()]},
    "everything": {
        "collate": WindowCollator(2, 3, features=["task"]),
        "image_size": (20, 30),
        "transforms": [
            Reorient("rotate_90", [1]),
            RelativeActions(),
            ImageNetNormalize(),
            TrimIdle(1.5, feature=ACTION),
        ],
        "augment": [CropRotateJitter()],
    },
    "uint8": {
        "collate": SequenceCollator(2, 2, 2, use_img=True),
        "augment": [CropRotateJitter(0.7, 20)],
    },
    "bgr": {"collate": SliceCollator(window=2), "channel_order": "bgr", "image_size": (60, 80)},
    "lerobot": {"collate": LeRobotCollator({ACTION: [0, 0.1]}, fps=10), "cache_frames": "jpeg"},
    "own draws": {"augment": [SometimesJitter()]},
    "torchvision": {"augment": [v2.RandomCrop(32), CropRotateJitter()]},
    "numpy": {"transforms": [through_numpy], "num_workers": 0},
    "no images": {"cameras": [], "transforms": [RelativeActions()]},
}


@on_each_device
@on_each_way
@pytest.mark.parametrize("case", OPTIONS)
def test_it_gives_the_plain_roads_batches(root, case, way, device):
    build = partial(Feed, "aloha", root, batch_size=4, val_fraction=0.25, **OPTIONS[case])
    plain, there = build(), build(device=device, **WAYS[way])
    for loader in ("train_dataloader", "val_dataloader", "train_dataloader"):
        # All are held to the end, so one whose memory was used again would show.
        assert_close(list(getattr(there, loader)()), list(getattr(plain, loader)()), device)
    assert there.state_dict() == plain.state_dict()


@on_each_way
@pytest.mark.parametrize("case", ["act", "everything", "uint8", "bgr", "lerobot", "no images"])
def test_no_step_needs_a_value_back_from_the_device(root, case, way):
    """The meta device holds no values, and does not mix with tensors of the CPU."""
    feed = Feed("aloha", root, batch_size=4, device="meta", **WAYS[way], **OPTIONS[case])
    assert {tensor.device.type for tensor in tensors_of(list(feed.train_dataloader()))} == {"meta"}


@on_each_device
@pytest.mark.parametrize("way", ["sent", "resident"])
@pytest.mark.parametrize("name", fakes.WRITERS)
def test_every_format_takes_it(tmp_path, name, way, device):
    root, options = (
        fakes.WRITERS[name](tmp_path, scenes()),
        {"image_size": (30, 40), "augment": [CropRotateJitter()]},
    )
    there = create(name, root=root, device=device, resident=way == "resident", **options)
    assert_close(
        *(list(m.train_dataloader()) for m in (there, create(name, root=root, **options))), device
    )


@on_each_device
@on_each_way
@pytest.mark.parametrize("collate", [WindowCollator(), ActCollator(3)])
def test_a_padded_mixture_takes_it(root, collate, way, device):
    parts = {
        "a": create("aloha", root=root),
        "b": create("aloha", root=root, cameras=[1], base_action="always"),
    }
    build = partial(
        MixtureDataModule,
        parts,
        collate=collate,
        pad=True,
        augment=[CropRotateJitter()],
        batch_size=8,
    )
    expected = list(build().train_dataloader())
    assert_close(list(build(device=device, **WAYS[way]).train_dataloader()), expected, device)
    on_meta = list(build(device="meta", **WAYS[way]).train_dataloader())
    assert {tensor.device.type for tensor in tensors_of(on_meta)} == {"meta"}


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += 1
        return function(*arguments, **options or {})


@pytest.mark.parametrize("way", [{"device": "cpu"}, {"resident": True}, {"images_on_device": True}])
def test_the_number_of_operations_does_not_grow_with_the_batch(tmp_path, way):
    root, counts = fakes.write_aloha(tmp_path, scenes([40, 40])), []
    for size in (4, 4, 64):
        feed = Feed(
            "aloha",
            root,
            batch_size=size,
            val_fraction=0,
            prefetch_factor=0,
            **OPTIONS["everything"] | way | {"collate": WindowCollator()},
        )
        loader = feed.train_dataloader()
        with Counting() as counting:
            feed.finish_batch(next(iter(loader)))
        counts.append(counting.count)
    assert 50 < counts[2] <= counts[1]


@on_each_device
def test_workers_finish_the_batch_which_is_then_sent(root, device):
    build = partial(Feed, "aloha", root, batch_size=4, augment=[CropRotateJitter()])
    found = list(build(device=device, num_workers=1).train_dataloader())
    assert_same(map_tensors(torch.Tensor.cpu, found), list(build().train_dataloader()))


@pytest.mark.parametrize(("kind", "argument"), [(CropRotateJitter, 0.9), (Reorient, "rotate_180")])
def test_a_subclasss_own_way_to_transform_a_frame_is_kept(root, kind, argument):
    class Dark(kind):
        def apply(self, frame, settings, feature=None):
            return frame // 8

    build = partial(Feed, "aloha", root, transforms=[Dark(argument)])
    expected = everything(build().val_dataloader())
    others = [{"device": "cpu", **way} for way in WAYS.values()]
    for options in (*others, {"transforms": [v2.Identity(), Dark(argument)]}):
        assert_same(everything(build(**options).val_dataloader()), expected)


@on_each_device
def test_normalized_images_are_refused_there_too(device):
    jitter, images = CropRotateJitter(), torch.linspace(-2, 1, 48, device=device).view(1, 3, 4, 4)
    with pytest.raises(DatasetError, match="Expected pixels from 0 to 1, found -2 to 1"):
        jitter.apply_on_device(images, jitter.draw(np.random.default_rng(0)), CAMERA)


def test_torchvisions_transforms_that_need_the_cpu_get_it(root):
    feed = Feed("aloha", root, image_dtype="uint8", augment=[v2.JPEG(50)], device="meta")
    assert next(iter(feed.train_dataloader()))[CAMERA].is_meta


@pytest.mark.parametrize("cameras", [None, []])
@pytest.mark.parametrize("container", [UserDict, SimpleNamespace])
def test_a_batch_of_any_kind_arrives_whole(root, container, cameras):
    class Wrapping(WindowCollator):
        def layout(self, samples):
            return container(**super().layout(samples))

    feed = Feed("aloha", root, collate=Wrapping(), cameras=cameras, device="meta")
    batch = next(iter(feed.train_dataloader()))
    assert type(batch) is container
    assert all(own.is_meta for own in (batch if container is UserDict else vars(batch)).values())


def test_tensors_arrive_from_slots_and_from_any_depth(root):
    class Slotted:
        __slots__ = ("inner", "unset")
        __call__ = print

    class Wrapping(WindowCollator):
        def layout(self, samples):
            batch, circle = Slotted(), SimpleNamespace(library=np)
            batch.inner = SimpleNamespace(all=[super().layout(samples)], other=circle)
            circle.own = circle
            return batch

    batch = next(iter(Feed("aloha", root, collate=Wrapping(), device="meta").train_dataloader()))
    assert {own.device.type for own in batch.inner.all[0].values()} == {"meta"}


@on_each_device
@on_each_way
def test_depth_follows_its_camera_there_also_in_a_mixture(tmp_path, way, device):
    depth = np.arange(4 * 48 * 64, dtype="u2").reshape(4, 48, 64) + 40000
    fakes.write_aloha(tmp_path, scenes([4, 4]), storage="padded", depth_0=depth)
    options = {"collate": WindowCollator(features=["depth_0"]), "val_fraction": 0, "cameras": [0]}
    feed = Feed("aloha", tmp_path, transforms=[Reorient("flip_vertical")], **options)
    mixed = MixedFeed({"a": feed, "b": feed}, batch_size=16, device=device, **WAYS[way])
    (batch,) = mixed.predict_dataloader()
    assert batch["depth_0"][:, 0].cpu().tolist() == np.tile(depth[:, ::-1], (4, 1, 1)).tolist()


@on_each_device
def test_the_models_generator_is_left_alone_if_depth_is_listed_first(tmp_path, device):
    class DepthFirst(WindowCollator):
        def windows(self, data):
            return dict(reversed(super().windows(data).items()))

    fakes.write_aloha(tmp_path, scenes([4, 4]), depth_0=np.ones((4, 48, 64), "f4"))
    options = {"collate": DepthFirst(features=["depth_0"]), "augment": [v2.RandomCrop(32)]}
    batches = iter(Feed("aloha", tmp_path, device=device, **options).train_dataloader())
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = state()
    assert next(batches)["depth_0"].shape[-2:] == (32, 32)
    assert_same(state(), before)


def test_a_rank_keeps_the_gpu_that_it_has_made_current(monkeypatch):
    assert [own_gpu(0, 4), own_gpu(3, 4)] == [0, 3]
    monkeypatch.setenv("SLURM_LOCALID", "2")
    assert [own_gpu(0, 4), own_gpu(0, 1)] == [2, 0]
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [own_gpu(0, 4), own_gpu(3, 4)] == [1, 3]
    assert Feed("aloha", "anywhere", device=0).options.target == "cuda:0"


def test_a_mixture_refuses_another_device_of_one_dataset(root):
    with pytest.raises(DatasetError, match="Set the mixture's own `device`"):
        MixedFeed({"a": Feed("aloha", root, device="meta")}, device="cpu")


@on_each_device
@on_each_way
def test_a_trainer_resumes_exactly_on_it(root, way, device):
    def fit(path=None, **options):
        data = create(
            "aloha", root=root, batch_size=8, device="auto", **OPTIONS["act"], **WAYS[way]
        )
        trainer(max_epochs=2, accelerator=device, devices=1, **options).fit(
            model := Recorder(), data, ckpt_path=path
        )
        return model.seen["train"]

    unbroken = fit(callbacks=[saver := SaveEverywhere(".")])
    for path, done in saver.saved.items():
        assert_same(fit(path), unbroken[done:])


@on_each_device
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-true", torch.bfloat16), ("bf16-mixed", torch.float32), ("64-true", torch.float64)],
)
@on_each_way
def test_every_precision_holds(root, precision, dtype, way, device):
    data = create("aloha", root=root, batch_size=4, device="auto", **OPTIONS["act"], **WAYS[way])
    expected = next(
        iter(create("aloha", root=root, batch_size=4, **OPTIONS["act"]).train_dataloader())
    )
    trainer(max_steps=1, precision=precision, accelerator=device, devices=1).fit(
        model := Recorder(), data
    )
    images, *_ = model.seen["train"][0]
    assert images.dtype == dtype and (images.float().cpu() - expected[0]).abs().mean() < 3 / 255


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_a_pending_batch_is_rounded_only_once_it_is_finished(tmp_path, precision, workers):
    depth = (1.5 + np.random.default_rng(0).normal(0, 0.02, (4, 48, 64))).astype("f4")
    fakes.write_aloha(tmp_path, scenes([4, 4]), depth_0=depth)

    class Spelling(WindowCollator):
        def layout(self, samples):
            return super().layout(samples) | {"bins": (samples[STATE] * 10_000).long()}

    options = {"normalize": {"depth_0": "mean_std", STATE: "mean_std"}, "num_workers": workers}
    seen = []
    for is_pending in (False, True):
        collate = Spelling(features=["depth_0"])
        data = create(
            "aloha", root=tmp_path, collate=collate, images_on_device=is_pending, **options
        )
        trainer(max_steps=1, precision=precision).fit(model := Recorder(), data)
        seen.append(model.seen["train"])
    assert_same(*seen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device: expected 'auto' or a device's name"),
        ({"resident": "false"}, "resident: expected True or False, found the text 'false'"),
        ({"resident": True, "num_workers": 2}, "`resident` or `num_workers`"),
        ({"resident": True, "decode_on_device": True}, "`resident` or `decode_on_device`"),
        ({"device": "cpu", "images_on_device": True}, "`device` or `images_on_device`"),
    ],
)
def test_options_that_contradict_each_other(root, options, message):
    with pytest.raises(DatasetError, match=message):
        create("aloha", root=root, **options)
