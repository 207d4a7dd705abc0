"""How one feature is normalized: its entry in `normalize`, and each convention's formula."""

from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ..episodes.errors import DatasetError, check_choice
from .statistics import ACT_RANGE_MARGIN, ACT_STD_FLOOR, Statistics

Mode = Literal["mean_std", "min_max", "quantile"]
Entry = Mode | dict[str, Any]
Owner = Literal["openpi", "openvla", "gr00t", "lerobot"]
Floors = Literal["robofeed", "act", "dppo"] | Owner

OWNERS: tuple[str, ...] = get_args(Owner)
FLOORS = ("robofeed", "act", "dppo", *OWNERS)
NEEDS = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantile": ("q01", "q99")}
# What an owner adds to a deviation or a range, in both directions.
ADDED = {"openpi": 1e-6, "openvla": 1e-8}
STILL = 1e-4
"""A column that moves by less than this counts as still."""

_DPPO_EPSILON, _LEROBOT_EPSILON = 1e-6, 1e-8


@dataclass(frozen=True)
class Scaling:
    """An entry of `normalize`.

    Attributes:
        skip: Columns that stay raw.
        clip: Whether to hold the result to [-1, 1]. By default only GR00T's and OpenVLA's files do.
        per_step: Whether each step of a window has statistics of its own.
    """

    mode: str
    skip: tuple[int, ...] = ()
    clip: bool | None = None
    per_step: bool = False

    @classmethod
    def of(cls, name: str, entry: Any) -> "Scaling":
        where = f"normalize[{name!r}]"
        # The first test of a type against `Mapping` would add most of a millisecond to a start.
        given = dict(entry) if hasattr(entry, "keys") else {"mode": entry}
        for key in given:
            check_choice(where, key, cls.__dataclass_fields__)
        check_choice(where, mode := given.setdefault("mode", "mean_std"), get_args(Mode))
        skip = np.ravel(
            np.array([] if (skip := given.pop("skip", None)) is None else skip, object)
        ).tolist()
        if not all(
            isinstance(column, Integral) and not isinstance(column, bool) for column in skip
        ):
            raise DatasetError(f"{where}: skip: expected column numbers, found {skip}.")
        if not all(given.get(flag) in (None, True, False) for flag in ("clip", "per_step")):
            raise DatasetError(
                f"{where}: expected true or false for clip and per_step, found {entry}."
            )
        if given.get("clip") and mode == "mean_std":
            raise DatasetError(
                f"{where}: expected `quantile` or `min_max` to clip, found `mean_std`."
            )
        return cls(skip=tuple(map(int, skip)), **given)

    @property
    def plain(self) -> Any:
        is_bare = self == Scaling(self.mode)
        return str(self.mode) if is_bare else asdict(self) | {"skip": list(self.skip)}


class Formula(NamedTuple):
    """(x - offset) / divisor, and x * scale + offset back. Each array has a step's shape.

    Attributes:
        is_raw: Columns that pass unchanged.
        is_zero: Columns that become 0.
    """

    offset: np.ndarray
    scale: np.ndarray
    divisor: np.ndarray
    is_raw: np.ndarray
    is_zero: np.ndarray


def formula(name: str, stats: Statistics, scaling: Scaling, floors: str) -> Formula:
    is_range, (first, second) = scaling.mode != "mean_std", (stats[k] for k in NEEDS[scaling.mode])
    is_raw, is_zero = np.zeros(first.shape, bool), np.zeros(first.shape, bool)
    if floors not in OWNERS:
        offset, scale = _offset_and_scale(stats, scaling.mode, floors)
        divisor = scale + _DPPO_EPSILON if floors == "dppo" else scale
    else:
        offset, scale = first, (second - first if is_range else second) + ADDED.get(floors, 0)
        divisor = scale
    if floors == "lerobot" and is_range:
        divisor = scale = np.where(scale == 0, _LEROBOT_EPSILON, scale)
    elif floors == "lerobot":
        divisor = scale + _LEROBOT_EPSILON
    elif floors == "gr00t":
        is_flat = np.isclose(second, first) if is_range else scale == 0
        divisor = np.where(is_flat, 1, scale)
        is_raw, is_zero = is_flat & (not is_range), is_flat & is_range
    elif floors == "openvla":
        is_raw = np.array(stats.get("mask", ~is_raw) == 0)
        is_zero = (stats.get("min", first) == stats.get("max", second)) & is_range
    width = first.shape[-1] if first.ndim else 0
    if not all(-width <= column < width for column in scaling.skip):
        raise DatasetError(
            f"normalize[{name!r}]: skip: expected columns under {width}, found {list(scaling.skip)}."
        )
    if scaling.skip:
        is_raw[..., list(scaling.skip)], is_zero[..., list(scaling.skip)] = True, False
    return Formula(offset, scale, divisor, is_raw, is_zero)


def _offset_and_scale(stats: Statistics, mode: str, floors: str) -> tuple[np.ndarray, np.ndarray]:
    first, second = (stats[kind] for kind in NEEDS[mode])
    # Far from zero, float32 itself jitters by more than the fixed threshold.
    still = np.maximum(STILL, 2 * np.finfo(np.float32).eps * np.abs(first))
    if mode == "mean_std":
        if floors == "act":
            return first, np.maximum(second, ACT_STD_FLOOR)
        return first, np.where(second < still, 1, second)
    low, high = first, second
    if floors == "dppo":
        return low, high - low
    if mode == "quantile":
        # A column that moves in under 1% of steps, as grippers do, is scaled by its whole range.
        is_rare = high - low < still
        low = np.where(is_rare, stats.get("min", low), low)
        high = np.where(is_rare, stats.get("max", high), high)
    if floors == "act":
        margin = np.float32(ACT_RANGE_MARGIN)
        low, high = low.astype(np.float32) - margin, high.astype(np.float32) + margin
        is_still = high == low
    else:
        is_still = high - low < still
    return np.where(is_still, low - 1, low), np.where(is_still, 2, high - low)
