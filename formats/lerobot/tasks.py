"""Each step's instruction, which LeRobot stores as an index into a table of tasks."""

from collections.abc import Callable, Mapping

import numpy as np

from ...episodes.errors import mismatch
from ...episodes.features import TASK, TEXT, Feature
from ...episodes.reader import Episode
from ...episodes.scalars import Columns
from .metadata import Metadata
from .rows import Rows

_INDEX = "task_index"


class Tasks:
    """`chosen` is what `keys` names as the task. GR00T's annotations are such indices too.

    Attributes:
        features: The keys whose texts it gives.
    """

    def __init__(
        self,
        meta: Metadata,
        rows: Rows,
        columns: Mapping[str, Feature],
        chosen: str,
        remark: Callable[[str, str], None],
    ) -> None:
        self._meta, self._rows, self._remark = meta, rows, remark
        self._has_index = _INDEX in columns
        keys = [] if TASK in columns else [TASK]
        column = columns.get(chosen)
        if (
            chosen.startswith("annotation.")
            and column
            and column.size == 1
            and "int" in column.dtype
        ):
            keys.append(chosen)
        self.features = dict.fromkeys(keys, Feature((), TEXT))

    @property
    def table(self) -> Mapping[int, str]:
        """What `task_index` stands for. Empty if either is absent."""
        return self._meta.task_table if self._has_index else {}

    def read(self, episode: Episode, key: str, steps: np.ndarray) -> list[str]:
        if key != TASK:
            return self._looked_up(episode, key, steps)
        if not self.table:
            if self._has_index:
                self._remark(
                    "no tasks", "meta/ has no table of tasks, so `task_index` is not read."
                )
            listed = self._meta.tasks(int(episode.id)) or [""]
            return [listed if isinstance(listed, str) else listed[0]] * len(steps)
        texts = self._looked_up(episode, _INDEX, steps)
        if len(steps) and steps[0] == 0:
            self._rows.check_task(int(episode.id), texts[0])
        return texts

    def episode_values(self, indices: list[int]) -> Columns:
        """The episode table's columns, whose `task` is left to the steps where only they tell it."""
        columns = self._meta.episode_values(indices)
        if TASK not in self.features:
            del columns[TASK]
        elif not self.table:
            columns[TASK] = [
                (self._meta.tasks(index) or [""])[0] if task is None else task
                for task, index in zip(columns[TASK], indices, strict=True)
            ]
        else:
            self._rows.check_tasks(indices, columns[TASK], self.table)
        return columns

    def _looked_up(self, episode: Episode, key: str, steps: np.ndarray) -> list[str]:
        indices, table = (
            self._rows.values(episode, key)[steps].ravel().tolist(),
            self._meta.task_table,
        )
        if unknown := set(indices) - table.keys():
            raise mismatch(
                episode.path, repr(key), "a task of meta/", unknown, "Correct the tasks."
            )
        return [table[index] for index in indices]
