"""The less travelled ways in which Lightning and Accelerate use a DataModule or its loaders."""

from pathlib import Path

import fakes
import psutil
import pytest
import runs
import torch
from accelerate import Accelerator
from helpers import CAMERA, Recorder, assert_same, trainer
from lightning.pytorch import Callback
from runs import SaveEverywhere, data
from torchvision.transforms import v2

from robofeed.collate import ActCollator
from robofeed.datamodules import AlohaDataModule, MixtureDataModule, ZarrDataModule
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import CropRotateJitter, RelativeActions

pytestmark = pytest.mark.filterwarnings("ignore:You (have overridden|requested to overfit)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return runs.write_data(tmp_path_factory.mktemp("data"))


def trained(module):
    (run := trainer(max_steps=1)).fit(Recorder(), module)
    run.save_checkpoint("run.ckpt")
    return torch.load("run.ckpt", weights_only=True)


class Chunked(AlohaDataModule):
    def __init__(self, folder, chunk=2, **options):
        super().__init__(Path(folder) / "aloha", collate=ActCollator(chunk), **options)


MODULES = {
    "objects": lambda folder: AlohaDataModule(
        folder / "aloha",
        collate=ActCollator(3),
        transforms=[RelativeActions([0]), v2.CenterCrop(8)],
        augment=[CropRotateJitter(0.8)],
        image_size=(10, 10),
        batch_size=4,
    ),
    "subclass": lambda folder: Chunked(folder, 4, batch_size=4),
    "mixture": lambda folder: data("domains", folder),
    "mixture with a subclass": lambda folder: MixtureDataModule(
        {"a": Chunked(folder), "b": Chunked(folder, max_episodes=2)}, weights={"a": 1, "b": 3}
    ),
}


@pytest.mark.parametrize("kind", MODULES)
def test_load_from_checkpoint_gives_the_same_data_at_the_same_place(folder, kind):
    state = trained(module := MODULES[kind](folder))[type(module).__qualname__]
    loaded = type(module).load_from_checkpoint("run.ckpt")
    assert loaded.state_dict() == state
    assert_same(list(loaded.train_dataloader()), list(module.train_dataloader()))


def test_it_takes_other_options_and_asks_for_what_could_not_be_stored(folder, tmp_path):
    encoder = torch.nn.Linear(3, 2)
    trained(module := AlohaDataModule(folder / "aloha", cameras=[], encoder=encoder))
    with pytest.raises(DatasetError, match="a Linear.*Pass `encoder`"):
        AlohaDataModule.load_from_checkpoint("run.ckpt")
    other = fakes.write_aloha(tmp_path, fakes.episodes([30]))
    loaded = AlohaDataModule.load_from_checkpoint("run.ckpt", encoder=encoder, root=other)
    assert len(loaded.predict_dataloader().dataset) == 30
    assert loaded.stats[STATE]["mean"].tolist() == module.stats[STATE]["mean"].tolist()


def test_it_brings_the_statistics_to_another_format(folder, tmp_path):
    trained(module := AlohaDataModule(folder / "aloha", cameras=[0]))
    root = fakes.write_zarr(tmp_path, fakes.episodes([30]))
    loaded = ZarrDataModule.load_from_checkpoint("run.ckpt", root=root)
    assert loaded.stats[STATE]["mean"].tolist() == module.stats[STATE]["mean"].tolist()


def fit(module, is_bare, model=Recorder, ckpt_path=None, **options):
    given = [module.train_dataloader(), module.val_dataloader()] if is_bare else [module]
    trainer(**options).fit(model := model(), *given, ckpt_path=ckpt_path)
    return model.seen["train"]


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("kind", ["images", "mixed"])
def test_overfit_batches_repeats_the_same_batches(folder, kind, is_bare):
    seen = fit(data(kind, folder), is_bare, max_epochs=3, overfit_batches=2)
    assert_same(seen, list(data(kind, folder).train_dataloader())[:2] * 3)


@pytest.mark.parametrize("model", [Recorder, runs.Noisy])
@pytest.mark.parametrize(("kind", "workers"), [("images", 0), ("images", 1), ("mixed", 0)])
def test_a_run_that_was_given_bare_loaders_resumes_exactly(folder, kind, workers, model):
    def module():
        return data(kind, folder, num_workers=workers)

    unbroken = fit(module(), True, model, callbacks=[saver := SaveEverywhere(".")], max_epochs=2)
    for path, done in saver.saved.items():
        assert_same(fit(module(), True, model, path, max_epochs=2), unbroken[done:])


class KeepsDtypes(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        self.dtypes = [batch[name].dtype for name in (CAMERA, ACTION, "frame_index")]


@pytest.mark.parametrize("images_on_device", [False, True])
@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)]
)
def test_a_true_precision_reaches_every_float(folder, precision, dtype, images_on_device):
    module = data("images", folder, images_on_device=images_on_device)
    fit(module, False, max_steps=1, precision=precision, callbacks=[kept := KeepsDtypes()])
    assert kept.dtypes == [dtype, dtype, torch.int64]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["images", "mixed"])
