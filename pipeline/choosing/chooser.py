"""Applies `labels` and `where`, a dataset's own and its mixture's, and keeps the table."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...episodes import Reader
from ...episodes.cached import cached
from ...episodes.entries import Entries
from ...episodes.errors import import_extra
from ...episodes.selection import Opened, Selection, all_ids
from ...storage import EpisodeStore
from ...storage.episode_facts import stored_facts
from ...storage.labels import Labels
from ..options import Options
from .conditions import meets, unmet
from .table import Table

log = logging.getLogger(__name__)


class Chooser:
    """Nothing is read for the table until a filter, or anyone else, asks for it."""

    def __init__(self, options: Options) -> None:
        self._options, self._lent = options, options.lent
        self._steps_lost = options.selection.steps_lost
        self._filtered: Table | None = None

    def sieving(self, selection: Selection, store: Callable[[Opened], EpisodeStore]) -> Selection:
        """The selection with the filters. `store` opens the episodes that they are to judge."""
        conditions = self._options.where, self._lent and self._lent.choices.where
        if not any(conditions):
            return selection
        # Before the episodes are opened: it fails sooner, and collecting garbage costs less.
        for module in ["pandas"] + ["duckdb"] * any(isinstance(c, str) for c in conditions):
            import_extra(module, "table")
        return replace(selection, sieve=partial(self._sieve, store))

    @cached
    def labels(self) -> dict[str, dict[str, Any]]:
        """By column and id. The mixture's come on top of the dataset's own."""
        columns: dict[str, dict[str, Any]] = {}
        for name, values in (item for file in self._files for item in file.columns.items()):
            columns[name] = columns.get(name, {}) | values
        return columns

    def check_labels(self, readers: Sequence[Reader], chosen: Sequence[str]) -> None:
        for file in self._files:
            file.check_ids(chosen, partial(all_ids, readers))

    def table(self, data: EpisodeStore, skips_broken: bool = False) -> Table:
        if self._filtered is not None and self._filtered.ids == data.ids:
            return self._filtered
        stored = stored_facts(data, skips_broken or self._options.skip_broken)
        return Table.of(data, self._steps_lost, stored, self.labels)

    @cached
    def _files(self) -> list[Labels]:
        files = [Labels.read(self._options.labels)] if self._options.labels else []
        if self._lent and self._lent.choices.labels:
            shared, prefixes = Labels.read(self._lent.choices.labels), self._lent.all_datasets
            starts = tuple(f"{name}/" for name in prefixes)
            shared.check_ids([i for i in shared.ids if i.startswith(starts)], lambda: starts)
            files.append(shared.under(f"{self._lent.dataset}/"))
        return files

    def _sieve(
        self, store: Callable[[Opened], EpisodeStore], entries: Entries, skips_broken: bool
    ) -> Entries:
        data = store(Opened(entries))
        self.check_labels(data.readers, data.ids)
        table, kept = self.table(data, skips_broken), np.ones(len(entries), bool)
        conditions = [(table, self._options.where)]
        if self._lent:
            conditions.append((table.in_mixture(self._lent.dataset), self._lent.choices.where))
        for seen, condition in conditions:
            if condition is not None and not (kept := kept & meets(seen, "where", condition)).any():
                raise unmet(data.where, "where", condition, f"none of {len(entries)}")
        log.info("%s: `where` keeps %d of %d episodes.", data.where, kept.sum(), len(entries))
        self._filtered = table.rows(places := np.flatnonzero(kept))
        return entries.take(places)
