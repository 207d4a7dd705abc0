"""The episode table with the newest labels: filtered, sorted, counted, and offered as config."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import yaml

from ..episodes import DatasetError
from ..pipeline import Feed, MixedFeed
from ..pipeline.choosing.conditions import meets
from ..pipeline.choosing.table import Table
from ..storage.files import expand
from ..storage.labels import Labels
from .episodes import Dataset, feeds_in
from .labelling import FIELDS, LabelFile, names_labels
from .values import plain

PAGE_ROWS = 100
_LEADING = ("id", "split", "length", *FIELDS)
_OURS = ("id", "dataset", "length", "seconds")
_BINS, _MOST_TASKS, _MOST_REMEMBERED = 24, 50, 8


@dataclass(frozen=True)
class _Snapshot:
    """The table with one version of the labels, and the rows that recent conditions have chosen."""

    labels: Labels
    table: Table
    met: dict[str, np.ndarray] = field(default_factory=dict)


class Listing:
    """A `sort` is a column's name, after a minus sign for the descending order."""

    def __init__(
        self, feed: Feed | MixedFeed, datasets: list[Dataset], file: LabelFile, where: object
    ) -> None:
        """`where` is the config's own filter, which `feed` may be without."""
        self._feed, self._file, self._earlier = feed, file, where
        # The file's columns come on top, so those that it had at the start must not stay beneath.
        feeds = feeds_in(feed.with_options(labels=None) if self._reads_file else feed)
        tables = [dataset.table(feeds[dataset.name]) for dataset in datasets]
        self._base = tables[0] if len(tables) == 1 else Table.joined(tables)
        self._places = {own: place for place, own in enumerate(self._base.ids)}
        self._snapshot = self._labelled(file.read())

    def page(self, where: str, sort: str, number: int) -> dict[str, Any]:
        now = self._now()
        order, columns = _order(now.table, sort), now.table.plain()
        rows = order[self._met(now, where)[order]]
        number = max(0, min(number, (len(rows) - 1) // PAGE_ROWS))
        shown = rows[number * PAGE_ROWS :][:PAGE_ROWS].tolist()
        names = [*dict.fromkeys([*filter(columns.__contains__, _LEADING), *columns])]
        return {
            "columns": names,
            "rows": [[plain(columns[name][row]) for name in names] for row in shown],
            "page": number,
            "first": number * PAGE_ROWS,
            "matching": len(rows),
            "total": len(order),
            "summary": _summary(now.table, np.sort(rows).tolist()),
        }

    def around(self, episode_id: str, where: str, sort: str, lists: bool) -> dict[str, Any]:
        """An episode's row, and its place in a list that it need not be part of.

        If it `lists`, it also gives all that list's ids, with the episode's among them.
        """
        now, own = self._now(), self._places[episode_id]
        order, met = _order(now.table, sort), self._met(now, where)
        place = int(np.flatnonzero(order == own)[0])
        before, ids = int(met[order[:place]].sum()), now.table.ids
        listed = order[met[order] | (order == own)].tolist() if lists else None
        return {
            "row": {name: plain(values[own]) for name, values in now.table.plain().items()},
            "ids": listed and [ids[row] for row in listed],
            "position": before + 1 if met[own] else None,
            "page": before // PAGE_ROWS,
            "matching": int(met.sum()),
        }

    def as_config(self, where: str, has_error: Callable[[str], bool]) -> dict[str, Any]:
        """The options that apply a filter to training. They are tried, since those may choose otherwise."""
        now, earlier = self._now(), self._earlier
        options: dict[str, Any] = (
            {"labels": str(self._file.path)} if self._file.path.exists() else {}
        )
        is_further = isinstance(earlier, str) and earlier != where
        options["where"] = f"({earlier}) AND ({where})" if is_further else where
        text = yaml.safe_dump(options, allow_unicode=True, sort_keys=False, width=10**6)
        shown = {now.table.ids[row] for row in np.flatnonzero(self._met(now, where)).tolist()}
        try:
            feeds = feeds_in(self._feed.with_options(**options)).items()
            stores = {f"{name}/" * bool(name): feed.readable_episodes() for name, feed in feeds}
        except DatasetError as error:
            return {"text": text, "refusal": f"{self._cause_of_refusal(options['where'])}{error}"}
        chosen = {prefix + own for prefix, data in stores.items() for own in data.ids}
        # A filter judges only the episodes that open, so it gets past none of the others.
        pairs = zip(stores.values(), feeds, strict=True)
        unopened = sum(len(data.skipped) for data, (_, own) in pairs if not own.options.skip_broken)
        if not all(own.options.skip_broken for _, own in feeds):
            unopened += sum(has_error(own) for own in chosen & self._places.keys())
        given = self._feed.options.labels
        replaced = None if self._reads_file or "labels" not in options else given and str(given)
        counts = {"chosen": len(chosen), "differing": len(chosen ^ shown), "unopened": unopened}
        return {"text": text, "replaced": replaced} | counts

    def _cause_of_refusal(self, where: str) -> str:
        if names_labels(where) and not self._file.path.exists():
            return "No label is saved yet. "
        if "split" in where.lower():
            return "It filters before it splits. "
        return "It filters each dataset on its own. " * isinstance(self._feed, MixedFeed)

    @property
    def _reads_file(self) -> bool:
        given = self._feed.options.labels
        return given is not None and expand(given).resolve() == self._file.path.resolve()

    def _now(self) -> _Snapshot:
        """A file that someone has spoilt leaves the last labels in place. The page says so."""
        try:
            labels = self._file.read()
        except DatasetError:
            return self._snapshot
        if labels is not (now := self._snapshot).labels:
            self._snapshot = now = self._labelled(labels)
        return now

    def _labelled(self, labels: Labels) -> _Snapshot:
        columns = {name: {} for name in FIELDS} | labels.columns
        return _Snapshot(labels, self._base.labelled(columns, _OURS))

    def _met(self, now: _Snapshot, where: str) -> np.ndarray:
        if not where.strip():
            return np.ones(len(now.table.ids), bool)
        if (met := now.met.get(where)) is None:
            if len(now.met) >= _MOST_REMEMBERED:
                now.met.clear()
            try:
                met = now.met[where] = meets(now.table, "where", where)
            except DatasetError as error:
                raise DatasetError(str(error).removeprefix(f"{now.table.where}: ")) from error
        return met


def _order(table: Table, sort: str) -> np.ndarray:
    """Empty cells come last either way. Ids are in their natural order already."""
    name, descends = sort.removeprefix("-"), sort.startswith("-")
    if name == "id" or name not in table.columns:
        return np.arange(len(table.ids))[:: -1 if descends else 1]
    values = [v.casefold() if type(v) is str else v for v in table.columns[name]]
    filled = [row for row, value in enumerate(values) if value is not None]
    filled.sort(key=values.__getitem__, reverse=descends)
    return np.array(filled + [row for row, value in enumerate(values) if value is None])


def _summary(table: Table, rows: list[int]) -> dict[str, Any]:
    def counted(name: str) -> Counter[Any]:
        counts = Counter(map(table.get(name).__getitem__, rows))
        del counts[None]
        return counts

    lengths, tasks, keeps = counted("length"), counted("task"), counted("keep")
    return {
        "steps": sum(length * count for length, count in lengths.items()),
        "splits": counted("split"),
        "kept": keeps[True],
        "dropped": keeps[False],
        "lengths": _histogram(lengths),
        "tasks": [(plain(task), count) for task, count in tasks.most_common(_MOST_TASKS)],
        "task_count": len(tasks),
    }


def _histogram(lengths: Counter[int]) -> list[tuple[int, int, int]]:
    """Each bin's shortest and longest length, and its number of episodes."""
    if not lengths:
        return []
    shortest = min(lengths)
    width = -(-(max(lengths) - shortest + 1) // _BINS)
    counts = np.bincount([(n - shortest) // width for n in lengths], list(lengths.values()))
    firsts = range(shortest, shortest + width * len(counts), width)
    return [(first, first + width - 1, int(n)) for first, n in zip(firsts, counts, strict=True)]
