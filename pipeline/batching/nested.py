"""Work on each tensor of a batch, whatever its layout."""

from collections.abc import Callable, MutableMapping
from copy import copy
from inspect import ismemberdescriptor
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import numpy as np
import torch

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def tuple_like(example: tuple[Any, ...], fields: list[Any]) -> tuple[Any, ...]:
    return type(example)(*fields) if hasattr(example, "_fields") else tuple(fields)


def map_tensors(work: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return work(batch)
    if isinstance(batch, tuple | list):
        fields = [map_tensors(work, field) for field in batch]
        return tuple_like(batch, fields) if isinstance(batch, tuple) else fields
    if isinstance(batch, dict) or (hasattr(batch, "keys") and isinstance(batch, MutableMapping)):
        mapped = copy(batch)
        mapped.update({key: map_tensors(work, value) for key, value in batch.items()})
        return mapped
    if isinstance(batch, str) or not _holds_tensor(batch, set()):
        return batch
    mapped = copy(batch)
    for name, value in _attributes_of(batch).items():
        object.__setattr__(mapped, name, map_tensors(work, value))
    return mapped


def _holds_tensor(value: Any, seen: set[int]) -> bool:
    if isinstance(value, torch.Tensor) or id(value) in seen:
        return isinstance(value, torch.Tensor)
    seen.add(id(value))
    if not isinstance(value, tuple | list):
        value = (value if isinstance(value, dict) else _attributes_of(value)).values()
    return any(_holds_tensor(part, seen) for part in value)


def _attributes_of(batch: Any) -> dict[str, Any]:
    """Code and weights are no part of a batch's data."""
    if isinstance(batch, type | ModuleType | torch.nn.Module):
        return {}
    kinds = (vars(kind) for kind in type(batch).__mro__ if "__slots__" in vars(kind))
    slots = (name for own in kinds for name in own if ismemberdescriptor(own[name]))
    in_slots = {name: getattr(batch, name) for name in slots if hasattr(batch, name)}
    return in_slots | getattr(batch, "__dict__", {})


def indexable(tensor: torch.Tensor) -> torch.Tensor:
    """A view of it, since torch cannot index the wider unsigned types."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def first_sample(batch: Any) -> Any:
    """A batch of one sample, without its batch axis. Text comes as a list with one item."""
    if isinstance(batch, dict):
        return {key: first_sample(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple_like(batch, list(map(first_sample, batch)))
    if isinstance(batch, list) and len(batch) == 1 and not torch.is_tensor(batch[0]):
        return batch[0]
    if isinstance(batch, np.ndarray):
        return batch[0]
    return map_tensors(lambda tensor: tensor[0] if tensor.shape[:1] == (1,) else tensor, batch)


def split(batch: Any, sizes: list[int]) -> list[Any]:
    """Batches of these sizes, which can be edited in place without autograd's noticing the others."""
    if isinstance(batch, dict):
        fields = zip(*(split(field, sizes) for field in batch.values()), strict=True)
        return [dict(zip(batch, own, strict=True)) for own in fields]
    if isinstance(batch, tuple):
        fields = zip(*(split(field, sizes) for field in batch), strict=True)
        return [tuple_like(batch, list(own)) for own in fields]
    is_tensor = isinstance(batch, torch.Tensor)
    if is_tensor and (not batch.is_cpu or batch.dtype == torch.bfloat16):
        return list(batch.unsafe_split_with_sizes(sizes))
    # Slices of an array get a storage each, so saving one does not save them all.
    whole = batch.numpy() if is_tensor else batch
    parts = [whole[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
    return list(map(torch.from_numpy, parts)) if is_tensor else parts
