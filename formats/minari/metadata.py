"""Where a Minari dataset lies, and what it says about itself."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.errors import DatasetError, check_choice, mismatch
from ...episodes.features import TEXT, UNKNOWN_ARRAY, Feature
from ...episodes.pictures import feature_of
from ...storage.files import as_spelled, find_files, read_json
from ...storage.hdf5 import open_hdf5

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"
LANDMARKS = (MAIN_FILE, "part-0.arrow", "part-0.parquet")
# A space of any other type is stored as its author chose.
_ONE_ARRAY = ("Box", "Discrete", "MultiBinary", "MultiDiscrete", "Text")


def find_folder(root: Path) -> Path | None:
    """The `data` folder, from the dataset's own, from itself, or from the HDF5 file in it."""
    if root.is_file():
        return root.parent if root.name.lower() == MAIN_FILE else None
    for folder in (root / "data", root):
        if as_spelled(folder / MAIN_FILE).is_file():
            return folder
        with suppress(DatasetError, TypeError):
            path = as_spelled(folder / METADATA)
            if path.is_file() and {"data_format", "total_episodes"} <= set(read_json(path)):
                return folder
    return None


def dataset_below(root: Path) -> Path | None:
    """The first dataset in a folder of them, such as a namespace."""
    for path in islice(find_files(root, (".hdf5", ".arrow", ".parquet")), 1):
        if path.name.lower() in LANDMARKS:
            folder = path.parent if path.name.lower() == MAIN_FILE else path.parent.parent
            return folder.parent if folder.name == "data" and find_folder(folder) else None
    return None


def metadata_file(folder: Path) -> Path:
    """Before version 0.5, the HDF5 file's attributes were the metadata."""
    path = as_spelled(folder / METADATA)
    return path if path.exists() else as_spelled(folder / MAIN_FILE)


def read_metadata(path: Path) -> dict[str, Any]:
    """Its storage, its numbers of episodes and steps, and each leaf of its spaces by stored key."""
    if path.name.lower() == METADATA:
        content: Any = read_json(path)
    else:
        with open_hdf5(path) as file:
            content = dict(file.attrs)
        if "total_episodes" not in content:  # Only Minari's first versions kept it here.
            fix = "Copy the dataset in full."
            raise mismatch(path.with_name(METADATA), "metadata", "this file", "none", fix)
    try:
        spaces = {
            key: leaf
            for name in ("observation", "action")
            if (space := content.get(f"{name}_space"))
            for key, leaf in _leaves(f"{name}s", json.loads(space))
        }
        storage, total = content.get("data_format", "hdf5"), int(content["total_episodes"])
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        expected, fix = "'total_episodes', and spaces as Minari writes them", "Copy it again."
        raise mismatch(path, "metadata", expected, repr(error), fix) from error
    check_choice(f"{path}: data_format", storage, ("hdf5", "arrow", "parquet"))
    return {"storage": storage, "total": total, "steps": steps_in(content), "spaces": spaces}


def steps_in(metadata: Mapping[str, Any]) -> int | None:
    """What a dataset or an episode says that it has."""
    steps = metadata.get("total_steps")
    return int(steps) if isinstance(steps, int | np.integer) else None


def hold_to_spaces(
    path: Path, group: str, found: dict[str, Any], spaces: Mapping[str, Any]
) -> dict[str, Any]:
    """Give a survey a fault for each leaf that it lacks, or the state would do without it."""
    arrays, faults = found["arrays"], found["faults"]
    for key, space in spaces.items():
        own, is_text = arrays.get(key), space["type"] == "Text"
        if space["type"] not in _ONE_ARRAY or (
            own and key not in faults and (is_text or own.dtype != TEXT)
        ):
            continue
        expected = f"the {space['type']} that the metadata declares"
        stored = found.get("types", {}).get(key) or own or "no such array"
        fault = mismatch(path, f"'{group}/{key}'", expected, stored, "Copy the dataset again.")
        above = (why for link, why in faults.items() if f"{key}/".startswith(f"{link}/"))
        faults[key] = next(above, str(fault))
        if space["is_picture"]:
            has_final = key.startswith("observations")
            arrays[key] = feature_of(tuple(space["shape"]), "uint8", has_final=has_final)
        elif is_text or not own or own.dtype == TEXT:
            arrays[key] = Feature((), TEXT) if is_text else UNKNOWN_ARRAY
    return found


def _leaves(key: str, space: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """In the order that Gymnasium flattens them in."""
    if space["type"] in ("Dict", "Tuple"):
        members = space["subspaces"]
        if space["type"] == "Tuple":
            members = {f"_index_{place}": member for place, member in enumerate(members)}
        for name, member in members.items():
            yield from _leaves(f"{key}/{name}", member)
        return
    shape = {
        "Box": lambda: space["shape"],
        "MultiBinary": lambda: np.ravel(space["n"]),
        "MultiDiscrete": lambda: np.shape(space["nvec"]),
    }.get(space["type"], list)()
    is_picture = space["type"] == "Box" and space["dtype"] == "uint8" and len(shape) in (2, 3)
    yield key, {"shape": list(map(int, shape)), "is_picture": is_picture, "type": space["type"]}
