"""The values that statistics are fitted on."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ..collate import Collator
from ..episodes import Anchors, Draws
from ..episodes.errors import mismatch
from ..episodes.progress import with_progress
from ..storage import EpisodeStore
from ..storage.identity import identity
from ..storage.store import BLOCK_BYTES
from ..transforms.features import FeatureTransform
from ..transforms.statistics import Population
from .sample_plan import SamplePlan


def population(
    data: EpisodeStore,
    episodes: np.ndarray,
    collator: Collator,
    transforms: Sequence[FeatureTransform],
    name: str,
) -> Population:
    """A feature's steps. If a transform changes it, its unpadded steps in every window."""
    if not data.feature(name, "`stats`").is_numeric:
        fix = "Statistics describe other features only."
        raise mismatch(data.where, repr(name), "numbers", "images or text", fix)
    facts = [data.facts(name), episodes.tolist()]
    if any(transform.changes == name for transform in transforms):
        plan = SamplePlan(data, collator, transforms)
        if name in plan.features:
            needed = [data.facts(other) for transform in transforms for other in transform.needs]
            code = identity([collator, transforms])
            facts = code and [*facts, needed, code]
            return Population(facts, partial(_transformed_blocks, plan, episodes, name))
    return Population(facts, lambda: (values for *_, values in data.blocks(name, episodes)))


def _transformed_blocks(plan: SamplePlan, episodes: np.ndarray, name: str) -> Iterator[np.ndarray]:
    ranges, feature = plan.anchors_of(episodes, must_exist=True), plan.feature(name)
    for window in (window for window in plan.windows.values() if name in window.features):
        size = max(1, BLOCK_BYTES // (len(window.offsets) * (feature.step_bytes + 32)))
        for start in with_progress(range(0, len(ranges), size), f"Transforming {name}", "block"):
            indices = np.arange(start, min(start + size, len(ranges)))
            owners, anchor_steps = ranges.locate(indices)
            anchors = Anchors(
                owners, anchor_steps, plan.data.lengths[owners], Draws(0, indices, start)
            )
            asked = window.steps(anchors)
            steps = window.held_to_episode(asked, anchors)
            values = plan.transformed(name, plan.read(name, owners, steps), anchors, plan.read)
            if (real := asked == steps).any():
                yield values.numpy()[real]
