"""The zeros that a killed recorder leaves in arrays that it made at their full length."""

from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from ..episodes.errors import mismatch
from ..storage.hdf5 import foreign_filters

_LEAST_ROWS = 2


def first_blank_row(arrays: Iterable[Any]) -> int | None:
    """Where arrays with a row for each step all turn to zeros for good, if they do.

    One array may well end in zeros, so two must have stopped together.
    """
    narrow = []
    for array in arrays:
        if len(array) <= _LEAST_ROWS or np.any(array[-_LEAST_ROWS:]):
            return None
        narrow += [array] * (len(array.shape) < 3)
    used = (np.flatnonzero(array[:].reshape(len(array), -1).any(axis=1)) for array in narrow)
    stops = sorted(int(rows[-1]) + 1 for rows in used if len(rows))
    return stops[-1] if len(stops) > 1 and stops[-1] - stops[-2] <= 1 else None


def blank_fault(path: object, what: str, row: int) -> str:
    found = f"only zeros in every array from row {row} on"
    fix = "The recording stopped early. Cut the arrays there."
    return str(mismatch(path, what, "recorded steps", found, fix))


def blank_faults(path: object, datasets: dict[str, h5py.Dataset]) -> dict[str, str]:
    """By key, for the written arrays of one episode that have a row for each step."""
    numbers = {key: own for key, own in datasets.items() if own.dtype.kind in "fiub"}
    # The actions come first, since the first array that goes on settles it.
    in_order = (numbers[key] for key in sorted(numbers, key=lambda key: "action" not in key))
    row = first_blank_row(own for own in in_order if not (own.chunks and foreign_filters(own)))
    if row is None:
        return {}
    return {key: blank_fault(path, repr(str(own.name)[1:]), row) for key, own in numbers.items()}
