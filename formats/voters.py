"""A few episodes that stand for all, since the first may be the odd one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from ..episodes.errors import DatasetError

_VOTERS = 5

Item = TypeVar("Item")
Found = TypeVar("Found")


def votes_of(items: Sequence[Item], look: Callable[[Item], Found]) -> Iterator[Found]:
    """What `look` finds in a few that open, from the first on and spread through all."""

    def all_found() -> Iterator[Found]:
        for start in range(stride := math.ceil(len(items) / _VOTERS)):
            for item in items[start::stride]:
                with suppress(DatasetError):
                    yield look(item)

    return islice(all_found(), _VOTERS)
