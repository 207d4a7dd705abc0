"""A dataset as an export sees it: cut, sized and upright, and otherwise as it is stored."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch

from ...collate import WindowCollator
from ...episodes import ACTION, STATE, TASK, Draws, Feature
from ...episodes.errors import listing, mismatch
from ...episodes.features import TEXT
from ...storage.store import SCANNED_STEP_BYTES
from ...transforms import Reorient, TrimIdle
from ...transforms.chain import Chain
from ...transforms.flow import Flow
from ...transforms.frames import as_bytes, as_frames, as_tensor
from ..opened_data import OpenedData

log = logging.getLogger(__name__)


def without_the_model(opened: OpenedData) -> OpenedData:
    """The same episodes, without the options that suit one model and not the data."""
    recipe, data = opened.recipe, opened.recorded
    options = recipe.options
    kept = [each for each in options.transforms if isinstance(each, Reorient | TrimIdle)]
    others = [type(each).__name__ for each in options.transforms if each not in kept]
    if others := others + ["encoder"] * (options.encoder is not None):
        log.warning("%s: an export does not apply %s.", data.where, listing(others))
    if data.stored_ranges:
        scaled = listing(data.stored_ranges)
        log.warning("%s: %s stay scaled, as this format serves them.", data.where, scaled)
    options = replace(
        options,
        collate=WindowCollator(),
        transforms=kept,
        augment=(),
        eval_transforms=(),
        resize=opened.sizing.how if options.image_size else None,
        image_dtype="uint8",
        pad_to=None,
        cache_frames=False,
        encoder=None,
        embed_goal=False,
    )
    plain = OpenedData(*recipe._replace(options=options, among=frozenset(data.ids)))
    if not options.skip_broken:  # Otherwise a camera that the collator spared may yet be broken.
        vars(plain).update(candidates=opened.candidates, recorded=data)
    return plain


def is_narrow(feature: Feature) -> bool:
    """Whether it is read from a table in the cache, as in training. Others are never copied there."""
    return not feature.is_image and feature.step_bytes <= SCANNED_STEP_BYTES


class Steps:
    """One feature's values. Several threads may read at once."""

    def __init__(self, opened: OpenedData, name: str) -> None:
        self._data, self._name = opened.data, name
        self._stored = self._data.features[name]
        is_changed = opened.sizing or opened.transforms
        self._chain = opened.chain().only([name]) if is_changed else Chain([])
        self._is_gathered = is_narrow(self._stored) and not self._chain.steps
        if self._is_gathered:
            self._data.column(name)

    def __call__(self, episode: int, steps: np.ndarray) -> np.ndarray:
        if self._is_gathered:
            return self._data.gather(self._name, np.array([episode]), steps[None])[0]
        values, is_image = self._data.read(self._name, episode, steps), self._stored.is_image
        values = as_bytes(values) if is_image else values
        if not self._chain.steps:
            return values
        given = (as_tensor if is_image else torch.from_numpy)(values[None])
        draws = Draws(0, np.zeros(1, np.int64), 0)
        self._chain.forward(flow := Flow({0: given}, {0: self._name}, draws, lambda *_: None))
        return as_frames(flow.values[0][0]) if is_image else flow.values[0][0].numpy()


def as_written(opened: OpenedData, name: str) -> Feature:
    data, feature = opened.data, replace(opened.data.features[name], per_step=True, has_final=False)
    if feature.is_image and not opened.sizing.of(name) and len(sizes := data.frame_sizes(name)) > 1:
        found = ", ".join(f"{size} in {episode!r}" for size, episode in sizes.items())
        raise mismatch(data.where, repr(name), "frames of one size", found, "Set `image_size`.")
    if not opened.chain().only([name]).steps:
        return feature
    first = Steps(opened, name)(0, np.arange(1))
    return replace(feature, shape=first.shape[1:], dtype=first.dtype.name)


def task_runs(opened: OpenedData, episodes: np.ndarray) -> Iterator[tuple[str, int]]:
    """Through these episodes, each task with the number of steps that it lasts."""
    data = opened.data
    if TASK not in data.features:
        yield "", int(data.lengths[episodes].sum())
        return
    if (feature := data.features[TASK]).dtype != TEXT or feature.shape:
        fix = "Name the array of text in `keys`."
        raise mismatch(data.where, repr(TASK), "one text for each step", feature, fix)
    for _, _, texts in data.blocks(TASK, episodes):
        starts = np.flatnonzero(np.append(True, texts[1:] != texts[:-1]))
        counts = np.diff(starts, append=len(texts)).tolist()
        yield from zip((text or "" for text in texts[starts]), counts, strict=True)


def column_groups(opened: OpenedData, written: Collection[str]) -> dict[str, Mapping[str, range]]:
    """The stored groups of the state and the action or, without any, the arrays that were joined."""
    data, found = opened.recorded, {}
    for kind, name in (("state", STATE), ("action", ACTION)):
        columns = [column[:2] for column in data.columns(name)] if name in written else []
        keys, groups = dict.fromkeys(key for key, _ in columns), {}
        for key in keys:
            whole = {key.replace("/", ".").rpartition(".")[2]: [p for k, p in columns if k == key]}
            own = data.column_order.groups(key) or (whole if len(keys) > 1 else {})
            for group, places in own.items():
                run = [(key, place) for place in places]
                start = columns.index(run[0]) if run[0] in columns else len(columns)
                if columns[start : start + len(run)] == run:
                    unique = key.replace("/", "_").replace(".", "_") if group in groups else group
                    groups[unique] = range(start, start + len(run))
        found[kind] = groups
    return found
