"""Finding the episodes that would stop a run, as far as that is cheap."""

import numpy as np

from ..episodes.errors import DatasetError
from ..episodes.progress import with_progress
from .store import SCANNED_STEP_BYTES, EpisodeStore


def broken_episodes(data: EpisodeStore, names: list[str]) -> dict[str, str]:
    """By id, why an episode cannot serve one of these features. No frame is decoded."""
    broken = {}
    for entry in with_progress(data.entries, "Looking for broken episodes"):
        if fault := next(filter(None, (data.fault(name, entry) for name in names)), None):
            broken[entry.id] = str(fault)
    features = {name: data.features[name] for name in names}
    narrow = [n for n, f in features.items() if f.is_numeric and f.step_bytes <= SCANNED_STEP_BYTES]
    others = [episode for episode, name in enumerate(data.ids) if name not in broken]

    def find() -> list[int]:
        episodes = with_progress(others, "Looking for NaN")
        return [episode for episode in episodes if _first_fault(data, narrow, episode)]

    # A fault may pass, so the cache only says which episodes to look at again.
    for episode in data.cache.json(["suspect", others, list(map(data.facts, narrow))], find):
        if fault := _first_fault(data, narrow, episode):
            broken[data.ids[episode]] = fault
    return {name: broken[name] for name in data.ids if name in broken}


def _first_fault(data: EpisodeStore, names: list[str], episode: int) -> str | None:
    for name in names:
        try:
            if not np.isfinite(data.read(name, episode)).all():
                return f"{data.entries[episode].episode.path}: {name!r} holds NaN or infinity."
        except DatasetError as error:
            return str(error)
    return None
