"""One LightningDataModule per format. Importing this makes them known to any LightningCLI."""

from .aloha import AlohaDataModule
from .base import FormatDataModule
from .memmap import MemmapDataModule
from .mixture import MixtureDataModule
from .normalization_mixin import NormalizationMixin
from .registry import create, detect
from .robot import RobotDataModule
from .stitched import StitchedDataModule
from .trajectory import TrajectoryDataModule
from .transform_mixin import TransformMixin
from .zarr import ZarrDataModule

__all__ = [
    "AlohaDataModule",
    "FormatDataModule",
    "MemmapDataModule",
    "MixtureDataModule",
    "NormalizationMixin",
    "RobotDataModule",
    "StitchedDataModule",
    "TrajectoryDataModule",
    "TransformMixin",
    "ZarrDataModule",
    "create",
    "detect",
]
