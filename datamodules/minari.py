"""Minari's offline RL datasets."""

from ..formats.minari import MinariReader
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .transform_mixin import TransformMixin


class MinariDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    """A Minari dataset in HDF5, arrow or parquet. `root` is the folder that holds `data/`."""

    reader_class = MinariReader
