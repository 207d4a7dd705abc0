"""The options that choose, split and weight episodes by their table, and data that grows."""

import inspect
import re
from pathlib import Path
from typing import Any

from ..episodes import DatasetError
from ..episodes.splits import SplitMethod
from ..pipeline.choosing.conditions import Condition
from ..pipeline.loading.host import Host
from ..storage.episode_arrays import EpisodeArrays
from . import arguments
from .hooks import RobotDataModule

_WITHIN_AN_EPOCH = re.compile("batch|step|backward|zero_grad|validation_(epoch_)?start")


class ChoosingDataModule(RobotDataModule):
    """A condition is SQL over `table`, or a function that gets that DataFrame and gives a mask.

    Args:
        labels: A CSV or parquet file, whose columns join the table by `id`.
        where: Use only the episodes that meet this condition.
        val_where: The condition for validation episodes, in place of `val_fraction`.
        test_where: The same for test episodes.
        split_method: `random`, the default, or `hash`: an episode keeps its side as others come or go.
        group_by: A column. Episodes with one value stay on one side.
        stratify_by: A column. Each value gets its share of the held-out episodes.
        fold: (k, n): validate on fold k of n, counted from 0.
        balance_by: A column. Training draws each value equally often.
        weight_by: A column of numbers, which weight each episode's steps in training.
    """

    def __init__(
        self,
        *,
        labels: str | Path | None = None,
        where: Condition | None = None,
        val_where: Condition | None = None,
        test_where: Condition | None = None,
        split_method: SplitMethod | None = None,
        group_by: str | None = None,
        stratify_by: str | None = None,
        fold: tuple[int, int] | None = None,
        balance_by: str | None = None,
        weight_by: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._set_newer_options(
            labels=labels, where=where, val_where=val_where, test_where=test_where
        )
        self._set_newer_options(
            split_method=split_method, group_by=group_by, stratify_by=stratify_by
        )
        self._set_newer_options(fold=fold, balance_by=balance_by, weight_by=weight_by)

    @property
    def table(self) -> Any:
        """A pandas DataFrame with a row for each of `episodes`."""
        own = vars(self).get("table", self)
        return self.feed.table if own is self else own

    @table.setter
    def table(self, own: Any) -> None:
        if not arguments.is_subclass(type(self)):
            raise DatasetError("table: it follows from the data. Add columns with `labels`.")
        vars(self)["table"] = own

    def episode(self, id: str | int) -> EpisodeArrays:
        """One episode's arrays by feature name, after `keys` and `shift` and before any transform."""
        return self.feed.episode(id)

    def refresh(self, stats: bool = False) -> list[str]:
        """Take in episodes that were recorded since, and give their ids.

        Known episodes keep their side, and the statistics stay unless `stats` is set. Under a
        Trainer, call it between epochs and on every rank.
        """
        # Lightning has no public way to build its loaders again just once.
        loop: Any = getattr(self.trainer, "fit_loop", None)
        if not Host(self.trainer).is_fitting:
            return self._restored_feed.refresh(stats)
        has_loader, hook = (
            loop._combined_loader is not None,
            loop.trainer.lightning_module._current_fx_name,
        )
        has_begun = has_loader and self.feed.progress.batches_delivered
        if _WITHIN_AN_EPOCH.search(hook or "") or (has_begun and not loop.epoch_loop.done):
            raise DatasetError(
                "refresh: expected a call between epochs, found one during an epoch. Call it in "
                "on_train_epoch_start or on_train_epoch_end."
            )
        added = self._restored_feed.refresh(stats)
        loop.epoch_loop.val_loop._combined_loader = None
        if has_loader and not _is_setting_up(loop):
            loop._combined_loader = None
            loop.setup_data()
        return added


def _is_setting_up(loop: Any) -> bool:
    """Whether the call comes from a subclass's `train_dataloader`, as the Trainer reloads."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "setup_data" and frame.f_locals.get("self") is loop:
            return True
    return False
