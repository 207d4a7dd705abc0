"""Scaling of features by their statistics, and its inverse."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from ..episodes.errors import DatasetError, check_choice, listing, mismatch, suggestion
from ..storage.files import PathLike
from .scaling import ADDED, FLOORS, NEEDS, Floors, Mode, Scaling, formula
from .statistics import ACT_RANGE_MARGIN, Statistics, from_plain, to_plain
from .stats_files import read_stats_json, write_stats_json

__all__ = ["Floors", "Mode", "Normalizer", "check_modes"]

# What a batch holds beside its features.
_BOOKKEEPING = ("_is_pad", "_mask", "index", "timestamp")
_NEARLY_THE_SAME = 0.9


def check_modes(modes: Mapping[str, Any]) -> None:
    for name, entry in modes.items():
        Scaling.of(name, entry)


class Normalizer(nn.Module):
    """Normalizes features by name, with an inverse that is exact unless they are clipped.

    `mean_std` gives zero mean and unit deviation. `min_max` and `quantile` map the range, or the
    1st to 99th percentile, onto [-1, 1].

    Args:
        stats: Statistics by feature.
        modes: The features to normalize, each with its mode, or a dict of `mode`, `skip`, `clip`
            and `per_step`. Others pass unchanged.
        floors: With `robofeed`, a column that moves less than 1e-4 is centred but not magnified.
            With `act`, deviations are at least 0.01 and ranges are widened by 1e-4 at each end.
            With `dppo`, 1e-6 is added to a range when normalizing, but not in the inverse.
            `openpi`, `openvla`, `gr00t` and `lerobot` are those projects' formulas.
        features: All names that the data has. Any other is then refused as misspelt.
    """

    def __init__(
        self,
        stats: Mapping[str, Statistics] | None = None,
        modes: Mapping[str, Any] | None = None,
        floors: Floors = "robofeed",
        features: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        scalings = {name: Scaling.of(name, entry) for name, entry in (modes or {}).items()}
        self.modes = {name: scaling.mode for name, scaling in scalings.items()}
        self.entries = {str(name): scaling.plain for name, scaling in scalings.items()}
        self.floors: Floors = floors
        self.loaded: set[str] = set()
        """The features whose statistics came with a model's weights."""
        self.fitted_after: dict[str, Any] = {}
        """What a statistics file records about the transforms."""
        self.features = None if features is None else list(map(str, features))
        check_choice("floors", floors, FLOORS)
        self.stats = {name: _needed(stats or {}, name, mode) for name, mode in self.modes.items()}
        self._scalers = {
            name: _Scaler(name, self.stats[name], own, floors) for name, own in scalings.items()
        }
        self.scalers = nn.ModuleList(self._scalers[name] for name in sorted(self.modes))
        self.register_load_state_dict_post_hook(_take_loaded)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "entries" in state:
            super().__setstate__(state)
            return
        # The first release pickled it. A model's weights may have changed its bits.
        Normalizer.__init__(self, state["stats"], state["modes"], state["floors"])
        self.load_state_dict(state["_modules"]["scalers"].state_dict(prefix="scalers."))

    def normalize(self, name: str, values: Any) -> torch.Tensor:
        """Normalize one feature. Any leading axes are kept."""
        values = torch.as_tensor(values)
        return self._checked(name, values).forward(values) if self._scales(name) else values

    def unnormalize(self, name: str, values: Any) -> torch.Tensor:
        """Take one feature back to its stored units."""
        values = torch.as_tensor(values)
        return self._checked(name, values).inverse(values) if self._scales(name) else values

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Normalize a dict of features."""
        return {k: self.normalize(k, v) if k in self.modes else v for k, v in batch.items()}

    def inverse(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Take a dict of features back to their stored units."""
        return {k: self.unnormalize(k, v) if k in self.modes else v for k, v in batch.items()}

    def to_plain(self) -> dict[str, Any]:
        return {
            "stats": to_plain(self.stats),
            "modes": dict(self.entries),
            "floors": str(self.floors),
            "features": self.features,
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Normalizer":
        return cls(
            from_plain(plain["stats"]), plain["modes"], plain["floors"], plain.get("features")
        )

    def save(self, path: PathLike) -> None:
        """Write JSON that `load` reads, and that also serves as a `stats_file`."""
        write_stats_json(path, self.to_plain() | self.fitted_after)

    @classmethod
    def load(cls, path: PathLike) -> "Normalizer":
        """Read a file of `save`."""
        content = read_stats_json(path)
        if not {"modes", "floors"} <= content.keys():
            fix = "Write it with `Normalizer.save`."
            raise mismatch(path, "normalizer", "'modes' and 'floors'", listing(content), fix)
        normalizer = cls.from_plain(content)
        normalizer.fitted_after = {
            key: content[key] for key in ("steps", "after") if key in content
        }
        return normalizer

    def extra_repr(self) -> str:
        return f"modes={self.modes}, floors={self.floors!r}"

    def _scales(self, name: str) -> bool:
        if name in self.modes:
            return True
        if self.features is None:
            is_misspelt = bool(difflib.get_close_matches(name, self.modes, cutoff=_NEARLY_THE_SAME))
        else:
            is_misspelt = name not in self.features and not name.endswith(_BOOKKEEPING)
        if is_misspelt:
            check_choice("Normalizer: feature", name, self.features or self.modes)
        return False

    def _checked(self, name: str, values: torch.Tensor) -> "_Scaler":
        scaler = self._scalers[name]
        # Broadcasting would accept a single column in silence.
        if values.shape[values.ndim - len(scaler.shape) :] != scaler.shape:
            expected, found = f"a shape that ends in {tuple(scaler.shape)}", tuple(values.shape)
            fix = "These statistics are of other data, or `per_step` needs a whole window."
            raise mismatch("Normalizer", repr(name), expected, found, fix)
        return scaler


class _Scaler(nn.Module):
    """(x - offset) / scale, which for a range is then stretched from [0, 1] to [-1, 1]."""

    _more: torch.Tensor | None = None

    # What is kept must serve a later loss, also if it was made during validation.
    @torch.inference_mode(False)
    def __init__(self, name: str, stats: Statistics, scaling: Scaling, floors: Floors) -> None:
        super().__init__()
        offset, scale, divisor, is_raw, is_zero = formula(name, stats, scaling, floors)
        self.shape, self.is_range = torch.Size(offset.shape), scaling.mode != "mean_std"
        by_default = floors in ("gr00t", "openvla")
        self._clips = self.is_range and (by_default if scaling.clip is None else scaling.clip)
        self._clips_back = self._clips and floors == "gr00t"
        self._except(is_raw, is_zero)
        # Casting a model to half precision must not round them, so its state holds bit patterns.
        rows = np.stack([offset, scale, divisor]).astype(np.float32)
        self._rows = torch.from_numpy(rows)
        self.register_buffer("bits", torch.from_numpy(rows.view(np.int32).copy()))
        if floors == "openvla":  # Its flat and raw columns do not follow from the rows.
            low, high = (stats[kind] for kind in NEEDS[scaling.mode])
            more = stats.get("min", low), stats.get("max", high), stats.get("mask", 0 * low + 1)
            self._more = torch.from_numpy(np.stack(more))
            self.register_buffer("more_bits", self._more.view(torch.int64).clone())

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        offset, _, divisor, *exceptions = self._on(values.device)
        scaled = (values - offset).div_(divisor)
        scaled = scaled.mul_(2).sub_(1) if self.is_range else scaled
        scaled = scaled.clamp_(-1, 1) if self._clips else scaled
        if not exceptions:
            return scaled
        is_raw, is_zero = exceptions
        scaled = torch.where(is_raw, values, scaled)
        return scaled.masked_fill_(is_zero, 0) if self._has_zeros else scaled

    def inverse(self, values: torch.Tensor) -> torch.Tensor:
        offset, scale, _, *exceptions = self._on(values.device)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        held = values.clamp(-1, 1) if self._clips_back else values
        raw = ((held + 1) / 2 if self.is_range else held) * scale + offset
        return torch.where(exceptions[0], values, raw) if exceptions else raw

    @torch.inference_mode(False)
    def take_loaded(self, name: str, scaling: Scaling, floors: Floors) -> Statistics | None:
        """Go on with the bits that were loaded. If they are new: statistics that give them."""
        rows = cast(torch.Tensor, self.bits).cpu().view(torch.float32).clone()
        is_new, stats = not rows.equal(self._rows), {}
        if self._more is not None:
            more = cast(torch.Tensor, self.more_bits).cpu().view(torch.float64).clone()
            is_new, self._more = is_new or not more.equal(self._more), more
            stats = dict(zip(("min", "max", "mask"), more.numpy().copy(), strict=True))
        if not is_new:
            return None
        self._rows = rows
        offset, scale, _ = rows.double().numpy()
        scale = scale - ADDED.get(floors, 0)
        margin = ACT_RANGE_MARGIN * (floors == "act")
        ends = (offset + margin, offset + scale - margin) if self.is_range else (offset, scale)
        stats = dict(zip(NEEDS[scaling.mode], ends, strict=True)) | stats
        stats = {kind: np.asarray(values) for kind, values in stats.items()}
        own = formula(name, stats, scaling, floors)
        self._except(own.is_raw, own.is_zero)
        return stats

    def _except(self, is_raw: np.ndarray, is_zero: np.ndarray) -> None:
        self._has_exceptions = bool(is_raw.any() or is_zero.any())
        self._has_zeros = bool(is_zero.any())
        self._exceptions = torch.from_numpy(np.stack([is_raw, is_zero]))
        self._copies: dict[torch.device, list[torch.Tensor]] = {}

    def _on(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        own = [self._rows, self._exceptions] if self._has_exceptions else [self._rows]
        if device.type != "cpu":
            if device not in self._copies:
                with torch.inference_mode(False):
                    self._copies[device] = [rows.to(device) for rows in own]
            own = self._copies[device]
        return tuple(row for rows in own for row in rows.unbind())


def _take_loaded(normalizer: Normalizer, incompatible_keys: object) -> None:
    for name, scaler in zip(sorted(normalizer.modes), normalizer.scalers, strict=True):
        scaling = Scaling.of(name, normalizer.entries[name])
        if stats := cast(_Scaler, scaler).take_loaded(name, scaling, normalizer.floors):
            normalizer.stats[name] = stats
            normalizer.loaded.add(name)


def _needed(stats: Mapping[str, Statistics], name: str, mode: str) -> Statistics:
    if name not in stats:
        raise DatasetError(
            f"normalize: expected statistics for {name!r}, found them for {listing(stats)}."
            f"{suggestion(name, stats)} Correct `normalize`, or take statistics from elsewhere."
        )
    if not set(NEEDS[mode]) <= stats[name].keys():
        expected, fix = f"{listing(NEEDS[mode])} for {mode}", "Choose another mode."
        raise mismatch("normalize", f"statistics of {name!r}", expected, listing(stats[name]), fix)
    return {kind: np.asarray(values, np.float64) for kind, values in stats[name].items()}