def test_accelerates_prepare_gives_the_same_stream_and_resumes_at_an_epochs_end(
    folder, kind, workers
):
    plain, module = data(kind, folder), data(kind, folder, num_workers=workers)
    train, val = Accelerator(cpu=True).prepare(module.train_dataloader(), module.val_dataloader())
    assert len(train) == len(plain.train_dataloader())
    for _ in range(2):
        assert_same(list(train), list(plain.train_dataloader()))
        assert_same(list(val), list(plain.val_dataloader()))
        assert module.state_dict() == plain.state_dict()


def test_under_accelerate_it_resumes_inside_an_epoch(folder):
    accelerator, unbroken = Accelerator(cpu=True), list(data("images", folder).train_dataloader())
    accelerator.register_for_checkpointing(module := data("images", folder))
    for step, _ in enumerate(accelerator.prepare(module.train_dataloader()), 1):
        accelerator.save_state(str(step))
    for step in range(1, len(unbroken)):
        (accelerator := Accelerator(cpu=True)).register_for_checkpointing(
            module := data("images", folder)
        )
        loader = accelerator.prepare(module.train_dataloader())
        accelerator.load_state(str(step))
        assert_same(next(iter(loader)), unbroken[step])


def test_kept_batches_of_accelerates_loader_hold_no_descriptors(folder):
    module = data("images", folder, num_workers=1, batches_per_epoch=40, persistent_workers=False)
    loader, before = (
        Accelerator(cpu=True).prepare(module.train_dataloader()),
        psutil.Process().num_fds(),
    )
    kept = list(loader)
    assert psutil.Process().num_fds() - before < len(kept)


def test_a_subclasss_options_that_were_set_as_attributes_come_back(folder):
    module = Chunked(folder, batch_size=2)
    module.collate, module.batch_size = ActCollator(5), 4
    trained(module)
    loaded = Chunked.load_from_checkpoint("run.ckpt")
    assert_same(list(loaded.train_dataloader()), list(module.train_dataloader()))
    assert Chunked.load_from_checkpoint("run.ckpt", batch_size=3).batch_size == 3


def test_a_mixtures_options_can_be_taken_back_when_it_is_loaded(folder):
    parts = {name: AlohaDataModule(folder / "aloha", val_fraction=0.3) for name in "ab"}
    trained(MixtureDataModule(parts, train_only=["b"], image_size=(8, 8)))
    loaded = MixtureDataModule.load_from_checkpoint("run.ckpt", train_only=[], image_size=None)
    assert loaded.val_episodes == MixtureDataModule(parts).val_episodes
    assert loaded.datasets["a"].image_size is None


def test_an_option_counts_through_hparams_and_one_that_is_none_warns(folder):
    module = AlohaDataModule(folder / "aloha")
    module.hparams.batch_size = 3
    assert len(next(iter(module.train_dataloader()))[ACTION]) == 3
    module.hparams.update(module.hparams, batch_size=2)
    assert len(next(iter(module.train_dataloader()))[ACTION]) == 2
    with pytest.warns(UserWarning, match="'transform' is no option.*Did you mean 'transforms'"):
        module.transform = []
    with pytest.warns(UserWarning, match="'exclude' is no option of MixtureDataModule"):
        MixtureDataModule({"a": module}).exclude = "*"


def test_a_device_object_comes_back_from_a_checkpoint(tmp_path):
    root = fakes.write_aloha(tmp_path / "data")
    (run := trainer(max_steps=1)).fit(Recorder(), AlohaDataModule(root, device=torch.device("cpu")))
    run.save_checkpoint("run.ckpt")
    assert AlohaDataModule.load_from_checkpoint("run.ckpt").device == "cpu"
