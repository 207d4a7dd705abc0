"""What a robomimic file and each of its demos hold, short of their steps."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...episodes.errors import listing, mismatch
from ...episodes.features import Feature
from ...storage.hdf5 import datasets_under, open_hdf5, own_item, row_layout, unwritten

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
        datasets = datasets_under(group) if isinstance(group, h5py.Group) else {}
        masks = {
            name: [item.decode() if isinstance(item, bytes) else str(item) for item in dataset[()]]
            for name, dataset in datasets.items()
        }
        options = _json_attribute(file["data"], "env_args").get("env_kwargs")
    rate = options.get("control_freq") if isinstance(options, dict) else None
    fps = float(rate) if isinstance(rate, int | float) else None
    return {"demos": demos, "masks": masks, "fps": fps}


def survey_demo(path: Path, group_key: str) -> dict[str, Any]:
    """Its length, its arrays and their faults, where wide rows lie, and its instruction."""
    with open_hdf5(path) as file:
        group = own_item(file, group_key)
        datasets = {
            k: d for k, d in datasets_under(group).items() if d.shape and d.dtype.kind in "fiub"
        }
        actions = datasets.get("actions")
        length = int(group.attrs.get("num_samples", 0)) if actions is None else len(actions)
        arrays, faults, layouts = {}, {}, {}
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
        task = _json_attribute(group, "ep_meta").get("lang")
        task = task or _json_attribute(file["data"], "problem_info").get("language_instruction")
    task = "".join(task or "").strip('"')
    return {"length": length, "arrays": arrays, "faults": faults, "rows": layouts, "task": task}


def _json_attribute(item: Any, name: str) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        if isinstance(content := json.loads(item.attrs.get(name)), dict):
            return content
    return {}
