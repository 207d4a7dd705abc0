"""Statistics, normalization and image work. Nothing here needs Lightning."""

from .crop_rotate_jitter import CropRotateJitter
from .frames import FrameTransform
from .normalizer import Normalizer
from .stats_files import load_stats

__all__ = ["CropRotateJitter", "FrameTransform", "Normalizer", "load_stats"]
