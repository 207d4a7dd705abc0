"""A small simulated task and a small policy, so that everything runs offline."""

from .policy import Policy

__all__ = ["Policy"]
