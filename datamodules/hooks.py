"""What every robofeed DataModule shares: the four loaders and the place in the stream."""

import multiprocessing
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule

from ..episodes.errors import DatasetError, check_at_least
from ..pipeline.loader import (
    BatchLoader,
    TrainLoader,
    start_worker,
    unchanged,
    usable_cores,
    warn_if_shared_memory_is_short,
)
from ..pipeline.samplers import EvalSampler, TrainSampler
from ..pipeline.stream import Mark, Order, Progress, Shuffled
from ..transforms.checkpoints import (
    STATE_MARKER,
    STATE_VERSION,
    check_version,
    only_state,
    read_checkpoint,
    states_in,
)

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    _EitherLightning = LightningDataModule
else:
    import pytorch_lightning

    class _EitherLightning(LightningDataModule, pytorch_lightning.LightningDataModule):
        """The Trainer of the old package accepts only its own DataModule class."""


Stage = Literal["train", "val", "test", "predict"]
Loader = TypeVar("Loader", bound=BatchLoader)

_MOST_THREADS = 16


class RobotDataModule(_EitherLightning, ABC):
    """Turns samples into loaders of finished batches.

    Args:
        batch_size: Samples in a training batch, per rank.
        val_batch_size: The same for validation, test and prediction. Default: `batch_size`.
        batches_per_epoch: A fixed length for an epoch. Default: one pass over the data.
        seed: Decides the order and every other random choice, except the split.
        num_workers: Loader processes. Default: none, since threads are faster, unless transforms
            other than robofeed's have to run and there are cores to spare.
        num_threads: Threads that read, decode and augment, counting the caller's, which joins in
            while it waits. Default: this rank's cores, up to 16; one in each worker process.
        pin_memory: As in torch. Default: on for images, when training on CUDA.
        prefetch_factor: Batches that are read ahead during the training step. Default: 1, or 2
            for each worker. With 0, threads read a batch only when it is asked for.
        persistent_workers: As in torch, when there are workers.
        allow_data_change: Go on from a checkpoint although the data or the seed has changed.
            Episodes that it knows keep their split.
    """

    def __init__(
        self,
        *,
        batch_size: int = 32,
        val_batch_size: int | None = None,
        batches_per_epoch: int | None = None,
        seed: int = 42,
        num_workers: int | None = None,
        num_threads: int | None = None,
        pin_memory: bool | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
        allow_data_change: bool = False,
    ) -> None:
        super().__init__()
        check_at_least(1, batch_size=batch_size, val_batch_size=val_batch_size)
        check_at_least(1, batches_per_epoch=batches_per_epoch)
        check_at_least(1, num_threads=num_threads)
        check_at_least(0, seed=seed, num_workers=num_workers, prefetch_factor=prefetch_factor)
        self.batch_size = batch_size
        self.val_batch_size = val_batch_size
        self.batches_per_epoch = batches_per_epoch
        self.seed = seed
        self.num_workers = num_workers
        self.num_threads = num_threads
        self.pin_memory = pin_memory
        self.prefetch_factor = prefetch_factor
        self.persistent_workers = persistent_workers
        self.allow_data_change = allow_data_change
        self._restored: Mapping[str, Any] | None = None
        self._progress = Progress()
        self._trainer_count: Any = None

    @abstractmethod
    def _batches(self, stage: Stage, threads: int) -> Any:
        """A stage's samples: it has a length, and gives a batch for a `Request`.

        With 0 threads, the caller's does the work.
        """

    @abstractmethod
    def _image_work(self, stage: Stage) -> Literal["none", "threaded", "serial"]:
        """Whether batches hold images, and whether threads can do all the work on them."""

    def _order(self, batches: Any) -> Order:
        return Shuffled(len(batches), self.seed)

    def _segments(self, batches: Any) -> list[int]:
        return [len(batches)]

    def _stream_settings(self) -> dict[str, Any]:
        """What the order of samples depends on, beside the data."""
        return {"seed": int(self.seed)}

    def _changes(self) -> list[str]:
        """How this differs from what the restored state was saved with."""
        then = self._restored["settings"] if self._restored else {}
        now = self._stream_settings()
        return [f"{k} was {v} and is {now.get(k)}" for k, v in then.items() if now.get(k) != v]

    def train_dataloader(self) -> TrainLoader:
        """Shuffled, augmented batches. Every iteration goes on where the last one stopped."""
        self._adopt_trainers_checkpoint()
        batches = self._batches("train", self._threads("train"))
        order = self._order(batches)
        sampler = TrainSampler(order, self.batch_size, self._placement, self.batches_per_epoch)
        loader = self._loader(TrainLoader, "train", batches, sampler)
        loader.progress = self._begin_iteration
        return loader

    def val_dataloader(self) -> Any:
        """Every validation sample once, the same each time."""
        return self._eval_loader("val")

    def test_dataloader(self) -> Any:
        """Every test sample once, the same each time."""
        loader = self._eval_loader("test")
        if not len(loader):
            warnings.warn("There are no test samples. Set `test_fraction`.", stacklevel=2)
        return loader

    def predict_dataloader(self) -> Any:
        """Every sample of every episode once, in order, without augmentation."""
        return self._eval_loader("predict")

    def state_dict(self) -> dict[str, Any]:
        """Plain, versioned data, which loads under `weights_only=True`."""
        trained = self._trainer_count.total.processed if self._trainer_count else None
        stream = {
            name: int(value) for name, value in self._progress.after(trained)._asdict().items()
        }
        return {STATE_MARKER: STATE_VERSION, "stream": stream, "settings": self._stream_settings()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_version(state_dict)
        self._restored = state_dict
        self._progress, self._trainer_count = Progress(Mark(**state_dict["stream"])), None

    def adopt_checkpoint(self, path: str | Path) -> None:
        """Take a checkpoint's robofeed state, whichever class saved it. Warns if it has none."""
        if states := states_in(read_checkpoint(path)):
            self.load_state_dict(only_state(states, path))
        else:
            message = f"{path} holds no robofeed state, so the statistics are this data's own."
            warnings.warn(message, stacklevel=2)

    def _adopt_trainers_checkpoint(self) -> None:
        # Lightning hands state only to a class of the same name. Another format, or a subclass,
        # would normalize with statistics that the model has never seen.
        trainer = self._running_trainer
        if self._restored is None and trainer is not None and trainer.ckpt_path:
            self.adopt_checkpoint(trainer.ckpt_path)

    @property
    def _running_trainer(self) -> Any:
        trainer = self.trainer
        return trainer if trainer is not None and not trainer.state.stopped else None

    def _placement(self) -> tuple[int, int]:
        if self._running_trainer and (shard := self._running_trainer.distributed_sampler_kwargs):
            return shard["rank"], shard["num_replicas"]
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return 0, 1

    def _begin_iteration(self, sampler: TrainSampler) -> Progress:
        trainer = self._running_trainer
        self._trainer_count = None
        if trainer is not None and trainer.state.fn == "fit":
            self._trainer_count = trainer.fit_loop.epoch_loop.batch_progress
        trained = self._trainer_count.total.processed if self._trainer_count else None
        if self._progress.resumes(trained) and (changes := "; ".join(self._changes())):
            if not self.allow_data_change:
                raise DatasetError(
                    f"Expected the checkpoint's data, to resume exactly, found changes: {changes}. Set "
                    "allow_data_change=True to go on anyway. To fine-tune, load only the model."
                )
            warnings.warn(f"Going on from a checkpoint with changes: {changes}.", stacklevel=2)
        sampler.start = self._progress.begin(sampler.pace, trained)
        return self._progress

    def _eval_loader(self, stage: Stage, batches: Any = None) -> BatchLoader:
        self._adopt_trainers_checkpoint()
        batches = self._batches(stage, self._threads(stage)) if batches is None else batches
        sampler = EvalSampler(
            self._segments(batches), self.val_batch_size or self.batch_size, self._placement
        )
        return self._loader(BatchLoader, stage, batches, sampler)

    def _loader(self, kind: type[Loader], stage: Stage, batches: Any, sampler: Any) -> Loader:
        workers, pins = self._workers(stage), self.pin_memory
        if pins is None:
            trainer = self._running_trainer
            on_cuda = (
                trainer.strategy.root_device.type == "cuda"
                if trainer
                else torch.cuda.is_available()
            )
            pins = on_cuda and self._image_work(stage) != "none"
        if workers:
            batch_bytes = batches.sample_bytes * min(len(batches), sampler.batch_size)
            warn_if_shared_memory_is_short(batch_bytes, workers, self.prefetch_factor or 2)
        loader = kind(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=unchanged,
            num_workers=workers,
            worker_init_fn=start_worker,
            pin_memory=pins,
            prefetch_factor=(self.prefetch_factor or 2) if workers else None,
            persistent_workers=self.persistent_workers and workers > 0,
            # Without its own generator, each new iterator would move the global one.
            generator=torch.Generator().manual_seed(self.seed),
        )
        loader.batches_ahead = self._batches_ahead(stage)
        return loader

    def _cores(self) -> int:
        trainer = self._running_trainer
        return usable_cores(trainer.num_devices if trainer else None)

    def _workers(self, stage: Stage) -> int:
        if self.num_workers is not None:
            return self.num_workers
        # Only a fork is sure to work with transforms that do not pickle.
        method = multiprocessing.get_start_method(allow_none=True)
        forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
        is_worth_it = forks and self._cores() > 2 and self._image_work(stage) == "serial"
        return min(8, self._cores() - 1) if is_worth_it else 0

    def _batches_ahead(self, stage: Stage) -> int:
        if self._workers(stage):
            return 0
        return 1 if self.prefetch_factor is None else self.prefetch_factor

    def _threads(self, stage: Stage) -> int:
        """How many work beside the caller's. Reading ahead takes at least one."""
        usual = 1 if self._workers(stage) else min(_MOST_THREADS, self._cores())
        return max((self.num_threads or usual) - 1, min(1, self._batches_ahead(stage)))
