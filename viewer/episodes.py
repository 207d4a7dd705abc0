"""The episodes of a feed or a mixture, one at a time, whether or not training could read them all."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..episodes import ACTION, STATE, TASK, DatasetError
from ..episodes.features import TEXT
from ..episodes.listed import natural_key
from ..episodes.pictures import picture_size
from ..pipeline import Feed, MixedFeed
from ..pipeline.choosing.table import Table
from ..storage import EpisodeStore
from ..storage.default_task import WithDefaultTask
from ..storage.trimmed import shifted
from ..transforms.depth import depths_among
from .pictures import image_file
from .values import curves

_MOST_PLOTTED_STEPS, _MOST_PLOTTED_BYTES = 10_000, 2**26


def feeds_in(feed: Feed | MixedFeed) -> dict[str, Feed]:
    """A mixture's feeds by name, or the one feed under an empty name."""
    return feed.feeds if isinstance(feed, MixedFeed) else {"": feed}


class Dataset:
    """One feed's episodes, after `keys` and `shift` and before any transform.

    Attributes:
        prefix: What a mixture puts before its ids.
        stored: The episodes that open, as they are stored.
        data: The same as they are shown.
        cameras: Those of the options, and then the depth maps.
        broken: By id, why an episode does not open.
    """

    def __init__(self, name: str, feed: Feed) -> None:
        self.name, self.prefix, self.feed = name, f"{name}/" * bool(name), feed
        try:
            self.stored = feed.parts[0].opened.candidates
        except DatasetError:
            self.stored = feed.readable_episodes()
        text = feed.options.default_task
        data = self.stored if text is None else WithDefaultTask(self.stored, text)
        self.data, self.broken = shifted(data, feed.options.shift), self.stored.skipped
        self.cameras = [*data.cameras, *depths_among(data.features)]
        self.places = {own: place for place, own in enumerate(self.data.ids)}

    def table(self, feed: Feed) -> Table:
        """With the labels of `feed`, which is its own or one like it."""
        table = feed.table_of(self.stored).adding(split=self._sides())
        if self.broken:
            table = Table.joined([table, Table("", {"id": list(self.broken)})])
            order = sorted(range(len(table.ids)), key=lambda row: natural_key(table.ids[row]))
            table = table.rows(order)
        return table.in_mixture(self.name) if self.name else table

    def _sides(self) -> list[Any]:
        """The split of training. If that would stop, the one that it would have if it did not."""
        (part,) = self.feed.parts
        try:
            ids, split = part.opened.recorded.ids, part.split.by_side
        except DatasetError:
            ids, split = self.stored.ids, self.feed.split_of(self.stored)
        sides = {ids[place]: side for side, own in split.items() for place in own.tolist()}
        return list(map(sides.get, self.stored.ids))


@dataclass(frozen=True)
class Episode:
    """One that is listed. Reading one that does not open raises the reason."""

    dataset: Dataset
    own_id: str

    @property
    def data(self) -> EpisodeStore:
        return self.dataset.data

    @property
    def place(self) -> int:
        if self.own_id not in self.dataset.places:
            raise DatasetError(self.dataset.broken[self.own_id])
        return self.dataset.places[self.own_id]

    @property
    def length(self) -> int:
        return int(self.data.lengths[self.place])

    def read(self, name: str, steps: np.ndarray) -> np.ndarray:
        feature = self.data.feature(name, "The page")
        if fault := self.data.fault(name, self.data.entries[self.place]):
            raise fault
        if not (len(steps) and steps.min() >= 0 and steps.max() < self.length + feature.has_final):
            raise DatasetError(f"{self.own_id}: expected steps from 0 to {self.length - 1}.")
        return self.data.read(name, self.place, steps)

    def describe(self) -> dict[str, Any]:
        features, length = self.data.features, self.length
        numbers = [
            name
            for name, feature in features.items()
            if feature.is_numeric and feature.per_step and feature.size
            if name not in self.data.cameras and not picture_size(feature.shape)
        ]
        described = {
            "length": length,
            "fps": self.data.traits.fps,
            "cameras": self.dataset.cameras,
            "numbers": sorted(numbers, key=lambda name: (name != STATE, name != ACTION)),
        }
        try:
            return described | {"instructions": self._instructions()}
        except DatasetError as error:
            return described | {"instructions": [], "error": str(error)}

    def plot(self, name: str) -> dict[str, Any]:
        """Every step of a feature or, if they are too many, every so many."""
        if not (feature := self.data.feature(name, "A plot")).is_numeric:
            raise DatasetError(f"{name!r}: expected numbers to plot, found {feature}.")
        most = max(1, min(_MOST_PLOTTED_STEPS, _MOST_PLOTTED_BYTES // max(1, feature.step_bytes)))
        stride = -(-self.length // most)
        steps = np.arange(0, self.length, stride)
        values = self.read(name, steps)
        odd = steps[~np.isfinite(values).reshape(len(steps), -1).all(axis=1)]
        return curves(values, feature.names) | {"stride": stride, "not_finite": odd.tolist()}

    def frames(self, camera: str, steps: range) -> list[bytes | DatasetError]:
        """An image file for each step, or why there is none."""
        if camera not in self.dataset.cameras:
            raise DatasetError(
                f"Expected one of the cameras {self.dataset.cameras}, found {camera!r}."
            )
        try:
            return list(map(image_file, self.read(camera, np.array(steps))))
        except DatasetError as error:
            if len(steps) < 2:
                return [error]
        return [self.frames(camera, range(step, step + 1))[0] for step in steps]

    def _instructions(self) -> list[tuple[int, str]]:
        """Each with the step at which it begins."""
        feature = self.data.features.get(TASK)
        if feature is None or feature.dtype != TEXT:
            return []
        texts = self.read(TASK, np.arange(self.length if feature.per_step else 1))
        texts = texts.reshape(len(texts), -1)[:, 0]
        begins = [0, *(np.flatnonzero(texts[1:] != texts[:-1]) + 1).tolist()]
        return [(step, str(texts[step] or "")) for step in begins]


def find(datasets: list[Dataset], episode_id: str) -> Episode:
    for dataset in datasets:
        own_id = episode_id.removeprefix(dataset.prefix)
        is_known = own_id in dataset.places or own_id in dataset.broken
        if episode_id.startswith(dataset.prefix) and is_known:
            return Episode(dataset, own_id)
    raise DatasetError(f"There is no episode {episode_id!r} among those that are shown.")
