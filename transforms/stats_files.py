"""Statistics on disk: our JSON, ACT's `dataset_stats.pkl`, and the way to other projects' files."""

import json
import pickle
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..episodes import ACTION, STATE
from ..episodes.errors import DatasetError, check_choice, listing, mismatch
from ..storage.files import PathLike, atomic_write, existing, expand, on_disk, read_json
from ..storage.pickles import load_plain_pickle
from .foreign_stats import Foreign, encoded, holds_tensors, read_foreign, split_choice
from .scaling import OWNERS
from .statistics import ACT_RANGE_MARGIN, ACT_STD_FLOOR, Statistics, from_plain
from .storing import lists_differ

FORMAT_VERSION = 1

_MARKER = "robofeed_statistics"
_ACT_NAMES = {"qpos": STATE, "action": ACTION}
_ACT_WIDENING = {"min": np.float32(-ACT_RANGE_MARGIN), "max": np.float32(ACT_RANGE_MARGIN)}


def is_act_file(path: PathLike) -> bool:
    return expand(path).suffix.lower() in (".pkl", ".pickle")


def is_saved_stats(path: PathLike) -> bool:
    """Whether it is our JSON or ACT's pickle, and not another project's file."""
    with suppress(DatasetError):
        return (
            bool(_read_act_stats(path)) if is_act_file(path) else _MARKER in read_stats_json(path)
        )
    return False


def load_stats(
    path: PathLike,
    after: list[str] | None = None,
    steps_of: Callable[[str], list[Any] | None] | None = None,
    columns: Mapping[str, list[str]] | None = None,
    names: Mapping[str, list[str]] | None = None,
    offsets: Mapping[str, list[int]] | None = None,
) -> dict[str, Statistics]:
    """Statistics by feature, from any kind of file.

    Args:
        path: The file.
        after: The descriptions of the transforms that they must follow.
        steps_of: Gives the records of those for a feature. They decide, if the file has its own.
        columns: By feature, its stored keys with the columns that are selected from them.
        names: By feature, its columns' names, none of which may stand elsewhere in the file.
        offsets: By feature, the steps of the window that its statistics depend on.
    """
    if is_act_file(path):
        return checked_stats(path, _read_act_stats(path))
    if (foreign := load_foreign(path)) and foreign.is_theirs:
        return foreign.stats
    content = read_stats_json(path)
    _check_columns(path, content, columns or {}, names or {})
    if steps_of and "steps" in content:
        pairs = ((then, steps_of(name)) for name, then in content["steps"].items())
        is_stale = any(now is not None and lists_differ(then, now) for then, now in pairs)
    else:
        is_stale = after is not None and content.get("after", after) != after
    if is_stale:
        found = (
            "ones with other code or settings" if content["after"] == after else content["after"]
        )
        fix = "Compute them again with these `transforms`."
        raise mismatch(path, "statistics", f"ones fitted after {after}", found, fix)
    for name, then in content.get("offsets", {}).items():
        if (now := (offsets or {}).get(name)) and now != then:
            found = (
                f"{name!r} was fitted on the steps {listing(then)}, and is read at {listing(now)}"
            )
            warnings.warn(f"{path}: {found}.", stacklevel=2)
    return from_plain(content["stats"])


def _check_columns(
    path: PathLike,
    content: Mapping[str, Any],
    columns: Mapping[str, list[str]],
    names: Mapping[str, list[str]],
) -> None:
    for name, then in content.get("columns", {}).items():
        what, now = f"statistics of {name!r}", columns.get(name) or then
        was_named, is_named = content.get("names", {}).get(name, []), names.get(name, [])
        if any(a != b and a in is_named for a, b in zip(was_named, is_named, strict=False)):
            fix = "List the columns in `keys` in the file's order, or compute them again."
            raise mismatch(path, what, f"the columns {listing(is_named)}", listing(was_named), fix)
        # The same names settle it, however they were selected, unless some stand twice.
        if is_named and was_named == is_named and len(set(is_named)) == len(is_named):
            continue
        keys = [{part.partition("[")[0] for part in parts} for parts in (then, now)]
        if keys[0] == keys[1] and then != now:
            fix = "Compute them again with these `keys`."
            raise mismatch(path, what, f"those of {now}", f"those of {then}", fix)


