"""Progress bars for work that is usually short, but takes minutes on a large dataset."""

import os
import sys
from collections.abc import Iterable
from typing import TypeVar

import torch.distributed as dist
from tqdm.auto import tqdm

QUIET_SECONDS = 1.0
# Launchers set these before the process group exists.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "LOCAL_RANK", "NODE_RANK")

Item = TypeVar("Item")


def with_progress(
    items: Iterable[Item], doing: str, unit: str = "episode", total: int | None = None
) -> Iterable[Item]:
    """The bar appears only on rank 0's terminal and after `QUIET_SECONDS`, and leaves no trace."""
    # Even a hidden bar costs milliseconds, for a lock between processes.
    if not (sys.stderr and sys.stderr.isatty() and _is_first_rank()):
        return items
    return tqdm(items, doing, total, unit=unit, delay=QUIET_SECONDS, leave=False)


def _is_first_rank() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)
