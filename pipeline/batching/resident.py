"""Batches that are gathered on a device, from a copy of the data that is kept there."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

from ...episodes import AnchorRanges, Anchors, Feature
from ...episodes.errors import mismatch
from ...episodes.features import TEXT
from ...episodes.progress import with_progress
from ...storage import EpisodeStore
from ...storage.sizing import Sizing
from ...storage.store import BLOCK_BYTES
from ...transforms.chain import Chain
from ..loading.threads import Later
from .device_batches import DeviceBatches
from .lane import Lane
from .nested import indexable
from .sample_plan import SamplePlan

log = logging.getLogger(__name__)


def copy_to_device(
    plan: SamplePlan, sizing: Sizing, device: torch.device
) -> dict[str, torch.Tensor]:
    """All steps of each feature that the collator reads. Frames are resized, and channels last."""
    data = plan.data
    features = {name: data.features[name] for name in plan.features if name in data.features}
    features = {
        name: replace(f, shape=(*f.shape[:-3], *size, 3))
        if f.is_image and (size := sizing.of(name))
        else f
        for name, f in features.items()
        if f.dtype != TEXT
    }
    needed = sum(int(f.rows(data.lengths).sum()) * f.step_bytes for f in features.values())
    log.warning("Keeping %.2f GB of %s on %s.", needed / 1e9, data.where, device)
    if needed > (free := _free_bytes(device)):
        expected, fix = (
            f"{needed / 1e9:.2f} GB free on {device}",
            "Set resident=False, or a smaller `image_size`.",
        )
        raise mismatch(data.where, "resident", expected, f"{free / 1e9:.2f} GB", fix)
    return {name: _table(data, name, feature, device) for name, feature in features.items()}


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf if device.type == "meta" else psutil.virtual_memory().available
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def _table(data: EpisodeStore, name: str, feature: Feature, device: torch.device) -> torch.Tensor:
    counts = data.rows_of(name)
    ends, per_block = np.cumsum(counts), max(1, BLOCK_BYTES // max(1, feature.step_bytes))
    dtype = torch.from_numpy(np.empty(0, feature.dtype)).dtype
    table = torch.empty((int(ends[-1]), *feature.shape), dtype=dtype, device=device)
    for start in with_progress(range(0, len(table), per_block), f"Copying {name}", "block"):
        rows = np.arange(start, min(start + per_block, len(table)))
        episodes = ends.searchsorted(rows, side="right")
        steps = (rows - ends[episodes] + counts[episodes])[:, None]
        block = data.gather(
            name, episodes, steps, np.empty(steps.shape + feature.shape, feature.dtype)
        )
        table[start : start + len(rows)].copy_(torch.from_numpy(block[:, 0]))
    return table


class ResidentBatches(DeviceBatches):
    def __init__(
        self,
        plan: SamplePlan,
        anchors: AnchorRanges,
        chain: Chain,
        seed: int,
        lane: Lane,
        tables_on: Callable[[torch.device], dict[str, torch.Tensor]],
    ) -> None:
        super().__init__(plan, anchors, chain, seed, 0, lane)
        self._tables_on, self.builds_on_device = tables_on, True
        self._tables = tables_on(lane.device)

    @property
    def is_fetched(self) -> bool:
        return False

    def _read(self, name: str, episodes: np.ndarray, steps: np.ndarray) -> Any:
        self._tables = self._tables or self._tables_on(self.lane.device)  # Closing empties them.
        if name not in self._tables:
            values = super()._read(name, episodes, steps)
            return self.lane.send(values) if isinstance(values, torch.Tensor) else values
        data, table = self.plan.data, self._tables[name]
        if (feature := data.features[name]).per_step:
            rows = (data.starts[episodes] + episodes * feature.has_final)[:, None] + steps
        else:
            rows = episodes[:, None] + 0 * steps
        values = indexable(table)[self.lane.send(torch.from_numpy(rows))].view(table.dtype)
        return values.movedim(-1, -3) if feature.is_image else values

    def _begin_images(
        self, anchors: Anchors, steps: dict[str, np.ndarray]
    ) -> Later[dict[str, torch.Tensor]]:
        return partial(self._read_images, anchors.episodes, steps)

    def _read_images(
        self, episodes: np.ndarray, steps: dict[str, np.ndarray]
    ) -> dict[str, torch.Tensor]:
        windows, joined = self.plan.windows, self.plan.joined
        return {
            key: joined(key, [self._read(name, episodes, own) for name in windows[key].features])
            for key, own in steps.items()
        }
