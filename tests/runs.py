"""A model, a dataset and Trainer runs that the tests of resuming and of ranks share."""

import os
import signal
from pathlib import Path

import fakes
import numpy as np
import torch
from helpers import Recorder, trainer
from lightning.pytorch import Callback
from torchvision.transforms import v2

from robofeed.collate import MaskGitCollator
from robofeed.datamodules import MixtureDataModule, create
from robofeed.transforms import CropRotateJitter


def write_data(folder):
    fakes.write_aloha(folder / "aloha", fakes.episodes([5, 9, 7, 6], cameras=1))
    fakes.write_stitched(folder / "stitched", fakes.episodes([4, 3, 5], cameras=1))
    for name, width in (("narrow", 1), ("wide", 2)):
        video = np.arange(24 * 4 * 9, dtype=np.float16).reshape(24, 4, 3, 3)
        fakes.write_hma(
            folder / name, video, fakes.segment_ids([9, 8, 7]), np.ones((24, width)), name=name
        )
    return folder


def data(kind, folder, **options):
    """Each kind has a few batches of 4 in a pass, with something random in them."""
    augment, options = [CropRotateJitter(), v2.RandomErasing()], {"batch_size": 4} | options
    masks = MaskGitCollator(3, 1, num_prompt_frames=2, non_mlm_ratio=0.5)
    if kind == "images":
        return create("aloha", root=folder / "aloha", augment=augment, **options)
    if kind == "balanced":
        by_length = {"where": "length > 5", "balance_by": "id", "weight_by": "length"}
        return create("aloha", root=folder / "aloha", val_fraction=0, **by_length, **options)
    if kind == "masks":
        return create("memmap", root=folder / "wide", collate=masks, **options)
    if kind == "mixed":
        datasets = {name: create(name, root=folder / name) for name in ("aloha", "stitched")}
        return MixtureDataModule(
            datasets, weights={"aloha": 1, "stitched": 2}, augment=augment, **options
        )
    datasets = {name: create("memmap", root=folder / name) for name in ("narrow", "wide")}
    return MixtureDataModule(datasets, collate=masks, mix_batches=False, **options)


class Noisy(Recorder):
    """Draws from the global generators, and has the loader built early, as schedulers do."""

    def training_step(self, batch, batch_idx):
        torch.rand(3), np.random.rand()
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


class SaveEverywhere(Callback):
    """Saves after every batch, validation and epoch, and notes how many batches were trained."""

    def __init__(self, folder):
        self.folder, self.saved = Path(folder), {}

    def save(self, trainer, module, *_):
        path = self.folder / f"{len(self.saved)}.ckpt"
        trainer.save_checkpoint(path, weights_only=False)
        self.saved[path] = len(module.seen["train"])

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


class Recording(Callback):
    """Adds four episodes of four steps in each epoch, from the first rank, and refreshes."""

    def __init__(self, root, hook=None, stats=False):
        self.root, self.stats = root, stats
        if hook:
            setattr(self, hook, self.grow)

    def up_to(self, count):
        for number, episode in enumerate(fakes.episodes([4] * count, cameras=0)):
            if not (path := self.root / f"episode_{number}.hdf5").exists():
                fakes.write_aloha_file(path, episode)
        return self.root

    def grow(self, trainer, *_):
        if trainer.is_global_zero:
            self.up_to(8 + 4 * trainer.current_epoch)
        trainer.datamodule.refresh(stats=self.stats)


class Preempt(Callback):
    def on_train_batch_end(self, trainer, *_):
        step, name = os.environ["PREEMPT"].split()
        if trainer.global_step == int(step):
            os.kill(os.getpid(), getattr(signal, name))


def fit(module, model=Noisy, ckpt_path=None, **options):
    trainer(**options).fit(model := model(), module, ckpt_path=ckpt_path)
    return model.seen
