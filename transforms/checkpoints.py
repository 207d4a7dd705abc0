"""Finding a DataModule's state in a checkpoint, without Lightning."""

import warnings
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from ..episodes.errors import DatasetError, check_choice, listing, mismatch
from ..storage.files import PathLike, existing, unreadable
from ..storage.pickles import skim_pickle

STATE_MARKER, STATE_VERSION = "robofeed_state", 1
PACKED_STATE_VERSION = 2
"""That of a state whose episodes are too many for the plain form."""


def check_version(state: Mapping[str, Any], where: object = "checkpoint") -> None:
    if STATE_MARKER not in state:
        fix = "Give what a robofeed DataModule's `state_dict` returned."
        raise mismatch(where, "state", f"the key {STATE_MARKER!r}", listing(state), fix)
    if (version := state[STATE_MARKER]) not in (STATE_VERSION, PACKED_STATE_VERSION):
        expected = f"{STATE_VERSION} or {PACKED_STATE_VERSION}"
        raise mismatch(where, "state version", expected, repr(version), "Upgrade robofeed.")


def read_checkpoint(path: PathLike | IO[bytes]) -> dict[str, Any]:
    """The plain data of a file or fsspec URL. No tensor is loaded, and no object's code is run."""
    if isinstance(path, str | Path) and "://" not in str(path):
        path = existing(path, "checkpoint")
        # A checkpoint that is sharded over ranks keeps all but the weights in this file.
        path = existing(path / "meta.pt", "checkpoint") if path.is_dir() else path
    try:
        with _opened(path) as file:
            content = _skim(file)
    except Exception as error:  # File systems and damaged pickles can raise nearly anything.
        cause, expected = f"{type(error).__name__}: {error}".partition("\n")[0], "a checkpoint"
        if isinstance(path, Path):
            raise unreadable(path, expected, cause) from error
        raise mismatch(path, "file", expected, cause, "Check the URL and your access.") from error
    return content if isinstance(content, dict) else {}


def states_in(checkpoint: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Each DataModule's state, whatever its class was called, or else each bare loader's."""
    of_loaders: Any = checkpoint
    for key in ("loops", "fit_loop", "state_dict", "combined_loader"):
        of_loaders = of_loaders.get(key, {}) if isinstance(of_loaders, Mapping) else {}
    for candidates in ([checkpoint, *checkpoint.values()], of_loaders):
        if states := [s for s in candidates if isinstance(s, Mapping) and STATE_MARKER in s]:
            return states
    return []


def only_state(states: list[Mapping[str, Any]], path: object) -> Mapping[str, Any]:
    if len(states) != 1:
        fix = "Give `fit` the DataModule, or save its `state_dict()` too."
        raise mismatch(path, "checkpoint", "the state of one robofeed DataModule", len(states), fix)
    check_version(states[0], path)
    return states[0]


def state_to_adopt(path: PathLike) -> Mapping[str, Any] | None:
    if states := states_in(read_checkpoint(path)):
        return only_state(states, path)
    warnings.warn(
        f"{path} holds no robofeed state, so no statistics are taken from it.", stacklevel=3
    )
    return None


def read_dataset_state(path: PathLike, dataset: str | None) -> Mapping[str, Any]:
    """The state of the one DataModule, or of one dataset of a mixture."""
    state = only_state(states_in(read_checkpoint(path)), path)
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


def _opened(path: PathLike | IO[bytes]) -> Any:
    if isinstance(path, Path):
        return path.open("rb")
    return fsspec.open(path, "rb", expand=False) if isinstance(path, str) else nullcontext(path)


def _skim(file: IO[bytes]) -> Any:
    start = file.tell()
    try:
        if not zipfile.is_zipfile(file):
            file.seek(start)
            return torch.load(file, "cpu", weights_only=True)
        with zipfile.ZipFile(file) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return skim_pickle(BytesIO(archive.read(name)))
    finally:
        file.seek(start)
