"""D4RL's and OGBench's flat arrays."""

from .file import Layout
from .reader import D4rlReader

__all__ = ["D4rlReader", "Layout"]
