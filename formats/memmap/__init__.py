"""HMA and 1X folders."""

from .reader import MemmapReader

__all__ = ["MemmapReader"]
