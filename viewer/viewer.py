"""All that the page can ask about one feed, without HTTP."""

import re
from pathlib import Path
from typing import Any

from ..episodes import DatasetError
from ..episodes.cached import cached
from ..episodes.selection import all_ids
from ..formats.enclosing import holder_of
from ..pipeline import Feed, MixedFeed
from ..storage.cache import digest
from ..storage.files import PathLike, expand, on_disk
from ..storage.labels import Labels
from ..storage.remote.secrets import scrubbed
from .checking import Checking
from .episodes import Dataset, Episode, feeds_in, find
from .labelling import LabelFile, names_labels
from .listing import Listing
from .samples import Sampler
from .values import plain


class Viewer:
    """Opens the episodes and builds their table.

    Args:
        labels: The CSV to edit. Default: the feed's `labels` if that is one, else a file in the
            working folder that is named after the dataset.
    """

    def __init__(self, feed: Feed | MixedFeed, labels: PathLike | None = None) -> None:
        given, where = feed.options.labels, feed.options.where
        if labels is None and given is not None and str(given).lower().endswith(".csv"):
            labels = given
        is_given = labels is not None and given is not None and expand(given) == expand(labels)
        if is_given and labels and not expand(labels).exists():
            # A filter on labels that nobody has made yet leaves nothing out.
            needs_them = isinstance(where, str) and names_labels(where)
            feed = feed.with_options(labels=None, where=None if needs_them else where)
        self._datasets = [Dataset(name, own) for name, own in feeds_in(feed).items()]
        roots = [reader.root for dataset in self._datasets for reader in dataset.stored.readers]
        # Two parts of a path, since the last is often just `data`.
        names = [own.name for own in self._datasets if own.name]
        names = names or ["/".join(root.parts[1:][-2:]) for root in roots]
        self.title = " + ".join(names[:3]) + f" + {len(names) - 3} more" * (len(names) > 3)
        self.labels = LabelFile(
            on_disk(labels or _default_labels(self.title, roots), "labels"), roots
        )
        self.listing = Listing(feed, self._datasets, self.labels, where)
        self.checking, self.sampler = Checking(self._datasets), Sampler(feed)
        self._noticed: tuple[list[str], str | None] = [], None
        self._notice(self.labels.read())

    def episode(self, episode_id: str) -> Episode:
        return find(self._datasets, episode_id)

    def status(self) -> dict[str, Any]:
        """What other tabs and programs may change."""
        labels = {"path": str(self.labels.path), "version": str(self.labels.stamp)}
        try:
            notice = self._notice(self.labels.read())
        except DatasetError as error:
            notice, labels["error"] = None, str(error)
        about = {"title": self.title, "notice": notice}
        return about | {"labels": labels, "check": self.checking.progress()}

    def page(self, where: str, sort: str, number: int) -> dict[str, Any]:
        page = self.listing.page(where, sort, number)
        return page | {"problems": [self.problems(row[0]) for row in page["rows"]]}

    def as_config(self, where: str) -> dict[str, Any]:
        def has_error(episode_id: str) -> bool:
            return any(each["severity"] == "error" for each in self.problems(episode_id))

        return self.listing.as_config(where, has_error)

    def problems(self, episode_id: str) -> list[dict[str, Any]]:
        """That an episode does not open is known before any check."""
        episode = self.episode(episode_id)
        if (why := episode.dataset.broken.get(episode.own_id)) is None:
            return self.checking.of(episode_id)
        return [{"severity": "error", "kind": "unreadable", "message": why}]

    def describe(self, episode_id: str, where: str, sort: str, lists: bool) -> dict[str, Any]:
        episode = self.episode(episode_id)
        try:
            around = self.listing.around(episode_id, where, sort, lists)
        except DatasetError:  # The table shows what is wrong with the filter.
            around = self.listing.around(episode_id, "", sort, lists)
        try:
            return around | episode.describe()
        except DatasetError as error:
            return around | {"error": str(error)}

    def labels_of(self, episode_id: str) -> dict[str, Any]:
        return {field: plain(value) for field, value in self.labels.of(episode_id).items()}

    def without_secrets(self, message: str) -> str:
        for options in (dataset.feed.options.storage_options for dataset in self._datasets):
            message = scrubbed(message, options) if options else message
        return message

    def _notice(self, labels: Labels) -> str | None:
        """A spreadsheet may respell ids at any time, and a user may correct them."""
        if (last := self._noticed)[0] != labels.ids:
            self._noticed = last = labels.ids, self._strangers_in(labels)
        return last[1]

    @cached
    def _known_ids(self) -> set[str]:
        return {own.prefix + i for own in self._datasets for i in all_ids(own.stored.readers)}

    def _strangers_in(self, labels: Labels) -> str | None:
        """Rows of another dataset stay in the file, but `labels` will refuse them."""
        shown = [own.prefix + i for own in self._datasets for i in own.places]
        try:
            labels.check_ids(shown, lambda: self._known_ids)
        except DatasetError as error:
            return f"Training would refuse these labels. {error}"
        return None


def _default_labels(title: str, roots: list[Path]) -> Path:
    """Many datasets have the same ids, so each gets a file of its own."""
    place = digest([str(root.resolve()) for root in roots])[:6]
    path = expand(re.sub(r"[^\w.]+", "-", title).strip("-.")[-100:] + f"-{place}.labels.csv")
    return root.resolve().parent / path.name if (root := holder_of(path, roots)) else path
