"""Which files make an episode: those that a ROS 2 bag's folder lists, or else one alone."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import yaml

from ...episodes.errors import DatasetError, mismatch
from ...storage.files import as_spelled, find_files, read_metadata, unreadable
from ...storage.notes import Notes

_METADATA, _SECTION = "metadata.yaml", "rosbag2_bagfile_information"
_BAG_FILES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")


class Bag(NamedTuple):
    """A bag's folder, or a file that no bag lists.

    Attributes:
        values: A bag's custom data.
        fault: An error message.
        messages: How many its metadata counts.
        is_stray: Whether it is named like a further part of the bag beside it.
        is_foreign: Whether it may be no recording at all, so that its fault is only a warning.
    """

    path: Path
    files: list[Path]
    values: dict[str, str]
    fault: str = ""
    messages: int = 0
    is_stray: bool = False
    is_foreign: bool = False


def holds_recordings(root: Path) -> bool:
    paths = find_files(root, _BAG_FILES)
    return any(_is_mcap(path) or as_spelled(path.parent / _METADATA).exists() for path in paths)


def find_bags(root: Path, notes: Notes) -> Iterator[Bag]:
    folders: dict[Path, list[Path]] = {}
    # By its metadata too, since all of a bag's files may be lost.
    for path in find_files(root, (*_BAG_FILES, _METADATA)):
        paths = folders.setdefault(path.parent, [])
        if path.name.lower().endswith(_BAG_FILES):
            paths.append(path)
    for folder, paths in folders.items():
        metadata = as_spelled(folder / _METADATA)
        is_bag = root.is_dir() and metadata.is_file()
        if bag := _listed_by(metadata, paths, notes) if is_bag else None:
            yield bag
        others = [path for path in paths if not (bag and path in bag.files)]
        parts = set(map(_unnumbered, bag.files if bag else ()))
        converted = {path.stem for path in paths if _is_mcap(path)}
        for path in others:
            if _is_mcap(path):
                yield Bag(path, [path], {}, is_stray=_unnumbered(path) in parts)
            elif _stem(path) not in converted:
                yield _in_other_storage(path, beside_bag=bag is not None)


def _in_other_storage(path: Path, beside_bag: bool) -> Bag:
    """A killed recorder leaves no metadata, but names its files after the folder or by number."""
    is_named_so = _stem(path) == path.parent.name or re.search("_[0-9]+$", _stem(path))
    found = f"a {path.name.removeprefix(_stem(path))} file that no {_METADATA} lists"
    fix = "Run `ros2 bag reindex` on its bag, and rewrite that as MCAP with `ros2 bag convert`."
    fault = str(mismatch(path, "storage", "mcap", found, fix))
    return Bag(path, [path], {}, fault, is_foreign=beside_bag or not is_named_so)


def _listed_by(metadata: Path, there: list[Path], notes: Notes) -> Bag | None:
    folder = metadata.parent
    try:
        if (found := notes.about(metadata, "counted bag", lambda: _read(metadata))) is None:
            return None
    except DatasetError as error:
        if not there:
            return None  # Nothing says that it is a bag's.
        if isinstance(error.__cause__, OSError):
            raise
        return Bag(folder, there, {}, str(error))
    names, values, storage, messages = found
    files = [as_spelled(folder / name) for name in names]
    if storage != "mcap":
        fix = "Rewrite the bag as plain MCAP, with `ros2 bag convert` or `rosbags-convert`."
        return Bag(folder, files, {}, str(mismatch(metadata, "storage", "mcap", storage, fix)))
    for absent in (path for path in files if path not in there):
        fix = "Copy it, or run `ros2 bag reindex`."
        return Bag(
            folder, files, {}, str(mismatch(metadata, absent.name, "this file", "none", fix))
        )
    return Bag(folder, files, values, messages=messages)


def _read(metadata: Path) -> list[Any] | None:
    """None for another program's file of that name."""
    try:
        # As text throughout, so that a file named 001 or a date stays what it is.
        content = yaml.load(read_metadata(metadata), yaml.BaseLoader)
        if content and _SECTION not in content:
            return None
        bag = content[_SECTION]
        # Early versions put the folder's name in front.
        names = [PureWindowsPath(name).name for name in bag["relative_file_paths"]]
        custom = bag.get("custom_data")
        values = custom.items() if isinstance(custom, dict) else ()
        storage, mode = bag["storage_identifier"], bag.get("compression_mode") or "none"
        if not (names and isinstance(storage, str) and isinstance(mode, str)):
            raise TypeError("it names no files, or no storage")
    except (yaml.YAMLError, KeyError, TypeError, RecursionError) as error:
        fix = "Write it anew with `ros2 bag reindex`, or remove it to read each file alone."
        raise unreadable(metadata, "a bag's metadata", repr(error), fix) from error
    if mode.lower() != "none":
        storage += f" with each {mode.lower()} compressed"
    texts = {name: text for name, text in values if isinstance(text, str)}
    count = str(bag.get("message_count"))
    return [names, texts, storage, int(count) if re.fullmatch("[0-9]{1,20}", count) else 0]


def _stem(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() == ".zstd" else path).stem


def _unnumbered(path: Path) -> str:
    return re.sub("_[0-9]+$", "", path.stem)


def _is_mcap(path: Path) -> bool:
    return path.suffix.lower() == ".mcap"
