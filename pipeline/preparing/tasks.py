"""What a worker does for a preparation. Any task may run at any time, and more than once."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ...episodes import DatasetError, Reader
from ...episodes.bulk import DOUBTFUL, Bulk
from ...episodes.cached import cached
from ...episodes.errors import mismatch
from ...episodes.locks import process_lock
from ...storage import Cache
from ...storage.derived import DerivedStore
from ...storage.notes import Line, collecting_lines
from ...storage.parts import Parts, Work, episode_bounds, part_size
from ...transforms.statistics import Fit, Population
from ..loading.workers import part_from_parent
from ..opened_data import OpenedData, Recipe
from ..populations import populations

Layer = Literal["unpacked", "framed", "embedded"]

_MOST_UNPACKED_ROWS, _MOST_UNPACKED_BYTES = 2**18, 2**28
_IMPORTED_BY = os.getpid()


class Job:
    """One dataset in one process. Only reading is safe on threads, so all else takes its lock."""

    def __init__(self, opened: OpenedData) -> None:
        self.opened, self.lock = opened, threading.RLock()
        self._last: tuple[object, list[Population]] = None, []

    @cached
    def readers(self) -> list[Reader]:
        """For indexing, which comes before the dataset can be opened quickly."""
        return self.opened.readers()

    @cached
    def bulks(self) -> list[tuple[Bulk, dict[str, int]] | None]:
        """For each reader that has one, its bulk and each id's row there."""
        bulks = (reader.in_bulk() for reader in self.readers)
        return [bulk and (bulk, {name: row for row, name in enumerate(bulk.ids)}) for bulk in bulks]

    def populations(self, episodes: np.ndarray, name: str, per_step: bool) -> list[Population]:
        """The last are kept, since those of a window's steps share what they read."""
        with self.lock:
            if self._last[0] != (key := (name, per_step, episodes.tobytes())):
                self._last = key, populations(self.opened, episodes, name, per_step)
                self.opened.data.column(name)
            return self._last[1]


def job_from(sent: tuple[Recipe, Callable[[], Any] | None], storage_options: Any) -> Job:
    recipe, encoder = sent
    if os.getpid() != _IMPORTED_BY:
        torch.set_num_threads(1)  # After a fork, OpenMP would wait for threads that are gone.
        part_from_parent()
    options = replace(recipe.options, storage_options=storage_options)
    options = replace(options, encoder=encoder()) if encoder else options
    return Job(OpenedData(*recipe._replace(options=options)))


class Seen(NamedTuple):
    """A dataset, and the fingerprint that it has for the caller."""

    job: Callable[[], Job]
    fingerprint: str

    def __call__(self) -> Job:
        with (job := self.job()).lock:
            data = job.opened.recorded
        if data.fingerprint != self.fingerprint:
            found = f"other or changed ones on {socket.gethostname()}"
            fix = "All must read the same files under the same path, not copies of them."
            raise mismatch(
                data.where, "executor", "workers to see the caller's episodes", found, fix
            )
        return job


def index(job: Callable[[], Job], root: int, ids: Sequence[str]) -> list[Line]:
    """Open some episodes, for the notes. It is for the caller to report or skip a broken one."""
    with (own := job()).lock, collecting_lines() as lines:
        reader = own.readers[root]
        reader.prepare_episodes(ids)
        if in_bulk := own.bulks[root]:
            bulk, rows = in_bulk
            ids = [name for name in ids if name in rows]
            lengths = bulk.describe(np.array([rows[name] for name in ids], np.int64))
            ids = [ids[place] for place in np.flatnonzero(lengths == DOUBTFUL).tolist()]
        for episode_id in ids:
            with suppress(DatasetError):
                reader.describe(episode_id)
    return lines


def check(job: Callable[[], Job], names: Sequence[str], start: int, stop: int) -> list[Line]:
    """The same for their arrays, such as videos."""
    with (own := job()).lock, collecting_lines() as lines:
        data = own.opened.candidates
        entries = data.entries.take(np.arange(start, min(stop, len(data.lengths))))
        for name in filter(data.features.__contains__, names):
            for place in {p for key in data.keys[name] for p in entries.unchecked(key).tolist()}:
                with suppress(DatasetError):
                    data.fault(name, entries[place])
    return lines


def scan(job: Seen, name: str) -> list[Line]:
    """Gather a feature's text, or search its numbers for NaN."""
    with (own := job()).lock, collecting_lines() as lines:
        own.opened.shifted.column(name)
    return lines


def write_part(place: "Place", name: str, start: int, stop: int) -> bool:
    """False if this worker would compute something else than the parts that have this name."""
    if (parts := place.parts()) is None or parts.folder.name != name:
        return False
    # An encoder's mode and the generators that transforms draw from are the whole process's.
    with process_lock("transforms") if place.runs_users_code else nullcontext():
        parts.write(start, stop)
    return True


def work_of(opened: OpenedData, layer: Layer, name: str) -> Work | None:
    """What it takes to get a feature into the cache, if this layer puts it there."""
    if layer == "unpacked":
        data, feature = opened.recorded, opened.recorded.features[name]
        rows = data.rows_of(name)
        most = min(_MOST_UNPACKED_ROWS, _MOST_UNPACKED_BYTES // max(1, feature.step_bytes))
        ends = episode_bounds(rows, part_size(total := int(rows.sum()), most))
        bounds = np.append(0, rows.cumsum())

        def unpack(start: int, stop: int) -> Any:
            return data.unpacked_rows(name, range(start, stop))

        parts = Parts(data.cache, ["unpacked", data.facts(name)], bounds.searchsorted(ends), unpack)
        return Work(parts, partial(data.table, name), total * feature.step_bytes)
    store = opened.framed if layer == "framed" else opened.embedded
    if not isinstance(store, DerivedStore) or (layer == "embedded" and store is opened.framed):
        return None
    return store.work(name)


@dataclass(frozen=True, repr=False)
class Table:
    """Where a worker finds the parts of a feature's table."""

    job: Seen
    layer: Layer
    name: str

    @property
    def runs_users_code(self) -> bool:
        return self.layer == "embedded"

    def parts(self) -> Parts | None:
        with (job := self.job()).lock:
            work = work_of(job.opened, self.layer, self.name)
            if self.layer == "framed":
                job.opened.shifted.column(self.name)
            return work and work.parts


class Steps(NamedTuple):
    """Where a worker finds one dataset's population."""

    job: Seen
    episodes: Callable[[], np.ndarray]
    name: str
    per_step: bool
    step: int

    def population(self) -> Population:
        return self.job().populations(self.episodes(), self.name, self.per_step)[self.step]


@dataclass(frozen=True, repr=False)
class Pass:
    """Where a worker finds the moments of some populations or, given their `size`, the extremes."""

    cache: Cache
    steps: list[Steps]
    runs_users_code: bool
    size: tuple[int, int] | None = None

    def parts(self) -> Parts:
        fit = Fit(self.cache, [steps.population() for steps in self.steps])
        return fit.extremes(*self.size) if self.size else fit.moments


Place = Table | Pass
