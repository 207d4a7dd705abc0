"""The workers of a command: local processes, or a Dask cluster."""

import argparse
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from ..episodes.errors import check_at_least, import_extra
from ..pipeline.loading.host import usable_cores
from ..pipeline.loading.workers import part_from_parent
from .errors import UsageError


def add_executor_options(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--workers", type=int, metavar="N", help="local processes; default: one for each core"
    )
    where.add_argument(
        "--dask", metavar="ADDRESS", help="a Dask scheduler, whose workers share the cache folder"
    )


def executor_of(options: argparse.Namespace) -> AbstractContextManager[Executor]:
    check_at_least(1, **{"--workers": options.workers})
    return _dask(options.dask) if options.dask else _local(options.workers)


@contextmanager
def _dask(address: str) -> Iterator[Executor]:
    try:
        client = import_extra("distributed", "dask").Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--dask: expected a scheduler's address, found {address!r} ({error}). "
            "Start one with `dask scheduler`, or use --workers."
        ) from error
    with client:
        if not client.nthreads():
            print("The cluster has no workers yet. Waiting for them.", file=sys.stderr)
        yield client.get_executor(pure=False)


def _local(count: int | None) -> Executor:
    count = count or usable_cores()
    # A fork spares each worker seconds of imports, but could not use a GPU.
    forks = sys.platform == "linux" and not torch.cuda.is_available()
    context = multiprocessing.get_context("fork" if forks else "spawn")
    return ProcessPoolExecutor(count, context, _become_worker, (context.Value("i"), count))


def _become_worker(started: Any, count: int) -> None:
    with started.get_lock():
        number, started.value = started.value, started.value + 1
    # As a launcher's ranks, they share out the GPUs and the cores. None is the first, with its bars.
    os.environ.update(RANK=str(number + 1), LOCAL_RANK=str(number), LOCAL_WORLD_SIZE=str(count))
    torch.set_num_threads(usable_cores())
    part_from_parent()
    logging.getLogger("robofeed").setLevel(logging.ERROR)  # The caller says it all once.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A pool's workers would otherwise wait for ever for a caller that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
