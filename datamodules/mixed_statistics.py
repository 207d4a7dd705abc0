"""Statistics that the datasets of a mixture share."""

from collections.abc import Mapping
from functools import partial

from ..episodes.errors import DatasetError
from ..transforms.statistics import Statistics, describe
from .normalization_mixin import NormalizationMixin


def share_statistics(datasets: Mapping[str, NormalizationMixin], source: str) -> None:
    """Make every dataset use the `pooled` statistics, or those of the dataset called `source`."""
    for name, dataset in datasets.items():
        dataset._shared_stats = None
        if source not in ("each", name):
            if dataset.stats_dir or dataset.stats_file:
                raise DatasetError(
                    f"{name}: expected stats_from={source!r} or its own statistics, found both."
                )
            dataset._shared_stats = partial(_shared, datasets, source)


def _shared(datasets: Mapping[str, NormalizationMixin], source: str, name: str) -> Statistics:
    if source in datasets:
        return datasets[source].stats[name]
    having = {key: dataset for key, dataset in datasets.items() if name in dataset.features}
    shapes = {key: dataset.features[name].shape for key, dataset in having.items()}
    if len(set(shapes.values())) > 1:
        raise DatasetError(
            f"{name!r}: expected one shape to pool, found {shapes}. Set stats_from='each'."
        )
    populations = [d._population(d.data, d._indices("train"), name) for d in having.values()]
    return describe(next(iter(datasets.values())).data.cache, populations)
