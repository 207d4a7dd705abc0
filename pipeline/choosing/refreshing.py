"""Takes in episodes that were recorded since a feed opened its data, alike on every rank."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Protocol

import torch.distributed as dist

from ...episodes.errors import DatasetError, listing, mismatch
from ...storage import EpisodeStore
from ..data_split import Carried
from ..order.stream import Progress
from ..split_and_stats import SplitAndStats


class Refreshable(Protocol):
    @property
    def parts(self) -> list[SplitAndStats]: ...

    def opened_anew(self, carried: Carried, among: Collection[str] | None) -> "Refreshable": ...

    def check(self) -> None: ...


def refresh(
    feeds: Mapping[str, Refreshable],
    progress: Progress,
    stats: bool,
    check: Callable[[], object] = list,
) -> list[str]:
    """The new ids, after each feed's prefix. If any feed fails, or `check`, all stay as they were."""
    carried = {p: feed.parts[0].to_carry(progress.resumes, not stats) for p, feed in feeds.items()}
    before = {prefix: dict(vars(feed)) for prefix, feed in feeds.items()}
    try:
        for prefix, feed in feeds.items():
            opened = _on_every_rank(partial(feed.opened_anew, carried[prefix]))
            _check_not_renamed(feed.parts[0].opened.recorded, opened.parts[0].opened.recorded)
            vars(feed).update(vars(opened))
        # Only now, since one dataset's split may depend on the others'.
        for feed in feeds.values():
            feed.check()
        check()
    except BaseException:
        for prefix, feed in feeds.items():
            vars(feed).update(before[prefix])
        raise
    added, size, trains_on_more = [], 0, False
    for prefix, feed in feeds.items():
        (part,) = feed.parts
        episodes = zip(part.opened.recorded.ids, part.split.division.sides, strict=True)
        new = {i: side for i, side in episodes if i not in carried[prefix].sides}
        added += [prefix + episode for episode in new]
        size += int(part.split.samples[part.split.by_side["train"]].sum())
        trains_on_more |= "train" in new.values()
    if added or not progress.resumes:
        progress.go_on_with(size, starts_pass=trains_on_more)
    return added


def _check_not_renamed(then: EpisodeStore, now: EpisodeStore) -> None:
    """Some formats put a split's name before each id, for as long as there are two splits."""
    if not set(then.ids).isdisjoint(now.ids):
        return
    lengths = dict(zip(now.ids, now.lengths.tolist(), strict=True))
    for old, length in zip(then.ids, then.lengths.tolist(), strict=True):
        for new in (f"train/{old}", old.removeprefix("train/")):
            if lengths.get(new) == length:
                fix = (
                    "It would lose its side of the split. Undo what renamed it, or start a new run."
                )
                raise mismatch(now.where, "refresh", f"the episode {old!r}", f"{new!r}", fix)


def _on_every_rank(open_among: Callable[[Collection[str] | None], Refreshable]) -> Refreshable:
    """A recorder may finish an episode between two ranks' looks. It then waits for the next call."""
    if not (dist.is_available() and dist.is_initialized()):
        return open_among(None)
    dist.barrier()  # One of the ranks may be the recorder.
    among = None
    for _ in range(2):
        feed, own = None, None
        try:
            feed = open_among(among)
            data = feed.parts[0].opened.recorded
            own = set(zip(data.ids, data.lengths.tolist(), strict=True))
        finally:
            # Also after an error, or the other ranks would wait for ever.
            seen: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(seen, own)
        if None in seen:
            raise DatasetError(
                f"refresh: it failed on rank {seen.index(None)}. See the error there."
            )
        if all(other == own for other in seen):
            return feed
        among = {episode for episode, _ in set.intersection(*seen)}
    raise DatasetError(
        f"refresh: expected the same episodes on every rank, found that {listing(among or ())} "
        "keep changing. Call it while nothing is recorded."
    )
