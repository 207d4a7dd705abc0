"""What a mixture's choices need of all its datasets at once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...episodes.errors import listing, mismatch
from ...episodes.reader import Split
from ...episodes.scalars import as_key
from ..options import MixOptions
from ..order.chances import Chances
from ..split_and_stats import SplitAndStats
from .conditions import unmet
from .division import HELD_OUT_BY


def groups_in(parts: Mapping[str, SplitAndStats]) -> dict[Any, Split]:
    """Each group's side, which must be the same in all datasets that hold something out."""
    sides: dict[Any, Split] = {}
    for name, part in parts.items():
        division = part.split.division
        if division.options.holds_nothing_out:
            continue
        for group, side in zip(division.groups or (), division.sides, strict=False):
            if group is not None and (first := sides.setdefault(as_key(group), side)) != side:
                found, fix = f"{group!r} in {first} and {side}", "Hold out whole groups."
                raise mismatch(name, "group_by", "each group on one side", found, fix)
    return sides


def check_split(parts: Mapping[str, SplitAndStats], options: MixOptions) -> None:
    for side, option in HELD_OUT_BY.items():
        if (condition := getattr(options, option)) is not None and not any(
            np.any(part.split.division.named.get(side, False)) for part in parts.values()
        ):
            raise unmet(listing(parts), option, condition)
    if options.group_by is not None:
        groups_in(parts)


def joint_chances(parts: list[SplitAndStats], options: MixOptions) -> list[Chances] | None:
    """Each dataset's part of one draw over all, if the mixture's columns decide their shares."""
    if options.weights or options.temperature or not (options.balance_by or options.weight_by):
        return None
    own = [part.split.division.weighted(part.split.samples) for part in parts]
    if not options.balance_by:
        final = [part.split.chances or each for part, each in zip(parts, own, strict=True)]
        return [
            replace(chances, rates=chances.rates * each.total / chances.total)
            for chances, each in zip(final, own, strict=True)
        ]
    whole = Chances(*(np.concatenate(arrays) for arrays in zip(*map(_arrays, own), strict=True)))
    values = [
        as_key(value)
        for part in parts
        for value in part.split.division.drawn_by["balance_by"].values()
    ]
    cuts = np.cumsum([len(each.counts) for each in own[:-1]], dtype=int)
    pieces = (np.split(array, cuts) for array in _arrays(whole.balanced(values)))
    return [Chances(*arrays) for arrays in zip(*pieces, strict=True)]


def _arrays(chances: Chances) -> tuple[np.ndarray, ...]:
    return chances.counts, chances.rates, chances.classes
