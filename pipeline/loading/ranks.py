"""Ranks that differ would train on each other's validation episodes, or wait for ever."""

import traceback
import warnings
from typing import Any

from ...episodes import DatasetError
from ...storage.packing import hashed

_BATCHES = "the number of batches"


def check_ranks_agree(trainer: Any, feed: Any) -> None:
    """If one differs, all raise."""
    if trainer.world_size == 1 or not _is_fetched_by(trainer):
        return
    strategy, facts = trainer.strategy, _facts(feed) | {_BATCHES: trainer.num_training_batches}
    first = strategy.broadcast(facts)
    if strategy.reduce_boolean_decision(facts == first):
        return
    found = (f"{k} is {v} here and {first[k]} on rank 0" for k, v in facts.items() if v != first[k])
    message = (
        "Expected the same data and options on every rank, found that "
        f"{'; '.join(found) or 'another rank differs'}. Give each the same copy and the same seeds: "
        "every rank takes its own share."
    )
    if not strategy.reduce_boolean_decision(facts[_BATCHES] == first[_BATCHES]):
        raise DatasetError(f"{message} `batches_per_epoch` gives all equally many batches.")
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


def _is_fetched_by(trainer: Any) -> bool:
    """Only Lightning's own request comes on every rank. A callback's look may come on one."""
    return any(
        frame.f_globals.get("__name__", "").endswith(".loops.fetchers")
        and frame.f_locals.get("self") is trainer.fit_loop._data_fetcher
        for frame, _ in traceback.walk_stack(None)
    )
