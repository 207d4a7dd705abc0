"""A user's own `TrajectoryDataset`, or anything that has its methods."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, mismatch
from ...episodes.features import ACTION, EXTRA_PREFIX, GOAL, STATE, Feature, camera_feature
from ...episodes.locks import process_lock
from ...episodes.progress import with_progress
from ...episodes.reader import Episode, KeyMap, Reader, Split, Traits
from ...storage.tensors import as_numpy

PACKED_BYTES = 2**30
"""A field up to this size is copied into memory. A larger one is read through `get_frames`."""

_SMALLEST_IMAGE_SIDE = 4
_RECENT_READS = 64


class _Source(NamedTuple):
    """Where a key lies: its field, its view if the field has several, and what it holds."""

    field: int
    view: int | None
    feature: Feature


class TrajectoryDatasetReader(Reader):
    """Fields are (observations, actions, *others). It is read whole once, to know its content."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(Path(type(dataset).__name__))
        for method in ("__len__", "get_seq_length", "get_frames"):
            if not hasattr(dataset, method):
                fix = "Derive it from robofeed.episodes.TrajectoryDataset."
                raise mismatch(self.root, "dataset", f"the method {method}", "none", fix)
        self._dataset = dataset
        self._recent: dict[tuple[int, bytes], list[np.ndarray]] = {}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        return False

    @property
    def traits(self) -> Traits:
        return Traits(
            has_view_axis=camera_feature(0) not in self._sources
            or self._sources[camera_feature(0)].view == 0
        )

    def list_episodes(self) -> Mapping[str, Split | None]:
        return dict.fromkeys(map(str, range(len(self._lengths))))

    def describe(self, episode_id: str) -> Episode | None:
        number = int(episode_id)
        if not (length := self._lengths[number]):
            return None
        return Episode(episode_id, self.root, length, self._features, self._starts[number])

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        return {key: [key] for key in stored if [key] not in chosen.values()} | chosen

    def flat(self, episode: Episode, key: str) -> np.ndarray | None:
        return self._content[0].get(key) if self._features[key].per_step else None

    def seekable(self, episode: Episode, key: str) -> bool:
        return key not in self._content[0]

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        number, source = int(episode.id), self._sources[key]
        if (table := self._content[0].get(key)) is not None:
            out[...] = table[episode.start + steps] if source.feature.per_step else table[number]
            return
        # One call gives every camera, which are asked for one after another.
        with process_lock("get_frames"):
            if (number, steps.tobytes()) not in self._recent:
                if len(self._recent) >= _RECENT_READS:
                    del self._recent[next(iter(self._recent))]
                fields = self._dataset.get_frames(number, steps.tolist())
                self._recent[number, steps.tobytes()] = list(map(_as_array, fields))
            fields = self._recent[number, steps.tobytes()]
        out[...] = self._values(fields, key, number, len(steps))

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        return None

    def array_fingerprint(self, episodes: Sequence[Episode], key: str) -> object:
        return self._content[1]

    def close(self) -> None:
        self._recent.clear()

    @cached
    def _lengths(self) -> list[int]:
        return [int(self._dataset.get_seq_length(index)) for index in range(len(self._dataset))]

    @cached
    def _starts(self) -> list[int]:
        return np.cumsum([0, *self._lengths]).tolist()

    @cached
    def _features(self) -> dict[str, Feature]:
        return {key: source.feature for key, source in self._sources.items()}

    def _episode(self, number: int) -> list[np.ndarray]:
        dataset = self._dataset
        can_index = (
            getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
        )
        fields = (
            dataset[number]
            if can_index
            else dataset.get_frames(number, range(self._lengths[number]))
        )
        if not isinstance(fields, list | tuple) or len(fields) < 2:
            expected, fix = "(observations, actions, *others)", "Return a tuple of tensors."
            raise mismatch(self.root, f"episode {number}", expected, type(fields).__name__, fix)
        return list(map(_as_array, fields))

    @cached
    def _sources(self) -> dict[str, _Source]:
        """What each field is, judged by the shortest and the longest episode."""
        filled = [number for number, length in enumerate(self._lengths) if length]
        probed = {
            n: self._episode(n)
            for n in {f(filled, key=self._lengths.__getitem__) for f in (min, max)}
        }
        fields = next(iter(probed.values()))
        sources = _observation_sources(fields[0]) | {
            ACTION: _Source(1, None, _describe(fields[1].shape[1:], fields[1].dtype, False))
        }
        for position, values in list(enumerate(fields))[2:]:
            per_step = self._has_time_axis(position, probed)
            feature = _describe(values.shape[per_step:], values.dtype, True, per_step)
            is_goal = position == len(fields) - 1 and (feature.is_image or not per_step)
            sources[GOAL if is_goal else f"{EXTRA_PREFIX}{position - 2}"] = _Source(
                position, None, feature
            )
        return sources

    def _has_time_axis(self, position: int, probed: dict[int, list[np.ndarray]]) -> bool:
        for number, fields in probed.items():
            if fields[position].shape[:1] not in ((self._lengths[number],), fields[1].shape[:1]):
                return False
        # A goal may be as wide as every episode is long. Asking for one step tells them apart.
        try:
            return len(self._dataset.get_frames(next(iter(probed)), [0])[position]) == 1
        except NotImplementedError:
            return True

    @cached
    def _content(self) -> tuple[dict[str, np.ndarray], str]:
        """The fields that fit in memory, with episodes end to end, and a digest of all fields."""
        field_bytes = dict.fromkeys((source.field for source in self._sources.values()), 0)
        rows = {True: self._starts[-1], False: len(self._lengths)}
        for field, _, feature in self._sources.values():
            field_bytes[field] += rows[feature.per_step] * feature.step_bytes
        tables = {
            key: np.empty((rows[feature.per_step], *feature.shape), feature.dtype)
            for key, (field, _, feature) in self._sources.items()
            if field_bytes[field] <= PACKED_BYTES or field == 1 or not feature.per_step
        }
        content = hashlib.sha1(repr(self._sources).encode())
        for number, length in enumerate(with_progress(self._lengths, "Reading")):
            fields = self._episode(number) if length else []
            for key, (_, _, feature) in self._sources.items() if length else ():
                values = self._values(fields, key, number, length)
                content.update(np.ascontiguousarray(values).data)
                if key in tables:
                    start = self._starts[number]
                    tables[key][slice(start, start + length) if feature.per_step else number] = (
                        values
                    )
        return tables, content.hexdigest()

    def _values(self, fields: list[np.ndarray], key: str, number: int, steps: int) -> np.ndarray:
        """One key's values, without storage padding and with channels last."""
        field, view, feature = self._sources[key]
        values = fields[field] if field < len(fields) else np.empty(0)
        if feature.per_step and values.ndim:
            values = values[:steps] if view is None or values.ndim < 5 else values[:steps, view]
        if feature.is_image and values.ndim >= 3 and values.shape[-3:] != feature.shape[-3:]:
            values = np.moveaxis(values, -3, -1)
        if values.shape != (expected := (steps,) * feature.per_step + feature.shape):
            what, fix = f"episode {number}, field {field}", "Make it agree with get_seq_length."
            raise mismatch(self.root, what, f"shape {expected}", values.shape, fix)
        return values


