"""Where each episode's rows lie, by the table and despite its errors."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.reader import Episode
from ...storage.files import files_in
from ...storage.notes import Notes
from .hub import Snapshot
from .locations import Locations
from .metadata import INFO, Metadata
from .numbering import Numbering
from .parquet import ParquetColumns
from .table import EpisodeTable, grouped

_JITTER = 0.1
_DATA_FILES = "data/*/*.parquet"


class Rows:
    """An episode is placed either by itself, or with all others of its file.

    Attributes:
        paths: The data files that `place_all` has found episodes in.
        files: For each row of a tidy table, its file's place among those, or -1.
    """

    def __init__(
        self,
        meta: Metadata,
        files: Locations,
        columns: ParquetColumns,
        notes: Notes,
        snapshot: Snapshot | None,
        remark: Callable[[str, str], None],
    ) -> None:
        self._meta, self._files, self._columns = meta, files, columns
        self._snapshot, self._remark = snapshot, remark
        self._numbering = Numbering(meta, files, columns, notes)
        self._places: dict[int, tuple[Path, int]] = {}
        self._beside: dict[Path, list[int]] = {}
        self.paths: list[Path] = []
        self.files = np.full(len(meta.table or ()), -1, np.int32)
        self._firsts = np.zeros(len(self.files), np.int64)

    def file_of(self, index: int) -> Path:
        """The data file, which holds as many rows of the episode as the table says."""
        return self._place(index)[0]

    def place_all(self, table: EpisodeTable, rows: np.ndarray) -> np.ndarray:
        """For these rows of the table, whether the episode lies just as it says."""
        names, of_row = self._files.of_all(table)
        for file, places in grouped(of_row[rows]).items():
            if not len(own := rows[places][self.files[rows[places]] < 0]):
                continue
            with suppress(DatasetError):
                if self._columns.pins.stamp(path := self._files.find(names[file])) is None:
                    continue
                firsts = self._columns.outline(path).firsts(table.indices[own], table.lengths[own])
                if disputed := self._numbering.disputed(names[file]):
                    firsts[np.isin(table.indices[own], list(disputed))] = -1
                if len(sound := own[firsts >= 0]):
                    self._check_rate(path)
                    self.paths.append(path)
                    self._firsts[own], self.files[sound] = firsts, len(self.paths) - 1
        return self.files[rows] >= 0

    def values_in(
        self, file: int, rows: np.ndarray, lengths: np.ndarray, key: str
    ) -> np.ndarray | None:
        """Those of placed episodes of one file, end to end. None if anything is amiss there."""
        try:
            column = self._columns.whole(self.paths[file], key)
            self._columns.pins.check(self.paths[file])
        except DatasetError:
            return None
        if not isinstance(column, np.ndarray):
            return None
        shifts, count = self._firsts[rows] - (lengths.cumsum() - lengths), lengths.sum()
        if (shifts == shifts[0]).all():
            return column[shifts[0] : shifts[0] + count]
        return column.take(np.arange(count) + shifts.repeat(lengths), axis=0)

    def release(self) -> None:
        self._columns.close()

    def has_any(self, index: int) -> bool:
        """Whether the file that the table names holds rows of the episode."""
        if not (names := self._files.of_data(index)) or not self._files.find(names).exists():
            return False
        outline = self._columns.outline(self._files.find(names))
        return index in outline.runs if self._meta.version == 3 else outline.rows > 0

    def holds(self, path: Path, index: int) -> bool:
        return index in self._columns.outline(path).runs

    def first(self, episode: Episode) -> int:
        return self._place(int(episode.id))[1]

    def count(self, path: Path) -> int:
        return self._columns.outline(path).rows

    def values(self, episode: Episode, key: str) -> np.ndarray:
        return self._columns.values(episode.path, key, self.first(episode), episode.length)

    def values_of_all(self, episodes: list[Episode], key: str) -> np.ndarray:
        """Those of several episodes of one file, end to end."""
        firsts = np.array([self.first(episode) for episode in episodes])
        stops = firsts + [episode.length for episode in episodes]
        cuts = np.flatnonzero(firsts[1:] != stops[:-1]) + 1
        runs = zip(firsts[[0, *cuts]].tolist(), stops[[*cuts - 1, -1]].tolist(), strict=True)
        path = episodes[0].path
        return np.concatenate([self._columns.values(path, key, a, b - a) for a, b in runs])

    def seconds(self, episode: Episode) -> np.ndarray:
        """Each row's time. Without such a column it is what LeRobot would have written there."""
        names = self._columns.outline(episode.path).names
        if "timestamp" in names:
            return self.values(episode, "timestamp").astype(np.float64).ravel()
        has_steps = "frame_index" in names
        steps = self.values(episode, "frame_index").ravel() if has_steps else range(episode.length)
        return np.array(steps) / self._meta.fps

    def check_tasks(self, indices: list[int], listed: list[Any], texts: Mapping[int, str]) -> None:
        """`check_task` for many. `listed` holds each one's only task, or None."""
        if (found := list(map(texts.get, self._first_tasks(indices).tolist()))) != listed:
            for index, task, only in zip(indices, found, listed, strict=True):
                if task not in (None, only) and not self.check_task(index, task):
                    return

    def check_task(self, index: int, first: str | None) -> bool:
        """Whether the table lists the task of an episode's first row. If not, it warns."""
        own = self._meta.tasks(index)
        if not own or first in (own if isinstance(own, list) else [own]):
            return True
        claims = f"meta/ lists {own!r} for episode {index}, but its task_index says {first!r}"
        uses = "`where` goes by the list if that has one task, and batches by task_index."
        self._remark("tasks", f"{claims}. {uses}")
        return False

    def _first_tasks(self, indices: list[int]) -> np.ndarray:
        found, files = np.full((2, len(indices)), -1)
        if table := self._meta.table:
            files = self.files[rows := table.indices.searchsorted(indices)]
            for file, own in grouped(files).items():
                outline = self._columns.outline(self.paths[file])
                found[own] = outline.tasks_at(self._firsts[rows[own]])
        for place in np.flatnonzero(files < 0).tolist():
            path, first = self._place(indices[place])
            found[place] = self._columns.outline(path).tasks_at(first)
        return found

    def recover(self) -> None:
        """List the episodes that a table which was never finished would have held."""
        for index, (path, *_) in self._by_search.items():
            if index not in self._meta.episodes:
                (first, stop), *_ = self._columns.outline(path).runs[index]
                self._meta.add_found(index, stop - first)

    def all_files(self) -> list[tuple[Path, int]]:
        """The data files that open, in order, each with one of its episodes."""
        return sorted({path: n for n, own in self._by_search.items() for path in own}.items())

    @cached
    def first_absent(self) -> int:
        """The lowest index of an episode that none of them holds."""
        return next(n for n in range(len(self._by_search) + 1) if n not in self._by_search)

    def unlisted(self) -> dict[str, str]:
        """Errors about episodes that info.json counts and the data holds, but the table lacks."""
        episodes, counts = self._meta.episodes, self._meta.totals
        table = self._meta.table
        frames = int(table.lengths.sum()) if table else sum(map(self._meta.length, episodes))
        own = {"episodes": len(episodes), "frames": frames}
        claims = " and ".join(f"{n} {kind}" for kind, n in counts.items())
        found = " and ".join(f"{own[kind]} {kind}" for kind in counts)
        lacks_some = any(count > own[kind] for kind, count in counts.items())
        if lacks_some and (others := self._not_listed(self._by_search)):
            fix = "Write the table again."
            return {
                str(index): str(
                    mismatch(
                        self._meta.root / "meta",
                        f"episode {index}, which is in {self._by_search[index][0].name}",
                        f"{claims}, as {INFO} says",
                        f"{found} in the table, and not this one",
                        fix,
                    )
                )
                for index in others
            }
        is_whole = not (self._meta.faults or self._meta.unfinished)
        if is_whole and any(count != own[kind] for kind, count in counts.items()):
            self._remark(
                "totals", f"{INFO} counts {claims}, but the table has {found}, which hold."
            )
        if others := self._not_listed(self._seen()):
            self._remark(
                "unlisted", f"left out episodes that the table does not list: {listing(others)}"
            )
        return {}

    def _not_listed(self, indices: Collection[int] | np.ndarray) -> list[int]:
        if not (table := self._meta.table):
            return sorted(set(map(int, indices)) - self._meta.episodes.keys())
        seen = indices if isinstance(indices, np.ndarray) else np.array(list(indices), np.int64)
        nearest = table.indices.take(table.indices.searchsorted(seen), mode="clip")
        return sorted(set(seen[nearest != seen].tolist()))

    def _seen(self) -> Collection[int] | np.ndarray:
        """The episodes in or beside the files that are in use, as far as a glance tells."""
        paths = {*self.paths, *(path for path, _ in self._places.values())}
        if self._meta.version == 3 and paths:
            paths.update(self._unnamed_after(max(paths)))
            return np.concatenate([self._columns.outline(path).pieces[0] for path in paths])
        for path in {path.parts[:-1]: path for path in paths}.values():
            if path.parent not in self._beside:
                numbers = (_number_in(file.name) for file in path.parent.iterdir())
                self._beside[path.parent] = [number for number in numbers if number is not None]
        return set().union(*self._beside.values())

    def _unnamed_after(self, last: Path) -> Iterator[Path]:
        """Whole files that a recorder has written since the table."""
        later = [path for path in files_in(last.parent, "*.parquet") if path > last]
        named = self._files.of_all(table).names if later and (table := self._meta.table) else ()
        known = {name for names in named for name in names}
        for path in (p for p in later if p.relative_to(self._meta.root).as_posix() not in known):
            with suppress(DatasetError):
                self._columns.outline(path)
                yield path

    def _place(self, index: int) -> tuple[Path, int]:
        if place := self._places.get(index):
            return place
        table = self._meta.table
        if table and (file := self.files.item(row := table.row_of(index))) >= 0:
            return self.paths[file], self._firsts.item(row)
        path = self._find(index)
        return self._places.setdefault(index, (path, self._first_in(path, index)))

    def _find(self, index: int) -> Path:
        if names := self._files.of_data(index):
            if self._snapshot:
                self._snapshot.fetch([names])
            listed = self._files.find(names)
            is_there = self._columns.pins.stamp(listed) is not None
            if is_there and self._meta.version == 3:
                self._numbering.check(names, index)
            if is_there and (
                self._meta.version == 2 or index in self._columns.outline(listed).runs
            ):
                return listed
        else:
            listed, is_there = self._meta.root / "data", True
        found = self._by_search.get(index, []) if self._meta.version == 3 else []
        if len(found) != 1:
            places = f"them in {listing(p.name for p in found)}" if found else "none"
            fix = f"Copy the dataset in full, or exclude '{index}'."
            what = f"episode {index}"
            if not is_there:
                raise mismatch(listed, what, "its data file", "no such file", fix)
            raise mismatch(listed, what, "its rows, as meta/ says", places, fix)
        if "data/chunk_index" in self._meta.episodes[index]:
            message = (
                f"the table's data/file_index is wrong, first for episode {index}, which is in"
            )
            self._remark(
                "data/file_index", f"{message} {found[0].name}. Rows are read where they are."
            )
        return found[0]

    def _first_in(self, path: Path, index: int) -> int:
        outline, length = self._columns.outline(path), self._meta.length(index)
        (first, stop), *others = (
            [(0, outline.rows)] if self._meta.version == 2 else outline.runs[index]
        )
        what, fix = f"episode {index}", f"Exclude '{index}'."
        # Renumbering a v2 dataset often leaves that column as it was.
        if self._meta.version == 2 and outline.runs.keys() - {index}:
            claim = f"{path.name} says that its rows are of episode {listing(outline.runs)}"
            self._remark(
                "episode_index", f"{claim}. Its name counts; make sure that it is no copy."
            )
        if others:
            found = f"some from row {first}, and more from row {others[0][0]}"
            raise mismatch(path, what, "its rows in one piece", found, fix)
        if stop - first != length:
            raise mismatch(path, what, f"{length} rows, as meta/ says", stop - first, fix)
        if index in outline.disordered or (self._meta.version == 2 and outline.disordered):
            raise mismatch(path, what, "a rising frame_index", "rows that repeat or go back", fix)
        self._check_rate(path)
        return first

    def _check_rate(self, path: Path) -> None:
        period, fps = self._columns.outline(path).period, self._meta.fps
        if period > 0 and abs(period * fps - 1) > _JITTER:
            claims = (
                f"{INFO} says {fps:g} fps, but the rows of {path.name} are {period:.3g} s apart"
            )
            self._remark(
                "fps", f"{claims}. Offsets in seconds go by fps; correct it if it is wrong."
            )

    @cached
    def _by_search(self) -> dict[int, list[Path]]:
        if self._snapshot:
            self._snapshot.fetch_matching(["data/*"])
        found: dict[int, list[Path]] = {}
        for path in files_in(self._meta.root, _DATA_FILES):
            with suppress(DatasetError):  # Whoever needs this file says what is wrong with it.
                if self._meta.version == 3:
                    indices = list(self._columns.outline(path).runs)
                else:
                    indices = [_number_in(path.name)]
                for index in (index for index in indices if index is not None):
                    found.setdefault(index, []).append(path)
        return found


def _number_in(name: str) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"episode_(\d+)\.parquet", name, re.I)) else None
