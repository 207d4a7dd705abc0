"""ALOHA and ACT recordings."""

from .reader import AlohaReader, BaseAction, ChannelOrder

__all__ = ["AlohaReader", "BaseAction", "ChannelOrder"]
