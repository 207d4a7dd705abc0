"""What one episode's group holds, short of its steps."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import h5py

from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import TEXT, UNKNOWN_ARRAY, UNKNOWN_CAMERA, Feature
from ...episodes.pictures import feature_of
from ...storage.hdf5 import (
    Contents,
    contents_of,
    foreign_filters,
    own_item,
    row_layout,
    start_of,
    unwritten,
)
from ..blank_rows import blank_faults
from ..frame_rows import missing_last_image

_SEEKS_FROM_BYTES = 4096


def episode_group(path: Path, file: h5py.File, key: str) -> h5py.Group:
    if not isinstance(group := own_item(file, key), h5py.Group):
        raise mismatch(path, repr(key), "a group of arrays", "one array", "Exclude it.")
    return group


def served_dtype(key: str, stored: str) -> str:
    """Rewards are saved as they came, so one episode's may be whole numbers and the next one's not."""
    return "float64" if key == "rewards" and not stored.startswith("float") else stored


def survey_arrays(
    path: Path,
    group_key: str,
    contents: Contents,
    features: Mapping[str, Feature],
    length: int,
    can_seek: Callable[[h5py.Dataset], bool] = lambda _: True,
) -> dict[str, Any]:
    """The faults of those datasets that have a feature, and where wide rows and plain arrays lie."""
    arrays = {key: _unknown(key) for key in contents.links} | dict(features)
    faults, layouts, filters, starts = dict(contents.links), {}, {}, {}
    for key, feature in features.items():
        dataset = contents.datasets[key]
        is_wide = feature.is_image or feature.step_bytes >= _SEEKS_FROM_BYTES
        is_encoded = dataset.shape[1:] != feature.shape
        if len(dataset) != feature.rows(length):
            what, expected = f"'{group_key}/{key}'", f"{length} rows, one per action"
            expected += ", and the final one that other observations have" * feature.has_final
            faults[key] = str(
                mismatch(path, what, expected, len(dataset), "Do without this array.")
            )
        elif fault := unwritten(path, f"{group_key}/{key}", dataset):
            faults[key] = str(fault)
        elif is_encoded and (blank := _missing_image(path, f"{group_key}/{key}", dataset)):
            faults[key] = blank
        elif feature.per_step and (is_wide or is_encoded) and can_seek(dataset):
            layouts[key] = row_layout(dataset)
            filters |= {key: numbers} if (numbers := foreign_filters(dataset)) else {}
        elif not is_encoded and feature.dtype != TEXT and dataset.dtype == feature.dtype:
            starts |= {key: start} if (start := start_of(dataset)) else {}
    sound = (key for key in features if features[key].per_step and key not in faults)
    return {
        "length": length,
        "arrays": arrays,
        "faults": faults | blank_faults(path, {key: contents.datasets[key] for key in sound}),
        "rows": layouts,
        "filters": filters,
        "starts": starts,
    }


def survey_transitions(
    path: Path,
    group_key: str,
    group: h5py.Group,
    observed: tuple[str, ...],
    pictures: Mapping[str, tuple[int, ...]] | None = None,
) -> dict[str, Any]:
    """A group with a row of `actions` for each step. Its `observed` ones may have one more.

    The first of those holds the observations. `pictures` are the shapes of the arrays that may
    hold an image file in each row.
    """
    contents = contents_of(group)
    datasets = {key: dataset for key, dataset in contents.datasets.items() if dataset.shape}
    if not (actions := [key for key in datasets if key.partition("/")[0] == "actions"]):
        if link := contents.links.get("actions"):
            raise DatasetError(f"{link} Or exclude the episode of {group_key!r}.")
        raise mismatch(path, repr(group_key), "'actions'", listing(datasets), "Exclude it.")
    length, features = len(datasets[actions[0]]), {}
    longer = {key.partition("/")[0] for key, own in datasets.items() if len(own) == length + 1}
    for key, dataset in datasets.items():
        # An observation that is a row shorter than the others may lack the first or the last.
        top = key.partition("/")[0]
        is_longer = len(dataset) == length + 1 or (top == observed[0] and top in longer)
        has_final = top in observed and is_longer
        if dataset.ndim < 3 and (shape := (pictures or {}).get(key)):
            features[key] = feature_of(shape, "uint8", has_final=has_final)
        elif dataset.dtype.kind in "fiub":
            dtype = served_dtype(key, dataset.dtype.name)
            features[key] = feature_of(dataset.shape[1:], dtype, has_final=has_final)
        elif dataset.ndim == 1 and h5py.check_string_dtype(dataset.dtype):
            features[key] = Feature((), TEXT, has_final=has_final)
    unread = [key for key in datasets if key.partition("/")[0] in observed and key not in features]
    found = survey_arrays(path, group_key, contents, features, length, _has_rows_apart)
    return found | {"unread": unread}


def is_unknown(feature: Feature) -> bool:
    return feature in (UNKNOWN_ARRAY, UNKNOWN_CAMERA)


def without_linked_groups(stored: Mapping[str, Feature]) -> dict[str, Feature]:
    """A link where other episodes have a group is no array that those would lack."""
    return {
        key: feature
        for key, feature in stored.items()
        if not (is_unknown(feature) and any(other.startswith(f"{key}/") for other in stored))
    }


def _missing_image(path: Path, key: str, dataset: h5py.Dataset) -> str | None:
    if not len(dataset) or (dataset.chunks and foreign_filters(dataset)):
        return None
    return missing_last_image(path, key, bytes(dataset[-1]))


def _has_rows_apart(dataset: h5py.Dataset) -> bool:
    """h5py's own choice of chunks cuts frames into tiles that span many steps."""
    chunks = dataset.chunks
    if chunks is None or chunks[0] == 1 or (dataset.ndim < 3 and dataset.dtype.kind in "Ou"):
        return True
    return chunks[1:] == dataset.shape[1:] and not dataset.id.get_create_plist().get_nfilters()


def _unknown(key: str) -> Feature:
    """What a link that is not followed would be, by its name."""
    is_camera = bool(re.fullmatch(r"obs/.*(image|rgb|cam).*", key))
    return UNKNOWN_CAMERA if is_camera else UNKNOWN_ARRAY
