"""One file of flat arrays, and the episodes that its flags cut it into."""

import math
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import Feature
from ...episodes.pictures import feature_of
from ...storage.cache import Cache
from ...storage.hdf5_arrays import Hdf5Arrays
from ...storage.notes import Notes
from ...storage.npz import Npz, is_npz
from ...storage.store import BLOCK_BYTES
from ..blank_rows import blank_fault, first_blank_row

Layout = Literal["auto", "d4rl", "ogbench"]

OBSERVATIONS, ACTIONS, REWARDS = "observations", "actions", "rewards"
TERMINALS, TIMEOUTS, NEXT = "terminals", "timeouts", "next_"
# OGBench's loader adds these: 0 at a success, and 0 at a final observation.
_MASKS, _VALIDS = "masks", "valids"
_KNOWN = (OBSERVATIONS, NEXT + OBSERVATIONS, ACTIONS, REWARDS, TERMINALS, TIMEOUTS, _MASKS, _VALIDS)
_SAME_WITHIN = 1e-6


class FlatFile:
    """Its `terminals` and `timeouts` are served as they are meant, whatever is stored.

    Attributes:
        is_ogbench: Whether each episode's last row only holds its final observation.
        features: What each key holds.
        faults: For keys that cannot be served, why.
        unread: The same for links, and for arrays that should hold numbers and do not.
    """

    def __init__(
        self, path: Path, layout: Layout, most_steps: int | None, cache: Cache, notes: Notes
    ) -> None:
        self.path, self._most_steps, self._notes = path, most_steps, notes
        self._source = (
            Npz(path, cache, notes.pins) if is_npz(path) else Hdf5Arrays(path, cache, notes)
        )
        self._loaded: dict[str, Any] = {}
        self.shapes = {
            key: member.shape
            for key, member in self._source.members.items()
            if member.shape and not key.startswith("metadata/")
        }
        self.unread = self._unread()
        self._require(OBSERVATIONS, ACTIONS)
        if not {OBSERVATIONS, ACTIONS} <= self.shapes.keys():
            expected, fix = f"the arrays {OBSERVATIONS!r} and {ACTIONS!r}", "Name its true format."
            raise mismatch(path, "D4RL data", expected, listing(self.shapes), fix)
        self._rows = self.shapes[ACTIONS][0]
        is_bare = {*self.shapes, *self.unread}.isdisjoint([REWARDS, TIMEOUTS, NEXT + OBSERVATIONS])
        seems_ogbench = is_npz(path) and (is_bare or self._has_flags(_VALIDS))
        self.is_ogbench = seems_ogbench if layout == "auto" else layout == "ogbench"
        self.features = {key: self._feature(key) for key in self.shapes if not self._is_next(key)}
        self.features |= dict.fromkeys(self.unread, Feature((), "float32"))
        self.features |= dict.fromkeys([TERMINALS, TIMEOUTS], Feature((), "bool"))
        faults = {key: self._fault(key) or self._next_fault(key) for key in self.features}
        self.faults = {key: fault for key, fault in faults.items() if fault}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": {}}

    @cached
    def stops(self) -> np.ndarray:
        """The row after each episode's last."""
        is_last = self._flag(TERMINALS) | self._flag(TIMEOUTS)
        if self.is_ogbench and self._has_flags(_VALIDS):
            is_last = ~self._flag(_VALIDS)  # `terminals` then marks the row before as well.
        is_last[self.jumps] = is_last[-1:] = True
        is_last[self._recorded_rows - 1 : self._recorded_rows] = True
        stops = np.flatnonzero(is_last) + 1
        if not self._most_steps or not len(stops):
            return stops
        most = self._most_steps + self.is_ogbench
        cuts = (np.arange(start + most, stop, most) for start, stop in pairwise([0, *stops]))
        return np.sort(np.concatenate([stops, *cuts]))

    @cached
    def jumps(self) -> list[int]:
        """Rows without a flag whose next observation is not the next row's."""
        if fault := self._next_fault(OBSERVATIONS):
            raise DatasetError(fault)
        if not self.has_next(OBSERVATIONS) or OBSERVATIONS in self.faults:
            return []
        return self._notes.about(self.path, "jumps", self._find_jumps)

    @property
    def overruled_terminals(self) -> int:
        """In how many rows `masks` say otherwise, where both tell of a terminal state."""
        with suppress(DatasetError):  # Odd `masks` are refused only where they are used.
            if not self.is_ogbench and TERMINALS in self.shapes and self._has_flags(_MASKS):
                return int((self._flag(TERMINALS) == self._flag(_MASKS)).sum())
        return 0

    def bounds(self, number: int) -> tuple[int, int]:
        """An episode's first row, and its number of steps."""
        start = int(self.stops[number - 1]) if number else 0
        return start, int(self.stops[number]) - start - self.is_ogbench

    def faults_at(self, start: int) -> dict[str, str]:
        """`faults`, for the episode that starts in this row."""
        if start < self._recorded_rows:
            return self.faults
        return {
            key: blank_fault(self.path, repr(key), self._recorded_rows) for key in self.features
        }

    def has_next(self, key: str) -> bool:
        """Whether its final observations are in an array of their own."""
        return not self.is_ogbench and self.shapes.get(NEXT + key, ()) == self.shapes.get(key)

    def array(self, key: str) -> Any:
        """From a store, it may be `FetchedRows`."""
        if key not in self._loaded:
            if key in (TERMINALS, TIMEOUTS):
                self._loaded |= self._flags()
            else:
                array = self._source.load(key)
                self._loaded[key] = array.reshape(-1) if self._is_column(key) else array
        return self._loaded[key]

    @cached
    def _recorded_rows(self) -> int:
        """A replay buffer may be saved before it is full."""
        keys = [ACTIONS, OBSERVATIONS, REWARDS, TERMINALS, TIMEOUTS]
        sound = (key for key in keys if key in self.shapes and key not in self.faults)
        return first_blank_row(map(self._source.load, sound)) or self._rows

    def _flags(self) -> dict[str, np.ndarray]:
        # OGBench's `terminals` only mark where a trajectory stops.
        done = np.zeros(self._rows, bool) if self.is_ogbench else self._flag(TERMINALS)
        done = ~self._flag(_MASKS) if self._has_flags(_MASKS) else done
        timeouts, last = self._flag(TIMEOUTS), self.stops - 1 - self.is_ogbench
        timeouts[last[last >= 0]] |= ~done[last[last >= 0]]
        return {TERMINALS: done, TIMEOUTS: timeouts}

    def _unread(self) -> dict[str, str]:
        links = self._source.links if isinstance(self._source, Hdf5Arrays) else {}
        return {key: fault for key, fault in links.items() if key.split("/")[0] != "metadata"} | {
            key: str(mismatch(self.path, repr(key), "numbers", dtype, "Save it as a plain array."))
            for key, dtype in self._source.others.items()
            if key in _KNOWN
        }

    @property
    def not_numbers(self) -> list[str]:
        """Further arrays that are not read, such as frames as image files."""
        return [k for k in self._source.others if k not in _KNOWN and not k.startswith("metadata/")]

    def _require(self, *keys: str) -> None:
        """An array that is not read must not pass for one that is absent."""
        for key in filter(self.unread.__contains__, keys):
            raise DatasetError(self.unread[key])

    def _has_flags(self, key: str) -> bool:
        self._require(key)
        return key in self.shapes and self.shapes[key][1:] in ((), (1,))

    def _flag(self, key: str) -> np.ndarray:
        self._require(key)
        if (shape := self.shapes.get(key)) is None:
            return np.zeros(self._rows, bool)
        what, fix = repr(key), "Save the file again."
        if not self._has_flags(key) or shape[0] != self._rows:
            raise mismatch(self.path, what, f"{self._rows} flags, one per action", shape, fix)
        values = self._source.load(key).reshape(-1)
        if len(odd := np.flatnonzero((values != 0) & (values != 1))):
            raise mismatch(self.path, what, "0 or 1", f"{values[odd[0]]} in row {odd[0]}", fix)
        return values != 0

    def _find_jumps(self) -> list[int]:
        now, later = self.array(OBSERVATIONS), self.array(NEXT + OBSERVATIONS)
        jumps = np.zeros(self._rows, bool)
        rows = max(1, BLOCK_BYTES // max(1, 8 * math.prod(now.shape[1:])))
        for start in range(0, self._rows - 1, rows):
            stop = min(start + rows, self._rows - 1)
            pair = later[start:stop], now[start + 1 : stop + 1]
            same = np.isclose(*pair, _SAME_WITHIN, _SAME_WITHIN, equal_nan=True)
            jumps[start:stop] = ~same.reshape(stop - start, -1).all(axis=1)
        return np.flatnonzero(jumps & ~self._flag(TERMINALS) & ~self._flag(TIMEOUTS)).tolist()

    def _feature(self, key: str) -> Feature:
        shape = () if self._is_column(key) else self.shapes[key][1:]
        has_final = (self.is_ogbench and key not in (ACTIONS, REWARDS)) or self.has_next(key)
        return feature_of(shape, self._source.members[key].dtype.name, has_final=has_final)

    def _fault(self, key: str) -> str | None:
        if key in self.shapes and (rows := self.shapes[key][0]) != self._rows:
            expected = f"{self._rows} rows, one per action"
            return str(mismatch(self.path, repr(key), expected, rows, "Save the file again."))
        return self.unread.get(key) or getattr(self._source.members.get(key), "fault", None)

    def _next_fault(self, key: str) -> str | None:
        """What is wrong with the array that holds its final observations."""
        is_observed = key == OBSERVATIONS or self.features[key].is_image
        is_paired = not self.is_ogbench and (is_observed or self.has_next(key))
        return self._fault(NEXT + key) if is_paired and not self._fault(key) else None

    def _is_next(self, key: str) -> bool:
        return key.startswith(NEXT) and self.has_next(key.removeprefix(NEXT))

    def _is_column(self, key: str) -> bool:
        return key == REWARDS and self.shapes[key][1:] == (1,)
