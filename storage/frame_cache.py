"""Cameras decoded and resized once, into the cache."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..episodes.errors import mismatch
from ..episodes.progress import with_progress
from .derived import Derived, DerivedStore
from .sizing import Sizing
from .store import BLOCK_BYTES, EpisodeStore

log = logging.getLogger(__name__)

_JPEG_SHRINKS_BY = 10


def with_cached_frames(data: EpisodeStore, sizing: Sizing, as_jpeg: bool = False) -> EpisodeStore:
    """The same data. A camera is decoded when it is first read."""
    derived: dict[str, Derived] = {}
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
        derived[camera] = Derived(feature, facts, partial(_decode, data, camera, derived), as_jpeg)
    return DerivedStore(data, derived)


def _decode(
    data: EpisodeStore, camera: str, all_cameras: dict[str, Derived]
) -> Iterator[np.ndarray]:
    steps, names = int(data.lengths.sum()), list(all_cameras)
    shrinking = _JPEG_SHRINKS_BY if all_cameras[camera].as_jpeg else 1
    sizes = [steps * all_cameras[name].feature.step_bytes // shrinking for name in names]
    position, feature = names.index(camera), all_cameras[camera].feature
    log.warning(
        "Caching %s in %s: %s%.2f GB, of %.2f GB for all cameras.",
        *(
            camera,
            data.cache.folder,
            "about " * (shrinking > 1),
            sizes[position] / 1e9,
            sum(sizes) / 1e9,
        ),
    )
    if position == 0:
        data.cache.require_space(sum(sizes))
    rows = max(1, BLOCK_BYTES // data.features[camera].step_bytes)
    lengths = with_progress(data.lengths.tolist(), f"Decoding {camera}")
    for episode, length in enumerate(lengths):
        for start in range(0, length, rows):
            block = np.arange(start, min(start + rows, length))[None]
            out = np.empty(block.shape + feature.shape, feature.dtype)
            yield data.gather(camera, np.array([episode]), block, out)[0]
