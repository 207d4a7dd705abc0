"""The files of a replay buffer, in a folder or in a zip archive."""

import json
import os
import zipfile
import zlib
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from ...episodes.cached import cached
from ...episodes.errors import import_extra, mismatch
from ...episodes.pins import Pins
from ...episodes.reader import Span
from ...storage.files import check_text_size, files_in, find_files, for_library, unreadable
from ...storage.remote import is_remote

ENDS = "meta/episode_ends"
METADATA_NAMES = (".zarray", "zarr.json")
# Of a zip member, beside its name, as the usual writers make it.
_MOST_HEADER_BYTES = 128


class FolderStore:
    def __init__(self, root: Path, pins: Pins) -> None:
        self.root, self.pins = root, pins

    @property
    def is_replay_buffer(self) -> bool:
        return any((self.root / ENDS / name).is_file() for name in METADATA_NAMES)

    @cached
    def names(self) -> set[str]:
        """The path of every file under `data/` and `meta/`."""
        folders = [folder for name in ("data", "meta") if (folder := self.root / name).is_dir()]
        if not is_remote(self.root):
            return {name for folder in folders for name in _walk(str(folder), folder.name, [])}
        chunks = [path for folder in folders for path in find_files(folder, ("",))]
        hidden = [path for folder in folders for path in folder.rglob(".zarray")]
        return {path.relative_to(self.root).as_posix() for path in chunks + hidden}

    @cached
    def empty_names(self) -> list[str]:
        stamps = zip(self.names, self.pins.stamps(self.files(self.names)), strict=True)
        return [name for name, stamp in stamps if stamp and not stamp[1]]

    def stream(self, name: str) -> IO[bytes]:
        return (self.root / name).open("rb")

    def read(self, name: str) -> bytes:
        with self.stream(name) as file:
            return file.read()

    def size(self, name: str) -> int:
        return (self.root / name).stat().st_size

    def metadata(self, name: str) -> Any:
        try:
            check_text_size(self.size(name))
            return json.loads(self.read(name))
        except (OSError, ValueError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
            raise unreadable(self.root / name, "JSON", error, "Copy the store again.") from error

    def fingerprint(self) -> object:
        return self.pins.stamps(self.files(sorted(self.names)))

    def files(self, names: Iterable[str]) -> list[Any]:
        """The files that hold these. On a disk they are text, which is much faster to make."""
        if is_remote(self.root):
            return [self.root / name for name in names]
        return [f"{self.root}{os.sep}{name}" for name in names]

    def span(self, name: str) -> Span:
        return Span(self.root / name, 0, self.size(name))

    def open(self, key: str) -> Any:
        zarr = import_extra("zarr", "zarr")
        if not is_remote(self.root):
            return self._open_on_disk(zarr, key)
        if zarr.__version__.startswith("2."):
            return zarr.open_array(_Contents(self, bytes), path=key, mode="r")
        contents = _Contents(self, zarr.core.buffer.cpu.Buffer.from_bytes)
        return zarr.open_array(
            zarr.storage.MemoryStore(contents, read_only=True), path=key, mode="r"
        )

    def _open_on_disk(self, zarr: Any, key: str) -> Any:
        return zarr.open_array(str(self.root), path=key, mode="r")


def _walk(folder: str, key: str, above: list[str]) -> Iterator[str]:
    """Through links, as zarr goes. Two may lead to one array, but none back up."""
    try:
        with os.scandir(folder) as found:
            entries = [entry for entry in found if entry.name[0] != "." or entry.name == ".zarray"]
    except OSError as error:
        fix = "Check its permissions."
        raise mismatch(folder, "folder", "to list it", error.strerror, fix) from error
    for entry in entries:
        name = f"{key}/{entry.name}"
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
            yield name
        elif not entry.is_symlink():
            yield from _walk(entry.path, name, above)
        else:
            target, passed = Path(entry).resolve(), [*above, os.path.realpath(folder)]
            if not any(Path(own).is_relative_to(target) for own in passed):
                yield from _walk(entry.path, name, passed)


class _Contents(UserDict[str, Any]):
    """A store as the dict that zarr takes. A file is read when it is asked for."""

    def __init__(self, store: FolderStore, wrap: Callable[[bytes], Any]) -> None:
        self.data, self._store, self._wrap = dict.fromkeys(store.names), store, wrap

    def __getitem__(self, name: str) -> Any:
        if name not in self.data:
            raise KeyError(name)
        return self._wrap(self._store.read(name))


class ZipStore(FolderStore):
    """Each process opens the archive itself, since a fork would share the file's position."""

    def __init__(self, root: Path, pins: Pins) -> None:
        super().__init__(root, pins)
        self._archives: dict[int, zipfile.ZipFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_archives": {}}

    @property
    def is_replay_buffer(self) -> bool:
        return zipfile.is_zipfile(for_library(self.root)) and self._prefix is not None

    @cached
    def names(self) -> set[str]:
        inside = (n.removeprefix(self._prefix or "") for n in self._archive.namelist())
        return {name for name in inside if name.startswith(("data/", "meta/"))}

    @cached
    def empty_names(self) -> list[str]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return [name for name in self.names if not (name.endswith("/") or self.size(name))]

    def stream(self, name: str) -> IO[bytes]:
        return self._archive.open(f"{self._prefix}{name}")

    def size(self, name: str) -> int:
        return self._archive.getinfo(f"{self._prefix}{name}").file_size

    def files(self, names: Iterable[str]) -> list[Any]:
        return [self.root]

    def span(self, name: str) -> Span:
        info = self._archive.getinfo(f"{self._prefix}{name}")
        stop = info.header_offset + _MOST_HEADER_BYTES + len(info.filename) + info.compress_size
        return Span(self.root, info.header_offset, min(stop, self.root.stat().st_size))

    def _open_on_disk(self, zarr: Any, key: str) -> Any:
        store = zarr.storage.ZipStore(str(self.root), mode="r")
        return zarr.open_array(store, path=f"{self._prefix}{key}", mode="r")

    @cached
    def _prefix(self) -> str | None:
        """Zipping a store's folder, and not its content, puts that folder's name first."""
        markers = tuple(f"{ENDS}/{name}" for name in METADATA_NAMES)
        found = [name for name in self._archive.namelist() if name.endswith(markers)]
        return min(found, key=len).rpartition(ENDS)[0] if found else None

    @property
    def _archive(self) -> zipfile.ZipFile:
        if os.getpid() not in self._archives:
            try:
                self._archives[os.getpid()] = zipfile.ZipFile(for_library(self.root))
            except (OSError, zipfile.BadZipFile) as error:
                raise unreadable(self.root, "a whole zip archive", error) from error
        return self._archives[os.getpid()]


def find_store(root: Path, pins: Pins) -> FolderStore:
    """The store at `root`, or the only one in it."""
    if root.is_file():
        return ZipStore(root, pins)
    inner = [*files_in(root, "*.zarr"), *files_in(root, "*.zarr.zip")]
    if len(inner) > 1 and (
        unzipped := [path for path in inner if path.name == "replay_buffer.zarr"]
    ):
        inner = unzipped
    outer = FolderStore(root, pins)
    return find_store(inner[0], pins) if len(inner) == 1 and not outer.is_replay_buffer else outer
