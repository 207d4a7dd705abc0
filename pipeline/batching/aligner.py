"""Brings the batches of several datasets to one shape."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...collate import Samples
from ...episodes.errors import DatasetError, listing
from ...episodes.features import CAMERA_PREFIX
from ...transforms.value_steps import widened
from .batches import Batches
from .nested import tuple_like
from .sample_plan import SamplePlan

_FIX = "Set pad=True to pad and mask, mix_batches=False to keep datasets apart, or align them with `keys`."


class Aligner:
    """Pads laid-out batches, or says why that cannot be done. Building it reads a sample of each."""

    def __init__(self, datasets: Mapping[str, Batches], pad: bool) -> None:
        self._pad, self._plans = pad, {name: batches.plan for name, batches in datasets.items()}
        for name, plan in self._plans.items():
            if why := plan.collator.why_batches_cannot_join:
                raise DatasetError(
                    f"{name}: expected batches that can join other datasets', found {why}, "
                    "or set mix_batches=False."
                )
        slots = {name: list(plan.arrangement.slots) for name, plan in self._plans.items()}
        if len(set(map(tuple, slots.values()))) > 1:
            raise DatasetError(
                f"camera_slots: expected the same slots in every dataset, found {slots}."
            )
        self._cameras = _shared_camera_slots({n: _stacks(p) for n, p in self._plans.items()}, pad)
        self._samples = {name: batches.first_samples() for name, batches in datasets.items()}
        examples = {n: self._laid_out(datasets[n], samples) for n, samples in self._samples.items()}
        self._examples = examples
        self._template = self._common(examples, "batch")
        of_cameras = sorted({e for p in self._plans.values() for e in p.collator.slot_masks})
        cameras = {k for p in self._plans.values() for k, w in p.windows.items() if w.is_image}
        self._masked = {
            key: of_cameras if key in cameras else ["_mask"]
            for key in (self._template if pad and isinstance(self._template, dict) else ())
            if self._needs_mask(key)
        }
        for key in self._masked:
            # A dataset's own `pad_to` may be narrower than another dataset.
            if (mask := self._template.get(f"{key}_mask")) is not None and mask.ndim > 1:
                self._template[f"{key}_mask"] = widened(mask, self._template[key].shape[-1])

    def batch(self, dataset: Batches, samples: Samples) -> Any:
        return self._aligned(self._laid_out(dataset, samples), len(samples.anchors.steps))

    def _aligned(self, batch: Any, size: int) -> Any:
        aligned = _fitted(batch, self._template, size)
        for key in (key for key in self._masked if f"{key}_mask" not in batch):
            real = self._real(batch, key)
            for ending in self._masked[key]:
                aligned[key + ending] = real.repeat(size, *[1] * real.ndim)
        return aligned

    def paddings(self) -> dict[str, dict[str, Any]]:
        """For each dataset's `Processor`, what this does to its features, as plain data."""
        return {name: self._padding(name) for name in self._plans}

    def _padding(self, dataset: str) -> dict[str, Any]:
        own, plan = self._steps(dataset), self._plans[dataset]
        names = {k: w.features[0] for p in self._plans.values() for k, w in p.windows.items()}
        keyed = self._template if isinstance(self._template, dict) else {}
        slots = [slot for key in _stacks(plan) for slot in self._cameras.get(key, [])]
        shown = dict.fromkeys([*slots, *(names[key] for key in keyed if key in names)])
        shown = [name for name in shown if name not in plan.arrangement.slots]
        others = {n: step for other in self._plans for n, step in self._steps(other).items()}
        cameras = [name for name in shown if name.startswith(CAMERA_PREFIX)]
        widths, absent = self._widths(), {}
        narrow = dict(_fields_of(self._examples[dataset]))
        for name in (name for name in shown if name in others and name not in own):
            shape, dtype, is_image = others[name]
            shape = [*shape[:-1], max(widths[name].values())] if name in widths else list(shape)
            absent[name] = {"shape": shape, "dtype": dtype, "is_image": is_image}
        return {
            "cameras": list(dict.fromkeys([*cameras, *plan.data.recorded.cameras])),
            "widths": {n: [w[dataset], max(w.values())] for n, w in widths.items() if dataset in w},
            "fields": [
                [list(place), widest.shape[-1]]
                for place, widest in _fields_of(self._template)
                if narrow.get(place, widest).shape[-1] < widest.shape[-1]
            ],
            "absent": absent,
            "stacks": {key: self._cameras[key] for key in _stacks(plan) if key in self._cameras},
            "entries": self._entries(dataset),
            "masks": {
                names[key]: {
                    "real": self._real(self._examples[dataset], key).tolist(),
                    "has_steps": f"{key}_is_pad" in keyed,
                    "endings": endings,
                }
                for key, endings in self._masked.items()
                if key in names
            },
        }

    def _entries(self, dataset: str) -> dict[str, Any]:
        """What a dict batch gains: the `shape` and `dtype` of each entry, and its constant value."""
        if not isinstance(example := self._examples[dataset], dict):
            return {}
        entries: dict[str, Any] = {}
        for key, value in self._aligned(example, 1).items():
            if not torch.is_tensor(value):
                entries |= {} if key in example else {key: {"value": value}}
            elif key not in example or (
                key.endswith("_mask") and value.shape != example[key].shape
            ):
                own = value.tolist() if key.endswith("_mask") else key.endswith("_is_pad")
                dtype = str(value.dtype).removeprefix("torch.")
                entries[key] = {"value": own, "shape": list(value.shape), "dtype": dtype}
        return entries

    def _steps(self, dataset: str) -> dict[str, tuple[tuple[int, ...], str, bool]]:
        """The shape and dtype of a step of each feature as it leaves the chain, and if an image."""
        found = {}
        for key, window in self._plans[dataset].windows.items():
            if torch.is_tensor(values := self._samples[dataset][key]):
                shape, dtype = tuple(values.shape[2 + window.is_stacked :]), str(values.dtype)
                step = shape, dtype.removeprefix("torch."), window.is_image
                found |= dict.fromkeys(window.features, step)
        return found

    def _widths(self) -> dict[str, dict[str, int]]:
        """Each dataset's width of the features that differ, and that are a field of the batch.

        A collator may also join features, and the field is then padded as a whole.
        """
        features: dict[str, dict[str, int]] = {}
        fields: dict[Any, dict[str, int]] = {}
        owners: dict[Any, set[str]] = {}
        for dataset, example in self._examples.items():
            for name, (shape, *_) in self._steps(dataset).items():
                if shape:
                    features.setdefault(name, {})[dataset] = shape[-1]
            windows, samples = self._plans[dataset].windows, self._samples[dataset]
            for place, field in _fields_of(example):
                fields.setdefault(place, {})[dataset] = field.shape[-1]
                viewed = (w for key, w in windows.items() if _is_a_view(field, samples[key]))
                owners.setdefault(place, set()).update(n for w in viewed for n in w.features)
        return {
            name: own
            for name, own in features.items()
            if len(set(own.values())) > 1
            and any(own == fields[p] and (name in owners[p] or not owners[p]) for p in fields)
        }

    def _needs_mask(self, key: str) -> bool:
        """Whether some dataset lacks this entry, has it narrower, or lacks the mask that another has."""
        widest, mask = self._template[key], f"{key}_mask"
        if not isinstance(widest, torch.Tensor) or key.endswith(("_is_pad", "_mask")):
            return False
        return any(
            key not in own
            or own[key].shape != widest.shape
            or (mask in own) < (mask in self._template)
            for own in self._examples.values()
        )

    def _real(self, batch: Mapping[str, Any], key: str) -> torch.Tensor:
        """A vector is masked by column, and an image as a whole."""
        if (widest := self._template[key]).ndim > 3:
            return torch.tensor(key in batch)
        if f"{key}_mask" in batch:
            return widened(batch[f"{key}_mask"][0], widest.shape[-1])
        return torch.arange(widest.shape[-1]) < (batch[key].shape[-1] if key in batch else 0)

    def _laid_out(self, dataset: Batches, samples: Samples) -> Any:
        for key, own in _stacks(dataset.plan).items():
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
            if isinstance(values[0], list | np.ndarray) and len(values[0]) == 1:
                return values[0]
            raise DatasetError(
                f"{where}: expected a tensor, or an item for each sample, found a "
                f"{type(values[0]).__name__}. Lay it out as a tuple or a dict, or set mix_batches=False."
            )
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


