"""Options in, batches out. Nothing here needs Lightning."""

from .feed import Feed
from .mixed_feed import MixedFeed

__all__ = ["Feed", "MixedFeed"]
