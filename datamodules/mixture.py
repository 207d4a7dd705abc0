"""Several datasets, of any formats, as one."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, Literal, cast

from ..collate import Collator
from ..episodes import Feature
from ..episodes.errors import DatasetError, check_choice, listing
from ..pipeline.mixed_batches import Aligner, MixedBatches
from ..pipeline.mixed_order import MixedOrder
from ..transforms import Normalizer
from ..transforms.image_pipeline import ImageDtype
from ..transforms.normalizer import Mode
from ..transforms.statistics import Statistics
from .base import FormatDataModule
from .hooks import RobotDataModule, Stage
from .mixed_statistics import share_statistics
from .normalization_mixin import NormalizationMixin
from .transform_mixin import Transform


class MixtureDataModule(RobotDataModule):
    """Draws from several DataModules. They read, split and normalize; it batches and orders.

    A dict batch gets `dataset_index`, a place in `datasets`. The options from `collate` on, if
    given, replace those of every dataset.

    Args:
        datasets: The DataModules by name.
        weights: Each dataset's share of the training samples. Default: by size.
        temperature: In place of `weights`: shares by size to the power of 1 / temperature.
        mix_batches: Whether a batch may hold several datasets. If not, their shapes may differ.
        pad: Pad unequal widths and missing cameras with zeros. In a dict batch, each such
            feature gets a `<feature>_mask` that is True where it is real.
        stats_from: `each` dataset's own statistics, those `pooled` over all, or one dataset's.
        val_per_dataset: Give one validation loader for each dataset.
        train_only: Datasets that hold nothing out.
        collate: The collator.
        normalize: The features to normalize, with their modes.
        val_fraction: The share of episodes for validation.
        test_fraction: The share of episodes for testing.
        split_seed: The split's seed.
        cameras: Which cameras, in order.
        image_size: (height, width).
        image_dtype: `float32` or `uint8`.
        transforms: Applied in every stage.
        augment: Applied in training.
    """

    def __init__(
        self,
        datasets: dict[str, FormatDataModule],
        *,
        weights: dict[str, float] | None = None,
        temperature: float | None = None,
        mix_batches: bool = True,
        pad: bool = False,
        stats_from: str = "each",
        val_per_dataset: bool = False,
        train_only: list[str] | None = None,
        collate: Collator | None = None,
        normalize: dict[str, Mode] | None = None,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
        split_seed: int | None = None,
        cameras: list[str | int] | None = None,
        image_size: tuple[int, int] | None = None,
        image_dtype: ImageDtype | None = None,
        transforms: list[Transform] | None = None,
        augment: list[Callable[..., Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.train_only: list[str] = (
            [train_only] if isinstance(train_only, str) else list(train_only or [])
        )
        _check(datasets, weights, temperature, self.train_only)
        check_choice("stats_from", stats_from, ["each", "pooled", *datasets])
        self.datasets = cast(dict[str, NormalizationMixin], dict(datasets))
        self.weights, self.temperature = weights, temperature
        self.mix_batches, self.pad, self.val_per_dataset = mix_batches, pad, val_per_dataset
        self.stats_from = stats_from
        shared = {"collate": collate, "normalize": normalize, "cameras": cameras, "seed": self.seed}
        shared |= {
            "val_fraction": val_fraction,
            "test_fraction": test_fraction,
            "split_seed": split_seed,
        }
        shared |= {
            "image_size": image_size,
            "image_dtype": image_dtype,
            "transforms": transforms,
            "augment": augment,
        }
        for name, dataset in self.datasets.items():
            options = {option: value for option, value in shared.items() if value is not None}
            options |= {"allow_data_change": True} if self.allow_data_change else {}
            dataset._reconfigure(
                options
                | ({"val_fraction": 0, "test_fraction": 0} if name in self.train_only else {})
            )
        share_statistics(self.datasets, stats_from)

    @property
    def episodes(self) -> list[str]:
        """Each dataset's ids in turn, as `<dataset>/<id>`."""
        return self._prefixed("episodes")

    @property
    def train_episodes(self) -> list[str]:
        return self._prefixed("train_episodes")

    @property
    def val_episodes(self) -> list[str]:
        return self._prefixed("val_episodes")

    @property
    def test_episodes(self) -> list[str]:
        return self._prefixed("test_episodes")

    @property
    def features(self) -> dict[str, Feature]:
        """Every dataset's features, each as the dataset in which it is widest has it."""
        found = [item for dataset in self.datasets.values() for item in dataset.features.items()]
        return dict(found) | dict(sorted(found, key=lambda item: item[1].size))

    @property
    def state_dim(self) -> int:
        return max(dataset.state_dim for dataset in self.datasets.values())

    @property
    def action_dim(self) -> int:
        return max(dataset.action_dim for dataset in self.datasets.values())

    @property
    def stats(self) -> dict[str, Statistics]:
        """The statistics that all datasets share."""
        return self._representative("stats").stats

    @property
    def normalizer(self) -> Normalizer:
        return self._representative("normalizer").normalizer

    def prepare_data(self) -> None:
        for dataset in self.datasets.values():
            dataset.prepare_data()

    def setup(self, stage: str | None = None) -> None:
        for dataset in self.datasets.values():
            dataset.setup(stage)
        self._batches("train" if stage in (None, "fit") else "predict", threads=0)

    def teardown(self, stage: str | None = None) -> None:
        for dataset in self.datasets.values():
            dataset.teardown(stage)

    def val_dataloader(self) -> Any:
        """One loader or, with `val_per_dataset`, a dict of one for each that has validation samples."""
        if not self.val_per_dataset:
            return super().val_dataloader()
        self._adopt_trainers_checkpoint()
        parts = {
            name: self._batches("val", self._threads("val"), only=name) for name in self.datasets
        }
        return {name: self._eval_loader("val", part) for name, part in parts.items() if len(part)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "datasets": {n: d.state_dict() for n, d in self.datasets.items()}
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # A single dataset's checkpoint gives its statistics to all.
        stored = state_dict.get("datasets") or dict.fromkeys(self.datasets, state_dict)
        for name, dataset in self.datasets.items():
            if name in stored:
                dataset.load_state_dict(stored[name])
            elif self.stats_from != "each":
                dataset._restore_stats(next(iter(stored.values()))["stats"])

    def _stream_settings(self) -> dict[str, Any]:
        weights = self.weights and {name: float(weight) for name, weight in self.weights.items()}
        return super()._stream_settings() | {
            "datasets": list(self.datasets),
            "weights": weights,
            "temperature": self.temperature and float(self.temperature),
            "mix_batches": bool(self.mix_batches),
        }

    def _changes(self) -> list[str]:
        own = [f"{name}: {change}" for name, d in self.datasets.items() for change in d._changes()]
        return super()._changes() + own

    def _batches(self, stage: Stage, threads: int, only: str | None = None) -> MixedBatches:
        parts = {name: dataset._batches(stage, threads) for name, dataset in self.datasets.items()}
        aligner = None
        if self.mix_batches:
            # A dataset that is absent from this split still has a say in the batch's shape.
            shapes = {
                n: b if len(b) else self.datasets[n]._batches("predict", 0)
                for n, b in parts.items()
            }
            aligner = Aligner(
                {name: batches for name, batches in shapes.items() if len(batches)}, self.pad
            )
        chosen = {i: parts[n] for i, n in enumerate(parts) if len(parts[n]) and only in (None, n)}
        first_episodes = [0, *accumulate(len(d.data.ids) for d in self.datasets.values())]
        return MixedBatches(chosen, first_episodes, aligner)

    def _order(self, batches: MixedBatches) -> MixedOrder:
        shares = [size ** (1 / (self.temperature or 1)) for size in batches.sizes]
        shares = [self.weights[name] for name in self.datasets] if self.weights else shares
        return MixedOrder(batches.sizes, shares, self.seed, not self.mix_batches)

    def _segments(self, batches: MixedBatches) -> list[int]:
        return [len(batches)] if self.mix_batches else batches.sizes

    def _image_work(self, stage: Stage) -> Literal["none", "threaded", "serial"]:
        kinds = {dataset._image_work(stage) for dataset in self.datasets.values()}
        return "serial" if "serial" in kinds else "threaded" if "threaded" in kinds else "none"

    def _prefixed(self, attribute: str) -> list[str]:
        return [f"{name}/{i}" for name, d in self.datasets.items() for i in getattr(d, attribute)]

    def _representative(self, attribute: str) -> NormalizationMixin:
        if self.stats_from == "each" and len(self.datasets) > 1:
            raise DatasetError(
                f"Each dataset has its own: use `datasets[name].{attribute}`, or set `stats_from`."
            )
        return self.datasets.get(self.stats_from) or next(iter(self.datasets.values()))


def _check(
    datasets: Mapping[str, Any],
    weights: Mapping[str, float] | None,
    temperature: float | None,
    train_only: list[str],
) -> None:
    values = list(datasets.values()) if isinstance(datasets, Mapping) else []
    if not values or not all(isinstance(value, NormalizationMixin) for value in values):
        raise DatasetError(
            f"datasets: expected a dict of formats' DataModules, found {datasets!r}."
        )
    for name, dataset in datasets.items():
        if getattr(dataset, "images_on_device", False) or getattr(dataset, "device", None):
            raise DatasetError(
                f"{name}: a mixture cannot use `images_on_device` or `device`. Drop it."
            )
    for name in train_only:
        check_choice("train_only", name, datasets)
    if weights is not None and temperature is not None:
        raise DatasetError("Expected `weights` or `temperature`, found both. Drop one.")
    if temperature is not None and not temperature > 0:
        raise DatasetError(f"temperature: expected a number above 0, found {temperature}.")
    if weights is not None and not (
        isinstance(weights, Mapping)
        and weights.keys() == datasets.keys()
        and all(0 <= weight < float("inf") for weight in weights.values())
        and any(weights.values())
    ):
        raise DatasetError(
            f"weights: expected a share from 0 for each of {listing(datasets)}, found {weights}."
        )
