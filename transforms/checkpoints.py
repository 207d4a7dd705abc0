"""Finding a DataModule's state in a checkpoint, without Lightning."""

import pickle
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

from ..episodes.errors import DatasetError, check_choice, listing, mismatch
from ..storage.files import PathLike, existing, unreadable

STATE_MARKER, STATE_VERSION = "robofeed_state", 1


def check_version(state: Mapping[str, Any], where: object = "checkpoint") -> None:
    if STATE_MARKER not in state:
        fix = "Give what a robofeed DataModule's `state_dict` returned."
        raise mismatch(where, "state", f"the key {STATE_MARKER!r}", listing(state), fix)
    if state[STATE_MARKER] != STATE_VERSION:
        raise mismatch(
            where, "state version", STATE_VERSION, state[STATE_MARKER], "Upgrade robofeed."
        )


def read_state(path: PathLike) -> Mapping[str, Any]:
    """The state of the DataModule, whatever its class was called."""
    file = existing(path, "checkpoint")
    try:
        content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError, OSError) as error:
        raise unreadable(
            file, "a checkpoint of plain data", str(error).partition("\n")[0]
        ) from error
    candidates = [content, *content.values()] if isinstance(content, dict) else []
    states = [state for state in candidates if isinstance(state, dict) and STATE_MARKER in state]
    if len(states) != 1:
        fix = "Give `fit` the DataModule and not its loaders, or save its `state_dict()` too."
        raise mismatch(file, "checkpoint", "the state of one robofeed DataModule", len(states), fix)
    check_version(states[0], file)
    return states[0]


def read_dataset_state(path: PathLike, dataset: str | None) -> Mapping[str, Any]:
    """The same, or the state of one dataset of a mixture."""
    state = read_state(path)
    children = state.get("datasets")
    if children is None:
        if dataset is not None:
            raise DatasetError(
                f"{path}: expected a mixture with {dataset!r}, found a single dataset."
            )
        return state
    if dataset is None and len(children) == 1:
        (dataset,) = children
    check_choice(f"{path} is of a mixture: dataset", dataset, children)
    return children[dataset]
