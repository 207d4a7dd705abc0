"""LeRobot datasets, on disk or on the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from ..episodes import DatasetError, Reader
from ..episodes.errors import import_extra
from ..formats.lerobot import LeRobotReader
from .base import FormatDataModule, Roots
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class LeRobotDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """LeRobot v2.0, v2.1 and v3.0. Needs the `lerobot` extra, but not the lerobot package.

    Args:
        root: The folder above `meta/`, or a list of them.
        repo_id: In place of `root`: a Hub dataset, which `prepare_data` downloads into the Hub's cache.
        revision: Its branch, tag or commit.
    """

    reader_class = LeRobotReader

    def __init__(
        self,
        root: Roots | None = None,
        *,
        repo_id: str | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(root=root or [], **kwargs)
        if (root is None) == (repo_id is None):
            raise DatasetError(
                f"Expected `root` or `repo_id`, found {'both' if repo_id else 'neither'}."
            )
        self.repo_id, self.revision = repo_id, revision

    def open_reader(self, root: Path) -> LeRobotReader:
        return LeRobotReader(root, self._cache)

    def _open_readers(self, roots: Roots, option: str) -> list[Reader]:
        return super()._open_readers(
            self._download() if self.repo_id and option == "root" else roots, option
        )

    def _download(self) -> str:
        hub = import_extra("huggingface_hub", "lerobot")
        try:
            return hub.snapshot_download(self.repo_id, repo_type="dataset", revision=self.revision)
        except Exception as error:  # The HTTP library's own errors pass through the Hub's.
            raise DatasetError(
                f"repo_id: expected the dataset {self.repo_id!r} on the Hub or in its cache, found "
                f"{' '.join(str(error).split())} Check the name, the connection and your access."
            ) from error
