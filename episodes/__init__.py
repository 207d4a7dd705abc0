"""Episodes: the reader protocol, features, window arithmetic, splits and errors."""

from .catalog import Catalog
from .draws import Draws
from .errors import DatasetError
from .features import (
    ACTION,
    DONE,
    GOAL,
    LATENT,
    REWARD,
    STATE,
    TASK,
    TRUNCATED,
    Feature,
    camera_feature,
)
from .reader import Episode, Reader
from .trajectories import (
    TrajectoryDataset,
    TrajectorySubset,
    random_split_traj,
    split_traj_datasets,
)
from .windows import AnchorRanges, Anchors, Window, history

__all__ = [
    "ACTION",
    "DONE",
    "GOAL",
    "LATENT",
    "REWARD",
    "STATE",
    "TASK",
    "TRUNCATED",
    "AnchorRanges",
    "Anchors",
    "Catalog",
    "DatasetError",
    "Draws",
    "Episode",
    "Feature",
    "Reader",
    "TrajectoryDataset",
    "TrajectorySubset",
    "Window",
    "camera_feature",
    "history",
    "random_split_traj",
    "split_traj_datasets",
]
