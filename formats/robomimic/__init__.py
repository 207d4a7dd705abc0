"""robomimic, MimicGen, LIBERO and Isaac Lab demonstrations."""

from .reader import Orientation, RobomimicReader

__all__ = ["Orientation", "RobomimicReader"]
