"""Makes sure that a run leaves a checkpoint of where it ended."""

from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.rank_zero import rank_zero_info


class FinalCheckpoint(Callback):
    """Saves `final.ckpt` if a run ends, or is stopped, at a step that no checkpoint holds."""

    def __init__(self) -> None:
        self._saved_step: int | None = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: object
    ) -> None:
        self._saved_step = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # Saving needs every rank, and a signal may have reached only this one.
        is_stop = isinstance(exception, KeyboardInterrupt | SIGTERMException)
        if is_stop and trainer.world_size == 1 and trainer.state.fn == "fit":
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        saver = trainer.checkpoint_callback
        if not isinstance(saver, ModelCheckpoint) or not saver.dirpath:
            return
        if getattr(trainer, "fast_dev_run", False):
            return
        if self._saved_step != trainer.global_step:
            trainer.save_checkpoint(Path(saver.dirpath, "final.ckpt"), weights_only=False)
        rank_zero_info(f"Checkpoints are in {saver.dirpath}")
