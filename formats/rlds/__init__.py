"""RLDS and Open X-Embodiment shards."""

from .reader import RldsReader

__all__ = ["RldsReader"]
