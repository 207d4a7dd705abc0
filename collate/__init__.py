"""Collators: which steps form a sample, and the batch that a model expects."""

from ..episodes import AnchorRanges, Anchors, Window, history
from .act import ActCollator
from .base import Collator, Samples
from .window import WindowCollator

__all__ = [
    "ActCollator",
    "AnchorRanges",
    "Anchors",
    "Collator",
    "Samples",
    "Window",
    "WindowCollator",
    "history",
]
