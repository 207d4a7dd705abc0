"""Work that loader threads do while the caller goes on."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial
from itertools import chain, islice
from typing import Any, TypeVar

Result = TypeVar("Result")
Later = Callable[[], Result]
"""Gives the result of work that has begun, and waits for it if need be."""

_SHORT_TURN_SECONDS = 2e-5
_in_task = ContextVar("in_task", default=False)


def later(task: Callable[[], Result], threads: int) -> Later[Result]:
    """Begin a task on one of so many threads. With none, it runs when its result is asked for."""
    return _pool(os.getpid(), threads).submit(task) if threads else task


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


def first_alone(begun: Iterator[Later[Result]]) -> Iterator[Later[Result]]:
    """The same, with the first finished before the next begins, so that it comes soonest."""
    return chain(map(_finished, islice(begun, 1)), begun)


def _finished(work: Later[Result]) -> Later[Result]:
    result = work()
    return lambda: result


class _Pool:
    """Threads that a caller joins while it waits, so that its core is neither idle nor shared."""

    def __init__(self, threads: int, tasks: "_Tasks") -> None:
        self._executor, self._tasks = ThreadPoolExecutor(threads, "robofeed"), tasks
        # Each thread that waits for the GIL wakes once a turn, which with many would burn cores.
        self._turn = _SHORT_TURN_SECONDS * threads
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def submit(self, task: Callable[[], Result]) -> Later[Result]:
        future: Future[Result] = Future()
        self._tasks.begin(self._turn)
        self._queue.append((task, future))
        self._executor.submit(self._run_next)
        return partial(self._result, future)

    def _result(self, future: Future[Result]) -> Result:
        while not future.done() and self._run_next():
            pass
        return future.result()

    def _run_next(self) -> bool:
        """Whether there was a task."""
        try:
            task, future = self._queue.popleft()
        except IndexError:
            return False
        try:
            outside = _in_task.set(True)
            try:
                result = task()
            finally:
                _in_task.reset(outside)
                self._tasks.end()
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, Exception):  # Such as Ctrl-C, which must not wait its turn.
                raise
        return True


class _Tasks:
    """Counts unfinished tasks, and shortens Python's switch interval for as long as there is one.

    Threads need the GIL for a moment after each read or decode. Busy Python code would keep it for
    5 ms each time, several frames' worth.
    """

    def __init__(self) -> None:
        self._changed, self._unfinished, self._usual = threading.Condition(threading.Lock()), 0, 0.0

    def begin(self, turn: float) -> None:
        with self._changed:
            if not self._unfinished:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual, turn))
            self._unfinished += 1

    def end(self) -> None:
        with self._changed:
            self._unfinished -= 1
            if not self._unfinished:
                # The interval is cut to whole microseconds, and must not shrink by rounding.
                sys.setswitchinterval(self._usual + 1e-9)
                self._changed.notify_all()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished)


# Threads and the state of locks do not survive a fork, so each process has its own.
@cache
def _pool(process_id: int, threads: int) -> _Pool:
    return _Pool(threads, _tasks(process_id))


@cache
def _tasks(process_id: int) -> _Tasks:
    return _Tasks()


def _finish_tasks() -> None:
    """A task may hold a lock of ours or of any library, which a forked child could never take."""
    if not _in_task.get():
        _tasks(os.getpid()).wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_tasks)
