"""robomimic, MimicGen, LIBERO and Isaac Lab demonstrations."""

from .reader import RobomimicReader

__all__ = ["RobomimicReader"]
