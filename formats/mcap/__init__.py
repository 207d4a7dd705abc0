"""ROS 2 bags and MCAP files."""

from .grid import DEFAULT_FPS, DEFAULT_MAX_AGE, MaxAge
from .reader import McapReader

__all__ = ["DEFAULT_FPS", "DEFAULT_MAX_AGE", "MaxAge", "McapReader"]
