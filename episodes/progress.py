"""Progress bars for work that is usually short, but takes minutes on a large dataset."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

QUIET_SECONDS = 1.0

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], doing: str, unit: str = "episode") -> Iterable[Item]:
    """The bar appears only on a terminal and after `QUIET_SECONDS`, and leaves no trace."""
    return tqdm(items, doing, unit=unit, delay=QUIET_SECONDS, leave=False, disable=None)
