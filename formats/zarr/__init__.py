"""Diffusion Policy replay buffers."""

from .reader import MissingChunks, PushTState, ZarrReader

__all__ = ["MissingChunks", "PushTState", "ZarrReader"]
