"""What readers, collators and transforms share: the cache, gathering, codecs, safe unpickling."""

from .cache import Cache
from .store import EpisodeStore

__all__ = ["Cache", "EpisodeStore"]
