"""What an RLDS folder's two JSON files declare."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import TEXT, Feature
from ...episodes.selection import natural_key
from ...storage.files import as_spelled, files_in, inside, read_json

INFO, FEATURES = "dataset_info.json", "features.json"
_SHARD = re.compile(r"([^.].*)\.tfrecord-(\d+)-of-(\d+)", re.I)


class Leaf(NamedTuple):
    """A stored value. `encoding` is `none`, `bytes`, `zlib`, `image` or `text`."""

    feature: Feature
    encoding: str


def find_folder(root: Path) -> Path | None:
    """The folder with the shards: `root`, or the newest version of the only dataset under it."""
    if all(as_spelled(root / name).exists() for name in (INFO, FEATURES)):
        return root
    for pattern in (f"*/{INFO}", f"*/*/{INFO}"):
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
            paths = _shard_paths(folder, str(info.get("name", "")), split)
            lengths = map(int, split["shardLengths"]) if paths else ()
            splits[split["name"]] = list(zip(paths, lengths, strict=True))
        return str(info.get("name", folder.parent.name)), splits
    except DatasetError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise mismatch(
            folder / INFO, "splits", "names and shardLengths", repr(error), "Correct it."
        ) from error


def _shard_paths(folder: Path, name: str, split: dict[str, Any]) -> list[Path | None]:
    """By TFDS's template, or else by the usual end of their names: datasets get renamed."""
    count, paths = len(split.get("shardLengths", ())), []
    usual = _usual_shards(folder, name, split["name"], count)
    if usual and "shardLengths" not in split:  # TFDS leaves it out only for an empty split.
        raise KeyError("shardLengths")
    fields = {
        "DATASET": name,
        "SPLIT": split["name"],
        "FILEFORMAT": "tfrecord",
        "NUM_SHARDS": f"{count:05d}",
    }
    for index in range(count):
        fields["SHARD_INDEX"] = str(index).zfill(len(fields["NUM_SHARDS"]))
        fields["SHARD_X_OF_Y"] = f"{fields['SHARD_INDEX']}-of-{fields['NUM_SHARDS']}"
        template = split.get("filepathTemplate") or ""
        named = inside(folder, re.sub(r"\{(\w+)\}", lambda field: fields[field[1]], template))
        paths.append(named if template and named.is_file() else usual.get(index))
    return paths


def _usual_shards(folder: Path, name: str, split: str, count: int) -> dict[int, Path]:
    """By index, and of one build: another may have left its shards in the folder."""
    builds: dict[tuple[str, int], dict[int, Path]] = {}
    for path, build, index in _shards_in(folder):
        if build[0].endswith(f"-{split}".lower()):
            builds.setdefault(build, {})[index] = path
    fits = {own: (own[1] == count, own[0] == f"{name}-{split}".lower()) for own in builds}
    best = [builds[own] for own, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        found = listing(sorted(min(shards.values()).name for shards in best))
        fix = "Move those of the others away."
        raise mismatch(folder, f"shards of {split!r}", "those of one build", found, fix)
    return best[0] if best else {}


def _shards_in(folder: Path) -> Iterator[tuple[Path, tuple[str, int], int]]:
    """Each with its build, which is the start of its name and the count of shards, and its index."""
    for match in filter(None, (_SHARD.fullmatch(path.name) for path in folder.iterdir())):
        yield folder / match[0], (match[1].lower(), int(match[3])), int(match[2])


def undeclared_shards(
    folder: Path, declared: Collection[Path], splits: Collection[str]
) -> tuple[list[Path], list[Path]]:
    """Further shards of a build that is read, and those of splits that are not declared."""
    builds = {path: build for path, build, _ in sorted(_shards_in(folder))}
    read = {builds.pop(path) for path in declared if path in builds}
    endings = tuple(f"-{split}".lower() for split in splits)
    return (
        [path for path, build in builds.items() if build in read],
        [path for path, (prefix, _) in builds.items() if not prefix.endswith(endings)],
    )


def read_leaves(folder: Path) -> tuple[dict[str, Leaf], list[str]]:
    """What can be read, and the keys of what cannot."""
    content = read_json(as_spelled(folder / FEATURES))
    try:
        everything = dict(_walk(content, "", per_step=False))
        leaves = {key: leaf for key, leaf in everything.items() if leaf}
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
    return leaves, [key for key in everything if key not in leaves]


def _walk(node: dict[str, Any], key: str, per_step: bool) -> Iterator[tuple[str, Leaf | None]]:
    """None for values without a fixed shape, such as sequences inside a step."""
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
            yield key, None if shape else Leaf(Feature((), TEXT, per_step=per_step), "text")
            return
        dtype, encoding = (
            np.dtype(spec["dtype"]),
            "image" if "image" in node else spec.get("encoding") or "none",
        )
        is_image = len(shape) == 3 and shape[2] == 3 and dtype == np.uint8
        # An encoded image tells its own size.
        is_read = dtype.kind in "fiub" and (encoding == "image" or min(shape, default=0) >= 0)
        leaf = Leaf(Feature(shape, dtype.name, is_image, per_step), encoding.lower())
        yield key, leaf if is_read else None
    else:
        yield key, None
