"""Which episodes are on which side, and how often those that train are drawn."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import listing
from ...episodes.reader import Split
from ...episodes.scalars import as_key
from ...episodes.split_units import Marks
from ...formats.stored_splits import sounds_held_out
from ...storage import EpisodeStore
from ..options import Options
from ..order.chances import Chances
from .choices import DRAWING
from .conditions import meets, unmet
from .table import Table

HELD_OUT_BY: dict[Split, str] = {"val": "val_where", "test": "test_where"}


class Division:
    """The table is asked for only if an option names a column.

    Args:
        pinned: Episodes whose side is settled.
        known_groups: Gives the sides of groups that a mixture's other datasets have too.
    """

    def __init__(
        self,
        data: EpisodeStore,
        table: Callable[[], Table],
        options: Options,
        pinned: Mapping[str, Split] | None = None,
        known_groups: Callable[[], Mapping[Any, Split]] = dict,
    ) -> None:
        self._data, self._table, self._lent = data, table, options.lent
        self.options, self._pinned, self._known_groups = options.in_force, pinned, known_groups

    @cached
    def split(self) -> dict[Split, np.ndarray]:
        marks = Marks(self.named, self.groups, self._column("stratify_by"), self._known_groups())
        split = self.options.splitter.split(
            self._data.entries, self._data.where, self._pinned, marks
        )
        if self.options.val_fraction != 0:
            _warn_of_held_out_names(self._data, split["train"])
        return split

    @cached
    def named(self) -> dict[Split, np.ndarray]:
        """For each side that has a condition, the episodes that meet it."""
        named = {}
        for side, option in HELD_OUT_BY.items():
            if (condition := getattr(self.options, option)) is None:
                continue
            is_lent = self._lent and option in self._lent.choices.given
            named[side] = meets(self._as_lent if is_lent else self._table(), option, condition)
            if not (named[side].any() or is_lent):  # Another dataset may meet a mixture's.
                raise unmet(self._data.where, option, condition)
        return named

    @property
    def groups(self) -> list[Any] | None:
        return self._column("group_by")

    @property
    def settled_groups(self) -> dict[Any, Split]:
        """Those that have a pinned episode."""
        if not self._pinned or self.options.holds_nothing_out:
            return {}
        pairs = zip(self._data.ids, self.groups or (), strict=False)
        return {as_key(group): self._pinned[i] for i, group in pairs if i in self._pinned}

    @cached
    def sides(self) -> list[Split]:
        sides = np.empty(len(self._data.ids), object)
        for side, episodes in self.split.items():
            sides[episodes] = side
        return sides.tolist()

    @cached
    def drawn_by(self) -> dict[str, dict[str, Any]]:
        """For `balance_by` and `weight_by`, the training episodes' values by id."""
        columns = {option: name for option in DRAWING if (name := getattr(self.options, option))}
        ids = [self._data.ids[index] for index in self.split["train"].tolist()] if columns else []
        return {
            option: dict(zip(ids, self._training_rows.filled(option, name), strict=True))
            for option, name in columns.items()
        }

    def weighted(self, samples: np.ndarray) -> Chances:
        """By `weight_by` alone, given each episode's number of samples."""
        counts = samples[self.split["train"]]
        return Chances.weighted(self._training_rows, counts, self.options.weight_by)

    def chances(self, samples: np.ndarray) -> Chances | None:
        if not self.drawn_by:
            return None
        chances, values = self.weighted(samples), self.drawn_by.get("balance_by")
        return chances.balanced(list(values.values())) if values else chances

    @cached
    def _as_lent(self) -> Table:
        return self._table().in_mixture(self._lent.dataset) if self._lent else self._table()

    @cached
    def _training_rows(self) -> Table:
        return self._as_lent.rows(self.split["train"])

    def _column(self, option: str) -> list[Any] | None:
        name = getattr(self.options, option)
        return None if name is None else self._as_lent.column(option, name)


def _warn_of_held_out_names(data: EpisodeStore, training: np.ndarray) -> None:
    """Beside a stored `train`, a split or a top folder that is called `val_seen` is none to train on."""
    entries = data.entries
    if not (entries.splits == "train").any():
        return
    names = set()
    for place in training[~entries.splits[training].astype(bool)].tolist():
        prefix = entries.origins[entries.owners[place]].prefix
        folder, slash, _ = entries.ids[place].removeprefix(prefix).partition("/")
        names.add((prefix, folder * bool(slash)))
    if found := sorted(f"{prefix}{name}/*" for prefix, name in names if sounds_held_out(name)):
        fix = "Hold them out with `val_where` or `test_where`, or `exclude` them."
        message = f"{listing(found)} are trained on, since only val and test are held out."
        warnings.warn(f"{data.where}: {message} {fix}", stacklevel=2)
