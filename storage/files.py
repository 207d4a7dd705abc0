"""Finding, identifying, reading and safely writing plain files."""

import errno
import io
import json
import os
import re
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from ..episodes.errors import DatasetError, mismatch, suggestion
from ..episodes.pins import Pins, SelfPinned, Stamp

PathLike = str | Path
Admit = Callable[[int], AbstractContextManager[Any]]
"""Stands around each write of so many bytes, and may refuse it."""
MOST_TEXT_BYTES = 2**29
# Large writes let the kernel cache a file in huge pages, which map and gather faster.
_WRITE_BUFFER_BYTES = 2**23
_LEADS_OUT = re.compile(r"^/|^.:|(^|/)\.\.(/|\Z)|\x00")
_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
_LFS_HEADER = b"version https://git-lfs"


def expand(path: PathLike) -> Path:
    """An absolute path, with `~` and `$VARS` expanded and symbolic links kept."""
    return Path(os.path.abspath(Path(os.path.expandvars(path)).expanduser()))  # noqa: PTH100


def on_disk(path: PathLike, option: str) -> Path:
    """Expand a path that is to be written. A URL would become a local folder such as `s3:`."""
    if "://" in str(path):
        raise mismatch(
            option, "path", "one on a disk", "a URL", "Write it here, and copy it there."
        )
    return expand(path)


def existing(path: PathLike, option: str) -> Path:
    """Expand a path that the user gave, and make sure that something is there."""
    is_local = not isinstance(path, SelfPinned)
    expanded = expand(path) if is_local else cast(Path, path)
    if expanded.exists():
        return expanded
    if is_local and "://" in str(path):
        raise mismatch(option, "path", "a file on a disk", "a URL", "Copy the file here.")
    if variable := re.search(r"\$\{?(\w+)", str(expanded)):
        fix = f"Set the environment variable {variable[1]}."
    else:
        siblings = expanded.parent.glob("*") if is_local and expanded.parent.is_dir() else []
        fix = "Check the path." + suggestion(expanded.name, (other.name for other in siblings))
    raise mismatch(expanded, option, "a file or folder", "nothing", fix)


def find_files(root: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Files under `root`, through links, with a suffix in any case. Hidden ones are litter."""
    if root.is_file():
        yield from [root] if root.suffix.lower() in suffixes else []
        return
    if isinstance(root, SelfPinned):
        paths = (path for path in root.rglob("*") if path.name.lower().endswith(suffixes))
        shown = (path for path in paths if "/." not in f"/{path.relative_to(root)}")
        yield from sorted((p for p in shown if p.is_file()), key=lambda p: (p.parent, p.name))
        return
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_unlistable):
        real = Path(folder).resolve()
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            if name.lower().endswith(suffixes):
                yield Path(folder, name)
            else:
                warn_of_lost_folder(folder, name)


def warn_of_lost_folder(parent: PathLike, name: str) -> None:
    if not _SUFFIX.search(name) and not (link := Path(parent, name)).exists():
        message = f"{link} links to nothing. If it is a folder of episodes, those are left out."
        warnings.warn(message, stacklevel=2)


def warn_of_dangling(*folders: Path) -> None:
    """For those that a dataset may do without."""
    for folder in folders:
        if not isinstance(folder, SelfPinned) and folder.is_symlink() and not folder.exists():
            warnings.warn(f"{folder} links to nothing, so what it held is left out.", stacklevel=2)


def files_in(folder: Path, pattern: str) -> list[Path]:
    """What a glob finds, in order, with its suffix in any case. Hidden names are litter."""
    stem, _, suffix = pattern.rpartition(".")
    found = folder.glob(f"{stem}.{'?' * len(suffix)}")
    return sorted(p for p in found if p.name[0] != "." and p.name.lower().endswith(suffix.lower()))


def as_spelled(path: Path) -> Path:
    """A file whose name a format fixes, as it is there: its suffix may be in upper case."""
    return spelling_there(path) or path


def spelling_there(path: Path) -> Path | None:
    if path.exists():
        return path
    upper = path.with_suffix(path.suffix.upper())
    return upper if upper.exists() else None


def is_there(path: Path) -> bool:
    """For a file that a dataset may do without. One whose link dangles was meant to be read."""
    if path.exists():
        return True
    if not isinstance(path, SelfPinned) and path.is_symlink():
        found, fix = (
            f"a link to {path.readlink()}, which is not there",
            "Fetch it, or remove the link.",
        )
        raise mismatch(path, "file", "its content", found, fix)
    return False


def _unlistable(error: OSError) -> None:
    raise mismatch(error.filename, "folder", "to list it", error.strerror, "Check its permissions.")


def stamps(paths: Iterable[Path]) -> list[Stamp | None]:
    """For each file, what changes when its content does."""
    return Pins().stamps(paths)


def refuse_lfs_pointer(path: Path, expected: str) -> None:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_HEADER)) == _LFS_HEADER:
            raise unreadable(path, expected, "a pointer")


def unreadable(
    path: Path, expected: str, cause: object, fix: str = "Copy it again, or leave it out."
) -> DatasetError:
    """The error for a file that its library rejects."""
    head = b""
    try:
        with path.open("rb") as file:
            head = file.read(len(_LFS_HEADER))
    except OSError as error:
        if error.errno != errno.EIO:
            fix = "Check the path and permissions."
            return mismatch(path, "file", expected, error.strerror, fix)
        cause = error
    # HDF5 gives the system's error only as text.
    if (failure := os.strerror(errno.EIO)) in str(cause):
        fix = "Try again. If it stays, check the disk or mount, and copy the file again."
        return mismatch(path, "file", "a read that succeeds", f"the error {failure!r}", fix)
    if head == _LFS_HEADER:
        return mismatch(path, "file", expected, "a Git LFS pointer", "Run `git lfs pull`.")
    found = f"one that cannot be read ({cause})"
    return mismatch(path, "file", expected, found, fix)


def inside(root: Path, relative: str) -> Path:
    """A path that a dataset's metadata names, which must not lead out of the dataset."""
    path = relative.replace("\\", "/")
    if _LEADS_OUT.search(path):
        raise mismatch(root, "metadata", "a path inside the dataset", repr(relative), "Correct it.")
    return root / path


def open_plainly(path: Path) -> io.RawIOBase:
    """Unbuffered, for a read on the way of every sample."""
    return path.open("rb", buffering=0) if isinstance(path, SelfPinned) else io.FileIO(path)


def for_library(path: Path) -> Any:
    """The path itself or, for an object in a store, a file that fetches only what is read."""
    return open_plainly(path) if isinstance(path, SelfPinned) else path


def read_spans(path: Path, spans: Iterable[Sequence[int]]) -> list[bytes]:
    """The bytes from each start up to each stop."""
    found = []
    try:
        with open_plainly(path) as file:
            for start, stop in spans:
                file.seek(start)
                found.append(file.read(stop - start))
                if len(found[-1]) != stop - start:
                    raise OSError(f"it ends before offset {stop}")
    except OSError as error:
        raise unreadable(path, "the file that was indexed", error) from error
    return found


def check_text_size(size: int) -> None:
    if size > MOST_TEXT_BYTES:
        raise OSError(f"{size:,} bytes is over the limit of {MOST_TEXT_BYTES:,} for metadata")


def read_metadata(path: Path) -> bytes:
    try:
        check_text_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, "UTF-8 or UTF-16 text", error) from error


