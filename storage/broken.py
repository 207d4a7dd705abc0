"""Finding the episodes that would stop a run, as far as that is cheap."""

import numpy as np

from ..episodes.errors import DatasetError
from ..episodes.progress import with_progress
from .store import SCANNED_STEP_BYTES, EpisodeStore


def broken_episodes(data: EpisodeStore, names: list[str]) -> dict[str, str]:
    """By id, why an episode cannot serve one of these features. No frame is decoded."""

    def first_fault(episode: int) -> str | None:
        for name in names:
            if fault := data.fault(name, data.entries[episode]):
                return str(fault)
            feature = data.features[name]
            if feature.is_numeric and feature.step_bytes <= SCANNED_STEP_BYTES:
                try:
                    if not np.isfinite(data.read(name, episode)).all():
                        return (
                            f"{data.entries[episode].episode.path}: {name!r} holds NaN or infinity."
                        )
                except DatasetError as error:
                    return str(error)
        return None

    def find() -> dict[str, str]:
        ids = with_progress(data.ids, "Looking for broken episodes")
        return {i: why for episode, i in enumerate(ids) if (why := first_fault(episode))}

    return data.cache.json(["broken", data.fingerprint, list(map(data.facts, names))], find)
