"""What an ALOHA episode file holds, judged by its datasets and not by its attributes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...episodes.errors import DatasetError, mismatch
from ...episodes.features import TASK, UNKNOWN_ARRAY, UNKNOWN_CAMERA, Feature
from ...episodes.pictures import as_camera, picture_size
from ...storage.files import is_there, read_json
from ...storage.hdf5 import (
    contents_of,
    foreign_filters,
    open_hdf5,
    row_layout,
    unwritten,
    with_filters,
)
from ...storage.images import peek
from ..blank_rows import blank_faults
from ..conventions import usual_rows
from ..frame_rows import MOST_ENCODED_BYTES, has_byte_rows, missing_last_image, starts_as_image
from ..texts import not_utf8, text_of

ACTION_KEY, STATE_KEY, BASE_KEY = "action", "observations/qpos", "base_action"
LANGUAGE_KEYS = ("language_raw", "language_instruction", "instruction", "task")
LANGUAGE_FILES = ("instructions.json", "expanded_instruction_gpt-4-turbo.json")

_LEADING = (ACTION_KEY, STATE_KEY)
_PER_STEP = (STATE_KEY, BASE_KEY, "observations/qvel", "observations/effort")
_LEAST_ENCODED_BYTES = 64
_CAMERA_GROUPS = ("observations/images", "observations/rgb_images")
_DEPTH_GROUPS = ("observations/images_depth", "observations/depth_images", "observations/depth")


def camera_of(key: str) -> str | None:
    """Its name, if it lies at any depth in a group of cameras or depth maps."""
    group = next((g for g in (*_CAMERA_GROUPS, *_DEPTH_GROUPS) if key.startswith(f"{g}/")), None)
    return group and key.removeprefix(f"{group}/").replace("/", ".")


def is_depth(key: str) -> bool:
    name = camera_of(key)
    in_group = key.startswith(tuple(f"{group}/" for group in _DEPTH_GROUPS))
    return name is not None and (in_group or bool(re.search(r"[_.]depth", name)))


def is_camera(key: str) -> bool:
    return camera_of(key) is not None and not is_depth(key)


def holds_depth(key: str, stored: Feature) -> bool:
    """A name such as `depth` or `depth_top` may be a colour camera's, so there the pixels decide."""
    is_named = "depth" in (camera_of(key) or "").lower()
    return is_depth(key) or bool(is_named and picture_size(stored.shape) and not as_camera(stored))


def survey(path: Path) -> dict[str, Any] | None:
    """All that needs the file open, short of reading steps. None if it holds no episode."""
    with open_hdf5(path) as file:
        if list(file) == ["features"]:
            return None
        datasets, links = contents_of(file)
        for group in links.keys() & {"observations", *_CAMERA_GROUPS}:
            raise DatasetError(links[group])
        length = next(
            (len(datasets[k]) for k in _LEADING if k in datasets and datasets[k].ndim), None
        )
        if length is None:
            length = usual_rows(dataset.shape for dataset in datasets.values())
        if not length:
            for message in links.values():
                raise DatasetError(message)
            return None
        arrays, faults = _describe_arrays(path, datasets, length)
        frames = [key for key in arrays if len(arrays[key].shape) > 1 and key not in faults]
        filters = {key: foreign_filters(datasets[key]) for key in frames if datasets[key].chunks}
        arrays |= {key: UNKNOWN_CAMERA if is_camera(key) else UNKNOWN_ARRAY for key in links}
        language = _stored_language(file, datasets, length)
        if language and (fault := not_utf8(path, "instruction", "".join(language))):
            faults[TASK] = str(fault)
        return {
            "length": length,
            "arrays": arrays,
            "faults": faults | links,
            "links": list(links),
            "rows": {key: row_layout(datasets[key]) for key in frames},
            "filters": {key: numbers for key, numbers in filters.items() if numbers},
            "language": language,
            "is_sim": str(file.attrs.get("sim")).strip("[]b'").lower() in ("true", "1", "1.0"),
        }


