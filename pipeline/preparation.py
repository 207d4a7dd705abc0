"""All that a first start would work out, as tasks for any executor."""

from collections.abc import Sequence
from concurrent.futures import Executor

from .split_and_stats import SplitAndStats


def prepare(datasets: Sequence[SplitAndStats], executor: Executor | None) -> None:
    for dataset in datasets:
        _ = dataset.opened.plan, dataset.stats, dataset.opened.content
