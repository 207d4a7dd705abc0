"""All that a first start would work out, as tasks for any executor.

Workers leave notes and parts in the cache. The caller joins them, and ends with an ordinary start,
which finds them there and does whatever is left. So the results are those of one process.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

from ...episodes import DatasetError
from ...storage import EpisodeStore
from ...storage.notes import append_lines
from ...storage.parts import Bounds, Parts, Work, part_size
from ...transforms.encoding import encoder_input
from ...transforms.statistics import Deferred, Fit, deferring
from ..embedding import goal_feature
from ..opened_data import OpenedData
from ..split_and_stats import SplitAndStats
from . import tasks
from .dispatch import Dispatcher, Task, dispatching

_MOST_EPISODES_IN_A_TASK = 1024
# Joining begins this late, so that an entry lies beside its parts only briefly, but no core idles.
_LEFT_WHEN_JOINING = 0.25
_DOING: dict[tasks.Layer, str] = {
    "unpacked": "Unpacking",
    "framed": "Caching frames",
    "embedded": "Embedding",
}

Features = Sequence[tuple[OpenedData, str]]


class _Due(NamedTuple):
    """Parts for workers to write, and the work that they belong to, if they are to be joined."""

    parts: Parts
    place: tasks.Place | None
    work: Work | None = None


def prepare(datasets: Sequence[SplitAndStats], executor: Executor | None) -> None:
    all_opened = list(dict.fromkeys(dataset.opened for dataset in datasets))
    with dispatching("prepare", executor, all_opened) as workers:
        _note(workers, "Indexing", [t for o in all_opened for t in _index_tasks(workers, o)])
        _note(workers, "Checking", [t for o in all_opened for t in _check_tasks(workers, o)])
        # An encoder is tried on a first frame before anything is known about its embeddings.
        fill(workers, [(o, name) for o in all_opened for name in _read_first(o)])
        fill(workers, [(o, name) for o in all_opened for name in _read_after_embedding(o)], True)
        _fit(workers, datasets)
    for dataset in datasets:
        _ = (
            dataset.opened.plan,
            dataset.stats.normalizer,
            dataset.split.chances,
            dataset.opened.content,
        )


def _note(workers: Dispatcher, doing: str, all_tasks: Sequence[Task]) -> None:
    with workers.running(doing, all_tasks) as results:
        for lines in results:
            append_lines(lines)


class _AboutToDescribe(Exception):
    """Stops a selection once it has told the readers which episodes it wants."""


def _index_tasks(workers: Dispatcher, opened: OpenedData) -> Iterator[Task]:
    # Also if it is open: an encoder is best sent before it has run, and perhaps changed itself.
    if not (job := workers.job(opened)) or opened.is_open:
        return
    for root, ids in enumerate(_wanted_ids(opened)):
        size = part_size(len(ids), _MOST_EPISODES_IN_A_TASK)
        for start in range(0, len(ids), size):
            yield partial(tasks.index, job, root, ids[start : start + size])


def _wanted_ids(opened: OpenedData) -> list[list[str]]:
    """For each root, the episodes that a start would open one by one."""

    def stop(_: str) -> NoReturn:
        raise _AboutToDescribe

    readers = opened.readers()
    wanted: list[list[str]] = [[] for _ in readers]
    for reader, ids in zip(readers, wanted, strict=True):
        vars(reader).update(prepare_episodes=ids.extend, describe=stop)
    try:
        with suppress(DatasetError):  # The start itself words it best.
            opened.selection(readers).choose(readers)
    except _AboutToDescribe:
        return wanted
    finally:
        for reader in readers:
            reader.close()
    return []


def _check_tasks(workers: Dispatcher, opened: OpenedData) -> Iterator[Task]:
    if not (job := workers.job(opened)):
        return
    data = opened.candidates
    # Otherwise the caller would check every array first, to find the episodes that are left.
    seen_as = data if opened.recipe.options.skip_broken else opened.shifted
    names = [name for name in opened.features_in_use(seen_as) if name in data.features]
    size = part_size(len(data.lengths), _MOST_EPISODES_IN_A_TASK)
    for start in range(0, len(data.lengths), size):
        yield partial(tasks.check, job, names, start, start + size)


def _read_first(opened: OpenedData) -> list[str]:
    data, options = opened.framed, opened.recipe.options
    if options.encoder is None:
        return _in_windows(opened, data)
    inputs = encoder_input(data.features, data.cameras)
    inputs = inputs if data.traits.has_view_axis else inputs[:1]
    return [n for n in inputs + [goal_feature(data)] * options.embed_goal if n in data.features]


def _read_after_embedding(opened: OpenedData) -> list[str]:
    return [] if opened.embedded is opened.framed else _in_windows(opened, opened.embedded)


def _in_windows(opened: OpenedData, data: EpisodeStore) -> list[str]:
    windows = opened.recipe.options.collate.windows(data).values()
    names = dict.fromkeys(name for window in windows for name in window.features)
    return [name for name in names if name in data.features]


def fill(workers: Dispatcher, features: Features, embeds: bool = False) -> None:
    """Get these features into the cache. With `embeds`, their names are those behind the encoder."""
    embedded = [(o, n) for o, n in features if embeds and tasks.work_of(o, "embedded", n)]
    stored = [(o, n) for o, n in features if (o, n) not in embedded and n in o.recorded.features]
    _build(workers, "unpacked", [(o, n) for o, n in stored if o.shifted.is_unpacked(n)])
    scans = [
        partial(tasks.scan, seen, name)
        for opened, name in stored
        if not opened.recorded.features[name].is_image and (seen := _seen(workers, opened))
    ]
    _note(workers, "Scanning", scans)
    _build(workers, "framed", stored)
    _build(workers, "embedded", embedded)


def _build(workers: Dispatcher, layer: tasks.Layer, features: Features) -> None:
    due: dict[object, tuple[Work, tasks.Place | None]] = {}
    for opened, name in features:
        if (work := tasks.work_of(opened, layer, name)) is None:
            continue
        if work.is_built():
            work.parts.discard()
            continue
        seen = _seen(workers, opened) if layer != "embedded" or workers.can_embed(opened) else None
        due[work.parts.folder] = work, seen and tasks.Table(seen, layer, name)
    try:
        _require_space([work for work, place in due.values() if place])
    except DatasetError as error:  # The entries alone may still fit.
        workers.works_alone(_DOING[layer].lower(), f"there is no room for parts. {error}")
        due = {folder: (work, None) for folder, (work, _) in due.items()}
    for work in (work for work, place in due.values() if place):
        work.begin()
    _write(workers, _DOING[layer], [_Due(w.parts, place, w) for w, place in due.values()])


def _require_space(works: Sequence[Work]) -> None:
    """Room for the missing parts, and for one entry beside its parts while they are joined."""
    for folder, cache in {work.parts.cache.folder: work.parts.cache for work in works}.items():
        own = [work for work in works if work.parts.cache.folder == folder]
        missing = sum(w.size * len(w.parts.missing()) // (len(w.parts.bounds) - 1) for w in own)
        cache.require_space(missing + max(work.size for work in own))


def _write(workers: Dispatcher, doing: str, all_due: Sequence[_Due]) -> None:
    """Whatever workers cannot write is computed in this process, when it is joined."""
    missing = [due.parts.missing() if due.place else [] for due in all_due]
    all_tasks = [
        partial(tasks.write_part, place, parts.folder.name, *part)
        for (parts, place, _), own in zip(all_due, missing, strict=True)
        for part in own
        if place
    ]

    def wait_for(waiting: deque[Bounds], part: Bounds) -> None:
        while waiting and waiting[0] <= part:
            waiting.popleft()
            if not next(results):
                why = "workers find other code, weights or files under the same options."
                workers.works_alone(f"some tasks of {doing.lower()}", why)

    with workers.running(doing, all_tasks) as results:
        for (parts, _, work), own in zip(all_due, missing, strict=True):
            wait = partial(wait_for, deque(own))
            if own:
                wait(own[-1 - int(len(own) * _LEFT_WHEN_JOINING)])
            if work:
                work.built(wait if own else None)
            if own:
                wait(own[-1])
            if work:  # If another run had joined them first, ours have come since.
                parts.discard()


def _fit(workers: Dispatcher, datasets: Sequence[SplitAndStats]) -> None:
    """Each round fits the next feature that each dataset asks for."""
    asked: set[tuple[int, str]] = set()
    while True:
        fits: dict[object, Fit] = {}
        for dataset in datasets:
            try:
                with deferring():
                    _ = dataset.stats.normalizer
            except Deferred as deferred:
                # One that is asked for again has a transform that changes as it runs.
                if (key := (id(dataset), deferred.fits[0].populations[0].origin.name)) not in asked:
                    asked.add(key)
                    fits |= {fit.moments.folder: fit for fit in deferred.fits}
        if not fits:
            return
        _fit_all(workers, list(fits.values()))


def _fit_all(workers: Dispatcher, fits: Sequence[Fit]) -> None:
    origins = [population.origin for fit in fits for population in fit.populations]
    fill(workers, list(dict.fromkeys((o.opened, o.name) for o in origins)), embeds=True)
    sent = [(fit, place) for fit in fits if (place := _place_of(workers, fit))]
    _write(workers, "Finding means", [_Due(fit.moments, place) for fit, place in sent])
    extremes = []
    for fit, place in sent:
        if not fit.moments.missing():
            count, mean, _ = fit.moments.blocks()
            size = int(count), mean.size
            extremes.append(_Due(fit.extremes(*size), replace(place, size=size)))
    _write(workers, "Finding quantiles", extremes)
    for fit in fits:
        fit.statistics()


def _place_of(workers: Dispatcher, fit: Fit) -> tasks.Pass | None:
    steps, runs_users_code = [], False
    for opened, episodes, name, per_step, step in (each.origin for each in fit.populations):
        if not (workers.can_embed(opened) and (seen := _seen(workers, opened))):
            return None
        sent = workers.send(episodes, fit.cache.folder)
        steps.append(tasks.Steps(seen, sent, name, per_step, step))
        runs_users_code |= per_step or bool(opened.chain().only([name]).steps)
    return tasks.Pass(fit.cache, steps, runs_users_code)


def _seen(workers: Dispatcher, opened: OpenedData) -> tasks.Seen | None:
    job = workers.job(opened)
    return job and tasks.Seen(job, opened.recorded.fingerprint)
