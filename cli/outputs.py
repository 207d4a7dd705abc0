"""Where a tool may save its result."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..formats.enclosing import holder_of
from ..storage.files import expand, on_disk
from .errors import UsageError
from .tools import datasets_of


def checked_out(
    name: str | Path, module: Any, is_own: Callable[[Path, Path], bool] | None = None
) -> Path:
    """The path for `--out`, which is none of the dataset's files, nor its labels.

    With `is_own`, it may lie in the dataset if it is new, or if that takes it for an earlier result
    in this root.
    """
    path, datasets = on_disk(name, "--out"), list(datasets_of(module).values())
    root = holder_of(path, (reader.root for dataset in datasets for reader in dataset.data.readers))
    if root and (is_own is None or (path.exists() and not is_own(path, root))):
        raise UsageError(f"--out: expected a file outside the dataset {root}, found {path}.")
    for labels in filter(None, (each.feed.options.labels for each in [module, *datasets])):
        if expand(labels).resolve() == path.resolve():
            raise UsageError(
                f"--out: {path} holds the labels, and would lose rows. Name another file."
            )
    return path
