"""The columns that training's `keys` took, taken from a live robot's arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..episodes import ACTION
from ..episodes.errors import mismatch

Source = tuple[str, int, int]
"""A column's stored key, its place there, and that array's width."""


def from_arrays(
    columns: Mapping[str, Sequence[Source]], arrays: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """The features that can be made of whole arrays, which are named as in `keys`."""
    found = {}
    for name, sources in columns.items():
        own = {key: _named(key, arrays) for key, _, _ in sources}
        if all(values is not None for values in own.values()):
            found[name] = _taken(sources, own)
    return found


def where_plain(
    columns: Mapping[str, Sequence[Source]], features: Mapping[str, Any]
) -> dict[str, Any]:
    """`features`, completed and cut wherever that cannot be a mistake."""
    # An array that bears a selected feature's name, and has its width, is that feature.
    whole = {
        name: values
        for name, values in features.items()
        if name not in columns or np.shape(values)[-1:] != (len(columns[name]),)
    }
    absent = {n: own for n, own in columns.items() if n not in features and n != ACTION}
    completed = dict(features) | from_arrays(absent, whole)
    for name in whole.keys() & columns.keys():
        key, _, width = columns[name][0]
        if np.shape(whole[name])[-1:] == (width,):
            completed |= from_arrays({name: columns[name]}, whole | {key: whole[name]})
    return completed


def is_source(columns: Mapping[str, Sequence[Source]], name: str) -> bool:
    return any(_named(key, {name: True}) for own in columns.values() for key, _, _ in own)


def _named(key: str, arrays: Mapping[str, Any]) -> Any:
    ends = (key.split("/", cuts)[-1] for cuts in range(key.count("/") + 1))
    return next((arrays[end] for end in ends if end in arrays), None)


def _taken(sources: Sequence[Source], arrays: Mapping[str, Any]) -> torch.Tensor:
    tensors = {k: v if torch.is_tensor(v) else torch.tensor(np.array(v)) for k, v in arrays.items()}
    for key, _, width in sources:
        if tensors[key].shape[-1:] != (width,):
            expected, fix = f"a shape that ends in {(width,)}", "Give the whole array."
            raise mismatch("Processor", repr(key), expected, tuple(tensors[key].shape), fix)
    return torch.stack([tensors[key][..., place] for key, place, _ in sources], -1)
