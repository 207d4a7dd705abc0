"""Serves a viewer on this machine's loopback address."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from ..episodes.errors import mismatch
from .app import application
from .viewer import Viewer

USUAL_PORT = 8642


def listening(port: int | None) -> socket.socket:
    """Without a port, the usual one or else any free one."""
    if port is None:
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", USUAL_PORT))
    try:
        return socket.create_server(("127.0.0.1", port or 0))
    except (OSError, OverflowError) as error:
        found = f"{port} ({getattr(error, 'strerror', None) or error})"
        raise mismatch("127.0.0.1", "port", "a free one", found, "Choose another.") from error


@contextmanager
def serving(viewer: Viewer, listener: socket.socket) -> Iterator[str]:
    """Answers on a thread of its own until the block ends, and gives the page's address."""
    # Accepted connections inherit it. Without it, each small answer would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        application(viewer),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="viewer", daemon=True)
    address = f"http://localhost:{listener.getsockname()[1]}/"
    thread.start()
    if viewer.checking.is_cheap:
        viewer.checking.start()
    try:
        yield address
    finally:
        server.should_exit = True
        thread.join()
        viewer.checking.stop()
        listener.close()
