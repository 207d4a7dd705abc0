"""One LightningDataModule per format. Importing this makes them known to any LightningCLI."""

from .aloha import AlohaDataModule
from .base import FormatDataModule
from .normalization_mixin import NormalizationMixin
from .registry import create, detect
from .robot import RobotDataModule
from .transform_mixin import TransformMixin
from .zarr import ZarrDataModule

__all__ = [
    "AlohaDataModule",
    "FormatDataModule",
    "NormalizationMixin",
    "RobotDataModule",
    "TransformMixin",
    "ZarrDataModule",
    "create",
    "detect",
]
