"""The time to a first batch, and peak memory, each in a new process. Linux only."""

import gc
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from clocks import endless, rate

Prepare = Callable[[], Callable[[], Any]]
"""Must pickle. Gives the function that builds a loader, which alone is timed."""

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["robofeed.datamodules"])


def probe(prepare: Prepare, cache: Path, seconds: float = 0.5) -> tuple[float, float]:
    """Seconds to the first batch, and the MB that loading added at its peak, over all processes."""
    with _ready_child(partial(_collected, prepare), cache, seconds) as (process_id, child):
        before = peak = _megabytes(process_id)
        child.send("go")
        first = None
        while True:
            # Looking costs the child time, so it is rare until the first batch is there.
            if not child.poll(0.02 if first else 0.1):
                peak = max(peak, _megabytes(process_id))
            elif first is None:
                first = child.recv()
            else:
                return first, peak - before


def _collected(prepare: Prepare) -> Callable[[], Any]:
    """A garbage collection copies the pages that the fork left shared, which is no part of loading."""
    build = prepare()
    gc.collect()
    return build


def seconds_to_start(prepare: Prepare, cache: Path, is_spawned: bool = False) -> float:
    """Without a look at memory, which takes a core from the child for some milliseconds.

    A forked child copies each page that it touches, which a user's new interpreter does not.
    """
    context = multiprocessing.get_context("spawn") if is_spawned else _CONTEXT
    with _ready_child(prepare, cache, 0, context) as (_, child):
        child.send("go")
        return child.recv()


@contextmanager
def _ready_child(
    prepare: Prepare, cache: Path, seconds: float, context: Any = _CONTEXT
) -> Iterator[tuple[int, Connection]]:
    ours, theirs = context.Pipe()
    child = context.Process(target=_load, args=(prepare, cache, seconds, theirs))
    child.start()
    theirs.close()
    ours.recv()
    yield child.pid, ours
    ours.send("stop")
    child.join()


def in_new_process(work: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(work).result()


def _load(prepare: Prepare, cache: Path, seconds: float, parent: Connection) -> None:
    multiprocessing.set_start_method("fork", force=True)
    os.environ["ROBOFEED_CACHE"] = str(cache)
    build = prepare()
    parent.send("ready")
    parent.recv()
    start = time.perf_counter()
    batches = endless(build())
    next(batches)
    parent.send(time.perf_counter() - start)
    rate(batches, seconds, time.perf_counter, burst=2)
    parent.send("done")
    parent.recv()


def _megabytes(process_id: int) -> float:
    """Private and shared memory, each page once. Cached files, which the kernel can drop, are left out."""
    child, total = psutil.Process(process_id), 0
    for process in (child.parent(), child, *child.children(recursive=True)):
        with suppress(OSError):
            facts = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", facts)))
    return total * 1024 / 1e6
