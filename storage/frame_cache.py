"""Cameras decoded and resized once, into the cache."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from ..episodes.errors import mismatch
from ..episodes.features import Feature
from ..episodes.progress import with_progress
from .cache import Cache
from .derived import Derived, DerivedStore
from .jpeg_column import to_jpeg
from .parts import episode_bounds, held, part_size
from .sizing import Sizing
from .store import BLOCK_BYTES, EpisodeStore
from .trimmed import with_final_step

log = logging.getLogger(__name__)

_MOST_PART_BYTES = 2**28
_MOST_PART_ROWS = 4096
# A video that is entered inside an episode is decoded from the keyframe before.
_LONGEST_UNCUT = 2048
_MOST_HELD_BYTES = 2**29


class Threads(NamedTuple):
    """`run` gives tasks' results in order, and has so many `ahead` of the one that is asked for."""

    run: Callable[[Iterable[Callable[[], Any]]], Iterator[Any]]
    ahead: int


def with_cached_frames(
    data: EpisodeStore, sizing: Sizing, as_jpeg: bool = False, threads: Threads | None = None
) -> DerivedStore:
    """The same data. A camera is decoded when it is first read."""
    derived: dict[str, Derived] = {}
    sizes_in_cache: dict[str, int] = {}
    for camera in data.cameras:
        data.check(camera)
        if (size := sizing.of(camera)) is None and len(sizes := data.frame_sizes(camera)) > 1:
            raise mismatch(data.where, repr(camera), "one frame size", sizes, "Set `image_size`.")
        feature = data.features[camera]
        feature = replace(feature, shape=(*size, 3)) if size else feature
        if as_jpeg and (feature.dtype != "uint8" or len(feature.shape) != 3):
            fix = "Set cache_frames=True."
            raise mismatch(data.where, repr(camera), "uint8 frames, to store as JPEG", feature, fix)
        facts = ["frames", data.facts(camera), feature.shape, as_jpeg]
        most = min(_MOST_PART_ROWS, _MOST_PART_BYTES // feature.step_bytes)
        whole = with_final_step(data, [camera])
        size = part_size(int(whole.lengths.sum()), most)
        bounds = episode_bounds(whole.lengths, size, _LONGEST_UNCUT)
        decode = partial(_decode, whole, camera, feature, as_jpeg)
        rows = partial(_in_parts, data, camera, decode, bounds, threads)
        announce = partial(_announce, data.cache, camera, sizes_in_cache, as_jpeg)
        derived[camera] = Derived(feature, facts, bounds, rows, as_jpeg, announce)
        sizes_in_cache[camera] = derived[camera].size
    return DerivedStore(data, derived)


def _announce(cache: Cache, camera: str, sizes: dict[str, int], as_jpeg: bool) -> None:
    total = sum(sizes.values())
    log.warning(
        "Caching %s in %s: %s%.2f GB, of %.2f GB for all cameras.",
        *(camera, cache.folder, "about " * as_jpeg, sizes[camera] / 1e9, total / 1e9),
    )
    if camera == next(iter(sizes)):
        cache.require_space(total)


def _in_parts(
    data: EpisodeStore,
    camera: str,
    decode: Callable[[int, int], Iterator[np.ndarray]],
    bounds: np.ndarray,
    threads: Threads | None,
    start: int,
    stop: int,
) -> Iterator[np.ndarray]:
    """Several parts are decoded side by side. One alone, as a worker gets it, takes one thread."""
    inside = bounds[bounds.searchsorted(start) : bounds.searchsorted(stop) + 1]
    parts = [decode(*part) for part in pairwise(inside.tolist())]
    if len(parts) == 1:
        return parts[0]
    results: Iterable[Iterator[np.ndarray]] = parts
    if threads:
        data.column(camera)  # Only reading is safe on threads.
        each = _MOST_HELD_BYTES // (threads.ahead + 1)
        results = threads.run(partial(held, part, each, data.cache.folder) for part in parts)
    return chain.from_iterable(with_progress(results, f"Decoding {camera}", "part", len(parts)))


def _decode(
    data: EpisodeStore, camera: str, feature: Feature, as_jpeg: bool, start: int, stop: int
) -> Iterator[np.ndarray]:
    rows = max(1, BLOCK_BYTES // data.features[camera].step_bytes)
    while start < stop:
        episode = int(data.starts.searchsorted(start, "right")) - 1
        first = start - int(data.starts[episode])
        count = min(rows, stop - start, int(data.lengths[episode]) - first)
        out = np.empty((1, count, *feature.shape), feature.dtype)
        steps = np.arange(first, first + count)[None]
        frames = data.gather(camera, np.array([episode]), steps, out)[0]
        yield from map(to_jpeg, frames) if as_jpeg else [frames]
        start += count
