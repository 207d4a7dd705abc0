"""Processes that start with torch and Lightning imported, which saves ten seconds on each.

They come from a server, so they know nothing of the test or of robofeed. A test of what is imported,
of settings that a library reads on import, or of the work at exit needs `helpers.python`.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

WARM = multiprocessing.get_context("forkserver")
WARM.set_forkserver_preload(["lightning.pytorch.cli"])


def warm_python(*arguments):
    """As `helpers.python`, for a script, `-m` or `-c`."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        words = list(map(str, arguments))
        (child := WARM.Process(target=_run, args=(words, dict(os.environ), outputs))).start()
        try:
            child.join(240)
        finally:
            child.kill()
            child.join()
        return CompletedProcess(words, child.exitcode, *(path.read_text() for path in outputs))


def _run(words, environment, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    sys.argv = words[words[0] in ("-c", "-m") :]
    if words[0] == "-c":
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(words[0]).parent.resolve()))
        runpy.run_path(words[0], run_name="__main__")
