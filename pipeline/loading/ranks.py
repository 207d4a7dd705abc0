"""Ranks that differ would train on each other's validation episodes, or wait for ever."""

import traceback
import warnings
from typing import Any

from ...episodes import DatasetError
from ...storage.packing import hashed
from .host import Host


def check_ranks_agree(host: Host, feed: Any) -> None:
    """If one differs, all raise."""
    if not (host.is_fitting and host.trainer.world_size > 1 and _is_asked_on_every_rank()):
        return
    strategy, facts = host.trainer.strategy, _facts(feed)
    first = strategy.broadcast(facts)
    if strategy.reduce_boolean_decision(facts == first):
        return
    found = (f"{k} is {v} here and {first[k]} on rank 0" for k, v in facts.items() if v != first[k])
    message = (
        "Expected the same data and options on every rank, found that "
        f"{'; '.join(found) or 'another rank differs'}. Give each the same copy and the same seeds: "
        "every rank takes its own share."
    )
    if not feed.options.allow_data_change:
        raise DatasetError(f"{message} Or set allow_data_change=True to go on anyway.")
    warnings.warn(message, stacklevel=2)


def _facts(feed: Any) -> dict[str, object]:
    data = [part.opened.recorded for part in feed.parts]
    return {
        "the number of episodes": sum(len(own.ids) for own in data),
        "the digest of their ids and lengths": [hashed(own.ids, own.lengths) for own in data],
        "the digest of the split": hashed(feed.train_episodes, feed.val_episodes),
        "seed": feed.options.seed,
        "batch_size": feed.options.batch_size,
    }


def _is_asked_on_every_rank() -> bool:
    """Lightning's own request is. A callback's may come on one rank, which would wait for ever."""
    return any(
        frame.f_code.co_name == "setup_data"
        and frame.f_globals.get("__name__", "").endswith(".loops.fit_loop")
        for frame, _ in traceback.walk_stack(None)
    )
