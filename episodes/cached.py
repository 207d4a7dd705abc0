"""A cached property without a lock.

Up to Python 3.11 the standard one holds a lock for its whole class while it computes. A process
that is forked meanwhile inherits that lock, and waits for it for ever.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class cached(Generic[Value]):
    """Threads that ask at the same time may each compute the value. All get the first result."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: Any, kind: type | None = None) -> Value:
        if owner is None:
            return self  # pyright: ignore[reportReturnType]
        return vars(owner).setdefault(self._compute.__name__, self._compute(owner))
