"""robofeed inside projects that people already have."""

import multiprocessing
import pickle
from pathlib import Path

import fakes
import pytest
import pytorch_lightning
import torch
from helpers import Recorder, assert_same, everything, trainer
from lightning.pytorch.tuner import Tuner
from warm_starts import warm_python

from robofeed.datamodules import AlohaDataModule
from robofeed.demo import Policy
from robofeed.transforms import CropRotateJitter

SCRIPT = """
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

import robofeed.datamodules


class Model(LightningModule):
    def __init__(self, state_dim: int = 1, action_dim: int = 1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(state_dim, action_dim)

    def training_step(self, batch):
        return (self.layer(batch["observation.state"]) - batch["action"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        for name in ("state_dim", "action_dim"):
            parser.link_arguments(f"data.{name}", f"model.{name}", apply_on="instantiate")


CLI(Model)
"""


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path / "data")


def test_a_stock_cli_needs_one_import_and_can_link_the_dimensions(root):
    Path("train.py").write_text(SCRIPT)
    result = warm_python(
        "train.py",
        "fit",
        "--data",
        "AlohaDataModule",
        "--data.root",
        root,
        "--trainer.max_epochs=1",
    )
    assert result.returncode == 0, result.stderr[-2000:]
    saved = torch.load(next(Path().rglob("*.ckpt")), weights_only=True)
    assert saved["state_dict"]["layer.weight"].shape == (2, 3)
    assert saved["AlohaDataModule"]["stream"]["batches"] == 2


class OldModel(pytorch_lightning.LightningModule):
    training_step, validation_step = Recorder.training_step, Recorder.validation_step
    configure_optimizers = Recorder.configure_optimizers

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), {"train": [], "val": []}


def test_the_old_packages_trainer_fits_and_resumes(root):
    run = trainer(pytorch_lightning.Trainer, max_steps=3)
    run.fit(first := OldModel(), AlohaDataModule(root))
    run.save_checkpoint("old.ckpt")
    trainer(pytorch_lightning.Trainer, max_steps=6).fit(
        second := OldModel(), datamodule=AlohaDataModule(root), ckpt_path="old.ckpt"
    )
    assert_same(
        first.seen["train"] + second.seen["train"],
        list(AlohaDataModule(root, batches_per_epoch=6).train_dataloader()),
    )


def test_loaders_can_be_given_to_a_trainer_directly(root):
    module = AlohaDataModule(root)
    trainer(max_epochs=2).fit(
        model := Recorder(), module.train_dataloader(), module.val_dataloader()
    )
    assert_same(
        model.seen["train"], list(AlohaDataModule(root, batches_per_epoch=4).train_dataloader())
    )


def test_options_can_be_set_after_a_search_for_the_learning_rate(root):
    module, model = AlohaDataModule(root, batch_size=4), Recorder()
    model.lr = 0.01
    Tuner(run := trainer(max_epochs=1)).lr_find(model, datamodule=module, num_training=3)
    module.keys = keys = {"action": "qpos[1:3]"}
    model.seen["train"].clear()
    run.fit(model, module)
    fresh = AlohaDataModule(root, batch_size=4, keys=keys)
    assert_same(model.seen["train"], list(fresh.train_dataloader()))


def test_the_batch_size_can_be_tuned_and_training_then_starts_at_zero(root):
    module, model, run = AlohaDataModule(root), Recorder(), trainer(max_epochs=1)
    size = Tuner(run).scale_batch_size(
        model, datamodule=module, init_val=2, max_trials=3, steps_per_trial=2
    )
    assert {len(batch["action"]) for batch in model.seen["train"]} >= {
        4,
        8,
    } and module.batch_size == size
    model.seen["train"].clear()
    run.fit(model, module)
    assert_same(
        model.seen["train"], list(AlohaDataModule(root, batch_size=size).train_dataloader())
    )


def test_mixed_precision_gets_float32_batches_and_learns(root):
    module = AlohaDataModule(root, val_fraction=0.3)
    trainer(max_epochs=1, precision="bf16-mixed").fit(model := Recorder(), module)
    assert_same(everything(model.seen["val"]), everything(module.val_dataloader()))
    torch.manual_seed(0)
    policy, run = Policy(lr=3e-3).size_for(module), trainer(max_epochs=15, precision="bf16-mixed")
    (before,) = run.validate(policy, module, verbose=False)
    run.fit(policy, module)
    assert run.callback_metrics["val_loss"] < 0.5 * before["val_loss"]


def test_spawned_workers_train_on_the_same_stream(root):
    options, method = (
        {"augment": [CropRotateJitter()], "val_fraction": 0},
        multiprocessing.get_start_method(),
    )
    multiprocessing.set_start_method("spawn", force=True)
    try:
        trainer(max_epochs=2).fit(
            model := Recorder(), AlohaDataModule(root, num_workers=1, **options)
        )
    finally:
        multiprocessing.set_start_method(method, force=True)
    assert_same(
        model.seen["train"],
        list(AlohaDataModule(root, batches_per_epoch=4, **options).train_dataloader()),
    )


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs /dev/shm")
def test_too_little_shared_memory_is_pointed_out_before_workers_start(root, recwarn):
    AlohaDataModule(root, num_workers=1).train_dataloader()
    assert not [warning for warning in recwarn if "shared memory" in str(warning.message)]
    with pytest.warns(UserWarning, match="MB of shared memory.*num_workers=0.*--shm-size"):
        AlohaDataModule(root, num_workers=2, prefetch_factor=10**8).train_dataloader()


def test_bare_loaders_reach_a_spawned_process(root):
    module = AlohaDataModule(root, cameras=[])
    loaders = [module.train_dataloader(), module.val_dataloader()]
    child = multiprocessing.get_context("spawn").Process(
        target=max, args=(loaders,), kwargs={"key": len}
    )
    child.start()
    child.join()
    assert child.exitcode == 0
    assert_same(list(pickle.loads(pickle.dumps(loaders[0]))), list(loaders[0]))