def _as_array(field: Any) -> np.ndarray:
    if isinstance(field, torch.Tensor):
        return as_numpy(field)
    if (array := np.asarray(field)).dtype.kind not in "fiub":
        raise DatasetError(f"dataset: expected fields of numbers, found {type(field).__name__}.")
    return array


def _describe(
    shape: tuple[int, ...], dtype: np.dtype, may_be_image: bool, per_step: bool = True
) -> Feature:
    if may_be_image and len(shape) in (3, 4) and (dtype == np.uint8 or dtype.kind == "f"):
        channels, size = (shape[-3], shape[-2:]) if shape[-3] == 3 else (shape[-1], shape[-3:-1])
        if channels == 3 and min(size) >= _SMALLEST_IMAGE_SIDE:
            stored = "uint8" if dtype == np.uint8 else "float32"
            return Feature((*shape[:-3], *size, 3), stored, True, per_step)
    return Feature(shape, dtype.name, per_step=per_step)


def _observation_sources(values: np.ndarray) -> dict[str, _Source]:
    feature = _describe(values.shape[1:], values.dtype, may_be_image=True)
    if not feature.is_image:
        return {STATE: _Source(0, None, feature)}
    camera = Feature(feature.shape[-3:], feature.dtype, is_image=True)
    views = range(feature.shape[0]) if len(feature.shape) == 4 else [None]
    return {camera_feature(view or 0): _Source(0, view, camera) for view in views}