def read_json(path: Path, decoder: type[json.JSONDecoder] = json.JSONDecoder) -> Any:
    """Parse JSON in UTF-8 or UTF-16, with or without a byte order mark."""
    content = read_metadata(path)
    try:
        return json.loads(content, cls=decoder)
    except (ValueError, RecursionError) as error:
        raise unreadable(path, "JSON", error) from error


class _Written(io.FileIO):
    """A thread syncs a long file as it grows, so that little is left to wait for at its end."""

    def __init__(self, path: Path, admit: Admit, synced_from: float) -> None:
        self._admit, self._synced_from, self._size = admit, synced_from, 0
        self._thread = ThreadPoolExecutor(1, "robofeed-sync")
        self._syncing: Future[None] | None = None
        super().__init__(path, "wb")

    def write(self, content: Any) -> int:
        with self._admit(memoryview(content).nbytes):
            self._size += (count := super().write(content))
        is_long = self._size > max(self._synced_from, _WRITE_BUFFER_BYTES)
        if is_long and (self._syncing is None or self._syncing.done()):
            self._await_sync()
            self._syncing = self._thread.submit(os.fsync, self.fileno())
        return count

    def sync(self) -> None:
        if self._size >= self._synced_from:
            self._await_sync()
            os.fsync(self.fileno())

    def close(self) -> None:
        self._thread.shutdown()
        super().close()

    def _await_sync(self) -> None:
        """The system reports a failed write to one sync only, so each one's result counts."""
        if self._syncing:
            self._syncing.result()


@contextmanager
def atomic_write(
    path: Path,
    meanwhile: Path | None = None,
    admit: Admit = nullcontext,
    synced_from: float = 0,
    buffer_bytes: int = _WRITE_BUFFER_BYTES,
) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. Until then it is in the folder `meanwhile`.

    A power cut may damage one of fewer bytes than `synced_from`, so its reader must check them all.
    """
    partial = (meanwhile or path.parent) / f"{path.name}.{uuid.uuid4().hex}.partial"
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        written = _Written(partial, admit, synced_from)
        with io.BufferedWriter(written, buffer_bytes) as file:
            yield file
            file.flush()
            written.sync()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