def load_foreign(path: PathLike, dataset: str | None = None) -> Foreign | None:
    """Another project's file, or one of ours that holds such statistics. Else None."""
    file, chosen = split_choice(path)
    if is_act_file(file):
        return None
    existing(file, "statistics file")
    content = {} if holds_tensors(file) else read_json(file)
    if isinstance(content, dict) and _MARKER in content:
        if content.get("floors") not in OWNERS:
            return None
        foreign = Foreign(
            content["floors"], read_stats_json(file)["stats"], content["modes"], False
        )
    elif (foreign := read_foreign(file, content, chosen or dataset)) is None:
        return None
    elif chosen is not None:
        check_choice(str(file), chosen, content)
    return foreign._replace(stats=checked_stats(file, foreign.stats))


def write_foreign(path: PathLike, content: Mapping[str, Any], style: str) -> None:
    _write(path, encoded(expand(path), content, style))


def write_stats_json(path: PathLike, content: Mapping[str, Any]) -> None:
    _write(path, json.dumps({_MARKER: FORMAT_VERSION, **content}, indent=1).encode() + b"\n")


def read_stats_json(path: PathLike) -> dict[str, Any]:
    content = read_json(existing(path, "statistics file"))
    if not (isinstance(content, dict) and _MARKER in content and "stats" in content):
        found = listing(content) if isinstance(content, dict) else type(content).__name__
        fix = "Write it with a DataModule's `save_stats`, or give openpi's, OpenVLA's, GR00T's or LeRobot's."
        raise mismatch(path, "statistics", f"the keys {_MARKER!r} and 'stats'", found, fix)
    if str(content[_MARKER]).removesuffix(".0") != str(FORMAT_VERSION):
        raise mismatch(
            path, "format version", FORMAT_VERSION, content[_MARKER], "Upgrade robofeed."
        )
    checked_stats(path, content["stats"])
    return content


def write_act_stats(
    path: PathLike, stats: Mapping[str, Statistics], example_qpos: np.ndarray
) -> None:
    """Write what ACT's and ACT++'s evaluation scripts unpickle, with their floors applied."""
    content = {"example_qpos": example_qpos}
    for prefix, name in _ACT_NAMES.items():
        content[f"{prefix}_mean"] = stats[name]["mean"].astype(np.float32)
        content[f"{prefix}_std"] = np.maximum(stats[name]["std"], ACT_STD_FLOOR).astype(np.float32)
    for end, widening in _ACT_WIDENING.items():
        if end in stats[ACTION]:
            content[f"action_{end}"] = stats[ACTION][end].astype(np.float32) + widening
    # Robots often run NumPy 1, which knows this module only by the name that every version has.
    pickled = pickle.dumps(content, 3).replace(
        b"cnumpy._core.multiarray\n", b"cnumpy.core.multiarray\n"
    )
    _write(path, pickled)


def _write(path: PathLike, content: bytes) -> None:
    try:
        with atomic_write(on_disk(path, "statistics file")) as file:
            file.write(content)
    except OSError as error:
        fix = "Free some space, or choose another path. What was there is unchanged."
        raise mismatch(path, "statistics file", "to write it", error.strerror, fix) from error


def _read_act_stats(path: PathLike) -> dict[str, Any]:
    content = load_plain_pickle(existing(path, "statistics file"))
    required = [f"{prefix}_{kind}" for prefix in _ACT_NAMES for kind in ("mean", "std")]
    if not (isinstance(content, dict) and set(required) <= content.keys()):
        found = listing(content) if isinstance(content, dict) else type(content).__name__
        fix = "Give the dataset_stats.pkl of an ACT checkpoint."
        raise mismatch(path, "ACT statistics", listing(required), found, fix)
    stats = checked_stats(
        path,
        {
            name: {
                kind: content[key]
                for kind in ("mean", "std", "min", "max")
                if (key := f"{prefix}_{kind}") in content
            }
            for prefix, name in _ACT_NAMES.items()
        },
    )
    # The file's range is already widened, and the normalizer widens it again.
    for end, widening in _ACT_WIDENING.items():
        if end in stats[ACTION]:
            stats[ACTION][end] = stats[ACTION][end].astype(np.float32) - widening
    return stats


def checked_stats(path: PathLike, plain: Any) -> dict[str, Statistics]:
    fix = "Compute the statistics again."
    try:
        stats = from_plain(plain)
    except (AttributeError, TypeError, ValueError) as error:
        raise mismatch(path, "statistics", "numbers by feature and kind", error, fix) from error
    for name, kinds in stats.items():
        if len({values.shape for kind, values in kinds.items() if kind != "count"}) > 1:
            shapes = {kind: values.shape for kind, values in kinds.items()}
            raise mismatch(path, repr(name), "statistics of one shape", shapes, fix)
        for kind, values in kinds.items():
            if not np.isfinite(values).all():
                raise mismatch(path, f"{kind} of {name!r}", "finite numbers", values, fix)
    return stats
