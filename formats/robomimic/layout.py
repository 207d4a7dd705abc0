"""What a robomimic file and each of its demos hold, short of their steps."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import Feature
from ...storage.hdf5 import (
    contents_of,
    foreign_filters,
    open_hdf5,
    own_item,
    row_layout,
    unwritten,
    usual_length,
)

_DEMO = re.compile(r"demo_?\d+")
_SEEKS_FROM_BYTES = 4096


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
        datasets = contents_of(group).datasets if isinstance(group, h5py.Group) else {}
        masks = {
            name: [item.decode() if isinstance(item, bytes) else str(item) for item in dataset[()]]
            for name, dataset in datasets.items()
        }
        options = _json_attribute(file["data"], "env_args").get("env_kwargs")
        others = sorted(set(map(str, own_item(file, "data"))).difference(demos))
        total = _count(file["data"], "num_demos")
    rate = options.get("control_freq") if isinstance(options, dict) else None
    fps = float(rate) if isinstance(rate, int | float) else None
    return {"demos": demos, "masks": masks, "fps": fps, "others": others, "total": total}


def survey_demo(path: Path, group_key: str) -> dict[str, Any]:
    """Its length, its arrays and their faults, where wide rows lie, and its instruction."""
    with open_hdf5(path) as file:
        group = own_item(file, group_key)
        if not isinstance(group, h5py.Group):
            raise mismatch(path, repr(group_key), "a group of arrays", "one array", "Exclude it.")
        everything, links = contents_of(group)
        if "obs" in links:
            raise DatasetError(links["obs"])
        datasets = {k: d for k, d in everything.items() if d.shape and d.dtype.kind in "fiub"}
        declared = _count(group, "num_samples")
        length = len(datasets["actions"]) if "actions" in datasets else declared
        length = usual_length(datasets) if length is None else length
        arrays = {key: _unknown(key) for key in links}
        faults, layouts, filters = dict(links), {}, {}
        for key, dataset in datasets.items():
            rows, *shape = dataset.shape
            is_image = len(shape) == 3 and shape[2] == 3 and dataset.dtype == np.uint8
            per_step = not key.startswith("initial_state")
            feature = arrays[key] = Feature(tuple(shape), dataset.dtype.name, is_image, per_step)
            if rows != (length if per_step else 1):
                what, expected = f"'{group_key}/{key}'", f"{length} rows, one per action"
                faults[key] = str(mismatch(path, what, expected, rows, "Do without this array."))
            elif fault := unwritten(path, f"{group_key}/{key}", dataset):
                faults[key] = str(fault)
            elif per_step and (is_image or feature.step_bytes >= _SEEKS_FROM_BYTES):
                layouts[key] = row_layout(dataset)
                filters |= {key: numbers} if (numbers := foreign_filters(dataset)) else {}
        task = _json_attribute(group, "ep_meta").get("lang")
        task = task or _json_attribute(file["data"], "problem_info").get("language_instruction")
    parts = task if isinstance(task, list) else [task]
    task = "".join(part for part in parts if isinstance(part, str)).strip('"')
    return {
        "length": length,
        "declared": declared,
        "arrays": arrays,
        "faults": faults,
        "rows": layouts,
        "filters": filters,
        "unread": [key for key in everything if key.startswith("obs/") and key not in datasets],
        "task": task,
    }


def _unknown(key: str) -> Feature:
    """What a link that is not followed would be, by its name."""
    is_camera = bool(re.fullmatch(r"obs/.*(image|rgb|cam).*", key))
    return Feature((0, 0, 3), "uint8", True) if is_camera else Feature((0,), "float32")


def _count(item: Any, name: str) -> int | None:
    with suppress(TypeError, ValueError, OverflowError):
        return int(np.asarray(item.attrs.get(name)).item())
    return None


def _json_attribute(item: Any, name: str) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        if isinstance(content := json.loads(item.attrs.get(name)), dict):
            return content
    return {}
