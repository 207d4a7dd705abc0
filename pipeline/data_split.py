"""Which side each episode of a dataset is on, and the record that a checkpoint keeps of that."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..episodes.cached import cached
from ..episodes.entries import taken
from ..episodes.errors import mismatch
from ..episodes.reader import Split
from ..transforms.statistics import Statistics
from . import differences
from .choosing import choice_records
from .choosing.division import Division
from .choosing.table import Table
from .loading.host import Stage
from .opened_data import OpenedData
from .options import Options
from .order.chances import Chances
from .packed_records import PACKED, packed_split


class Carried(NamedTuple):
    """What a refresh keeps from before.

    Attributes:
        sides: The split of each episode that was known.
        fitted_on: The episodes that statistics describe, unless those are all that train.
        stats: Those that were in force, as long as no option has changed since.
    """

    sides: Mapping[str, Split]
    fitted_on: Collection[str] | None = None
    stats: Mapping[str, Statistics] | None = None


class DataSplit:
    """A function of the data, the options and a restored state. Each part is computed once."""

    def __init__(
        self,
        opened: OpenedData,
        options: Options,
        restored: Mapping[str, Any] | None,
        known_groups: Callable[[], Mapping[Any, Split]],
        carried: Carried | None,
    ) -> None:
        self.opened, self.restored, self.carried = opened, restored, carried
        self._options, self._known_groups = options, known_groups

    @cached
    def division(self) -> Division:
        table = partial(getattr, self.opened, "table")
        return Division(
            self.opened.recorded, table, self._options, self._pinned, self._known_groups
        )

    @property
    def by_side(self) -> dict[Split, np.ndarray]:
        return self.division.split

    @property
    def table(self) -> Table:
        return self.opened.table.adding(split=self.division.sides)

    @cached
    def samples(self) -> np.ndarray:
        """Each episode's number of them."""
        anchors, count = self.opened.plan.anchors, len(self.opened.recorded.ids)
        return np.bincount(anchors.episodes, anchors.stop - anchors.first, count).astype(np.int64)

    @cached
    def chances(self) -> Chances | None:
        return self.division.chances(self.samples) if self.division.drawn_by else None

    @property
    def fitted_on(self) -> np.ndarray:
        """The episodes that statistics describe."""
        episodes, ids = self.indices("train"), self.opened.recorded.ids
        if not (earlier := self.carried and self.carried.fitted_on):
            return episodes
        return np.array([e for e in episodes.tolist() if ids[e] in earlier] or episodes)

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps about the data, its split and the choices that led there."""
        ids, options, content = self.opened.recorded.ids, self._options, self.opened.content
        choices: dict[str, Any] = {}
        if PACKED in content:
            record = content | {PACKED: content[PACKED] | self._packed_split}
        else:
            record = content | {
                "split": {side: taken(ids, own) for side, own in self.by_side.items()}
            }
            choices |= self._choices_by_episode
        then = (self.restored or {}).get("data", {})
        if self.carried or "left" in then.get("choices", {}):
            choices["left"] = {i: self._pinned[i] for i in sorted(self._pinned.keys() - ids)}
        if not (options.given or options.lent or "left" in choices):
            return record
        choices["options"] = choice_records.spelled_options(options)
        return record | {"choices": choices}

    def known_sides(self, is_resuming: bool = False) -> Mapping[str, Split]:
        """Before a restored run has gone on, only the checkpoint's episodes count as known."""
        if is_resuming and (then := (self.restored or {}).get("data")):
            return choice_records.sides_in(then)
        ids = self.opened.recorded.ids
        return dict(self._pinned) | dict(zip(ids, self.division.sides, strict=True))

    def carried_past(self, then: Mapping[str, Any] | None) -> Carried | None:
        """The sides that refreshing has given, if a checkpoint is from earlier in the same run."""
        sides = self.known_sides()
        is_earlier = then and choice_records.sides_in(then).items() <= sides.items()
        return Carried(sides) if is_earlier else None

    def indices(self, stage: Stage) -> np.ndarray:
        data = self.opened.recorded
        if stage == "predict":
            return np.arange(len(data.ids))
        if stage == "train" and not len(self.by_side["train"]):
            val, test = len(self.by_side["val"]), len(self.by_side["test"])
            found = f"none, with {val} for validation and {test} for testing"
            fix = "Lower val_fraction or test_fraction, or narrow val_where or test_where."
            raise mismatch(data.where, "split", "a training episode", found, fix)
        return self.by_side[stage]

    @property
    def _choices_by_episode(self) -> dict[str, Any]:
        return {"labels": self.opened.chooser.labels, "drawn_by": self.division.drawn_by}

    @cached
    def _packed_split(self) -> dict[str, Any]:
        return packed_split(self.by_side, self._choices_by_episode)

    @cached
    def _pinned(self) -> Mapping[str, Split]:
        if self.carried:
            return self.carried.sides
        then, options = (self.restored or {}).get("data"), self._options
        if then and options.allow_data_change:
            choice_records.warn_of_idle_split(then, options)
            return choice_records.sides_in(then)
        if not (then and choice_records.was_refreshed(then, options)):
            return {}
        # Another dataset may have the same ids.
        others = set(differences.edited(then, self.opened.content))
        return {i: side for i, side in choice_records.sides_in(then).items() if i not in others}
