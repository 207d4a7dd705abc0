"""Which episodes of which roots make up a dataset, and their order."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from .entries import Entry
from .errors import DatasetError, check_at_least, listing, mismatch, suggestion
from .progress import with_progress
from .reader import Episode, Reader, Split

log = logging.getLogger(__name__)

MOST_STEPS = 10**9

Patterns = str | int | Sequence[str | int]
_NUMBER = re.compile(r"[0-9]+")


def natural_key(name: str) -> str:
    """Sort key that puts `episode_2` before `episode_10`."""
    padded = name.zfill(20) if name.isdigit() else _NUMBER.sub(lambda n: n[0].zfill(20), name)
    return f"{padded}\0{name}"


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
    sieve: Callable[[list[Entry], bool], list[Entry]] | None = None

    def __post_init__(self) -> None:
        check_at_least(1, max_episodes=self.max_episodes)

    def choose(self, readers: Sequence[Reader]) -> tuple[list[Entry], dict[str, str]]:
        """The chosen episodes in natural order, and the broken ones that were skipped, with why."""
        prefixes = list(zip(readers, _prefixes([r.root for r in readers]), strict=True))
        listed: dict[str, tuple[Split | None, Reader, str]] = {
            prefix + local_id: (split, reader, local_id)
            for reader, prefix in prefixes
            for local_id, split in reader.list_episodes().items()
        }
        ids = self._filter(sorted(listed, key=natural_key))
        most = None if self.sieve else self.max_episodes
        queue = _interleave(ids, [listed[i][0] for i in ids]) if most else ids
        for reader, own in groupby((listed[i] for i in queue[:most]), itemgetter(1)):
            reader.prepare_episodes(list(map(itemgetter(2), own)))
        chosen: dict[str, Entry] = {}
        skipped, broken = [], dict(self.broken)
        for episode_id in with_progress(queue, "Opening"):
            split, reader, local_id = listed[episode_id]
            if episode_id in broken:
                continue
            try:
                episode = _within_limits(reader.describe(local_id))
            except DatasetError as error:
                if not self.skip_broken:
                    raise
                broken[episode_id] = str(error)
                continue
            if episode is None or episode.length <= self.steps_lost:
                skipped.append(episode_id)
                continue
            reader.pins.stamp(episode.path)
            chosen[episode_id] = Entry(episode_id, split, reader, episode)
            if len(chosen) == most:
                break
        # Whoever asks for certain episodes does not miss the others.
        wants_all = self.include is None and len(chosen) != most
        unlisted = {
            prefix + name: why
            for reader, prefix in prefixes * wants_all
            for name, why in reader.unlisted_episodes().items()
        }
        for name in self._filter(list(unlisted)):
            if not self.skip_broken:
                raise DatasetError(f"{unlisted[name]} Or set skip_broken, or exclude {name!r}.")
            broken[name] = unlisted[name]
        self._warn_of_idle_patterns([*listed, *unlisted])
        steps = "steps" + " after `shift`" * bool(self.steps_lost)
        if skipped:
            log.warning("Skipped %d that hold no %s: %s", len(skipped), steps, listing(skipped))
        if not chosen:
            raise DatasetError(
                f"{', '.join(str(reader.root) for reader in readers)}: expected at least one "
                f"episode with {steps}, found none among {listing(listed)} with "
                f"include={self.include!r} and exclude={self.exclude!r}. Check those and the root."
                + "".join(f" The first is broken: {why}" for why in list(broken.values())[:1])
            )
        entries = [chosen[episode_id] for episode_id in ids if episode_id in chosen]
        if self.sieve:
            entries = _first(self.sieve(entries, self.skip_broken), self.max_episodes)
        return entries, broken

    def _filter(self, ids: list[str]) -> list[str]:
        ids = ids if self.among is None else list(filter(self.among.__contains__, ids))
        excluded = _matching(self.exclude, ids) if self.exclude is not None else ()
        if callable(self.include):
            ids = list(filter(self.include, ids))
        elif self.include is not None:
            ids = list(filter(_matching(self.include, ids).__contains__, ids))
        return [episode_id for episode_id in ids if episode_id not in excluded]

    def _warn_of_idle_patterns(self, ids: list[str]) -> None:
        known = set(ids)
        for option, given in (("exclude", self.exclude), ("include", self.include)):
            for pattern in [] if given is None or callable(given) else _spelled(given):
                if pattern not in known and not any(fnmatchcase(i, pattern) for i in ids):
                    near = suggestion(pattern, ids)
                    warnings.warn(
                        f"{option}: {pattern!r} matches no episode id.{near}", stacklevel=2
                    )


@dataclass(frozen=True)
class Opened:
    """In place of a `Selection`: episodes that one has opened already."""

    entries: list[Entry]

    def choose(self, readers: Sequence[Reader]) -> tuple[list[Entry], dict[str, str]]:
        return self.entries, {}


def all_ids(readers: Sequence[Reader]) -> set[str]:
    """Those of all episodes that are there, whichever option leaves them out."""
    return {
        prefix + local_id
        for reader, prefix in zip(readers, _prefixes([r.root for r in readers]), strict=True)
        for local_id in (
            *reader.list_episodes(),
            *reader.hidden_episodes(),
            *reader.unlisted_episodes(),
        )
    }


def _first(entries: list[Entry], count: int | None) -> list[Entry]:
    if count is None:
        return entries
    first = set(_interleave([e.id for e in entries], [e.split for e in entries])[:count])
    return [entry for entry in entries if entry.id in first]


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


def _spelled(patterns: Patterns) -> list[str]:
    return list(map(str, [patterns] if isinstance(patterns, str | int) else patterns))


def _matching(patterns: Patterns, ids: list[str]) -> set[str]:
    known, matched = set(ids), set()
    for pattern in _spelled(patterns):
        # An id with brackets in it is not a glob.
        matched.update(
            [pattern] if pattern in known else (i for i in ids if fnmatchcase(i, pattern))
        )
    return matched


def _interleave(ids: list[str], splits: list[Split | None]) -> list[str]:
    """Order ids so that any first few hold each stored split in proportion."""
    totals, seen, rank = Counter(splits), Counter(), {}
    for episode_id, split in zip(ids, splits, strict=True):
        rank[episode_id] = (seen[split] / totals[split], split != "train", split != "val")
        seen[split] += 1
    return sorted(ids, key=rank.__getitem__)


def _prefixes(roots: list[Path]) -> list[str]:
    """The shortest ends of the roots' paths that tell them apart."""
    if len(roots) == 1:
        return [""]
    resolved = [root.resolve() for root in roots]
    for position, root in enumerate(resolved):
        for other in resolved[:position] + resolved[position + 1 :]:
            if root.is_relative_to(other):
                raise DatasetError(
                    f"root: expected separate datasets, found that {other} already holds {root}. "
                    "Its episodes would count twice and could leak across splits: list it once."
                )
    depth = 1
    while len({root.parts[-depth:] for root in roots}) < len(roots):
        depth += 1
    return ["/".join(root.parts[1:][-depth:]) + "/" for root in roots]
