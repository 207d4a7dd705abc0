"""What the formats share that keep each episode in a group of an HDF5 file."""

from .layout import (
    episode_group,
    served_dtype,
    survey_arrays,
    survey_transitions,
    without_linked_groups,
)
from .reader import GroupReader

__all__ = [
    "GroupReader",
    "episode_group",
    "served_dtype",
    "survey_arrays",
    "survey_transitions",
    "without_linked_groups",
]
