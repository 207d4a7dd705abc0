"""Transforms and collators as plain data. Only robofeed's and torchvision's are ever rebuilt."""

import inspect
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from ..episodes.errors import DatasetError, listing, mismatch
from ..storage.cache import digest
from ..storage.identity import differ, identity

_PACKAGES = {
    "robofeed": "robofeed.transforms",
    "collate": "robofeed.collate",
    "v2": "torchvision.transforms.v2",
}
_ENUMS = ("InterpolationMode",)
_AN_OBJECT = "<object>"


def to_stored(transform: Any) -> dict[str, Any]:
    """The constructor call that gives this transform again or, failing that, its description."""
    own = identity(transform)
    try:
        stored = _encode(transform)
        if own and identity(from_stored(stored)) == own:
            return stored
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    return {"unstorable": description(transform), "identity": own and list(own)}


def description(transform: Any) -> str:
    return repr(transform).partition(" at 0x")[0]


def collator_record(collator: Any) -> dict[str, Any]:
    try:
        return _encode(collator)
    except (AttributeError, TypeError):
        # A subclass may take its parents' options as `**kwargs`.
        names = (name for kind in type(collator).__mro__ for name in _set_options(collator, kind))
        settings = {name: _option(collator, name) for name in names if hasattr(collator, name)}
        return {"unstorable": type(collator).__name__, "settings": settings}


def check_settings(collator: Any) -> None:
    """Raise what its constructor would, since an edit passes that by."""
    if "unstorable" not in (record := collator_record(collator)):
        from_stored(record)


def check_collator(stored: Mapping[str, Any], given: Any) -> None:
    """Refuse another class than training's, or other options. An object may stand for any but None."""
    then, now = (
        {"class": own.get("class") or own["unstorable"]}
        | own.get("options", own.get("settings", {}))
        for own in (stored, collator_record(given))
    )
    for name in then | now:
        expected, found = pair = then.get(name), now.get(name)
        if _as_text(expected) != _as_text(found) and (_AN_OBJECT not in pair or None in pair):
            fix = (
                "Pass what training ran. If it does the same, load the processor with check=False."
            )
            raise mismatch("Runner", f"collate: {name}", f"training's {expected}", str(found), fix)


def _as_text(plain: Any) -> Any:
    """So that a rate of 10 is one of 10.0, and camera 1 is camera "1"."""
    return json.loads(json.dumps(plain), parse_int=str, parse_float=lambda s: s.removesuffix(".0"))


def _option(collator: Any, name: str) -> Any:
    try:
        return _encode(getattr(collator, name))
    except (AttributeError, TypeError):
        return _AN_OBJECT


def differs(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two records are known to be of different things."""
    if first.get("weights") != second.get("weights"):
        return True
    if (verdict := differ(first.get("identity"), second.get("identity"))) is not None:
        return verdict
    if "unstorable" in first and "unstorable" in second:
        names = [first["unstorable"], second["unstorable"]]
        if not any("<" in name for name in names):
            return names[0] != names[1]
        # The first release took any function for another, so its files cannot be held to a name.
        if "identity" in first and len(set(map(_without_places, names))) > 1:
            return True
        reason = "holds what cannot be looked into, or was stored with other versions"
        warnings.warn(
            f"Cannot tell whether {names[1]} is as in training: it {reason}.", stacklevel=2
        )
        return False
    return "weights" not in first and digest(first) != digest(second)


def _without_places(description: str) -> str:
    """A function's or a plain object's name, or the settings before the first such one."""
    if match := re.fullmatch(r"<(?:function )?(?:\S*\.)?(\S+?)(?: object)?", description):
        return match[1]
    return description.partition("<")[0]


def lists_differ(first: Sequence[Mapping[str, Any]], second: Sequence[Mapping[str, Any]]) -> bool:
    return len(first) != len(second) or any(map(differs, first, second))


def spelled(record: Mapping[str, Any]) -> str:
    if "options" not in record:
        return record.get("unstorable") or f"{record['class']} with weights {record['weights']}"
    return f"{record['class']}({', '.join(f'{k}={v!r}' for k, v in record['options'].items())})"


def rebuilt(
    stored: Sequence[Mapping[str, Any]], given: Sequence[Any] | None, check: bool
) -> list[Any]:
    """Training's transforms. `given` is the whole list, or those that could not be stored."""
    given, places = list(given or []), range(len(stored))
    missing = [place for place in places if "unstorable" in stored[place]]
    # A format may have put its own orientation before the user's list.
    is_turned = bool(stored) and stored[0].get("class") == "Reorient"
    # The list may also stop short of `eval_transforms`, if what can be stored shows where it lies.
    slices = [
        own
        for own in (places[start : start + len(given)] for start in range(1 + is_turned))
        if set(missing) <= set(own)
        and not any(
            p not in missing and differs(stored[p], to_stored(t))
            for p, t in zip(own, given, strict=False)
        )
    ]
    choices = (missing, places, *slices, places[is_turned:])
    chosen = next((choice for choice in choices if len(choice) == len(given)), None)
    if chosen is None:
        raise DatasetError(
            f"Training ran {len(stored)} transforms, of which "
            f"{listing(spelled(stored[place]) for place in missing)} could not be stored, and "
            f"{len(given)} were given. Pass those as `transforms`, or the whole list with "
            "`eval_transforms` at its end."
        )
    replacements = dict(zip(chosen, given, strict=True))
    for place, transform in replacements.items():
        if check and differs(stored[place], record := to_stored(transform)):
            expected, found = spelled(stored[place]), spelled(record)
            found = "one with other code or settings" if found == expected else found
            fix = "Pass what training ran. If it does the same, set check=False."
            raise mismatch("Processor", f"transforms[{place}]", expected, found, fix)
    return [replacements[p] if p in replacements else from_stored(stored[p]) for p in places]


def from_stored(stored: Any) -> Any:
    if isinstance(stored, list | tuple):
        return type(stored)(map(from_stored, stored))
    if not isinstance(stored, dict):
        return stored
    if "items" in stored:
        return {key: from_stored(item) for key, item in stored["items"].items()}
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
    return any(base.__name__ in ("Described", "Transform", "Collator") for base in kind.__mro__)


def _encode(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_encode, value))
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    kind = type(value)
    if kind is dict and all(type(key) is str for key in value):
        return {"items": {key: _encode(item) for key, item in value.items()}}
    ours = (short for short, name in _PACKAGES.items() if kind.__module__.startswith(name))
    if not (package := "v2" if kind.__module__.startswith("torchvision.") else next(ours, None)):
        raise TypeError(kind)
    stored = {"package": package, "class": kind.__name__}
    if kind.__name__ in _ENUMS:
        return stored | {"value": value.value}
    return stored | {"options": {n: _encode(getattr(value, n)) for n in _set_options(value, kind)}}


def _set_options(value: Any, kind: type) -> list[str]:
    """An option that the first release lacked is left out unless it is set, so records still agree."""
    newer = getattr(kind, "newer_options", ())
    unset = [name for name in newer if getattr(value, name, None) is getattr(kind, name, None)]
    return [name for name in inspect.signature(kind).parameters if name not in unset]
