"""The file of labels that the page edits, which other tabs, processes and people may edit too."""

import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..episodes.errors import DatasetError, mismatch
from ..episodes.pins import Stamp
from ..formats.enclosing import holder_of
from ..storage.files import atomic_write, read_metadata, stamps
from ..storage.labels import NOTE, Labels, as_id
from ..storage.spreadsheets import edited_csv

FIELDS = ("keep", "score", NOTE)
MOST_NOTE_LETTERS = 2000
_LOCK_SECONDS = 10


class Conflict(DatasetError):
    """The note that an edit began from has changed since."""

    def __init__(self, note: str | None) -> None:
        super().__init__("The note was changed elsewhere while you were writing.")
        self.note = note


class LabelFile:
    """Each change is made to the file as it is then, under a lock. The first one creates it."""

    def __init__(self, path: Path, roots: Iterable[Path]) -> None:
        if root := holder_of(path, roots):
            expected, fix = f"a file outside the dataset {root}", "Name another with --labels."
            raise mismatch(path, "labels", expected, "one inside it", fix)
        if path.suffix.lower() != ".csv":
            fix = "Name another with --labels."
            raise mismatch(path, "labels", "a name that ends in .csv", repr(path.name), fix)
        self.path, self._target = path, path.resolve()
        self._last: tuple[Stamp | None, bytes, Labels] | None = None
        self.read()

    @property
    def stamp(self) -> Stamp | None:
        return stamps([self._target])[0]

    def read(self) -> Labels:
        """The same object for as long as the file's content stays the same."""
        stamp, last = self.stamp, self._last
        if last is None or last[0] != stamp:
            self._last = last = stamp, (content := self._content()), self._parsed(content)
        return last[2]

    def of(self, episode_id: str) -> dict[str, Any]:
        return _fields(self.read(), episode_id)

    def set(self, episode_id: str, field: str, value: Any, was: str | None = None) -> None:
        """Change one cell. A note is replaced only if it still is what it `was`."""
        _check(field, value)
        try:
            self._target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._target.with_name(f".{self._target.name}.lock"), _LOCK_SECONDS):
                self._edit(episode_id, field, value, was)
        except Timeout as error:
            raise DatasetError(f"{self.path}: another program keeps it locked.") from error
        except OSError as error:
            raise DatasetError(f"{self.path}: cannot be saved: {error.strerror}.") from error

    def _edit(self, episode_id: str, field: str, value: Any, was: str | None) -> None:
        before = self._parsed(content := self._content())
        if field == NOTE and (now := _fields(before, episode_id)[NOTE]) not in (was or None, value):
            raise Conflict(now)
        cell = "" if value is None else str(value)
        if isinstance(value, bool):
            # Beside ones and zeros, a word would turn the whole column into text.
            has_digits = type(next(iter(before.columns.get(field, {}).values()), None)) in (
                int,
                float,
            )
            cell = str(int(value)) if has_digits else cell.lower()
        cells = dict.fromkeys(FIELDS) | {"id": episode_id, field: cell.replace("\r", "")}
        content = edited_csv(self.path, content, "id", cells, as_id)
        self._check_reads_back(before, after := self._parsed(content), episode_id, field, value)
        mode = self._target.stat().st_mode if self._target.exists() else None
        if mode is not None and not (mode & 0o222 and os.access(self._target, os.W_OK)):
            raise PermissionError(0, "It is read-only")
        with atomic_write(self._target) as file:
            file.write(content)
            if mode is not None:
                Path(file.name).chmod(stat.S_IMODE(mode))
        self._last = self.stamp, content, after

    def _check_reads_back(
        self, before: Labels, after: Labels, episode_id: str, field: str, value: Any
    ) -> None:
        found = after.columns[field].get(episode_id)
        changed = [n for n, own in before.columns.items() if n != field and own != after.columns[n]]
        if changed or (found != value and field != NOTE) or episode_id not in after.ids:
            expected, fix = f"to read {value!r} back", "Rename the column, or use another file."
            found = (
                f"that {changed} would change" if changed else f"{found!r} among its other values"
            )
            raise mismatch(self.path, repr(field), expected, found, fix)

    def _content(self) -> bytes:
        content = read_metadata(self._target) if self._target.exists() else b""
        return content or "id\r\n".encode("utf-8-sig")

    def _parsed(self, content: bytes) -> Labels:
        last = self._last
        return last[2] if last and last[1] == content else Labels.of_csv(self.path, content)


def _fields(labels: Labels, episode_id: str) -> dict[str, Any]:
    return {field: labels.columns.get(field, {}).get(episode_id) for field in FIELDS}


def _check(field: str, value: Any) -> None:
    is_note = type(value) is str and len(value) <= MOST_NOTE_LETTERS and "\0" not in value
    expected, fits = {
        "keep": ("true or false", type(value) is bool),
        "score": ("a whole number from 1 to 5", type(value) is int and 1 <= value <= 5),
        NOTE: (f"text of up to {MOST_NOTE_LETTERS:,} characters", is_note),
    }.get(field, (f"one of {FIELDS}", None))
    if fits is None or not (fits or value is None):
        raise DatasetError(f"{field}: expected {expected}, found {value!r:.60}.")


def names_labels(where: str) -> bool:
    """Whether a condition uses one of the viewer's own columns, outside of quoted text."""
    return not set(re.findall(r"'[^']*'|\w+", where.lower())).isdisjoint(FIELDS)
