"""Which episodes of which roots make up a dataset, and their order."""

import logging
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise

import numpy as np

from .entries import Entries, Entry
from .errors import DatasetError, check_at_least, listing, mismatch, suggestion
from .listed import listed_by, natural_key, prefixes_of
from .progress import with_progress
from .reader import Episode, Reader

__all__ = ["Entry", "Opened", "Patterns", "Selection", "all_ids", "natural_key"]

log = logging.getLogger(__name__)

MOST_STEPS = 10**9

Patterns = str | int | Sequence[str | int]


@dataclass(frozen=True)
class Selection:
    """Chooses episodes by id, so that one that is left out is never opened.

    Attributes:
        broken: Episodes that are known to be broken, with the reason.
        steps_lost: How many steps of each episode will be cut off.
        among: If given, no other id counts.
        sieve: Narrows the opened episodes before `max_episodes` does. It is told `skip_broken`.
    """

    include: Patterns | Callable[[str], bool] | None = None
    exclude: Patterns | None = None
    max_episodes: int | None = None
    skip_broken: bool = False
    broken: Mapping[str, str] = field(default_factory=dict)
    steps_lost: int = 0
    among: Collection[str] | None = None
    sieve: Callable[[Entries, bool], Entries] | None = None

    def __post_init__(self) -> None:
        check_at_least(1, max_episodes=self.max_episodes)

    def choose(self, readers: Sequence[Reader]) -> tuple[Entries, dict[str, str]]:
        """The chosen episodes in natural order, and the broken ones that were skipped, with why."""
        listed, broken = listed_by(readers), dict(self.broken)
        wanted = listed
        if len(ids := self._filter(listed.ids)) < len(listed):
            wanted = listed.take(np.flatnonzero(_are_among(listed.ids, set(ids))))
        most = None if self.sieve else self.max_episodes
        entries, skipped = self._open(wanted, most, broken)
        # Whoever asks for certain episodes does not miss the others.
        wants_all = self.include is None and len(entries) != most
        unlisted = {
            prefix + name: why
            for reader, prefix, _ in listed.origins * wants_all
            for name, why in reader.unlisted_episodes().items()
        }
        for name in self._filter(list(unlisted)):
            if not self.skip_broken:
                raise DatasetError(f"{unlisted[name]} Or set skip_broken, or exclude {name!r}.")
            broken[name] = unlisted[name]
        if self.include is not None or self.exclude is not None:
            self._warn_of_idle_patterns([*listed.ids, *unlisted])
        steps = "steps" + " after `shift`" * bool(self.steps_lost)
        if skipped:
            log.warning("Skipped %d that hold no %s: %s", len(skipped), steps, listing(skipped))
        if not entries:
            # What is wrong with a listed episode says more than a file that lists none.
            reasons = [broken[name] for name in listed.ids if name in broken] or [*broken.values()]
            raise DatasetError(
                f"{', '.join(str(reader.root) for reader in readers)}: expected at least one "
                f"episode with {steps}, found none among {listing(listed.ids)} with "
                f"include={self.include!r} and exclude={self.exclude!r}. Check those and the root."
                + "".join(f" The first is broken: {why}" for why in reasons[:1])
            )
        if self.sieve:
            entries = self.sieve(entries, self.skip_broken)
            if self.max_episodes is not None:
                entries = entries.take(np.sort(_interleaved(entries.splits)[: self.max_episodes]))
        return entries, broken

    def _open(
        self, wanted: Entries, most: int | None, broken: dict[str, str]
    ) -> tuple[Entries, list[str]]:
        """Those that hold steps, and the ids of the others. It adds to `broken`."""
        queue = _interleaved(wanted.splits) if most else np.arange(len(wanted))
        first = queue[:most]
        cuts = (np.flatnonzero(np.diff(wanted.owners[first])) + 1).tolist()
        for start, stop in pairwise([0, *cuts, len(first)] if len(first) else []):
            reader = wanted.origins[wanted.owners[first[start]]].reader
            reader.prepare_episodes(wanted.local_ids(first[start:stop]))
        if broken:
            is_broken = _are_among(wanted.ids, broken)
            queue, first = queue[~is_broken[queue]], first[~is_broken[first]]
        for owner, (_, _, bulk) in enumerate(wanted.origins):
            if bulk and len(own := first[wanted.owners[first] == owner]):
                wanted.lengths[own] = bulk.describe(wanted.rows[own])
        is_chosen = (wanted.lengths > self.steps_lost) & (wanted.lengths <= MOST_STEPS)
        count, skipped = int(is_chosen.sum()), []
        others, pinned = queue[~is_chosen[queue]], None
        pairs = zip(others.tolist(), wanted.owners[others].tolist(), strict=True)
        for place, owner in with_progress(pairs, "Opening", total=len(others)):
            if count == most:
                break
            episode_id, (reader, prefix, _) = wanted.ids[place], wanted.origins[owner]
            try:
                episode = _within_limits(reader.describe(episode_id[len(prefix) :]))
            except DatasetError as error:
                if not self.skip_broken:
                    raise
                broken[episode_id] = str(error)
                continue
            if episode is None or episode.length <= self.steps_lost:
                skipped.append(episode_id)
                continue
            if episode.path is not pinned:
                reader.pins.stamp(pinned := episode.path)
            wanted.described[place] = Entry(episode_id, wanted.splits.item(place), reader, episode)
            wanted.lengths[place], is_chosen[place], count = episode.length, True, count + 1
        return wanted.take(np.flatnonzero(is_chosen)), skipped

    def _filter(self, ids: list[str]) -> list[str]:
        ids = ids if self.among is None else list(filter(self.among.__contains__, ids))
        excluded = _matching(self.exclude, ids) if self.exclude is not None else ()
        if callable(self.include):
            ids = list(filter(self.include, ids))
        elif self.include is not None:
            ids = list(filter(_matching(self.include, ids).__contains__, ids))
        return [episode_id for episode_id in ids if episode_id not in excluded] if excluded else ids

    def _warn_of_idle_patterns(self, ids: list[str]) -> None:
        known = set(ids)
        for option, given in (("exclude", self.exclude), ("include", self.include)):
            for pattern in [] if callable(given) else spelled_patterns(given):
                if pattern not in known and not any(fnmatchcase(i, pattern) for i in ids):
                    near = suggestion(pattern, ids)
                    warnings.warn(
                        f"{option}: {pattern!r} matches no episode id.{near}", stacklevel=2
                    )


