"""The episode-level split."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from .errors import DatasetError
from .reader import Split
from .selection import Entry

DEFAULT_VAL_FRACTION = 0.05


def deal(sizes: Sequence[int], generator: torch.Generator | None) -> list[list[int]]:
    """Shuffle `range(sum(sizes))` and cut it into parts of these sizes."""
    order = torch.randperm(sum(sizes), generator=generator, device="cpu").tolist()
    return [order[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def held_out(total: int, fraction: float) -> int:
    """How many of `total` episodes a fraction holds out. The part that is kept rounds down."""
    # Rounding makes 1 - 0.9 the 0.1 that a user of `train_fraction` would have typed.
    return total - int(round(1 - fraction, 12) * total)


@dataclass(frozen=True)
class Splitter:
    """Assigns episodes to splits. A fraction of None means the stored split, or the default."""

    val_fraction: float | None = None
    test_fraction: float | None = None
    seed: int = 42

    def __post_init__(self) -> None:
        val, test = self.val_fraction or 0, self.test_fraction or 0
        if not (val >= 0 and test >= 0 and val + test <= 1):
            raise DatasetError(
                "val_fraction and test_fraction: expected shares from 0 that add up to at most 1, "
                f"found {val} and {test}."
            )

    def split(
        self, entries: Sequence[Entry], where: str, pinned: Mapping[str, Split] | None = None
    ) -> dict[Split, np.ndarray]:
        """Sorted episode indices of each split. Copies go with their source; `pinned` ids stay put."""
        sources = _sources(entries)
        originals = sorted(set(sources))
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        assigned: dict[int, Split] = {
            index: stored
            for index in originals
            if (stored := entries[index].split) in ("val", "test") and fractions[stored] is None
        }
        free = [index for index in originals if index not in assigned]

        test = held_out(len(free), self.test_fraction or 0)
        val = held_out(len(free), self._val_fraction(len(free), "val" in assigned.values(), where))
        test = min(test, len(free) - val)
        # Validation comes last, so that asking for a test set leaves it as it was.
        parts = deal([len(free) - test - val, test, val], torch.Generator().manual_seed(self.seed))
        for name, part in zip(("train", "test", "val"), parts, strict=True):
            assigned.update({free[position]: name for position in part})
        for entry, source in zip(entries, sources, strict=True) if pinned else ():
            assigned[source] = (pinned or {}).get(entry.id, assigned[source])
        names = np.array([assigned[source] for source in sources])
        return {name: np.flatnonzero(names == name) for name in ("train", "val", "test")}

    def _val_fraction(self, available: int, is_stored: bool, where: str) -> float:
        if self.val_fraction is not None:
            return self.val_fraction
        if is_stored:
            return 0
        if available == 1:
            message = f"{where} has a single episode: it trains, and there is no validation."
            warnings.warn(message, stacklevel=2)
            return 0
        return DEFAULT_VAL_FRACTION


def _sources(entries: Sequence[Entry]) -> list[int]:
    """For each episode, the index of the one that it is a copy of, or its own."""
    sources = list(range(len(entries)))
    copies = [(i, entry) for i, entry in enumerate(entries) if entry.episode.source is not None]
    if not copies:
        return sources
    by_id = {entry.id: index for index, entry in enumerate(entries)}
    by_file_name: dict[str, list[int]] = {}
    for episode_id, index in by_id.items():
        by_file_name.setdefault(episode_id.rpartition("/")[2], []).append(index)
    for index, entry in copies:
        source = f"{entry.id.removesuffix(entry.episode.id)}{entry.episode.source}"
        # A copy that was moved away from its source is tied to every episode that may be it.
        namesakes = by_file_name.get(source.rpartition("/")[2], [])
        tied = [by_id[source]] if source in by_id else namesakes
        for member in [*tied, index] if tied else []:
            sources[_original(sources, member)] = _original(sources, tied[0])
    return [_original(sources, index) for index in range(len(entries))]


def _original(sources: list[int], index: int) -> int:
    while sources[index] != index:
        index = sources[index]
    return index
