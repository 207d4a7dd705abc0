"""The sample that a step anchors, from the feed's own pipeline, beside what was recorded."""

import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from ..collate import Samples
from ..episodes import AnchorRanges, DatasetError
from ..pipeline import Feed, MixedFeed
from ..pipeline.batching.batches import BatchDataset, Batches
from ..pipeline.order.samplers import Request
from ..storage.tensors import as_numpy
from ..storage.trimmed import steps_cut_from
from .episodes import Episode, feeds_in
from .pictures import image_address, pictures_in
from .values import curves, plain

_MOST_PICTURES, _MOST_PRINTED = 16, 2048


class Sampler:
    """Statistics are fitted at the first request, as they would be for training."""

    def __init__(self, feed: Feed | MixedFeed) -> None:
        self._feed, self._caveat = feed, None
        self._built: dict[tuple[str, bool], tuple[Batches, BatchDataset]] = {}
        self._lock = threading.Lock()  # A user's transforms may draw from the global generators.

    def sample(self, episode: Episode, step: int, training: bool, draw: int) -> dict[str, Any]:
        """`draw` is the sample's number in the stream, which all its random choices follow from."""
        if not 0 <= step < episode.length:
            raise DatasetError(f"Expected a step from 0 to {episode.length - 1}, found {step}.")
        with self._lock:
            own, whole = self._batches(episode.dataset.name, training)
            feed, data = feeds_in(self._feed)[episode.dataset.name], own.plan.data
            facts = {"collator": repr(feed.options.collate)[:300], "caveat": self._caveat}
            facts["steps"] = [repr(each)[:200] for each in _transforms(feed, training)]
            if episode.own_id not in data.ids:
                raise DatasetError(
                    data.skipped.get(episode.own_id, "The options leave it out now.")
                )
            place = data.ids.index(episode.own_id)
            cut = steps_cut_from(data, feed.parts[0].opened.shifted, place)
            index, nearest = _nearest(own.plan.anchors, place, step - cut)
            if nearest != step - cut:
                return facts | {"nearest": None if nearest is None else nearest + cut}
            request = Request(np.array([index]), np.array([draw]), draw)
            own.layout(samples := own.begin(request)())  # A layout may edit them in place.
            modes = feed.normalizer.entries
            return facts | {
                "windows": list(_windows(own, samples, episode, cut, modes)),
                "batch": list(_leaves(whole[request], "batch")),
            }

    def _batches(self, name: str, training: bool) -> tuple[Batches, BatchDataset]:
        """A dataset's samples, and the same as its mixture lays them out."""
        if (name, training) not in self._built:
            try:
                self._built[name, training] = _examples(self._feed, name, training)
            except DatasetError as error:
                feed = _without_broken(self._feed)
                self._built = {(name, training): _examples(feed, name, training)}
                self._feed, self._caveat = feed, str(error)
        return self._built[name, training]


def _nearest(anchors: AnchorRanges, episode: int, step: int) -> tuple[int, int | None]:
    """The number and the step of the episode's anchor that is nearest, if it has one."""
    if not len(runs := np.flatnonzero(anchors.episodes == episode)):
        return 0, None
    steps = np.clip(step, anchors.first[runs], anchors.stop[runs] - 1)
    run, nearest = runs[best := np.abs(steps - step).argmin()], int(steps[best])
    return int((anchors.stop - anchors.first)[:run].sum() + nearest - anchors.first[run]), nearest


def _examples(feed: Feed | MixedFeed, name: str, training: bool) -> tuple[Batches, BatchDataset]:
    own = feeds_in(feed)[name].examples(training)
    return own, feed.examples(name, training) if isinstance(feed, MixedFeed) else own


def _without_broken(feed: Feed | MixedFeed) -> Feed | MixedFeed:
    if isinstance(feed, Feed):
        return feed.with_options(skip_broken=True)
    return feed.with_options({n: f.with_options(skip_broken=True) for n, f in feed.feeds.items()})


