"""A new dataset's folder, which shows nothing until all of it is written."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from ..episodes.errors import listing, mismatch
from .cache import digest
from .files import atomic_write, read_json

UNFINISHED = ".unfinished"
_PLAN, _LOCK, _COMPLETE = "plan.json", "lock", "complete"
_NEW_FOLDER = "Name a new or empty folder."


@dataclass(frozen=True)
class Staging:
    """Where one plan's files wait. Any process may write a part, and more than once."""

    folder: Path

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """A file of the dataset, by its path there."""
        (path := self.folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, self.folder / "partial") as file:
            yield file

    def finish_part(self, number: int, names: Sequence[str], result: Any) -> None:
        """Record that these files are written, with JSON data about them."""
        with atomic_write(self._record(number), self.folder / "partial") as file:
            file.write(json.dumps({"sizes": self._sizes(names), "result": result}).encode())

    def has_part(self, number: int) -> bool:
        try:
            sizes = json.loads(self._record(number).read_bytes())["sizes"]
            return sizes == self._sizes(sizes)
        except FileNotFoundError:
            return False

    def result_of(self, number: int) -> Any:
        return json.loads(self._record(number).read_bytes())["result"]

    @property
    def is_complete(self) -> bool:
        """Whether all that is left is to move the files into place."""
        return (self.folder / _COMPLETE).exists()

    def _record(self, number: int) -> Path:
        return self.folder / f"{number}.part"

    def _sizes(self, names: Sequence[str]) -> dict[str, int]:
        return {name: (self.folder / "files" / name).stat().st_size for name in names}


def refuse_used(out: Path) -> None:
    """Hidden names, such as a repository's, are never written over and may stay."""
    if out.exists() and not out.is_dir():
        raise mismatch(out, "out", "a folder", "a file", _NEW_FOLDER)
    names = sorted(path.name for path in out.glob("[!.]*") if path.name != "lost+found")
    if names and not any((out / UNFINISHED).glob(f"*/{_COMPLETE}")):
        raise mismatch(out, "out", "no files", listing(names), _NEW_FOLDER)


@contextmanager
def staged(out: Path, plan: Mapping[str, object], marker: str) -> Iterator[Staging]:
    """Go on from what an earlier run of this plan has left. At the end, the files move into `out`.

    Args:
        plan: JSON data for all that the files follow from, under names for a message.
        marker: The top folder that makes the others a dataset, and so moves last.
    """
    refuse_used(out)
    (hidden := out / UNFINISHED).mkdir(parents=True, exist_ok=True)
    digests = {what: digest(facts) for what, facts in plan.items()}
    # Under its own name, so that a worker that has outlived another plan's run does no harm.
    staging = Staging(hidden / digest(digests))
    try:
        lock = FileLock(hidden / _LOCK).acquire(blocking=False)
    except Timeout:
        fix = "Wait for it, or stop it and its workers."
        raise mismatch(out, "out", "one export at a time", "another running", fix) from None
    with lock:
        refuse_used(out)
        _clear_others(hidden, staging.folder, digests)
        shutil.rmtree(staging.folder / "partial", ignore_errors=True)
        with atomic_write(staging.folder / _PLAN) as file:
            file.write(json.dumps(digests).encode())
        yield staging
        (staging.folder / _COMPLETE).touch()
        for path in sorted((staging.folder / "files").glob("*"), key=lambda p: p.name == marker):
            path.rename(out / path.name)
    shutil.rmtree(hidden, ignore_errors=True)


def _clear_others(hidden: Path, own: Path, digests: Mapping[str, str]) -> None:
    for path in (path for path in hidden.glob(f"*/{_PLAN}") if path.parent != own):
        if any(path.parent.glob("*.part")):
            then = read_json(path)
            changed = " and ".join(what for what in digests if then.get(what) != digests[what])
            fix = f"Go on as it began, or delete {hidden} to start again."
            expected, found = "the unfinished export's data and options", f"a change of {changed}"
            raise mismatch(hidden.parent, "out", expected, found, fix)
        shutil.rmtree(path.parent)
