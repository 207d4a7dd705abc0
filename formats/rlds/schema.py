"""What an RLDS folder's two JSON files declare."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import TEXT, Feature
from ...episodes.selection import natural_key
from ...storage.files import as_spelled, files_in, read_json

log = logging.getLogger(__name__)

INFO, FEATURES = "dataset_info.json", "features.json"


class Leaf(NamedTuple):
    """A stored value. `encoding` is `none`, `bytes`, `zlib`, `image` or `text`."""

    feature: Feature
    encoding: str


def find_folder(root: Path) -> Path | None:
    """The folder with the shards: `root`, or the newest version of the only dataset under it."""
    for pattern in (INFO, f"*/{INFO}", f"*/*/{INFO}"):
        folders = [path.parent for path in files_in(root, pattern)]
        folders = [folder for folder in folders if as_spelled(folder / FEATURES).exists()]
        if folders:
            newest = max(folders, key=lambda folder: natural_key(folder.name))
            is_one = all(
                f.parent == newest.parent and re.fullmatch(r"[\d.]+", f.name) for f in folders
            )
            return newest if is_one or len(folders) == 1 else None
    return None


def read_shards(folder: Path) -> tuple[str, dict[str, list[tuple[Path | None, int]]]]:
    """The dataset's name, and for each split its shards (None if absent) with their episode counts."""
    info, splits = read_json(as_spelled(folder / INFO)), {}
    try:
        if info.get("fileFormat", "tfrecord") != "tfrecord":
            raise mismatch(
                folder / INFO, "fileFormat", "tfrecord", info["fileFormat"], "Convert it."
            )
        for split in info["splits"]:
            pattern = re.compile(rf".*-{re.escape(split['name'])}\.tfrecord-(\d+)-of-\d+", re.I)
            present = {
                int(m[1]): p
                for p in folder.iterdir()
                if p.name[0] != "." and (m := pattern.fullmatch(p.name))
            }
            splits[split["name"]] = [
                (present.get(i), int(n)) for i, n in enumerate(split["shardLengths"])
            ]
            if absent := [i for i in range(len(split["shardLengths"])) if i not in present]:
                log.warning(
                    "%s: skipped %d absent shards of %r: %s",
                    folder,
                    len(absent),
                    split["name"],
                    listing(absent),
                )
        return str(info.get("name", folder.parent.name)), splits
    except DatasetError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise mismatch(
            folder / INFO, "splits", "names and shardLengths", repr(error), "Correct it."
        ) from error


def read_leaves(folder: Path) -> dict[str, Leaf]:
    content = read_json(as_spelled(folder / FEATURES))
    try:
        leaves = dict(_walk(content, "", per_step=False))
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise mismatch(
            folder / FEATURES, "features", "TFDS's description", repr(error), "Correct it."
        ) from error
    if not any(leaf.feature.per_step for leaf in leaves.values()):
        raise mismatch(
            folder / FEATURES,
            "RLDS",
            "a sequence 'steps'",
            listing(leaves),
            "It holds no episodes.",
        )
    return leaves


def _walk(node: dict[str, Any], key: str, per_step: bool) -> Iterator[tuple[str, Leaf]]:
    """Values without a fixed shape, such as sequences inside a step, are left out."""
    if "featuresDict" in node:
        for name, child in sorted(node["featuresDict"].get("features", {}).items()):
            yield from _walk(child, f"{key}/{name}".lstrip("/"), per_step)
    elif "sequence" in node and key == "steps":
        yield from _walk(node["sequence"]["feature"], key, per_step=True)
    elif "classLabel" in node:
        yield key, Leaf(Feature((), "int64", per_step=per_step), "none")
    elif "text" in node or "tensor" in node or "image" in node:
        spec: Any = node.get("tensor") or node.get("image") or {"dtype": "string"}
        shape = tuple(int(size) for size in spec.get("shape", {}).get("dimensions", ()))
        if spec["dtype"] in ("string", "str", "object"):
            yield from [] if shape else [(key, Leaf(Feature((), TEXT, per_step=per_step), "text"))]
            return
        dtype, encoding = (
            np.dtype(spec["dtype"]),
            "image" if "image" in node else spec.get("encoding") or "none",
        )
        is_image = len(shape) == 3 and shape[2] == 3 and dtype == np.uint8
        # An encoded image tells its own size. Floats packed into PNG channels are not read.
        if dtype.kind in "fiub" and (
            dtype.kind == "u" if encoding == "image" else min(shape, default=0) >= 0
        ):
            yield key, Leaf(Feature(shape, dtype.name, is_image, per_step), encoding.lower())
