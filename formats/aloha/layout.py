"""What an ALOHA episode file holds, judged by its datasets and not by its attributes."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py

from ...episodes.errors import mismatch
from ...episodes.features import TASK, Feature
from ...storage.files import read_json
from ...storage.hdf5 import datasets_under, open_hdf5, row_layout, unwritten
from ...storage.images import peek

ACTION_KEY, STATE_KEY, BASE_KEY = "action", "observations/qpos", "base_action"
LANGUAGE_KEYS = ("language_raw", "language_instruction", "instruction", "task")
LANGUAGE_FILES = ("instructions.json", "expanded_instruction_gpt-4-turbo.json")

_CAMERA_GROUPS = ("observations/images", "observations/rgb_images")
_DEPTH_GROUPS = ("observations/images_depth", "observations/depth_images", "observations/depth")


def is_depth(key: str) -> bool:
    group, _, name = key.rpartition("/")
    return group in _DEPTH_GROUPS or (group in _CAMERA_GROUPS and "_depth" in name)


def is_camera(key: str) -> bool:
    return key.rpartition("/")[0] in _CAMERA_GROUPS and not is_depth(key)


def survey(path: Path, episode_id: str) -> dict[str, Any] | None:
    """All that needs the file open, short of reading steps. None if it holds no episode."""
    with open_hdf5(path) as file:
        if list(file) == ["features"]:
            return None
        if "observations" not in file and ACTION_KEY not in file:
            fix = f"If it is not an episode, exclude {episode_id!r}."
            raise mismatch(path, "ALOHA episode", "'action' or 'observations'", list(file), fix)
        datasets = datasets_under(file)
        if not (length := _episode_length(datasets)):
            return None
        arrays, faults = _describe_arrays(path, datasets, length)
        frames = [key for key in arrays if len(arrays[key].shape) > 1 and key not in faults]
        language = _stored_language(file, datasets)
        if language and any("\udc80" <= letter <= "\udcff" for letter in language):
            found = language.encode(errors="surrogateescape")
            faults[TASK] = str(mismatch(path, "instruction", "UTF-8", found, "Store it as UTF-8."))
        return {
            "length": length,
            "arrays": arrays,
            "faults": faults,
            "rows": {key: row_layout(datasets[key]) for key in frames},
            "language": language,
            "is_sim": str(file.attrs.get("sim")).strip("[]b'").lower() in ("true", "1", "1.0"),
        }


def _episode_length(datasets: Mapping[str, h5py.Dataset]) -> int:
    for key in (ACTION_KEY, STATE_KEY):
        if key in datasets and datasets[key].ndim:
            return len(datasets[key])
    lengths = Counter(len(dataset) for dataset in datasets.values() if dataset.ndim)
    return lengths.most_common(1)[0][0] if lengths else 0


def _describe_arrays(
    path: Path, datasets: Mapping[str, h5py.Dataset], length: int
) -> tuple[dict[str, Feature], dict[str, str]]:
    """Each array with one row per step, and what is wrong with those that cannot be served."""
    arrays, faults = {}, {}
    for key, dataset in datasets.items():
        is_frames = is_camera(key) or is_depth(key)
        if key == "compress_len" or not dataset.ndim:
            continue
        if is_frames:
            try:
                arrays[key] = _describe_frames(key, dataset)
            except ValueError as found:
                arrays[key] = Feature((0, 0, 3), "uint8", is_image=is_camera(key))
                expected = "frames of (height, width, 3) uint8, or one encoded image per step"
                faults[key] = str(
                    mismatch(path, repr(key), expected, found, "Leave this camera out.")
                )
        elif dataset.dtype.kind in "fiub":
            per_step = len(dataset) != 1 or length == 1 or key in (STATE_KEY, BASE_KEY)
            arrays[key] = Feature(dataset.shape[1:], dataset.dtype.name, per_step=per_step)
        if key in arrays and (fault := unwritten(path, key, dataset)):
            faults[key] = str(fault)
        if key in arrays and arrays[key].per_step and len(dataset) != length:
            expected, fix = f"{length} rows, one per action", "Cut the arrays to one length."
            faults[key] = str(mismatch(path, repr(key), expected, len(dataset), fix))
    return arrays, faults


def _stored_language(file: h5py.File, datasets: Mapping[str, h5py.Dataset]) -> str | None:
    for key in LANGUAGE_KEYS:
        if key in datasets and datasets[key].size and h5py.check_string_dtype(datasets[key].dtype):
            dataset = datasets[key]
            return _text(dataset[(0,) * dataset.ndim])
    for key in LANGUAGE_KEYS:
        if isinstance(value := file.attrs.get(key), str | bytes):
            return _text(value)
    return None


def language_file(folder: Path) -> Path | None:
    """The file that holds the instruction for a folder's episodes."""
    return next(filter(Path.is_file, (folder / name for name in LANGUAGE_FILES)), None)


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


def _text(value: str | bytes) -> str:
    """Bytes that are not UTF-8 become surrogates, as in h5py's own attributes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _describe_frames(key: str, dataset: h5py.Dataset) -> Feature:
    shape, dtype = dataset.shape[1:], dataset.dtype.name
    is_encoded = (
        dataset.dtype.kind in "SO" if dataset.ndim == 1 else (dataset.ndim, dtype) == (2, "uint8")
    )
    if is_encoded and len(dataset):
        shape, dtype = peek(bytes(dataset[0]))
    if is_depth(key):
        return Feature(shape, dtype)
    if not is_encoded and (len(shape), shape[-1:], dtype) != (3, (3,), "uint8"):
        raise ValueError(f"{dtype} {dataset.shape}")
    return Feature((*shape[:2], 3), "uint8", is_image=True)
