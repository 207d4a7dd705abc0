"""Collators: which steps form a sample, and the batch that a model expects."""

from ..episodes import AnchorRanges, Anchors, Window, history
from .act import ActCollator
from .base import Collator, Samples
from .gr00t import Gr00tCollator
from .horizon import HorizonCollator
from .lerobot import LeRobotCollator
from .maskgit import MaskGitCollator
from .openpi import OpenPiCollator
from .openvla import OpenVlaCollator
from .sequence import Batch, SequenceCollator, Transition, TransitionCollator, TransitionWithReturn
from .slice import SliceCollator
from .window import WindowCollator

__all__ = [
    "ActCollator",
    "AnchorRanges",
    "Anchors",
    "Batch",
    "Collator",
    "Gr00tCollator",
    "HorizonCollator",
    "LeRobotCollator",
    "MaskGitCollator",
    "OpenPiCollator",
    "OpenVlaCollator",
    "Samples",
    "SequenceCollator",
    "SliceCollator",
    "Transition",
    "TransitionCollator",
    "TransitionWithReturn",
    "Window",
    "WindowCollator",
    "history",
]
