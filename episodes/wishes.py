"""What a user has asked of a reader, and what a reader can show to one who has yet to ask."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Wishes(NamedTuple):
    """Options that all formats share, for a reader whose episodes depend on them."""

    keys: Mapping[str, str | Sequence[str]] = {}
    cameras: Sequence[str | int] | None = None
    skip_broken: bool = False

    def only_key(self, name: str) -> str:
        """The stored key that `keys` gives a feature, or nothing unless there is just one."""
        given = self.keys.get(name)
        given = given[0] if isinstance(given, list) and len(given) == 1 else given
        return given if isinstance(given, str) else ""


class Overview(NamedTuple):
    """A table of all that an episode stores, and the options that the reader proposes for it."""

    title: str
    rows: list[dict[str, Any]]
    options: dict[str, Any]