def _describe_arrays(
    path: Path, datasets: Mapping[str, h5py.Dataset], length: int
) -> tuple[dict[str, Feature], dict[str, str]]:
    """Each array with one row per step, and what is wrong with those that cannot be served."""
    arrays, faults = {}, {}
    suspects = _steps_without_bytes(datasets.get("compress_len"), length)
    for key, dataset in datasets.items():
        if key == "compress_len" or not dataset.ndim:
            continue
        name = camera_of(key)
        # Beside its frames, a camera's own group may hold its calibration or its times.
        is_frames = name is not None and ("." not in name or _holds_pictures(dataset, length))
        if is_frames or (has_byte_rows(dataset) and _holds_pictures(dataset, length)):
            first = (
                bytes(with_filters(dataset)[0]) if has_byte_rows(dataset) and len(dataset) else None
            )
            try:
                arrays[key] = _describe_frames(key, dataset, first)
            except ValueError as found:
                arrays[key] = replace(UNKNOWN_CAMERA, is_image=not is_depth(key))
                expected = "uint8 frames, or one encoded image per step"
                faults[key] = str(
                    mismatch(path, repr(key), expected, found, "Leave this camera out.")
                )
            is_sound = first and key not in faults
            if is_sound and (missing := missing_last_image(path, key, bytes(dataset[-1]))):
                faults[key] = missing
            elif is_sound and (dropped := _dropped_frame(path, key, dataset, suspects)):
                faults[key] = dropped
        elif dataset.dtype.kind in "fiub":
            per_step = len(dataset) != 1 or length == 1 or key in _PER_STEP
            arrays[key] = Feature(dataset.shape[1:], dataset.dtype.name, per_step=per_step)
        if key in arrays and (fault := unwritten(path, key, dataset)):
            faults[key] = str(fault)
        if key in arrays and arrays[key].per_step and len(dataset) != length:
            expected, fix = f"{length} rows, one per action", "Cut the arrays to one length."
            faults[key] = str(mismatch(path, repr(key), expected, len(dataset), fix))
    sound = {key: datasets[key] for key in arrays if arrays[key].per_step and key not in faults}
    return arrays, faults | blank_faults(path, sound)


def _steps_without_bytes(sizes: h5py.Dataset | None, length: int) -> list[int]:
    """Where `compress_len` is 0 for some camera. It may be stale and names none, so it is a hint."""
    if sizes is None or sizes.ndim != 2 or sizes.dtype.kind not in "fiu":
        return []
    is_empty = with_filters(sizes)[:, :length] == 0
    # A row that was never filled in says nothing.
    return np.flatnonzero(is_empty[~is_empty.all(1)].any(0)).tolist()


def _dropped_frame(path: Path, key: str, dataset: h5py.Dataset, steps: list[int]) -> str | None:
    for step in steps:
        if step < len(dataset) and not bytes(dataset[step]).strip(b"\0"):
            what, fix = f"{key!r}, step {step}", "The recorder dropped that frame."
            return str(mismatch(path, what, "an image", "none", fix))
    return None


def _stored_language(
    file: h5py.File, datasets: Mapping[str, h5py.Dataset], length: int
) -> str | list[str] | None:
    """A list if there is a row for each step, and they differ."""
    for key in LANGUAGE_KEYS:
        if key in datasets and datasets[key].size and h5py.check_string_dtype(datasets[key].dtype):
            dataset = with_filters(datasets[key])
            if dataset.shape not in ((length,), (length, 1)):
                return text_of(dataset[(0,) * dataset.ndim])
            # Some recorders fill in only the rows in which it changes.
            texts = list(accumulate(map(text_of, dataset[()].ravel()), lambda old, new: new or old))
            return texts if len(set(texts)) > 1 else texts[0]
    for key in LANGUAGE_KEYS:
        if isinstance(value := file.attrs.get(key), str | bytes):
            return text_of(value)
    return None


def language_file(folder: Path) -> Path | None:
    """The file that holds the instruction for a folder's episodes."""
    return next((folder / name for name in LANGUAGE_FILES if is_there(folder / name)), None)


def read_instruction(path: Path) -> str:
    """The first instruction of a RoboTwin or RDT language file."""
    content = read_json(path)
    found = (
        content.get("instruction", content.get("instructions"))
        if isinstance(content, dict)
        else None
    )
    found = found[0] if isinstance(found, list) and found else found
    if not isinstance(found, str):
        expected = "text under 'instruction', or a list of it under 'instructions'"
        raise mismatch(path, "language", expected, repr(content)[:80], "Correct the file.")
    return found


def _holds_pictures(dataset: h5py.Dataset, length: int) -> bool:
    if not has_byte_rows(dataset):
        return picture_size(dataset.shape[1:]) is not None
    is_narrow = dataset.ndim == 2 and dataset.shape[1] < _LEAST_ENCODED_BYTES
    if is_narrow or len(dataset) != length or dataset.shape[1:] > (MOST_ENCODED_BYTES,):
        return False
    # The first row is blank if the camera was slow to start.
    rows = (bytes(with_filters(dataset)[row]) for row in (0, length // 2, length - 1))
    return starts_as_image(next((row for row in rows if row.strip(b"\0")), b""))


def _describe_frames(key: str, dataset: h5py.Dataset, first: bytes | None) -> Feature:
    stored = (
        Feature(dataset.shape[1:], dataset.dtype.name) if first is None else Feature(*peek(first))
    )
    if is_depth(key) or (not is_camera(key) and "depth" in key):
        return stored
    if first is not None or (stored.shape[2:], stored.dtype) == ((3,), "uint8"):
        return Feature((*stored.shape[:2], 3), "uint8", is_image=True)
    if as_camera(stored) is None and not holds_depth(key, stored):
        raise ValueError(f"{stored.dtype} {dataset.shape}")
    return stored
