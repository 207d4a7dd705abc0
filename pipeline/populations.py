"""The values that statistics are fitted on."""

import itertools
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ..episodes import Draws
from ..episodes.errors import mismatch
from ..episodes.progress import with_progress
from ..storage.identity import identity
from ..storage.packing import hashed
from ..storage.store import BLOCK_BYTES
from ..transforms.chain import Chain
from ..transforms.statistics import Population
from .batching.sample_plan import SamplePlan
from .opened_data import OpenedData

_MOST_HELD_BYTES = 2**30


class Origin(NamedTuple):
    """The arguments of `populations`, and which of its results is meant."""

    opened: OpenedData
    episodes: np.ndarray
    name: str
    per_step: bool
    step: int


def populations(
    opened: OpenedData, episodes: np.ndarray, name: str, per_step: bool
) -> list[Population]:
    """One of all steps, or one of the unpadded values at each step of the feature's window."""
    whole = population(opened, episodes, name)
    origin = partial(Origin, opened, episodes, name, per_step)
    if not per_step:
        return [whole._replace(origin=origin(0))]
    plan, chain = opened.plan, opened.chain().only([name])
    if len(windows := [w for w in plan.windows.values() if name in w.features]) != 1:
        expected = f"{plan.collator} to read it in one window"
        raise mismatch("per_step", repr(name), expected, len(windows), "Drop the option.")
    code, steps = _code(opened, chain, name), len(windows[0].offsets)
    size = len(plan.anchors_of(episodes)) * steps * plan.feature(name).step_bytes
    read = partial(_windows, plan, chain, episodes, name)
    read = cache(lambda own=read: list(own())) if size <= _MOST_HELD_BYTES else read

    def at(step: int) -> Iterator[np.ndarray]:
        parts = (values[is_real[:, step], step] for values, is_real in read())
        if (first := next(filter(len, parts), None)) is None:
            fix = "Use a shorter window."
            raise mismatch(
                "per_step", repr(name), f"a training episode that reaches step {step}", "none", fix
            )
        return itertools.chain([first], filter(len, parts))

    facts = whole.facts and code and [whole.facts, code]
    return [
        Population(facts and [facts, step], partial(at, step), origin(step))
        for step in range(steps)
    ]


def population(opened: OpenedData, episodes: np.ndarray, name: str) -> Population:
    """A feature's steps. If the chain changes it, its unpadded steps in every window."""
    data, chain = opened.data, opened.chain().only([name])
    if not data.feature(name, "`stats`").is_numeric:
        fix = "Statistics describe other features only."
        raise mismatch(data.where, repr(name), "numbers", "images or text", fix)
    facts = [data.facts(name), hashed(episodes)]
    if not (chain.steps and name in opened.plan.features):
        return Population(facts, lambda: (values for *_, values in data.blocks(name, episodes)))
    read, code = partial(_windows, opened.plan, chain, episodes, name), _code(opened, chain, name)
    return Population(
        code and [*facts, code], lambda: (v[real] for v, real in read() if real.any())
    )


def _code(opened: OpenedData, chain: Chain, name: str) -> object:
    """What a feature's windows follow from, beside its values. None if that cannot be identified."""
    code, anchors = (
        identity([opened.plan.collator, chain.runs, opened.steps_of(name)]),
        opened.plan.anchors,
    )
    # A collator's steps may follow from the data's rate.
    offsets = (np.asarray(window.offsets) for window in opened.plan.windows.values())
    places = hashed(anchors.first, anchors.stop, anchors.episodes, *offsets)
    return code and [code, places, [opened.data.facts(other) for other in chain.needs]]


def _windows(
    plan: SamplePlan, chain: Chain, episodes: np.ndarray, name: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of (samples, steps, ...) after the chain, each with a mask of the steps that are real."""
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
            values, is_real = values.numpy(), samples.steps[key] == held[key]
            is_finite = np.isfinite(values).all(tuple(range(2, values.ndim)))
            for sample, step in np.argwhere(is_real & ~is_finite)[:1]:
                episode = plan.data.ids[samples.anchors.episodes[sample]]
                what = f"{name!r} of episode {episode!r}, step {held[key][sample, step]}"
                found, fix = f"NaN or infinity after {chain.runs}", "Correct the transform."
                raise mismatch(plan.data.where, what, "finite values", found, fix)
            yield values, is_real
