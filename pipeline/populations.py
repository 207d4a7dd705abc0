"""The values that statistics are fitted on."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..episodes import Draws
from ..episodes.errors import mismatch
from ..episodes.progress import with_progress
from ..storage.cache import digest
from ..storage.identity import identity
from ..storage.store import BLOCK_BYTES
from ..transforms.chain import Chain
from ..transforms.statistics import Population
from .opened_data import OpenedData
from .sample_plan import SamplePlan


def population(opened: OpenedData, episodes: np.ndarray, name: str) -> Population:
    """A feature's steps. If the chain changes it, its unpadded steps in every window."""
    data, chain = opened.data, opened.chain().only([name])
    if not data.feature(name, "`stats`").is_numeric:
        fix = "Statistics describe other features only."
        raise mismatch(data.where, repr(name), "numbers", "images or text", fix)
    facts = [data.facts(name), episodes.tolist()]
    if not (chain.steps and name in opened.plan.features):
        return Population(facts, lambda: (values for *_, values in data.blocks(name, episodes)))
    needed = [data.facts(other) for other in chain.needs]
    code = identity([opened.plan.collator, chain.runs, opened.steps_of(name)])
    anchors = opened.plan.anchors
    needed += [digest([anchors.first.tolist(), anchors.stop.tolist(), anchors.episodes.tolist()])]
    blocks = partial(_transformed_blocks, opened.plan, chain, episodes, name)
    return Population(code and [*facts, needed, code], blocks)


def _transformed_blocks(
    plan: SamplePlan, chain: Chain, episodes: np.ndarray, name: str
) -> Iterator[np.ndarray]:
    ranges = plan.anchors_of(episodes, must_exist=True)
    all_steps = sum(len(window.offsets) for window in plan.windows.values())
    for key, window in plan.windows.items():
        if name not in window.features:
            continue
        step_bytes = len(window.features) * plan.feature(name).step_bytes
        size = max(1, BLOCK_BYTES // (len(window.offsets) * step_bytes + 32 * all_steps))
        for start in with_progress(range(0, len(ranges), size), f"Transforming {name}", "block"):
            indices = np.arange(start, min(start + size, len(ranges)))
            samples, held = plan.locate(ranges, indices, Draws(0, indices, start))
            parts = [plan.read(n, samples.anchors.episodes, held[key]) for n in window.features]
            samples.values[key] = plan.joined(key, parts)
            plan.run(chain, samples, [key], plan.read)
            values = (
                samples[key][:, :, window.features.index(name)]
                if window.is_stacked
                else samples[key]
            )
            if (real := samples.steps[key] == held[key]).any():
                yield values.numpy()[real]
