"""The statistics files of openpi, OpenVLA, GR00T and LeRobot."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..episodes import ACTION, STATE
from ..episodes.errors import DatasetError, check_choice, import_extra, listing, mismatch
from ..storage.files import PathLike, expand, inside, unreadable
from .scaling import OWNERS
from .statistics import Statistics, from_plain

Columns = Sequence[tuple[str, int, int]]
"""For each column of a feature: its stored key, its place there, and that array's width."""

_KINDS = ("mean", "std", "min", "max", "q01", "q99")
_NAMES = {
    "openpi": {"state": STATE, "actions": ACTION},
    "openvla": {"proprio": STATE, "action": ACTION},
}
_USUAL_MODES = {
    "openpi": "mean_std",
    "lerobot": "mean_std",
    "gr00t": "quantile",
    "openvla": "quantile",
}
_LEROBOT_MODES = {"MEAN_STD": "mean_std", "MIN_MAX": "min_max", "QUANTILES": "quantile"}


class Foreign(NamedTuple):
    """Another project's file.

    Attributes:
        stats: By our feature names where the file has fixed ones, else by its stored keys.
        modes: How its owner normalizes the state and the action, as entries of `normalize`.
        is_theirs: False for a file of ours that only keeps their formula, and goes by features.
        names_modes: Whether `modes` stand in the file, and are not just its owner's usual ones.
        is_a_models: Whether it describes what a model gets, and so not the arrays of a dataset.
    """

    owner: str
    stats: dict[str, Any]
    modes: dict[str, Any]
    is_theirs: bool = True
    names_modes: bool = True
    is_a_models: bool = False


def split_choice(path: PathLike) -> tuple[Path, str | None]:
    """`file.json#name` means one of the datasets or embodiments in a file."""
    file, _, name = str(path).rpartition("#")
    return (expand(file), name) if file and not expand(path).exists() else (expand(path), None)


def holds_tensors(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".safetensors"


def read_foreign(path: Path, content: Any, wanted: str | None) -> Foreign | None:
    """None unless `content`, which is the file's JSON, has one of their layouts."""
    try:
        if holds_tensors(path):
            return _lerobot_tensors(path)
        # GR00T keeps its `__fingerprints__` beside the features.
        content = {key: own for key, own in content.items() if not _is_remark(key, own)}
        if "norm_stats" in content:
            return _with_usual_modes("openpi", _renamed("openpi", content["norm_stats"]))
        if isinstance(content.get("steps"), list):
            return _lerobot_processor(path, content["steps"])
        if all(_is_stats(own) for own in content.values()):
            has_counts = any("count" in own for own in content.values())
            has_quantiles = all("q01" in own for own in content.values())
            is_gr00t = not has_counts and (
                has_quantiles or path.with_name("modality.json").exists()
            )
            return _with_usual_modes("gr00t" if is_gr00t else "lerobot", content)
        if _is_stats(content.get("action")):
            return _with_usual_modes("openvla", _renamed("openvla", content))
        if not all("action" in own for own in content.values()):
            return None
        if len(content) > 1 and wanted not in content:
            fix = f"Choose one, as {path.name}#{next(iter(content))}."
            raise mismatch(path, "statistics", f"those of {wanted!r}", listing(content), fix)
        chosen = content[wanted] if len(content) > 1 else next(iter(content.values()))
        if _is_stats(chosen["action"]):
            return _with_usual_modes("openvla", _renamed("openvla", chosen))
        return _gr00t_processor(chosen)
    except DatasetError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, StopIteration):
        return None


def _is_remark(key: str, own: Any) -> bool:
    return key.startswith("__") or (key.startswith("_") and not isinstance(own, dict))


def for_feature(
    foreign: Foreign, name: str, shape: tuple[int, ...], columns: Columns
) -> Statistics | None:
    """A feature's. A `stats.json` describes stored arrays, so its statistics follow the columns."""
    stats, own = foreign.stats, foreign.stats.get(name)
    if foreign.is_a_models and own is not None and _width(own) == shape[-1:]:
        return own
    if (
        foreign.owner not in _NAMES
        and columns
        and all(key in stats and _width(stats[key]) == (width,) for key, _, width in columns)
    ):
        kinds = set.intersection(*(set(stats[key]) for key, _, _ in columns))
        return {
            k: np.stack([stats[key][k][..., at] for key, at, _ in columns], -1)
            for k in sorted(kinds)
        }
    # openpi has fitted some files after padding.
    if own is not None and shape and "std" in own and _width(own) > shape[-1:]:
        is_padding = not any(own[kind][..., shape[-1] :].any() for kind in ("mean", "std"))
        return (
            {kind: values[..., : shape[-1]] for kind, values in own.items()} if is_padding else own
        )
    return own


class Fitted(NamedTuple):
    """What a file says about one feature."""

    stats: Statistics
    columns: Columns
    skip: Sequence[int]


def foreign_content(
    style: str, features: Mapping[str, Fitted], dataset: str, episodes: int, steps: int
) -> dict[str, Any]:
    check_choice("style", style, OWNERS)
    plain = {name: _as_theirs(name, fitted, style) for name, fitted in features.items()}
    written = Foreign(style, from_plain(plain), {})
    for name, (own, columns, _) in features.items() if style not in _NAMES else ():
        found = for_feature(written, name, own["mean"].shape, columns) if "mean" in own else None
        if found and not np.array_equal(found["mean"].ravel(), own["mean"].ravel()):
            raise DatasetError(
                f"{name!r}: expected an array of its own, since {style}'s file goes by stored arrays, "
                "found that `keys` makes it of another feature's. Save it in another style."
            )
    if style == "gr00t":
        return plain
    if style == "lerobot":
        return {name: own | {"count": [steps]} for name, own in plain.items()}
    named = {theirs: plain[ours] for theirs, ours in _NAMES[style].items() if ours in plain}
    if style == "openpi":
        kinds = ("mean", "std", "q01", "q99")
        return {"norm_stats": {name: {k: own.get(k) for k in kinds} for name, own in named.items()}}
    if ACTION in features:
        mask = features[ACTION].stats.get("mask", np.ones(len(named["action"]["mean"]))) != 0
        mask[list(features[ACTION].skip)] = False
        named["action"]["mask"] = mask.tolist()
    return {dataset: named | {"num_transitions": steps, "num_trajectories": episodes}}


