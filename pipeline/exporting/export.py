"""Writing datasets as one in LeRobot's format, in parts that any executor may take."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...episodes import TASK
from ...episodes.errors import import_extra, mismatch
from ...episodes.features import REWARD
from ...episodes.progress import with_progress
from ...formats.enclosing import refuse_inside_dataset
from ...formats.lerobot.meta_writer import Contents, Stats, write_meta
from ...formats.lerobot.writer import COUNTERS, Design, Part, blocks_of
from ...storage.files import expand
from ...storage.packing import hashed
from ...storage.parts import episode_bounds, part_size
from ...storage.remote import is_url
from ...storage.staging import Staging, refuse_used, staged
from ..choosing.table import Table
from ..opened_data import OpenedData
from ..preparing.dispatch import Dispatcher, dispatching
from ..preparing.preparation import fill
from ..preparing.tasks import Job, Seen
from .features import chosen_features, written_name
from .options import ExportOptions
from .parts import PartTask
from .source import column_groups, is_narrow, task_runs, without_the_model
from .stats import described, image_stats, number_stats

log = logging.getLogger(__name__)

_MOST_PART_EPISODES, _MOST_PART_BYTES = 1024, 2**32
# LeRobot compares times in float32, within 1e-4 s. From here on, rounding alone exceeds that.
_LONGEST_SECONDS = 1024
_MADE_FROM = {"task": TASK, "return": REWARD}
_RENAMED_COLUMNS = ("id", "split", "dataset", *_MADE_FROM)


class _Piece(NamedTuple):
    """A part, and where it comes from."""

    opened: OpenedData
    episodes: np.ndarray
    part: Part


def export(
    datasets: Sequence[OpenedData],
    table: Callable[[], Table],
    path: str | Path,
    options: ExportOptions,
    executor: Executor | None,
) -> Path:
    """`table` has a row for each episode of `datasets`, in order."""
    if not str(path) or is_url(path):
        fix = "Export to a disk, and upload the folder."
        raise mismatch("export", "out", "a folder's path", "a URL" if path else "none", fix)
    out = expand(path)
    refuse_inside_dataset(out, (r.root for opened in datasets for r in opened.recorded.readers))
    refuse_used(out)
    import_extra("pyarrow.parquet", "lerobot")
    fps = options.rate([opened.recorded for opened in datasets])
    plain = list(map(without_the_model, datasets))
    with ExitStack() as stack:
        for opened in plain:
            stack.callback(opened.close)
        workers = stack.enter_context(dispatching("export", executor, plain))
        asked = [options.features] if isinstance(options.features, str) else options.features
        features = chosen_features(plain, asked)
        design = options.design({written_name(name): own for name, own in features.items()}, fps)
        narrow = [TASK, *(name for name, feature in features.items() if is_narrow(feature))]
        fill(workers, [(opened, name) for opened in plain for name in narrow])
        chosen, rows = _episodes(datasets, plain, table(), options.split)
        pieces, tasks = _pieces(plain, chosen, design)
        parts = [piece.part for piece in pieces]
        contents = Contents(design, parts, tasks, _labels(rows, datasets), _groups(plain, features))
        try:
            with staged(out, _plan(plain, list(features), pieces, contents), "meta") as staging:
                if not staging.is_complete:
                    _write(workers, pieces, list(features), contents, staging)
        except OSError as error:
            fix = "Finished parts are kept, so export again once that is put right."
            raise mismatch(out, "out", "to write there", error, fix) from error
    log.info(
        "Wrote %s episodes, %s steps, to %s", f"{contents.episodes:,}", f"{contents.steps:,}", out
    )
    return out


def _episodes(
    datasets: Sequence[OpenedData], plain: Sequence[OpenedData], table: Table, split: str | None
) -> tuple[list[np.ndarray], Table]:
    """Those of each dataset that are written, and their rows."""
    chosen, rows, first, sides = [], [], 0, table.get("split")
    for opened, own in zip(datasets, plain, strict=True):
        row_of = {name: row for row, name in enumerate(opened.recorded.ids, first)}
        pairs = [(e, row_of[name]) for e, name in enumerate(own.data.ids)]
        pairs = [(episode, row) for episode, row in pairs if split in (None, sides[row])]
        chosen.append(np.array([episode for episode, _ in pairs], np.int64))
        rows += [row for _, row in pairs]
        first += len(row_of)
    if not rows:
        fix = f"Set `{split}_fraction`." if split != "train" else "Hold fewer out."
        raise mismatch(table.where, "split", f"an episode in {split!r}", "none", fix)
    return chosen, table.rows(rows)


def _pieces(
    datasets: Sequence[OpenedData], chosen: Sequence[np.ndarray], design: Design
) -> tuple[list[_Piece], list[str]]:
    """The parts, which follow from the data alone, and the tasks in the order of their index."""
    pieces, tasks, first_episode, first_step = [], {}, 0, 0
    lengths = np.concatenate([o.data.lengths[own] for o, own in zip(datasets, chosen, strict=True)])
    most = min(
        _MOST_PART_BYTES // sum(own.step_bytes for own in {**design.features, **COUNTERS}.values()),
        _MOST_PART_EPISODES * int(np.median(lengths)),
        *[int(design.fps * _LONGEST_SECONDS / 4)] * bool(design.videos),
    )
    size = part_size(int(lengths.sum()), int(most))
    for opened, episodes in zip(datasets, chosen, strict=True):
        own = opened.data.lengths[episodes]
        bounds = (
            np.append(0, own.cumsum()).searchsorted(episode_bounds(own, size)) if len(own) else []
        )
        for start, stop in pairwise(bounds):
            runs = task_runs(opened, episodes[start:stop])
            runs = np.array([(tasks.setdefault(text, len(tasks)), n) for text, n in runs]).T
            part = Part(len(pieces), first_episode, first_step, own[start:stop], runs)
            pieces.append(_Piece(opened, episodes[start:stop], part))
            first_episode += len(part.lengths)
            first_step += int(part.lengths.sum())
    if "" in tasks:
        log.warning("Steps without a task get an empty one. To give them one, set `default_task`.")
    if (seconds := lengths.max() / float(design.fps)) > _LONGEST_SECONDS * 3 / 4:
        log.warning(
            "An episode lasts %d s, for which LeRobot may need a higher tolerance_s.", seconds
        )
    return pieces, list(tasks)


def _labels(rows: Table, datasets: Sequence[OpenedData]) -> dict[str, list[Any]]:
    """Without the columns that a reader makes anew from the steps."""
    remade = {"length", "seconds"} | {
        column
        for column, name in _MADE_FROM.items()
        if all(name in o.recorded.features and column not in o.chooser.labels for o in datasets)
    }
    kept = {name: own for name, own in rows.columns.items() if name not in remade}
    ours = {f"source_{name}": kept.pop(name) for name in _RENAMED_COLUMNS if name in kept}
    return kept | ours


def _groups(datasets: Sequence[OpenedData], features: Collection[str]) -> dict[str, Any]:
    first, *others = (column_groups(opened, features) for opened in datasets)
    return first if all(other == first for other in others) else {}


def _plan(
    datasets: Sequence[OpenedData], names: list[str], pieces: list[_Piece], contents: Contents
) -> dict[str, object]:
    """All that the parts follow from."""
    design, parts = contents.design, contents.parts
    shaping = [[own.sizing.plain, own.sizing.how, repr(own.transforms)] for own in datasets]
    return {
        "the version": design.version,
        "the rate": str(design.fps),
        "the codec or crf": design.video and [design.video.codec, design.video.options],
        "the features": [repr(design.features), shaping],
        "the episodes": [hashed(piece.episodes, piece.part.lengths) for piece in pieces],
        "the tasks": [contents.tasks, [hashed(*part.task_runs) for part in parts]],
        "the source": [[own.data.facts(name) for name in names] for own in datasets],
    }


def _write(
    workers: Dispatcher,
    pieces: list[_Piece],
    names: list[str],
    contents: Contents,
    staging: Staging,
) -> None:
    sent, kept = [], []
    for opened, episodes, part in (p for p in pieces if not staging.has_part(p.part.number)):
        job = workers.job(opened)
        seen = Seen(job or partial(Job, opened), opened.recorded.fingerprint)
        facts = {name: opened.data.facts(name) for name in names}
        task = PartTask(seen, episodes, facts, contents.design, part, staging)
        (sent if job else kept).append(task)
    if done := len(pieces) - len(sent) - len(kept):
        log.info("Going on from %d of %d parts.", done, len(pieces))
    with workers.running("Exporting", sent) as results:
        for task in with_progress(kept, "Exporting", "task"):
            task()
        for _ in results:
            pass

    def stats_in(part: Part) -> list[Stats]:
        return staging.result_of(part.number)["stats"]

    write_meta(contents, _stats(pieces, names, contents, staging), stats_in, staging.create)


def _stats(pieces: list[_Piece], names: list[str], contents: Contents, staging: Staging) -> Stats:
    """Of all steps together, since quantiles cannot be joined from those of the parts."""
    design, served = contents.design, {written_name(name): name for name in names}

    def blocks(name: str, step_bytes: int) -> Iterator[np.ndarray]:
        for opened, episodes, part in pieces:
            for rows in blocks_of(part.lengths.sum(), step_bytes + 32):
                places = part.starts.searchsorted(rows, "right") - 1
                steps = rows - part.starts[places]
                if name in COUNTERS:
                    yield part.counter(name, design.fps, places, steps)
                else:
                    yield opened.data.gather(served[name], episodes[places], steps[:, None])[:, 0]

    stats = {
        n: number_stats(partial(blocks, n, f.step_bytes)) for n, f in described(design).items()
    }
    histograms: dict[str, Any] = {}
    for part in contents.parts:
        for name, own in staging.result_of(part.number)["histograms"].items():
            histograms[name] = np.add(histograms.get(name, 0), own)
    return stats | {name: image_stats(own, contents.steps) for name, own in histograms.items()}
