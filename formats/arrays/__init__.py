"""One HDF5 or .npz file for each episode, with any names."""

from .contents import SUFFIXES
from .reader import ArraysReader, ChannelOrder

__all__ = ["SUFFIXES", "ArraysReader", "ChannelOrder"]
