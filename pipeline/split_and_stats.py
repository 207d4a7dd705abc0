"""The two things that a checkpoint fixes about a dataset: its split and its statistics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..episodes.reader import Split
from ..transforms.checkpoints import PACKED_STATE_VERSION, STATE_MARKER
from .data_split import Carried, DataSplit
from .data_stats import DataStats, Shared
from .opened_data import OpenedData
from .options import Loading, Options
from .packed_records import PACKED


class Membership(NamedTuple):
    """What a mixture lends a feed that it owns.

    Attributes:
        known_groups: Gives the sides of the groups in the datasets before this one.
        on_edit: Is told when a setting of the dataset's transforms or collator was edited.
    """

    shared: Shared | None = None
    padding: Callable[[], Mapping[str, Any]] = dict
    loading: Loading | None = None
    known_groups: Callable[[], Mapping[Any, Split]] = dict
    on_edit: Callable[[], object] = list


class SplitAndStats:
    """Made anew whenever the data, the options or the restored state change."""

    def __init__(
        self,
        opened: OpenedData,
        options: Options,
        restored: Mapping[str, Any] | None,
        membership: Membership,
        carried: Carried | None,
    ) -> None:
        self.opened = opened
        self.split = DataSplit(opened, options, restored, membership.known_groups, carried)
        self.stats = DataStats(self.split, options, membership.shared)

    def to_carry(self, is_resuming: bool, keeps_stats: bool) -> Carried:
        sides, ids = self.split.known_sides(is_resuming), self.opened.recorded.ids
        if not keeps_stats:
            return Carried(sides)
        fitted_on = {ids[episode] for episode in self.split.fitted_on.tolist()}
        return Carried(sides, fitted_on, self.stats.known())

    def to_plain(self) -> dict[str, Any]:
        """What a checkpoint keeps of both. A release that cannot read packed records must say so."""
        version = {STATE_MARKER: PACKED_STATE_VERSION} if PACKED in self.opened.content else {}
        return {"data": self.split.record()} | self.stats.to_plain(self.stats.in_force) | version
