"""The files of a replay buffer, in a folder or in a zip archive."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from ...episodes.cached import cached
from ...episodes.errors import import_extra
from ...episodes.pins import Pins
from ...storage.files import check_text_size, files_in, find_files, unreadable

ENDS = "meta/episode_ends"
METADATA_NAMES = (".zarray", "zarr.json")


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
            raise unreadable(self.root / name, "JSON", error) from error

    def fingerprint(self) -> object:
        return self.pins.stamps(self.files(sorted(self.names)))

    def files(self, names: Iterable[str]) -> list[str]:
        """The files on disk that hold these."""
        return [f"{self.root}{os.sep}{name}" for name in names]

    def open(self, key: str) -> Any:
        return import_extra("zarr", "zarr").open_array(str(self.root), path=key, mode="r")


class ZipStore(FolderStore):
    """Each process opens the archive itself, since a fork would share the file's position."""

    def __init__(self, root: Path, pins: Pins) -> None:
        super().__init__(root, pins)
        self._archives: dict[int, zipfile.ZipFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_archives": {}}

    @property
    def is_replay_buffer(self) -> bool:
        return zipfile.is_zipfile(self.root) and self._prefix is not None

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

    def files(self, names: Iterable[str]) -> list[str]:
        return [str(self.root)]

    def open(self, key: str) -> Any:
        zarr = import_extra("zarr", "zarr")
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
                self._archives[os.getpid()] = zipfile.ZipFile(self.root)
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
