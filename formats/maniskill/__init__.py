"""ManiSkill's trajectory files."""

from .reader import ManiSkillReader

__all__ = ["ManiSkillReader"]
