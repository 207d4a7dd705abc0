"""Finding the episodes that would stop a run, as far as that is cheap."""

import numpy as np

from ..episodes.errors import DatasetError
from ..episodes.features import TEXT
from ..episodes.progress import with_progress
from .packing import hashed
from .store import SCANNED_STEP_BYTES, EpisodeStore


def broken_episodes(data: EpisodeStore, names: list[str]) -> dict[str, str]:
    """By id, why an episode cannot serve one of these features. No frame is decoded.

    Ask again once those are gone.
    """
    broken = {}
    for episode in with_progress(_doubtful(data, names), "Looking for broken episodes"):
        entry = data.entries[episode]
        if fault := next(filter(None, (data.fault(name, entry) for name in names)), None):
            broken[entry.id] = str(fault)
    features = {name: data.features[name] for name in names}
    narrow = [n for n, f in features.items() if f.is_numeric and f.step_bytes <= SCANNED_STEP_BYTES]
    # It is read through all episodes at once, so only when no broken one is left among them.
    texts = [] if broken else [name for name in names if features[name].dtype == TEXT]
    read = narrow + texts
    is_other = ~np.fromiter(map(broken.__contains__, data.ids), bool, len(data.ids))

    def find() -> list[int]:
        is_sound = np.ones_like(is_other)
        for name in narrow:
            is_sound &= data.finite_in_bulk(name, is_other)
        # Set-up's own pass is the test, so that sound text is read only once.
        is_sound &= all(_is_readable(data, name) for name in texts)
        episodes = with_progress(np.flatnonzero(is_other & ~is_sound).tolist(), "Looking for NaN")
        return [episode for episode in episodes if _first_fault(data, read, episode)]

    # A fault may pass, so the cache only says which episodes to look at again.
    facts = ["suspect", hashed(is_other), list(map(data.facts, read))]
    for episode in data.cache.json(facts, find):
        if fault := _first_fault(data, read, episode):
            broken[data.ids[episode]] = fault
    return {name: broken[name] for name in data.ids if name in broken}


def _doubtful(data: EpisodeStore, names: list[str]) -> list[int]:
    """An episode that was described in bulk has a fault of its own only in `check_array`."""
    entries = data.entries
    alike = {entry.id for place, entry, _ in entries.kinds if entries.is_vouched[place]}
    is_sound = entries.holds(lambda e: e.id in alike and not any(data.fault(n, e) for n in names))
    is_doubtful = ~is_sound
    for key in (key for name in names for key in data.keys[name]):
        is_doubtful[entries.unchecked(key)] = True
    return np.flatnonzero(is_doubtful).tolist()


def _is_readable(data: EpisodeStore, name: str) -> bool:
    try:
        data.column(name)
    except DatasetError:
        return False
    return True


def _first_fault(data: EpisodeStore, names: list[str], episode: int) -> str | None:
    for name in names:
        steps = np.arange(data.features[name].rows(data.lengths[episode]))
        try:
            values = data.read(name, episode, steps)
            if data.features[name].is_numeric and not np.isfinite(values).all():
                return f"{data.entries[episode].episode.path}: {name!r} holds NaN or infinity."
        except DatasetError as error:
            return str(error)
    return None