@dataclass(frozen=True)
class Opened:
    """In place of a `Selection`: episodes that one has opened already."""

    entries: Sequence[Entry]

    def choose(self, readers: Sequence[Reader]) -> tuple[Entries, dict[str, str]]:
        return Entries.of(self.entries), {}


def all_ids(readers: Sequence[Reader]) -> set[str]:
    """Those of all episodes that are there, whichever option leaves them out."""
    return {
        prefix + local_id
        for reader, prefix in zip(readers, prefixes_of([r.root for r in readers]), strict=True)
        for local_id in (
            *reader.list_episodes(),
            *reader.hidden_episodes(),
            *reader.unlisted_episodes(),
        )
    }


def _are_among(ids: list[str], some: Collection[str]) -> np.ndarray:
    return np.fromiter(map(some.__contains__, ids), bool, len(ids))


def _within_limits(episode: Episode | None) -> Episode | None:
    if episode is not None and not 0 <= episode.length <= MOST_STEPS:
        fix = f"Its metadata is wrong: correct it, or exclude {episode.id!r}."
        raise mismatch(
            episode.path,
            f"episode {episode.id!r}",
            f"0 to {MOST_STEPS:,} steps",
            episode.length,
            fix,
        )
    return episode


def spelled_patterns(patterns: Patterns | None) -> list[str]:
    return list(map(str, [patterns] if isinstance(patterns, str | int) else patterns or ()))


def _matching(patterns: Patterns, ids: list[str]) -> set[str]:
    known, matched = set(ids), set()
    for pattern in spelled_patterns(patterns):
        # An id with brackets in it is not a glob.
        matched.update(
            [pattern] if pattern in known else (i for i in ids if fnmatchcase(i, pattern))
        )
    return matched


def _interleaved(splits: np.ndarray) -> np.ndarray:
    """Places in such an order that any first few hold each stored split in proportion."""
    shares = np.zeros(len(splits))
    for split in set(splits.tolist()):
        own = np.flatnonzero(splits == split)
        shares[own] = np.arange(len(own)) / len(own)
    return np.lexsort((splits != "val", splits != "train", shares))
