"""Collators: which steps form a sample, and the batch that a model expects."""

from ..episodes import AnchorRanges, Anchors, Window, history
from .act import ActCollator
from .base import Collator, Samples
from .horizon import HorizonCollator
from .lerobot import LeRobotCollator
from .maskgit import MaskGitCollator
from .sequence import Batch, SequenceCollator, Transition, TransitionCollator, TransitionWithReturn
from .slice import SliceCollator
from .vla import Gr00tCollator, OpenPiCollator, OpenVlaCollator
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
