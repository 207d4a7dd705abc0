"""The zeros that a killed recorder leaves in arrays that it made at their full length."""

from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from ..episodes.errors import DatasetError, mismatch
from ..storage.hdf5 import with_filters

_LEAST_ROWS = 2
_ACTIONS = ("action", "actions")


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
    # The first array that goes on settles it, so others than the actions are seldom read.
    order = sorted(numbers, key=lambda key: (key not in _ACTIONS, numbers[key].shape[2:], key))
    try:
        row = first_blank_row(with_filters(numbers[key]) for key in order)
        others = (with_filters(own) for own in datasets.values() if own.dtype.kind in "SO")
        if row is None or any(
            bytes(value).strip(b"\0") for own in others for value in own[-1:].flat
        ):
            return {}
    except DatasetError:  # A filter is missing, which matters only if that array is used.
        return {}
    return {key: blank_fault(path, repr(str(own.name)[1:]), row) for key, own in numbers.items()}
