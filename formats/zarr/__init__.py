"""Diffusion Policy replay buffers."""

from .reader import MissingChunks, ZarrReader

__all__ = ["MissingChunks", "ZarrReader"]
