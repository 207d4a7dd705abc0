"""What most episodes hold, where the first is not as info.json declares."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from ...episodes.features import UNKNOWN_CAMERA, Feature
from .metadata import Metadata

_ARRAY_KINDS = re.compile(r"image|string|bool|(u?int|float)\d+")

Layout = dict[str, Feature | None]


def usual_columns(meta: Metadata, first: Layout, sample: Iterator[Layout]) -> Layout:
    """`sample` is asked only if a column of the first file is in doubt."""
    doubted = {key for key in meta.kinds | first if not is_as_declared(meta, key, first.get(key))}
    layouts = list(sample) if doubted else []

    def usual(key: str) -> Feature | None:
        votes = Counter(layout.get(key) for layout in layouts)

        def rank(own: Feature | None) -> tuple[bool, int, bool]:
            is_wanted = key in meta.kinds and own not in (None, UNKNOWN_CAMERA)
            return is_wanted, votes[own], is_as_declared(meta, key, own)

        return max(votes, key=rank)

    keys = dict.fromkeys(key for layout in layouts for key in layout)
    return first | {key: usual(key) for key in keys if key in doubted or key not in first}


def is_declared_size(meta: Metadata, key: str, size: tuple[int, ...]) -> bool:
    """Channels may be declared first or last."""
    return size in (meta.shape(key)[:2], meta.shape(key)[-2:])


def is_as_declared(meta: Metadata, key: str, found: Feature | None) -> bool:
    kind, shape = meta.kinds.get(key, ""), meta.shape(key)
    if found is None:
        return bool(kind) and not _ARRAY_KINDS.fullmatch(kind)
    if kind == "image":
        return is_declared_size(meta, key, found.shape[:2])
    if kind.startswith("float") and "int" in found.dtype:
        return False
    return not shape or math.prod(shape) == found.size
