"""What a robomimic file and each of its demos hold, short of their steps."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.pictures import feature_of
from ...storage.hdf5 import contents_of, open_hdf5, own_item, with_filters
from ..conventions import usual_rows
from ..frame_rows import has_byte_rows, starts_as_image
from ..groups import episode_group, survey_arrays
from ..stored_splits import SPLIT_NAMES
from ..texts import text_of

_DEMO = re.compile(r"demo_?\d+")


def demos_of(file: h5py.File) -> list[str]:
    data = own_item(file, "data") if "data" in file else None
    names = map(str, data) if isinstance(data, h5py.Group) else ()
    return list(filter(_DEMO.fullmatch, names))


def survey_file(path: Path) -> dict[str, Any]:
    """Its demos, the demos that each mask names, and its rate."""
    with open_hdf5(path) as file:
        if not (demos := demos_of(file)):
            fix = "Point `root` at robomimic files only."
            raise mismatch(path, "demos", "groups data/demo_<i>", listing(file), fix)
        group = own_item(file, "mask") if "mask" in file else None
        datasets, links = contents_of(group) if isinstance(group, h5py.Group) else ({}, {})
        masks = {}
        for name, dataset in datasets.items():
            if dataset.ndim or h5py.check_string_dtype(dataset.dtype):
                masks[name] = list(map(text_of, np.ravel(with_filters(dataset)[()])))
            else:
                what, found = f"'mask/{name}'", f"one {dataset.dtype}"
                links[name] = str(mismatch(path, what, "names of demos", found, "Remove it."))
        if lost := [name for name in SPLIT_NAMES if name in links]:
            raise DatasetError(f"{links[lost[0]]} It is the mask of a split.")
        options = _json_attribute(file["data"], "env_args").get("env_kwargs")
        others = sorted(set(map(str, own_item(file, "data"))).difference(demos))
        total = _count(file["data"], "num_demos")
    rate = options.get("control_freq") if isinstance(options, dict) else None
    fps = float(rate) if isinstance(rate, int | float) else None
    return {
        "demos": demos,
        "masks": masks,
        "links": links,
        "fps": fps,
        "others": others,
        "total": total,
    }


def survey_demo(path: Path, group_key: str) -> dict[str, Any]:
    """Its length, its arrays and their faults, where wide rows lie, and its instruction."""
    with open_hdf5(path) as file:
        group = episode_group(path, file, group_key)
        everything, links = contents = contents_of(group)
        if "obs" in links:
            raise DatasetError(links["obs"])
        datasets = {k: d for k, d in everything.items() if d.shape and d.dtype.kind in "fiub"}
        declared = _count(group, "num_samples")
        length = len(datasets["actions"]) if "actions" in datasets else declared
        if length is None:
            length = usual_rows(dataset.shape for dataset in datasets.values())
        features = {
            key: feature_of(d.shape[1:], d.dtype.name, per_step=not key.startswith("initial_state"))
            for key, d in datasets.items()
        }
        found = survey_arrays(path, group_key, contents, features, length)
        encoded = [k for k, d in datasets.items() if k.startswith("obs/") and _holds_files(d)]
        task = _json_attribute(group, "ep_meta").get("lang")
        task = task or _json_attribute(file["data"], "problem_info").get("language_instruction")
    parts = task if isinstance(task, list) else [task]
    task = "".join(part for part in parts if isinstance(part, str)).strip('"')
    return found | {
        "declared": declared,
        "unread": [key for key in everything if key.startswith("obs/") and key not in datasets],
        "encoded": encoded,
        "task": task,
    }


def _holds_files(dataset: h5py.Dataset) -> bool:
    """Whether its rows are padded image files. The first may be blank."""
    if not (has_byte_rows(dataset) and len(dataset)):
        return False
    rows = (with_filters(dataset)[row, :16] for row in (0, len(dataset) // 2))
    return any(starts_as_image(bytes(row)) for row in rows)


def _count(item: Any, name: str) -> int | None:
    with suppress(TypeError, ValueError, OverflowError):
        return int(np.asarray(item.attrs.get(name)).item())
    return None


def _json_attribute(item: Any, name: str) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        if isinstance(content := json.loads(item.attrs.get(name)), dict):
            return content
    return {}
