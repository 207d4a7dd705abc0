"""ManiSkill's trajectories."""

from ..formats.maniskill import ManiSkillReader
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class ManiSkillDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """HDF5 files of `traj_<i>` groups, with their JSON. `root` is a file, or a folder of them."""

    reader_class = ManiSkillReader
