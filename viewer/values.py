"""Numbers as JSON can carry them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

MOST_COLUMNS = 128
_LARGEST_EXACT = 2**53


def plain(value: Any) -> Any:
    """What JSON or JavaScript cannot hold as a number travels as text."""
    is_odd = isinstance(value, float) and not math.isfinite(value)
    return str(value) if is_odd or (type(value) is int and abs(value) > _LARGEST_EXACT) else value


def curves(values: np.ndarray, names: Sequence[str] | None) -> dict[str, Any]:
    """The first columns of (steps, ...), each with its name or else its number."""
    table = values.reshape(len(values), -1)
    shown = table[:, :MOST_COLUMNS].T.astype(np.float64)
    labels = [*(names or ()), *map(str, range(len(names or ()), len(shown)))]
    return {
        "names": labels[: len(shown)],
        "columns": [[plain(float(f"{value:.7g}")) for value in own] for own in shown.tolist()],
        "width": table.shape[1],
    }
