"""Which of a file's arrays have a row for each step, and what those rows are."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...episodes.errors import mismatch
from ...episodes.features import ACTION, STATE, TEXT, UNKNOWN_ARRAY, Feature
from ...episodes.pictures import NO_COLOUR, picture_size
from ...episodes.reader import KeyMap
from ..conventions import usual_rows
from .contents import Stored
from .names import WORDINGS

Sizes = Sequence[Sequence[int]]
_FEW_ROWS = 2


def count_rows(arrays: Mapping[str, Stored], action_keys: Sequence[str]) -> int:
    """As many as there are actions. Without any, as many as most arrays have."""
    shapes = {key: stored["shape"] for key, stored in arrays.items()}
    actions = (shapes[key][0] for key in action_keys if shapes[key])
    return max(actions, default=0) or usual_rows(shapes.values())


def describe(
    path: Path,
    arrays: Mapping[str, Stored],
    rows: int,
    sources: KeyMap,
    named: Collection[str],
    raw_sizes: Sizes,
) -> tuple[dict[str, Feature], dict[str, str]]:
    """Each array, and what is wrong with those that cannot be served."""
    features, faults = {}, {}
    timed = {key for keys in sources.values() for key in keys}
    # A reward or flag with one more row might begin a step early as well as end a step late.
    exact = {key for name, keys in sources.items() if name != STATE for key in keys}
    for key, stored in arrays.items():
        shape, frame = tuple(stored["shape"]), _frame(key, stored, raw_sizes)
        count = shape[0] if shape else None
        has_final = count == rows + 1 and key not in exact
        if frame or key in timed or _is_meant_for_each_step(key, stored, rows, key in named):
            step = frame or Feature(shape[1:], stored["dtype"])
            features[key] = replace(step, has_final=has_final and step.dtype != TEXT)
            if count != rows and not has_final:
                each = "action" if sources[ACTION] else "step"
                expected, found = f"{rows} rows, one per {each}", count or "none"
                fix = "Cut the arrays to one length."
                faults[key] = str(mismatch(path, repr(key), expected, found, fix))
        else:
            features[key] = Feature(shape, stored["dtype"], per_step=False)
        if features[key].dtype == TEXT:
            features[key] = replace(features[key], shape=())
        if not math.prod(shape):
            features[key] = UNKNOWN_ARRAY
            faults[key] = str(
                mismatch(path, repr(key), "values", f"the shape {shape}", "It is empty.")
            )
        if fault := stored.get("fault") or (None if frame else stored.get("text_fault")):
            faults[key] = fault
    return features, faults


def _is_meant_for_each_step(key: str, stored: Stored, rows: int, is_named: bool) -> bool:
    count = next(iter(stored["shape"]), None)
    is_picture = picture_size(tuple(stored["shape"][1:]))
    # A vector of about that length may well be an embedding.
    is_table = is_named and len(stored["shape"]) > 1
    if not (stored["dtype"] == TEXT or is_picture or is_table) or count is None:
        return count in (rows, rows + 1) or (is_named and count == rows - 1 > _FEW_ROWS)
    is_wordings = stored["dtype"] == TEXT and WORDINGS.search(key)
    # A row short, texts would pass for wordings, and the others for one array of the episode.
    is_near = count > _FEW_ROWS and abs(count - rows) <= _FEW_ROWS
    return (is_near or count in (rows, rows + 1)) and not is_wordings


def _frame(key: str, stored: Stored, raw_sizes: Sizes) -> Feature | None:
    """What a row is, if it is a picture."""
    shape, dtype = stored.get("image", (stored["shape"][1:], stored["dtype"]))
    shape, may_be_colour = tuple(shape), dtype == "uint8" and not NO_COLOUR.search(key)
    if "image" in stored:
        is_camera = may_be_colour or (len(shape) == 3 and not NO_COLOUR.search(key))
        return Feature((*shape[:2], 3), "uint8", True) if is_camera else Feature(shape, dtype)
    for height, width in raw_sizes:
        if 3 * height * width == stored.get("row_bytes") and not NO_COLOUR.search(key):
            return Feature((height, width, 3), "uint8", True)
    if len(shape) == 3 and picture_size(shape):
        return Feature(shape, dtype, is_image=may_be_colour and shape[2] == 3)
    return None
