"""DPPO's stitched trajectories."""

from .reader import StitchedReader

__all__ = ["StitchedReader"]
