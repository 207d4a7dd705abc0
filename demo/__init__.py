"""A small simulated task and a small policy, so that everything runs offline."""

from .policy import Keypoints, Policy
from .task import PickAndPlace

__all__ = ["Keypoints", "PickAndPlace", "Policy"]
