import ctypes
import io
import os
import struct
from functools import partial


class OpenedFiles:
    """What any code opens, C libraries too, as the kernel reports it."""

    def __init__(self, paths):
        libc, on_open = ctypes.CDLL(None), 0x20
        self.events = io.FileIO(libc.inotify_init1(os.O_NONBLOCK))
        watch = partial(libc.inotify_add_watch, self.events.fileno())
        self.paths = {watch(bytes(path), on_open): path for path in paths}

    def since(self):
        events = struct.iter_unpack("i12x", self.events.read() or b"")
        return {self.paths[number] for (number,) in events}
