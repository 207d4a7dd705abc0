"""Locks that a fork does not inherit, since another thread may hold the parent's at that moment."""

import os
import threading

_locks: dict[tuple[int, str], threading.Lock] = {}


def process_lock(purpose: str) -> threading.Lock:
    """The same lock for every thread of this process that names this purpose."""
    return _locks.setdefault((os.getpid(), purpose), threading.Lock())
