"""Starts on each dataset while one read fails, and then again on that cache. Prints the errors.

Its arguments are the preloaded library, how many of a start's reads take a turn at failing, and the
datasets' folders, named after their formats.
"""

import ctypes
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from helpers import all_samples, assert_same

from robofeed.episodes import DatasetError

fail_read = ctypes.CDLL(sys.argv[1]).fail_read


def errors_of(root):
    def start(cache, **options):
        return all_samples(root.name, root, cache_dir=cache, num_threads=1, **options)

    fail_read(bytes(root), -1)
    expected = start(tempfile.mkdtemp(dir=root.parent))
    reads = fail_read(b"", -1)
    for number in np.unique(np.linspace(0, reads - 1, int(sys.argv[2]), dtype=int)).tolist():
        for skip_broken in (False, True):
            cache = tempfile.mkdtemp(dir=root.parent)
            fail_read(bytes(root), number)
            try:
                found = start(cache, skip_broken=skip_broken)
                if not skip_broken:
                    assert_same(found, expected)
            except DatasetError as error:
                yield str(error)
            fail_read(b"", -1)
            assert_same(start(cache, skip_broken=skip_broken), expected)


print(json.dumps({root: list(errors_of(Path(root))) for root in sys.argv[3:]}))
