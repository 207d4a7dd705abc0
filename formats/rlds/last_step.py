"""RLDS calls the last step's action invalid. Some builders store a real one, and others filler."""

from collections.abc import Callable, Collection
from typing import Literal

import numpy as np

LastStep = Literal["auto", "keep", "drop"]

END_FLAGS = ("steps/is_terminal", "steps/is_last")


def ends_in_filler(keys: Collection[str], rows_of: Callable[[str], np.ndarray]) -> bool:
    """Whether the last action is the only one of zeros or NaN, on a last step without a reward.

    The first action does not count, since some recorders begin with zeros too.
    """
    parts = [rows_of(key) for key in keys if f"{key}/".startswith("steps/action/")]
    # Among whole numbers, 0 is an action like any other.
    if not any(part.dtype.kind == "f" for part in parts):
        return False
    is_empty = np.count_nonzero(np.nan_to_num(np.hstack(parts)), axis=1) == 0
    if len(is_empty) < 2 or not is_empty[-1] or is_empty[-2] or is_empty[1:-1].any():
        return False
    if "steps/reward" in keys and np.nan_to_num(rows_of("steps/reward")[-1]).any():
        return False
    return "steps/is_last" not in keys or bool(rows_of("steps/is_last")[-1].all())
