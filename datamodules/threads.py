"""Work that loader threads do while the caller goes on."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Later = Callable[[], Result]
"""Gives the result of work that has begun, and waits for it if need be."""

_SHORT_TURN_SECONDS = 2e-5


def later(task: Callable[[], Result], threads: int) -> Later[Result]:
    """Begin a task on one of so many threads. With none, it runs when its result is asked for."""
    return _pools(os.getpid()).submit(task, threads) if threads else task


def in_turn(begun: Iterable[Later[Result]], ahead: int) -> Iterator[Result]:
    """Each result in order, with the work for the next `ahead` already begun."""
    waiting: deque[Later[Result]] = deque()
    for result in begun:
        waiting.append(result)
        del result  # It would keep a delivered batch's memory from being reused.
        if len(waiting) > ahead:
            yield waiting.popleft()()
    while waiting:
        yield waiting.popleft()()


class _Pools:
    """One process's threads.

    They need the GIL for a moment after each read or decode. Busy Python code would keep it for
    5 ms each time, several frames' worth, so turns are short for as long as a task is unfinished.
    """

    def __init__(self) -> None:
        self._executors: dict[int, ThreadPoolExecutor] = {}
        self._lock, self._unfinished, self._usual_turn = threading.Lock(), 0, 0.0

    def submit(self, task: Callable[[], Result], threads: int) -> Later[Result]:
        with self._lock:
            if threads not in self._executors:
                self._executors[threads] = ThreadPoolExecutor(threads, "robofeed")
            future = self._executors[threads].submit(self._run, task)
            if not self._unfinished:
                self._usual_turn = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual_turn, _SHORT_TURN_SECONDS))
            self._unfinished += 1
        return future.result

    def _run(self, task: Callable[[], Result]) -> Result:
        try:
            return task()
        finally:
            with self._lock:
                self._unfinished -= 1
                if not self._unfinished:
                    # The interval is cut to whole microseconds, and must not shrink by rounding.
                    sys.setswitchinterval(self._usual_turn + 1e-9)


@cache
def _pools(process_id: int) -> _Pools:
    """Threads do not survive a fork, so each process has its own."""
    return _Pools()
