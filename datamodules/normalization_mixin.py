"""Where statistics come from, and which features they normalize."""

from pathlib import Path
from typing import Any

import torch

from ..formats.source import Roots
from ..transforms import Normalizer
from ..transforms.scaling import Entry, Owner
from ..transforms.statistics import Statistics
from .base import FormatDataModule


class NormalizationMixin(FormatDataModule):
    """Normalizes with statistics of the training episodes, unless others are named or restored.

    Args:
        normalize: For each feature to normalize, `mean_std`, `min_max` or `quantile`; `{}` for
            none. It replaces the default, which is the collator's convention. An entry may be a dict
            of `mode`, `skip` (columns that stay raw), `clip` and `per_step`.
        stats_dir: Take statistics from all episodes of these datasets, of the same format.
        stats_file: Take them from a file of `save_stats`, or from that of ACT, openpi, OpenVLA,
            GR00T or LeRobot.
    """

    def __init__(
        self,
        *args: Any,
        normalize: dict[str, Entry] | None = None,
        stats_dir: Roots | None = None,
        stats_file: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        self.normalize, self.stats_dir, self.stats_file = normalize, stats_dir, stats_file
        super().__init__(*args, **kwargs)

    @property
    def stats(self) -> dict[str, Statistics]:
        """`stats[feature][kind]` as float64: the state, the action, and others when asked for."""
        return self._restored_feed.stats

    @property
    def stored_normalizer(self) -> Normalizer:
        """The scaling that is already in the data, such as DPPO's `normalization.npz`, if any."""
        return self.feed.stored_normalizer

    def unnormalize(self, name: str, values: Any) -> torch.Tensor:
        """Take a feature of a batch, or a prediction of it, back through both normalizers.

        Transforms, such as `RelativeActions`, are undone by `processor().action`.
        """
        return self._restored_feed.unnormalize(name, values)

    def save_stats(self, path: str | Path, style: Owner | None = None) -> None:
        """Write the statistics as JSON or, if `path` ends in .pkl, as ACT's `dataset_stats.pkl`.

        With a `style`, write the file of `openpi`, `openvla`, `gr00t` or `lerobot`.
        """
        self._restored_feed.save_stats(path, style)