def _transforms(feed: Feed, training: bool) -> list[Any]:
    return [*feed.parts[0].opened.transforms, *feed.options.of_stage(training)]


def _windows(
    batches: Batches, samples: Samples, episode: Episode, cut: int, modes: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """For each feature of each window, its steps as they were recorded and as they left the chain."""
    plan, anchors = batches.plan, samples.anchors
    for key, planned in plan.windows.items():
        asked = samples.steps[key]
        held = planned.held_to_episode(asked, anchors)
        for slot, name in enumerate(planned.features):
            feature, given = plan.feature(name), _array(samples[key])[0]
            given = given[:, slot] if planned.is_stacked else given
            steps, is_pad = (asked[0] + cut).tolist(), (held != asked)[0].tolist()
            window = {"key": key, "feature": name, "steps": steps, "is_pad": is_pad}
            window |= {"shape": given.shape, "dtype": given.dtype.name, "mode": modes.get(name)}
            window["raw_shape"], window["raw_dtype"] = (len(steps), *feature.shape), feature.dtype
            if feature.is_image:
                # From the recording, since the plan's frames may have been resized or cached.
                raw = episode.read(name, held[0, :_MOST_PICTURES] + cut)
                window["raw_shape"] = (len(steps), *raw.shape[1:])
            else:
                raw = _array(plan.read(name, anchors.episodes, held))[0]
            if feature.is_image or name in episode.dataset.cameras:
                pictures = (list(map(image_address, own[:_MOST_PICTURES])) for own in (raw, given))
                yield window | dict(zip(("raw", "given"), pictures, strict=True), kind="pictures")
            elif feature.is_numeric:
                # A transform that changes the width has given the columns another meaning.
                own = plan.arrangement.widths.get(name, given.shape[-1:])[0] if feature.shape else 1
                names = feature.names if own == feature.size else None
                both = {"raw": curves(raw, feature.names), "given": curves(given, names)}
                yield window | both | {"kind": "numbers"}
            else:
                texts = (list(map(str, own.ravel())) for own in (raw, given))
                yield window | dict(zip(("raw", "given"), texts, strict=True), kind="text")


def _leaves(value: Any, path: str) -> Iterator[dict[str, Any]]:
    """Everything in a batch of any layout, under the expression that gets it."""
    if isinstance(value, Mapping):
        parts = {f"{path}[{key!r}]": own for key, own in value.items()}
    elif is_dataclass(value) or hasattr(value, "_fields"):
        names = getattr(value, "_fields", None) or [field.name for field in fields(value)]
        parts = {f"{path}.{name}": getattr(value, name) for name in names}
    elif isinstance(value, tuple | list) and not all(isinstance(own, str) for own in value):
        parts = {f"{path}[{place}]": own for place, own in enumerate(value)}
    else:
        yield {"path": path} | _leaf(value)
        return
    for own_path, own in parts.items():
        yield from _leaves(own, own_path)


def _leaf(value: Any) -> dict[str, Any]:
    if not isinstance(value, torch.Tensor | np.ndarray):
        return {"dtype": type(value).__name__, "text": repr(value)[:_MOST_PRINTED]}
    values = _array(value)
    leaf: dict[str, Any] = {"shape": values.shape, "dtype": str(value.dtype).removeprefix("torch.")}
    if values.size and values.dtype.kind in "biuf":
        leaf["range"] = [plain(values.min().item()), plain(values.max().item())]
    if values.dtype.kind in "uf" and (pictures := pictures_in(values)) is not None:
        return leaf | {"pictures": list(map(image_address, pictures[:_MOST_PICTURES]))}
    text = np.array2string(values, sys.maxsize, 4, True, ", ", threshold=_MOST_PRINTED)
    return leaf | {"text": text}


def _array(values: Any) -> np.ndarray:
    return as_numpy(values) if isinstance(values, torch.Tensor) else values
