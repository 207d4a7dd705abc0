"""Statistics, normalization, image work and deployment. Nothing here needs Lightning."""

from .crop_rotate_jitter import CropRotateJitter
from .features import FeatureTransform, RelativeActions, TrimIdle
from .fixed import ImageNetNormalize, Reorient
from .frames import FrameTransform
from .idle import DropIdle
from .normalizer import Normalizer
from .processor import Processor
from .stats_files import load_stats

__all__ = [
    "CropRotateJitter",
    "DropIdle",
    "FeatureTransform",
    "FrameTransform",
    "ImageNetNormalize",
    "Normalizer",
    "Processor",
    "RelativeActions",
    "Reorient",
    "TrimIdle",
    "load_stats",
]
