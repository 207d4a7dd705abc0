"""Minari's datasets."""

from .reader import MinariReader

__all__ = ["MinariReader"]
