"""Datasets on the Hugging Face Hub, whose files are fetched as they turn out to be needed."""

import glob
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ...episodes.errors import DatasetError, import_extra

_snapshots: dict[Path, "Snapshot"] = {}


@dataclass(frozen=True)
class Snapshot:
    repo_id: str
    revision: str | None
    folder: Path
    _asked: set[str] = field(default_factory=set)

    def fetch(
        self, files: Iterable[Sequence[str]], known: Callable[[], Iterable[str]] = tuple
    ) -> None:
        """Get files, under whichever of their names the Hub has. `known` gives those of all files."""
        files = set(map(tuple, files))
        absent = (own for own in files if not any((self.folder / n).exists() for n in own))
        if not (missing := {name for own in absent for name in own} - self._asked):
            return
        names = {name for own in files for name in own}
        # The Hub's client tries each pattern on each file, so a whole folder becomes one pattern.
        folders = {_folder(name) for name in known() if name in names} - {"."}
        folders -= {_folder(name) for name in known() if name not in names}
        self.fetch_matching(
            {
                f"{glob.escape(f)}/*" if (f := _folder(n)) in folders else glob.escape(n)
                for n in missing
            }
        )
        self._asked.update(missing)

    def fetch_matching(self, patterns: Iterable[str]) -> None:
        _download(self.repo_id, self.revision, sorted(patterns))


def fetch_metadata(repo_id: str, revision: str | None) -> Path:
    folder = _download(repo_id, revision, ["meta/*"])
    # A branch may move on before the other files are fetched.
    is_commit = re.fullmatch("[0-9a-f]{40}", folder.name)
    _snapshots[folder] = Snapshot(repo_id, folder.name if is_commit else revision, folder)
    return folder


def snapshot_at(root: Path) -> Snapshot | None:
    """The one that `fetch_metadata` has begun there, if any."""
    return _snapshots.get(root)


def _folder(name: str) -> str:
    return str(PurePosixPath(name).parent)


def _download(repo_id: str, revision: str | None, patterns: list[str]) -> Path:
    download = import_extra("huggingface_hub", "lerobot").snapshot_download
    try:
        return Path(
            download(repo_id, repo_type="dataset", revision=revision, allow_patterns=patterns)
        )
    except Exception as error:  # The HTTP library's own errors pass through the Hub's.
        raise DatasetError(
            f"repo_id: expected the dataset {repo_id!r} on the Hub or in its cache, found "
            f"{' '.join(str(error).split())} Check the name, the connection and your access."
        ) from error
