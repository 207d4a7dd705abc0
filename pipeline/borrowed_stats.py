"""Another project's statistics on our features, and ours in another project's file."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..collate import Collator
from ..episodes import ACTION
from ..episodes.errors import mismatch
from ..storage import EpisodeStore
from ..transforms import Normalizer
from ..transforms.foreign_stats import (
    Columns,
    Fitted,
    Foreign,
    for_feature,
    foreign_content,
    holds_tensors,
)
from ..transforms.scaling import STILL, Scaling
from ..transforms.statistics import Statistics
from ..transforms.stats_files import write_foreign
from .opened_data import OpenedData

_NEARLY = 0.01


def borrowed(foreign: Foreign, opened: OpenedData, names: Iterable[str]) -> dict[str, Statistics]:
    features = {name: opened.features[name] for name in names if name in opened.features}
    found = {n: for_feature(foreign, n, f.shape, _columns(opened, n)) for n, f in features.items()}
    return {name: stats for name, stats in found.items() if stats}


def models_modes(
    path: object, foreign: Foreign, collator: Collator, data: EpisodeStore
) -> dict[str, Any]:
    """The entries of `normalize` that a pretrained model's collator sets, whatever the file."""
    modes = {}
    for name, entry in collator.normalization(data).items() if collator.project else ():
        own, theirs = Scaling.of(name, entry), Scaling.of(name, foreign.modes.get(name, {}))
        found = theirs.mode if name in foreign.modes else "nothing"
        # A project's older files have no quantiles, and its older models take the range.
        has_quantiles = any("q01" in stats for stats in foreign.stats.values())
        if foreign.owner == collator.project and found == "min_max" and not has_quantiles:
            continue
        if foreign.names_modes and found != own.mode:
            warnings.warn(
                f"{path} normalizes {name!r} by {found}, but {type(collator).__name__}'s "
                f"{own.mode} applies. Set `normalize` to what the model was trained with.",
                stacklevel=2,
            )
        modes[name] = replace(own, skip=own.skip or theirs.skip, per_step=theirs.per_step).plain
    return modes


def warn_if_far_outside(
    path: object,
    name: str,
    theirs: Statistics,
    ours: Statistics,
    label: Callable[[int], str],
    skip: Iterable[int],
) -> None:
    """Where over 1% of a column lies further from the file's range than that range is wide."""
    if {"q01", "q99"} <= theirs.keys() or {"min", "max"} <= theirs.keys():
        low, high = (theirs.get(a, theirs.get(b)) for a, b in (("q01", "min"), ("q99", "max")))
        low, high = np.asarray(low), np.asarray(high)
    else:
        low, high = (theirs["mean"] + reach * theirs["std"] for reach in (-2.5, 2.5))
    room = high - low + STILL
    is_far = ((ours["q01"] < low - room) | (ours["q99"] > high + room)) & (
        theirs.get("mask", 1) != 0
    )
    is_far = np.atleast_1d(is_far)
    is_far[..., list(skip)] = False
    ends = [np.atleast_1d(each) for each in (ours["q01"], ours["q99"], low, high)]
    for column in sorted(set(np.nonzero(is_far)[-1].tolist())):
        place = (*np.argwhere(is_far[..., column])[0], column) if is_far.ndim > 1 else column
        first, last, least, most = (f"{each[place]:.4g}" for each in ends)
        warnings.warn(
            f"{path}: column {label(column)} of {name!r} runs from {first} to {last} in this data, far "
            f"outside the file's {least} to {most}. Check its order and units, or fit statistics anew.",
            stacklevel=2,
        )


def save_as(
    path: str | Path,
    style: str,
    opened: OpenedData,
    stats: Mapping[str, Statistics],
    normalizer: Normalizer,
    episodes: np.ndarray,
) -> None:
    features, modes = {}, normalizer.entries
    for name in filter(opened.features.__contains__, stats):
        if (scaling := Scaling.of(name, modes.get(name, {}))).per_step:
            fix = "Save them in robofeed's own style, or drop `per_step`."
            raise mismatch(
                path, repr(name), f"statistics that {style}'s file can hold", "per_step", fix
            )
        columns = [] if holds_tensors(path) else _columns(opened, name)  # Tensors are a model's.
        features[name] = Fitted(stats[name], columns, scaling.skip)
    steps = int(opened.data.lengths[episodes].sum())
    write_foreign(
        path, foreign_content(style, features, opened.data.name, len(episodes), steps), style
    )
    for name in normalizer.modes:
        if columns := _scaled_otherwise(name, normalizer, style):
            warnings.warn(
                f"{path}: with this file, {style} scales the columns "
                f"[{', '.join(map(opened.features[name].label, columns))}] of {name!r} unlike these "
                "batches, since they are skipped or hardly move. For a model that is to run there, "
                "train with this file as `stats_file`, and skip none of them.",
                stacklevel=2,
            )


def _scaled_otherwise(name: str, normalizer: Normalizer, style: str) -> list[int]:
    """The columns whose extremes the owner's formula takes elsewhere, clipping aside."""
    stats, ours = normalizer.stats[name], Scaling.of(name, normalizer.entries[name])
    ours, has_mask = replace(ours, clip=False), style == "openvla" and name == ACTION
    written = {kind: values for kind, values in stats.items() if has_mask or kind != "mask"}
    theirs = replace(ours, skip=ours.skip * has_mask)
    ends = np.stack([stats[kind] for kind in ("min", "max", "q01", "q99", "mean") if kind in stats])

    def scaled(own: Statistics, scaling: Scaling, floors: Any) -> np.ndarray:
        return Normalizer({name: own}, {name: scaling.plain}, floors).normalize(name, ends).numpy()

    first, second = scaled(stats, ours, normalizer.floors), scaled(written, theirs, style)
    is_same = np.isclose(first, second, rtol=_NEARLY, atol=_NEARLY).all(0)
    return sorted(set(np.nonzero(~np.atleast_1d(is_same))[-1].tolist()))


def _columns(opened: OpenedData, name: str) -> Columns:
    """None once a step or the encoder has changed its shape."""
    stored = opened.recorded.features.get(name)
    is_as_read = stored is not None and stored.shape == opened.features[name].shape
    return opened.recorded.columns(name) if is_as_read and stored and len(stored.shape) == 1 else []
