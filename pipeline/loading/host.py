"""What a loader must know of the loop that it runs in: a bare one, or a Lightning Trainer's."""

import inspect
import os
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

from ...episodes import DatasetError
from ...transforms.encoding import best_device

Stage = Literal["train", "val", "test", "predict"]

_LOOPS = (".loops.fit_loop", ".loops.evaluation_loop", ".loops.prediction_loop")
_FABRICS = ("lightning.fabric.fabric", "lightning_fabric.fabric")


@dataclass(frozen=True)
class Host:
    """A Trainer is only asked, so nothing of Lightning is imported. One that has stopped is none."""

    given: Any = None

    @property
    def trainer(self) -> Any:
        return self.given if self.given is not None and not self.given.state.stopped else None

    @property
    def is_fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    @property
    def device(self) -> torch.device:
        return self.given.strategy.root_device if self.given else best_device()

    def device_named(self, name: str | torch.device) -> torch.device:
        """A name without a number means this rank's device of that kind."""
        device = self.device if name == "auto" else torch.device(name)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise DatasetError(f"device: expected one that is there, found {name!r}. Use 'auto'.")
        if device.index is None and device.type == self.device.type:
            return self.device
        return best_device() if device == torch.device("cuda") else device

    @property
    def cores(self) -> int:
        return usable_cores(self.trainer.num_devices if self.trainer else None)

    def placement(self) -> tuple[int, int]:
        """This rank, and how many get samples of their own."""
        if self.trainer:  # One of a single device may run beside an earlier one's process group.
            shard = self.trainer.distributed_sampler_kwargs
            return (shard["rank"], shard["num_replicas"]) if shard else (0, 1)
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return 0, 1

    @property
    def nodes(self) -> int:
        """How many machines run. The ranks are not asked, since not all of them may be reading."""
        if trainer := self.trainer or calling_trainer():
            return trainer.num_nodes
        # Accelerate launches through torchrun, which sets the first. The second is srun's.
        for name in ("GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES"):
            if name in os.environ:
                return int(os.environ[name])
        ranks = self.placement()[1]
        return max(1, ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))


def usable_cores(local_ranks: int | None = None) -> int:
    """This rank's share of the cores that the process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, cores // (local_ranks or int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def nodes_of_calling_fabric() -> int | None:
    """Of the Fabric that is setting a loader up, if one is. Its own launcher tells nobody."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in _FABRICS and "self" in frame.f_locals:
            return getattr(frame.f_locals["self"].strategy, "num_nodes", None)
    return None


def calling_trainer() -> Any:
    """The Trainer that is asking a bare loader for a batch, if one is.

    Lightning gives such a loader its state back only from some checkpoints, and no other word that
    a run resumes or overfits. So the call stack is all that it has to go by.
    """
    ours, frame = __name__.partition(".")[0], inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(f"{ours}."):
        frame = frame.f_back
    if not (frame and frame.f_globals.get("__name__", "").endswith(".utilities.combined_loader")):
        return None
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").endswith(_LOOPS):
            return getattr(frame.f_locals.get("self"), "trainer", None)
    return None
