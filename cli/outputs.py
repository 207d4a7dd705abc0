"""Where a tool may save its result."""

from pathlib import Path
from typing import Any

from ..formats.enclosing import holder_of
from ..storage.files import expand, on_disk
from .errors import UsageError
from .tools import datasets_of


def checked_out(name: str | Path, module: Any, may_join_dataset: bool = True) -> Path:
    """The path for `--out`. It is none of the dataset's own files, nor its labels."""
    path, datasets = on_disk(name, "--out"), list(datasets_of(module).values())
    for reader in (reader for dataset in datasets for reader in dataset.data.readers):
        if root := holder_of(path, [reader.root]):
            # What lies at the top and is not read may be this tool's own, from an earlier call.
            is_its_own = path.resolve().parent != root.resolve() or root / path.name in reader.pins
            if not may_join_dataset or (path.exists() and is_its_own):
                raise UsageError(
                    f"--out: expected a file outside the dataset {root}, found {path}."
                )
    for labels in filter(None, (each.feed.options.labels for each in [module, *datasets])):
        if expand(labels).resolve() == path.resolve():
            raise UsageError(
                f"--out: {path} holds the labels, and would lose rows. Name another file."
            )
    return path
