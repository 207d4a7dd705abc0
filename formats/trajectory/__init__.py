"""The DynaMo family's folders, and users' own trajectory datasets."""

from .reader import TrajectoryReader

__all__ = ["TrajectoryReader"]
