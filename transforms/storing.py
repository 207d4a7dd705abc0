"""Transforms as plain data. Only robofeed's and torchvision's classes are ever rebuilt from it."""

import inspect
from importlib import import_module
from typing import Any

import torch

from ..episodes.errors import DatasetError
from ..storage.identity import identity

_PACKAGES = {"robofeed": __package__ or "", "v2": "torchvision.transforms.v2"}
_ENUMS = ("InterpolationMode",)


def to_stored(transform: Any) -> dict[str, Any]:
    """The constructor call that gives this transform again or, failing that, its description."""
    try:
        stored = _encode(transform)
        if (own := identity(transform)) and identity(from_stored(stored)) == own:
            return stored
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    return {"unstorable": repr(transform).partition(" at 0x")[0]}


def from_stored(stored: Any) -> Any:
    if isinstance(stored, list | tuple):
        return type(stored)(map(from_stored, stored))
    if not isinstance(stored, dict):
        return stored
    if "dtype" in stored and isinstance(
        dtype := getattr(torch, stored["dtype"], None), torch.dtype
    ):
        return dtype
    kind = getattr(import_module(_PACKAGES[stored["package"]]), stored["class"], None)
    if stored["class"] in _ENUMS and kind:
        return kind(stored["value"])
    if not (isinstance(kind, type) and _is_transform(kind)):
        raise DatasetError(
            f"Expected a known transform, found {stored['class']!r}. Upgrade robofeed."
        )
    return kind(**{name: from_stored(value) for name, value in stored["options"].items()})


def _is_transform(kind: type) -> bool:
    return any(base.__name__ in ("Described", "Transform") for base in kind.__mro__)


def _encode(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_encode, value))
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    kind = type(value)
    package = "v2" if kind.__module__.startswith("torchvision.") else "robofeed"
    if not kind.__module__.startswith(("torchvision.", _PACKAGES["robofeed"])):
        raise TypeError(kind)
    stored = {"package": package, "class": kind.__name__}
    if kind.__name__ in _ENUMS:
        return stored | {"value": value.value}
    names = inspect.signature(kind).parameters
    return stored | {"options": {name: _encode(getattr(value, name)) for name in names}}