def encoded(path: Path, content: Mapping[str, Any], style: str) -> bytes:
    if path.suffix.lower() in (".pkl", ".pickle"):
        raise mismatch(path, f"{style}'s file", "a name in .json", path.suffix, "Rename it.")
    if not holds_tensors(path):
        return json.dumps(content, indent=1).encode() + b"\n"
    check_choice(f"{path}: style", style, ["lerobot"])
    flat = {
        f"{n}.{k}": np.array(v, np.float32) for n, own in content.items() for k, v in own.items()
    }
    return import_extra("safetensors.numpy", "lerobot").save(flat)


def _as_theirs(name: str, fitted: Fitted, style: str) -> dict[str, Any]:
    stats = {kind: fitted.stats[kind] for kind in _KINDS if kind in fitted.stats}
    if style in ("openvla", "gr00t") and not {"min", "max"} <= stats.keys():
        fix = "Fit them anew, without `stats_file`, or keep the file's own style."
        raise mismatch(f"{style}'s file", repr(name), "'min' and 'max'", listing(stats), fix)
    if (count := float(fitted.stats.get("count", 0))) and "std" in stats:
        stats["std"] = stats["std"] * np.sqrt((count - 1) / count)  # All four divide by n.
    if style not in _NAMES and _reorders(name, fitted.columns):  # These two go by stored arrays.
        order = np.argsort([place for _, place, _ in fitted.columns])
        stats = {kind: values[order] for kind, values in stats.items()}
    return {kind: np.atleast_1d(values).tolist() for kind, values in stats.items()}


def _reorders(name: str, columns: Columns) -> bool:
    """Whether a feature is the stored array of its own name, in another order."""
    is_whole = sorted(columns) == [(name, place, len(columns)) for place in range(len(columns))]
    return is_whole and sorted(columns) != list(columns)


def _width(stats: Statistics) -> tuple[int, ...]:
    return next(iter(stats.values())).shape[-1:]


def _is_stats(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(k), list | float) for k in _KINDS)


def _renamed(owner: str, content: Mapping[str, Any]) -> dict[str, Any]:
    return {ours: content[theirs] for theirs, ours in _NAMES[owner].items() if theirs in content}


def _with_usual_modes(owner: str, content: Mapping[str, Any]) -> Foreign:
    stats = {
        name: {kind: own[kind] for kind in (*_KINDS, "mask") if own.get(kind) is not None}
        for name, own in content.items()
    }
    if not (stats := {name: own for name, own in stats.items() if own}):
        raise KeyError(owner)
    mode = _USUAL_MODES[owner]
    mode = (
        "min_max"
        if mode == "quantile" and not any("q01" in own for own in stats.values())
        else mode
    )
    return Foreign(owner, stats, dict.fromkeys((STATE, ACTION), mode), names_modes=False)


def _lerobot_tensors(path: Path) -> Foreign:
    safetensors, found = import_extra("safetensors.torch", "lerobot"), {}
    try:
        tensors = safetensors.load_file(path)
    except Exception as error:
        raise unreadable(path, "a safetensors file", error) from error
    for key, values in tensors.items():
        name, _, kind = key.rpartition(".")
        found.setdefault(name, {})[kind] = values.double().tolist()
    return _with_usual_modes("lerobot", found)._replace(is_a_models=True)


def _lerobot_processor(path: Path, steps: list[Any]) -> Foreign:
    step = next(s for s in steps if s.get("registry_name", "").endswith("normalizer_processor"))
    foreign = _lerobot_tensors(inside(path.parent, step["state_file"]))
    for kind, name in (("STATE", STATE), ("ACTION", ACTION)):
        if (mode := step["config"]["norm_map"].get(kind, "IDENTITY")) == "IDENTITY":
            del foreign.modes[name]
        else:
            check_choice(f"{path}: norm_map", mode, _LEROBOT_MODES)
            foreign.modes[name] = _LEROBOT_MODES[mode]
    return foreign._replace(names_modes=True)


def _gr00t_processor(embodiment: Mapping[str, Any]) -> Foreign:
    """Groups are joined in the file's order. A relative one goes by its extremes at each step."""
    relative = {
        group: own | {"q01": own["min"], "q99": own["max"]}
        for group, own in embodiment.get("relative_action", {}).items()
    }
    groups = {STATE: embodiment["state"], ACTION: embodiment["action"] | relative}
    foreign = _with_usual_modes(
        "gr00t", {n: _joined(list(own.values())) for n, own in groups.items()}
    )
    if relative:
        foreign.modes[ACTION] = {"mode": foreign.modes[ACTION], "per_step": True}
    return foreign._replace(is_a_models=True)


def _joined(groups: list[Mapping[str, Any]]) -> dict[str, Any]:
    joined = {}
    for kind in (kind for kind in _KINDS if all(kind in group for group in groups)):
        parts = [np.array(group[kind], float) for group in groups]
        steps = max(part.shape[:-1] for part in parts)
        joined[kind] = np.concatenate([np.broadcast_to(p, steps + p.shape[-1:]) for p in parts], -1)
    return joined
