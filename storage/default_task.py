"""An instruction for the steps that have none."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from ..episodes.errors import DatasetError, mismatch
from ..episodes.features import TASK, TEXT, Feature
from ..episodes.selection import Entry
from .columns import Column, TextColumn, packed_runs
from .store import EpisodeStore
from .view import StoreView

# DROID's conversions join three instructions with bars, also where all are empty.
_BLANK = re.compile(r"[\s|]*")


def is_blank(text: str) -> bool:
    return bool(_BLANK.fullmatch(text))


class WithDefaultTask(StoreView):
    """`task` is `text` wherever the data's is absent or blank."""

    def __init__(self, source: EpisodeStore, text: str) -> None:
        super().__init__(source)
        self._text, self._is_stored = text, TASK in source.features
        self.features = source.features | {
            TASK: source.features.get(TASK, Feature((), TEXT, per_step=False))
        }
        if self.features[TASK].dtype != TEXT:
            fix = "Name the array of text in `keys`."
            raise mismatch(
                self.where, repr(TASK), "text, for `default_task`", self.features[TASK], fix
            )

    def facts(self, name: str) -> list[object]:
        if name != TASK:
            return super().facts(name)
        return [
            self._text,
            _BLANK.pattern,
            *(super().facts(name) if self._is_stored else [self.fingerprint]),
        ]

    def check(self, name: str) -> None:
        if name != TASK:
            super().check(name)

    def fault(self, name: str, entry: Entry) -> DatasetError | None:
        return None if name == TASK and not self._has_task(entry) else super().fault(name, entry)

    def column(self, name: str) -> Column:
        if name == TASK and name not in self._columns:
            runs = packed_runs([(self._text, int(self.lengths.sum()))])
            if self._is_stored:
                facts = ["default task runs", self.facts(name)]
                runs = self.cache.json(facts, lambda: packed_runs(self._runs()))
            self._columns[name] = TextColumn(runs, self.starts)
        return self._columns[name] if name == TASK else super().column(name)

    def is_unpacked(self, name: str) -> bool:
        return name != TASK and super().is_unpacked(name)

    def gather(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        if name != TASK:
            return super().gather(name, episodes, steps, out)
        out = np.empty(steps.shape, object) if out is None else out
        self.column(name).gather(episodes, steps, out)
        return out

    def read(self, name: str, episode: int, steps: np.ndarray | None = None) -> np.ndarray:
        if name != TASK:
            return super().read(name, episode, steps)
        entry, count = self.entries[episode], self.lengths[episode] if steps is None else len(steps)
        if fault := self.fault(name, entry):
            raise fault
        texts = super().read(name, episode, steps) if self._has_task(entry) else [""] * count
        return np.array(list(map(self._or_default, texts)), object)

    def _has_task(self, entry: Entry) -> bool:
        return self._is_stored and self.keys[TASK][0] in entry.episode.arrays

    def _or_default(self, text: str | None) -> str:
        return self._text if text is None or is_blank(text) else text

    def _runs(self) -> Iterator[tuple[str, int]]:
        runs = self.source.text_runs(TASK, partial(self.read, TASK))
        return ((self._or_default(text), count) for text, count in runs)