def _stacks(plan: SamplePlan) -> dict[str, list[str]]:
    """The windows whose cameras no `camera_slots` has put in order."""
    windows = () if plan.arrangement.slots else plan.windows.items()
    return {
        key: window.features for key, window in windows if window.is_image and window.is_stacked
    }


def _is_a_view(field: torch.Tensor, values: Any) -> bool:
    return torch.is_tensor(values) and field.data_ptr() == values.data_ptr()


def _fields_of(batch: Any, place: tuple[Any, ...] = ()) -> Iterator[tuple[Any, torch.Tensor]]:
    if isinstance(batch, dict | tuple):
        for key, field in batch.items() if isinstance(batch, dict) else enumerate(batch):
            yield from _fields_of(field, (*place, key))
    elif torch.is_tensor(batch) and batch.ndim > 1:
        yield place, batch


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


def _fitted(value: Any, template: Any, size: int, is_pad: bool = False, device: Any = None) -> Any:
    if isinstance(template, dict):
        # Black frames are made beside the others, and need not travel.
        there = (own.device for own in value.values() if torch.is_tensor(own) and not own.is_cpu)
        device = next(there, None)
        return {
            k: _fitted(value.get(k), t, size, k.endswith("_is_pad"), device)
            for k, t in template.items()
        }
    if isinstance(template, tuple):
        return tuple_like(
            template, [_fitted(v, t, size) for v, t in zip(value, template, strict=True)]
        )
    if not isinstance(template, torch.Tensor):
        return [type(template[0])()] * size if value is None else value
    if value is None:
        return template.new_full((size, *template.shape[1:]), is_pad, device=device)
    return widened(value, template.shape[-1]) if value.ndim > 1 else value
