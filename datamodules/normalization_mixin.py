"""Where statistics come from, and which features they normalize."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..episodes import ACTION, LATENT, STATE, DatasetError
from ..episodes.errors import mismatch
from ..episodes.selection import Selection
from ..pipeline.populations import population
from ..storage import EpisodeStore
from ..transforms import Normalizer
from ..transforms.normalizer import Mode, check_modes
from ..transforms.statistics import (
    Population,
    Statistics,
    describe,
    first_difference,
    from_plain,
    to_plain,
)
from ..transforms.stats_files import is_act_file, load_stats, write_act_stats, write_stats_json
from .base import FormatDataModule, Roots


class NormalizationMixin(FormatDataModule):
    """Normalizes with statistics of the training episodes, unless others are named or restored.

    Args:
        normalize: For each feature to normalize, `mean_std`, `min_max` or `quantile`; `{}` for
            none. It replaces the default, which is the collator's convention.
        stats_dir: Take statistics from all episodes of these datasets, of the same format.
        stats_file: Take them from a file of `save_stats`, or from ACT's `dataset_stats.pkl`.
    """

    def __init__(
        self,
        *args: Any,
        normalize: dict[str, Mode] | None = None,
        stats_dir: Roots | None = None,
        stats_file: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(normalize, Mapping | None):
            raise DatasetError(
                f"normalize: expected a dict of feature to mode, found {normalize!r}."
            )
        check_modes(normalize or {})
        if stats_dir is not None and stats_file is not None:
            raise DatasetError("Expected `stats_dir` or `stats_file`, found both. Drop one.")
        self.normalize, self.stats_dir, self.stats_file = normalize, stats_dir, stats_file
        self._stats: dict[str, Statistics] | None = None
        self._normalizer: Normalizer | None = None
        self._shared_stats: Callable[[str], Statistics] | None = None

    @property
    def stats(self) -> dict[str, Statistics]:
        """`stats[feature][kind]` as float64: the state, the action, and others when asked for."""
        if self._stats is None:
            self._stats = self._own_stats()
        return self._stats

    @property
    def normalizer(self) -> Normalizer:
        """What the loaders normalize with. Its `unnormalize` takes predictions back."""
        if self._normalizer is None:
            self._normalizer = Normalizer(
                self.stats,
                self._modes(),
                self.collate.floors,
                self.data.recorded.features | self.data.features,
            )
        return self._normalizer

    @property
    def stored_normalizer(self) -> Normalizer:
        """The scaling that is already in the data, such as DPPO's `normalization.npz`, if any."""
        ranges = self.data.traits.stored_ranges
        stats = {
            n: {"min": np.array(low), "max": np.array(high)} for n, (low, high) in ranges.items()
        }
        return Normalizer(stats, dict.fromkeys(stats, "min_max"), floors="dppo")

    def unnormalize(self, name: str, values: Any) -> torch.Tensor:
        """Take a feature of a batch, or a prediction of it, all the way back to raw units."""
        return self.stored_normalizer.unnormalize(name, self.normalizer.unnormalize(name, values))

    def save_stats(self, path: str | Path) -> None:
        """Write the statistics as JSON or, if `path` ends in .pkl, as ACT's `dataset_stats.pkl`."""
        if not is_act_file(path):
            write_stats_json(path, {"stats": to_plain(self.stats), "after": self._stats_basis()})
            return
        for name in (STATE, ACTION):
            self.data.feature(name, "ACT's statistics file")
        last = self._indices("train")[-1:]
        example = self.data.gather(STATE, last, np.arange(self.data.lengths[last].item())[None])[0]
        write_act_stats(path, self.stats, example)

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        self._modes()
        # Computed statistics wait, since a checkpoint that replaces them is loaded after `setup`.
        if self.stats_file is not None or self.stats_dir is not None:
            self._check_shapes()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stats": to_plain(self.stats)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._restore_stats(state_dict["stats"])

    def _restore_stats(self, plain: Mapping[str, Any]) -> None:
        restored, named = from_plain(plain), self.stats_file or self.stats_dir
        if named and (difference := first_difference(restored, self._own_stats())):
            fix = "Drop the option to go on with the checkpoint's, or start a new run."
            raise mismatch(named, "statistics", "those of the checkpoint", difference, fix)
        self._stats, self._normalizer = restored, None

    def _processor_settings(self) -> dict[str, Any]:
        normalizers = {"normalizer": self.normalizer, "stored_normalizer": self.stored_normalizer}
        return super()._processor_settings() | {k: v.to_plain() for k, v in normalizers.items()}

    def _reconfigure(self, options: Mapping[str, Any]) -> None:
        super()._reconfigure(options)
        check_modes(self.normalize or {})
        self._stats = self._normalizer = None

    def _population(self, data: EpisodeStore, episodes: np.ndarray, name: str) -> Population:
        return population(data, episodes, self.collate, self._feature_transforms(), name)

    def _stats_basis(self) -> list[str]:
        """The transforms that statistics are fitted after."""
        return list(map(repr, self._feature_transforms()))

    def _batches(self, stage: Any, threads: int) -> Any:
        self._check_shapes()
        return super()._batches(stage, threads)

    def _modes(self) -> dict[str, str]:
        modes = self.collate.normalization(self.data) if self.normalize is None else self.normalize
        for name in modes:
            if not self.data.feature(name, "`normalize`").is_numeric:
                fix = "For images, put torchvision's Normalize in `transforms`."
                raise mismatch("normalize", repr(name), "numbers", "images or text", fix)
        return dict(modes)

    def _check_shapes(self) -> None:
        for name, stats in self.normalizer.stats.items():
            shape = self.data.features[name].shape
            found = next((v.shape for kind, v in stats.items() if kind != "count"), shape)
            if shape != found:
                source = self.stats_file or self.stats_dir or "a checkpoint or another dataset"
                fix = "They are of other data, or of other `keys` or `base_action`."
                raise mismatch(source, f"statistics of {name!r}", f"shape {shape}", found, fix)

    def _own_stats(self) -> dict[str, Statistics]:
        if self.stats_file is not None:
            return load_stats(self.stats_file, self._stats_basis())
        if self.stats_dir is not None:
            cameras = self.cameras if LATENT in self._modes() or self._feature_transforms() else []
            data = self._open(self.stats_dir, "stats_dir", Selection(), cameras)
            episodes = np.arange(len(data.ids))
        else:
            data, episodes = self.data, self._indices("train")
        stats = _OnDemand(self._shared_stats or partial(self._describe, data, episodes))
        for name in [*filter(data.features.__contains__, (STATE, ACTION)), *self._modes()]:
            _ = stats[name]
        return stats

    def _describe(self, data: EpisodeStore, episodes: np.ndarray, name: str) -> Statistics:
        return describe(data.cache, [self._population(data, episodes, name)])


class _OnDemand(dict[str, Statistics]):
    def __init__(self, compute: Callable[[str], Statistics]) -> None:
        super().__init__()
        self._compute = compute

    def __missing__(self, name: str) -> Statistics:
        return self.setdefault(name, self._compute(name))
