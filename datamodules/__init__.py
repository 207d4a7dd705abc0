"""One LightningDataModule per format. Importing this makes them known to any LightningCLI."""

from .aloha import AlohaDataModule
from .arrays import ArraysDataModule
from .base import FormatDataModule
from .d4rl import D4rlDataModule
from .hooks import RobotDataModule
from .lerobot import LeRobotDataModule
from .maniskill import ManiSkillDataModule
from .mcap import McapDataModule
from .memmap import MemmapDataModule
from .minari import MinariDataModule
from .mixture import MixtureDataModule
from .normalization_mixin import NormalizationMixin
from .registry import create, detect
from .rlds import RldsDataModule
from .robomimic import RobomimicDataModule
from .stitched import StitchedDataModule
from .trajectory import TrajectoryDataModule
from .transform_mixin import TransformMixin
from .zarr import ZarrDataModule

__all__ = [
    "AlohaDataModule",
    "ArraysDataModule",
    "D4rlDataModule",
    "FormatDataModule",
    "LeRobotDataModule",
    "ManiSkillDataModule",
    "McapDataModule",
    "MemmapDataModule",
    "MinariDataModule",
    "MixtureDataModule",
    "NormalizationMixin",
    "RldsDataModule",
    "RobomimicDataModule",
    "RobotDataModule",
    "StitchedDataModule",
    "TrajectoryDataModule",
    "TransformMixin",
    "ZarrDataModule",
    "create",
    "detect",
]
