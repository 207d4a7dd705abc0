"""Statistics, normalization, image work and deployment. Nothing here needs Lightning."""

from .crop_rotate_jitter import CenterCrop, CropRotateJitter
from .features import FeatureTransform, RelativeActions, TrimIdle
from .fixed import ImageNetNormalize, Reorient
from .frames import FrameTransform
from .idle import DropIdle
from .noise import StateNoise
from .normalizer import Normalizer
from .poses import ConvertRotation, RelativePoses
from .processor import Processor
from .runner import Runner
from .stats_files import load_stats

__all__ = [
    "CenterCrop",
    "ConvertRotation",
    "CropRotateJitter",
    "DropIdle",
    "FeatureTransform",
    "FrameTransform",
    "ImageNetNormalize",
    "Normalizer",
    "Processor",
    "RelativeActions",
    "RelativePoses",
    "Reorient",
    "Runner",
    "StateNoise",
    "TrimIdle",
    "load_stats",
]
