"""What the formats share that keep each episode in a group of an HDF5 file."""

from .layout import feature_of, survey_arrays, survey_transitions
from .reader import GroupReader

__all__ = ["GroupReader", "feature_of", "survey_arrays", "survey_transitions"]
