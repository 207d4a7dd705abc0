"""The episode-level split."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, filterfalse
from typing import Any, Literal

import numpy as np
import torch

from .entries import Entries, Entry
from .errors import DatasetError, listing, mismatch
from .reader import Split
from .scalars import as_key
from .split_units import Marks, Units, copies_in, sources_of

DEFAULT_VAL_FRACTION = 0.05

SplitMethod = Literal["random", "hash"]
SIDES: tuple[Split, ...] = ("train", "val", "test")
_FREE, _TRAIN, _VAL, _TEST = range(-1, 3)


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
    method: SplitMethod = "random"
    fold: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        val, test = self.val_fraction or 0, self.test_fraction or 0
        if not (val >= 0 and test >= 0 and val + test <= 1):
            raise DatasetError(
                "val_fraction and test_fraction: expected shares from 0 that add up to at most 1, "
                f"found {val} and {test}."
            )

    def split(
        self,
        entries: Sequence[Entry],
        where: str,
        pinned: Mapping[str, Split] | None = None,
        marks: Marks | None = None,
    ) -> dict[Split, np.ndarray]:
        """Sorted episode indices of each split. Copies go with their source; `pinned` ids stay put."""
        entries, marks = Entries.of(entries), marks or Marks()
        if (sides := self._of_singles(entries, pinned or {}, marks)) is None:
            sides = self._of_units(entries, where, pinned or {}, marks)
        return {name: np.flatnonzero(sides == number) for number, name in enumerate(SIDES)}

    def _of_singles(
        self, entries: Entries, pinned: Mapping[str, Split], marks: Marks
    ) -> np.ndarray | None:
        """What `_of_units` gives, on arrays. None unless each episode is drawn by itself."""
        is_marked = marks.groups is not None or marks.strata is not None or marks.known_groups
        if is_marked or self.method == "hash" or copies_in(entries):
            return None
        sides = np.full(len(entries), _FREE, np.int8)
        for side in self._stored_sides(marks.named):
            sides[entries.splits == side] = SIDES.index(side)
        for side, own in marks.named.items():
            sides[np.flatnonzero(own)] = SIDES.index(side)
        free = np.flatnonzero(sides == _FREE)
        is_disputed = len(marks.named) > 1 and np.logical_and(*marks.named.values()).any()
        if is_disputed or len(free) < 2:
            return None  # There is something to say.
        has_val = "val" in marks.named or (sides == _VAL).any() or self.fold is not None
        usual = 0 if has_val else DEFAULT_VAL_FRACTION
        val = usual if self.val_fraction is None else self.val_fraction
        generator = torch.Generator().manual_seed(self.seed)
        pile = free[torch.randperm(len(free), generator=generator, device="cpu").numpy()]
        for side, fraction in ((_VAL, val), (_TEST, self.test_fraction or 0)):
            kept = max(0, len(pile) - held_out(len(free), fraction))
            sides[pile[kept:]], pile = side, pile[:kept]
        sides[pile] = _TRAIN
        if self.fold and len(pile) < self.fold[1]:
            return None
        if self.fold:
            sides[pile[self.fold[0] :: self.fold[1]]] = _VAL
        if pinned:
            known = np.array(list(map(pinned.get, entries.ids)), object)
            for number, name in enumerate(SIDES):
                sides[known == name] = number
        return sides

    def _of_units(
        self, entries: Entries, where: str, pinned: Mapping[str, Split], marks: Marks
    ) -> np.ndarray:
        """Each episode's place in `SIDES`."""
        sources = sources_of(entries)
        settled = self._settled(entries, sources, marks.named, where)
        units = Units(entries, sources, marks, where)
        sides = units.sides(settled)
        free = list(filterfalse(sides.__contains__, units.sizes))
        has_val = "val" in marks.named or "val" in settled.values() or self.fold is not None
        val, test = self._val_fraction(free, has_val, units), self.test_fraction or 0
        if marks.strata is not None and not (val or test or self.fold):
            fix = "Set val_fraction, test_fraction or fold, or drop it."
            raise mismatch(where, "stratify_by", "a share to draw", "none", fix)
        draw = self._hashed if self.method == "hash" else self._drawn
        sides |= draw(free, units, val, test)
        if self.fold and (left := sum(sides[unit] != "test" for unit in free)) < self.fold[1]:
            found = f"{left}" + " beside the test set" * (left < len(free))
            expected, fix = f"{self.fold[1]} episodes or groups", "Use fewer folds."
            raise mismatch(where, "fold", expected, found, fix)
        for unit in free if marks.known_groups else ():
            sides[unit] = marks.known_groups.get(as_key(units.name(unit)), sides[unit])
        sides |= units.pinned(pinned)
        numbers = np.array([SIDES.index(sides[unit]) for unit in units.of_episode], np.int8)
        if self.method == "hash" and (val or self.fold) and _VAL not in numbers:
            warnings.warn(f"{where}: by its hash, no episode is for validation.", stacklevel=3)
        return numbers

    def _stored_sides(self, named: Mapping[Split, Any]) -> list[Split]:
        """Those that no option takes the place of."""
        is_chosen: dict[Split, bool] = {
            "val": self.val_fraction is not None or self.fold is not None,
            "test": self.test_fraction is not None,
        }
        return [side for side, chosen in is_chosen.items() if not chosen and side not in named]

    def _settled(
        self, entries: Entries, sources: list[int], named: Mapping[Split, Any], where: str
    ) -> dict[int, Split]:
        """The sources that a condition, or else the stored split, holds out."""
        kept, stored = self._stored_sides(named), enumerate(entries.splits.tolist())
        settled = {i: side for i, side in stored if side in kept and sources[i] == i}
        held = {side: {sources[i] for i in np.flatnonzero(own)} for side, own in named.items()}
        if both := sorted(held.get("val", set()) & held.get("test", set())):
            found, fix = f"both for {listing(entries.ids[i] for i in both)}", "Narrow one of them."
            raise mismatch(where, "val_where and test_where", "one to hold", found, fix)
        return settled | {index: side for side, own in held.items() for index in own}  # pyright: ignore

    def _val_fraction(self, free: list[int], is_given: bool, units: Units) -> float:
        if len(free) == 1 < units.sizes[free[0]] and (
            self.test_fraction or self.val_fraction or (self.val_fraction is None and not is_given)
        ):
            fix = "Group by another column, or set val_fraction=0."
            raise mismatch(units.where, "group_by", "two groups to split", "one", fix)
        if self.val_fraction is not None:
            return self.val_fraction
        if is_given:
            return 0
        if len(free) == 1:
            message = f"{units.where} has a single episode: it trains, and there is no validation."
            warnings.warn(message, stacklevel=2)
            return 0
        return DEFAULT_VAL_FRACTION

    def _hashed(self, free: list[int], units: Units, val: float, test: float) -> dict[int, Split]:
        sides: dict[int, Split] = {}
        for unit in free:
            key = f"{self.seed}:{units.name(unit)}".encode(errors="surrogatepass")
            number = int.from_bytes(hashlib.sha256(key).digest()[:8], "big")
            is_val = number % self.fold[1] == self.fold[0] if self.fold else number < val * 2**64
            sides[unit] = "test" if number >= (1 - test) * 2**64 else "val" if is_val else "train"
        return sides

    def _drawn(self, free: list[int], units: Units, val: float, test: float) -> dict[int, Split]:
        (order,) = deal([len(free)], torch.Generator().manual_seed(self.seed))
        piles = units.by_stratum(list(map(free.__getitem__, order)))
        sizes = [sum(map(units.sizes.__getitem__, pile)) for pile in piles]
        # Rounding may not take the last training episode of a value, or the last group.
        spare = int(units.are_marked and val + test < 1)
        sides: dict[int, Split] = {}
        # Validation is drawn first, so that asking for a test set leaves it as it was.
        for side, fraction in (("val", val), ("test", test)):
            if not fraction:
                continue
            room = [sum(map(units.sizes.__getitem__, pile[spare:])) for pile in piles * spare]
            for pile, quota in zip(piles, _quotas(sizes, fraction, room or sizes), strict=True):
                taken = 0
                while len(pile) > spare and quota > (taken and taken + units.sizes[pile[-1]] / 2):
                    taken += units.sizes[pile[-1]]
                    sides[pile.pop()] = side  # pyright: ignore[reportArgumentType]
        rest = [unit for pile in piles for unit in pile]
        in_fold = rest[self.fold[0] :: self.fold[1]] if self.fold else []
        return sides | dict.fromkeys(rest, "train") | dict.fromkeys(in_fold, "val")  # pyright: ignore


def _quotas(sizes: list[int], fraction: float, room: list[int]) -> list[int]:
    """Each pile's share, rounded so that together they are that of the whole."""
    exact = [round(size * fraction, 9) for size in sizes]
    quotas = [min(int(share), most) for share, most in zip(exact, room, strict=True)]
    wanting = [pile for pile, quota in enumerate(quotas) if quota < min(exact[pile], room[pile])]
    wanting.sort(key=lambda pile: quotas[pile] - exact[pile])
    for pile in wanting[: max(0, held_out(sum(sizes), fraction) - sum(quotas))]:
        quotas[pile] += 1
    return quotas if len(sizes) > 1 else [held_out(size, fraction) for size in sizes]
