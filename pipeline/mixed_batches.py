"""Batches whose samples come from several datasets."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset

from ..collate import Samples
from ..episodes.errors import DatasetError, listing
from .batches import Batches
from .nested import tuple_like
from .samplers import Request
from .threads import Later, in_turn

_FIX = "Set pad=True to pad and mask, mix_batches=False to keep datasets apart, or align them with `keys`."


class Aligner:
    """Brings the batches of several datasets to one shape, or says why that cannot be done."""

    def __init__(self, datasets: Mapping[str, Batches], pad: bool) -> None:
        self._pad = pad
        self._cameras = _shared_camera_slots(
            {n: b.stacked_cameras for n, b in datasets.items()}, pad
        )
        first = Request(np.array([0]), np.array([0]), 0)
        examples = {name: self._laid_out(b, b.begin(first)()) for name, b in datasets.items()}
        self._template = self._common(examples, "batch")
        self._masked = []
        if pad and isinstance(self._template, dict):
            self._masked = [
                key
                for key, widest in self._template.items()
                if isinstance(widest, torch.Tensor)
                and not key.endswith("_is_pad")
                and any(key not in e or e[key].shape != widest.shape for e in examples.values())
            ]

    def batch(self, dataset: Batches, samples: Samples) -> Any:
        batch, size = self._laid_out(dataset, samples), len(samples.anchors.steps)
        aligned = _fitted(batch, self._template, size)
        for key in self._masked:
            # A vector is masked by column, and an image as a whole.
            is_vector = self._template[key].ndim <= 3
            mask = torch.zeros(
                size, self._template[key].shape[-1] if is_vector else 1, dtype=torch.bool
            )
            mask[:, : batch[key].shape[-1] if key in batch else 0] = True
            aligned[f"{key}_mask"] = mask if is_vector else mask[:, 0]
        return aligned

    def _laid_out(self, dataset: Batches, samples: Samples) -> Any:
        for key, own in dataset.stacked_cameras.items():
            if (slots := self._cameras.get(key, own)) != own:
                images = dict(zip(own, samples[key].unbind(2), strict=True))
                black = torch.zeros_like(samples[key][:, :, 0])
                samples.values[key] = torch.stack([images.get(name, black) for name in slots], 2)
        return dataset.layout(samples)

    def _common(self, examples: Mapping[str, Any], where: str) -> Any:
        """The widest example of each field."""
        values = list(examples.values())
        if len({type(value) for value in values}) > 1 or (
            isinstance(values[0], tuple) and len(set(map(len, values))) > 1
        ):
            found = {name: f"{type(v).__name__} of {len(v)}" for name, v in examples.items()}
            raise DatasetError(
                f"{where}: expected one layout, found {found}. Set the mixture's `collate`."
            )
        if isinstance(values[0], dict):
            common = {}
            for key in dict.fromkeys(key for value in values for key in value):
                having = {name: value[key] for name, value in examples.items() if key in value}
                if len(having) < len(examples) and not self._pad:
                    raise DatasetError(
                        f"{key!r}: expected it in every dataset, found it only in {listing(having)}. {_FIX}"
                    )
                common[key] = self._common(having, repr(key))
            return common
        if isinstance(values[0], tuple):
            fields = [{name: v[i] for name, v in examples.items()} for i in range(len(values[0]))]
            return tuple_like(
                values[0], [self._common(f, f"{where}, field {i}") for i, f in enumerate(fields)]
            )
        if not isinstance(values[0], torch.Tensor):
            return values[0]
        found = {
            name: f"{v.dtype} {tuple(v.shape[1:])}".removeprefix("torch.")
            for name, v in examples.items()
        }
        is_vectors = values[0].ndim <= 3 and len({(v.dtype, v.shape[:-1]) for v in values}) == 1
        if len(set(found.values())) > 1 and not (is_vectors and self._pad):
            fix = (
                _FIX
                if is_vectors
                else "Give them one `image_size` and `collate`, or set mix_batches=False."
            )
            raise DatasetError(
                f"{where}: expected one shape in every dataset, found {found}. {fix}"
            )
        return max(values, key=torch.Tensor.numel).clone()


def _shared_camera_slots(
    stacks: Mapping[str, Mapping[str, list[str]]], pad: bool
) -> dict[str, list[str]]:
    """For each window that stacks cameras, the order that all datasets share."""
    slots = {}
    for key in dict.fromkeys(key for windows in stacks.values() for key in windows):
        cameras = {name: windows[key] for name, windows in stacks.items() if key in windows}
        names = list(dict.fromkeys(camera for own in cameras.values() for camera in own))
        distinct = set(map(tuple, cameras.values()))
        # Equally many cameras with no name in common can only be paired by position.
        if len(set(map(len, distinct))) == 1 and len(names) == sum(map(len, distinct)):
            continue
        if not pad and any(len(own) < len(names) for own in distinct):
            raise DatasetError(
                f"cameras: expected the same in every dataset, found {cameras}. {_FIX}"
            )
        slots[key] = names
    return slots


def _fitted(value: Any, template: Any, size: int, is_pad: bool = False) -> Any:
    if isinstance(template, dict):
        return {
            k: _fitted(value.get(k), t, size, k.endswith("_is_pad")) for k, t in template.items()
        }
    if isinstance(template, tuple):
        return tuple_like(
            template, [_fitted(v, t, size) for v, t in zip(value, template, strict=True)]
        )
    if not isinstance(template, torch.Tensor):
        return [type(template[0])()] * size if value is None else value
    if value is None:
        return template.new_full((size, *template.shape[1:]), is_pad)
    missing = template.shape[-1] - value.shape[-1] if value.ndim > 1 else 0
    return F.pad(value, (0, missing)) if missing else value


def _interleaved(parts: list[Any], positions: list[np.ndarray]) -> Any:
    first, size = parts[0], sum(map(len, positions))
    if isinstance(first, dict):
        return {key: _interleaved([part[key] for part in parts], positions) for key in first}
    if isinstance(first, tuple):
        return tuple_like(
            first, [_interleaved(list(f), positions) for f in zip(*parts, strict=True)]
        )
    if not isinstance(first, torch.Tensor):
        items = [item for part in parts for item in part]
        return [items[index] for index in np.argsort(np.concatenate(positions))]
    joined = first.new_empty(size, *first.shape[1:])
    for part, own in zip(parts, positions, strict=True):
        joined[torch.from_numpy(own)] = part
    return joined


class MixedBatches(Dataset[Any]):
    """The samples of one split of several datasets, numbered through all of them.

    Args:
        datasets: Each dataset's samples, by its index in the mixture.
        first_episodes: For each index, its first episode's place in the mixture's `episodes`.
        aligner: None if no batch is asked to hold more than one dataset.
    """

    def __init__(
        self, datasets: Mapping[int, Batches], first_episodes: list[int], aligner: Aligner | None
    ) -> None:
        self._datasets, self._first_episodes, self._aligner = (
            list(datasets.items()),
            first_episodes,
            aligner,
        )
        self.sizes = [len(batches) for batches in datasets.values()]
        self.sample_bytes = max((batches.sample_bytes for batches in datasets.values()), default=0)
        self._ends = np.cumsum(self.sizes)

    def __len__(self) -> int:
        return sum(self.sizes)

    def __getitem__(self, index: Request) -> Any:
        return self._begin(index)()

    def stream(self, requests: Iterable[Request], ahead: int) -> Iterator[Any]:
        return in_turn(map(self._begin, requests), ahead)

    def _begin(self, request: Request) -> Later[Any]:
        owners, parts, positions = self._ends.searchsorted(request.indices, side="right"), [], []
        for owner in np.unique(owners).tolist():
            (number, dataset), own = self._datasets[owner], np.flatnonzero(owners == owner)
            indices = request.indices[own] - (self._ends[owner] - len(dataset))
            samples = dataset.begin(Request(indices, request.numbers[own], request.batch_number))
            parts.append(partial(self._part, number, dataset, samples))
            positions.append(own)
        if len(parts) == 1:
            return parts[0]
        return lambda: _interleaved([part() for part in parts], positions)

    def _part(self, number: int, dataset: Batches, begun: Later[Samples]) -> Any:
        samples = begun()
        batch = self._aligner.batch(dataset, samples) if self._aligner else dataset.layout(samples)
        if isinstance(batch, dict):
            batch["dataset_index"] = torch.full((len(samples.anchors.steps),), number)
            if "episode_index" in batch:
                batch["episode_index"] = batch["episode_index"] + self._first_episodes[number]
        return batch
