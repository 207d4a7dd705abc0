"""Finding the episodes that would stop a run, as far as that is cheap."""

import numpy as np

from ..episodes.errors import DatasetError
from ..episodes.features import TEXT
from ..episodes.progress import with_progress
from .packing import hashed
from .store import BLOCK_BYTES, SCANNED_STEP_BYTES, EpisodeStore


def broken_episodes(data: EpisodeStore, names: list[str]) -> dict[str, str]:
    """By id, why an episode cannot serve one of these features. Ask again once those are gone.

    Only frames that set-up would unpack anyway are decoded.
    """
    broken = {}
    for episode in with_progress(_doubtful(data, names), "Looking for broken episodes"):
        entry = data.entries[episode]
        if fault := next(filter(None, (data.fault(name, entry) for name in names)), None):
            broken[entry.id] = str(fault)
    features = {name: data.features[name] for name in names}
    narrow = [n for n, f in features.items() if f.is_numeric and f.step_bytes <= SCANNED_STEP_BYTES]
    is_other = ~np.fromiter(map(broken.__contains__, data.ids), bool, len(data.ids))

    def find() -> list[int]:
        is_sound = np.ones_like(is_other)
        for name in narrow:
            is_sound &= data.finite_in_bulk(name, is_other)
        episodes = with_progress(np.flatnonzero(is_other & ~is_sound).tolist(), "Looking for NaN")
        return [episode for episode in episodes if _first_fault(data, narrow, episode)]

    # A fault may pass, so the cache only says which episodes to look at again.
    facts = ["suspect", hashed(is_other), list(map(data.facts, narrow))]
    for episode in data.cache.json(facts, find):
        if fault := _first_fault(data, narrow, episode):
            broken[data.ids[episode]] = fault
    # What this unpacks is of use only if no episode leaves.
    broken = broken or _unreadable(data, [name for name in names if name not in narrow])
    return {name: broken[name] for name in data.ids if name in broken}


def _unreadable(data: EpisodeStore, names: list[str]) -> dict[str, str]:
    """Set-up's own pass over a feature is the test, so that sound data is read only once."""

    def read_in_full() -> list[str]:
        return [n for n in names if data.features[n].dtype == TEXT or data.is_unpacked(n)]

    def find() -> list[int]:
        for place, name in enumerate(whole):
            try:
                data.column(name)
            except DatasetError:
                episodes = with_progress(range(len(data.ids)), "Looking for unreadable steps")
                return [own for own in episodes if _read_fault(data, whole[place:], own)]
        return []

    sources = [[name, *map(str, data.parts[name])] for name in names]
    if not (
        whole := names and data.cache.json(["in full", data.fingerprint, sources], read_in_full)
    ):
        return {}
    suspects = data.cache.json(["unreadable", list(map(data.facts, whole))], find)
    return {data.ids[own]: fault for own in suspects if (fault := _read_fault(data, whole, own))}


def _read_fault(data: EpisodeStore, names: list[str], episode: int) -> str | None:
    try:
        for name in names:
            steps = np.arange((feature := data.features[name]).rows(data.lengths[episode]))
            at_once = max(1, BLOCK_BYTES // max(1, feature.step_bytes))
            for start in range(0, len(steps), at_once):
                data.read(name, episode, steps[start : start + at_once])
    except DatasetError as error:
        return str(error)
    return None


def _doubtful(data: EpisodeStore, names: list[str]) -> list[int]:
    """An episode that was described in bulk has a fault of its own only in `check_array`."""
    entries = data.entries
    alike = {entry.id for place, entry, _ in entries.kinds if entries.is_vouched[place]}
    is_sound = entries.holds(lambda e: e.id in alike and not any(data.fault(n, e) for n in names))
    is_doubtful = ~is_sound
    for key in (key for name in names for key in data.keys[name]):
        is_doubtful[entries.unchecked(key)] = True
    return np.flatnonzero(is_doubtful).tolist()


def _first_fault(data: EpisodeStore, names: list[str], episode: int) -> str | None:
    for name in names:
        steps = np.arange(data.features[name].rows(data.lengths[episode]))
        try:
            if not np.isfinite(data.read(name, episode, steps)).all():
                return f"{data.entries[episode].episode.path}: {name!r} holds NaN or infinity."
        except DatasetError as error:
            return str(error)
    return None
