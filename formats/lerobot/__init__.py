"""LeRobot datasets."""

from .reader import LeRobotReader

__all__ = ["LeRobotReader"]
