"""LeRobot datasets, on disk or on the Hugging Face Hub."""

from typing import Any

from ..formats.lerobot import LeRobotReader
from ..formats.source import Roots
from .base import FormatDataModule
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
        self.repo_id, self.revision = repo_id, revision
        super().__init__(root=root or [], **kwargs)
