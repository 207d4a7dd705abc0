"""A DataModule's constructor arguments, and those as plain data for a checkpoint."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import yaml
from jsonargparse.typing import register_type

from ..episodes.errors import mismatch
from ..episodes.subclasses import names_bound_by
from ..formats.source import named_parameters
from ..pipeline.choosing.choices import CHOICES
from ..storage.remote import harmless
from ..transforms.storing import from_stored, to_stored

_OBJECT = "robofeed_object"
# The first release did not have these, so a subclass may use such a name for something else.
_NEWER = {"shift", "resize", "eval_transforms", "pad_to", "camera_slots", "default_task", *CHOICES}
_NEWER |= {
    "shuffle_window",
    "cache_limit",
    "storage_options",
    "device",
    "resident",
    "decode_on_device",
}
_LIBRARY = re.compile(r"(lightning|pytorch_lightning|builtins)\b")
_STORABLE = (f"{__name__.partition('.')[0]}.", "torchvision.transforms.")


def storage_options_in(text: Any) -> Any:
    """From a command line. It never raises, since the parser's message would quote the text."""
    with suppress(yaml.YAMLError):
        return yaml.safe_load(text) if isinstance(text, str) else text
    return "text that is no YAML"


if TYPE_CHECKING:
    StorageOptions = dict[str, Any]
else:

    class StorageOptions(dict):
        """A type of its own, so that any LightningCLI saves a config without the secrets."""

    register_type(
        StorageOptions, harmless, storage_options_in, type_check=lambda v, _: type(v) is dict
    )


@cache
def our_names(kind: type) -> tuple[str, ...]:
    """The options that robofeed's own constructors in a class's ancestry take."""
    ours = _names([base for base in kind.__mro__ if not is_subclass(base)])
    return tuple(name for name in ours if name not in claimed_names(kind))


@cache
def claimed_names(kind: type) -> set[str]:
    """The newer options' names that a user's class defines, or that its methods assign to."""
    newer = _NEWER.difference(getattr(kind, "_older_options", ()))
    return newer & names_bound_by(_users_classes(kind))


@cache
def all_names(kind: type) -> tuple[str, ...]:
    return _names(list(kind.__mro__))


@cache
def overrides(kind: type, *members: str) -> bool:
    """Whether a user's class in its ancestry defines one of these."""
    return any(member in vars(base) for base in _users_classes(kind) for member in members)


def _users_classes(kind: type) -> list[type]:
    """`abc` is not left out, since it is also the module of a class that `type` has made."""
    return [own for own in kind.__mro__ if is_subclass(own) and not _LIBRARY.match(own.__module__)]


def is_subclass(kind: type) -> bool:
    """Whether the class comes from outside this package, as a user's subclass does."""
    return not kind.__module__.startswith(__package__ or "")


def of_subclass(module: object) -> dict[str, Any] | None:
    """What a user's own constructor was called with, while it runs. None if there is none."""
    frame, outermost = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module:
            outermost = frame
    if outermost is None or outermost.f_globals.get("__package__") == __package__:
        return None
    (_, *names), _, keywords, values = inspect.getargvalues(outermost)
    return {name: values[name] for name in names if name in values} | values.get(keywords or "", {})


def without_secrets(value: Any) -> Any:
    """Arguments with only the harmless part of any `storage_options` in them."""
    if not isinstance(value, Mapping):
        return value
    return {
        name: harmless(own)
        if name == "storage_options" and isinstance(own, Mapping)
        else without_secrets(own)
        for name, own in value.items()
    }


def to_plain(value: Any) -> Any:
    """Data that loads under `weights_only=True`. Of an object that is not ours, only its kind."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath | torch.device):
        return str(value)
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in without_secrets(value).items()}
    if type(value) in (list, tuple) or type(value).__name__ == "ListConfig":
        return list(map(to_plain, value))
    if hasattr(value, "_arguments"):
        return {
            _OBJECT: {"datamodule": _path(type(value)), "options": to_plain(value._arguments())}
        }
    stored = to_stored(value) if type(value).__module__.startswith(_STORABLE) else {}
    return {_OBJECT: stored if "options" in stored else {"unstorable": type(value).__name__}}


def objects_among(
    stored: Mapping[str, Any], given: Mapping[str, Any], base: type, where: object
) -> dict[str, Any]:
    """The hyperparameters that hold objects, built again, unless others are `given`."""

    def rebuilt(value: Any, option: str) -> Any:
        if type(value) is list:
            return [rebuilt(item, option) for item in value]
        if type(value) is not dict:
            return value
        if (record := value.get(_OBJECT)) is None:
            return {key: rebuilt(item, option) for key, item in value.items()}
        if "class" in record:
            return from_stored(record)
        # Only a class that is imported already: a checkpoint must not run code.
        for kind in _subclasses(base):
            if _path(kind) == record.get("datamodule"):
                return kind(**rebuilt(record["options"], option))
        found = f"a {record.get('unstorable') or record['datamodule']}, which could not be stored"
        raise mismatch(where, option, "plain data", found, f"Pass `{option}` as a keyword.")

    found = {name: rebuilt(value, name) for name, value in stored.items() if name not in given}
    return {name: value for name, value in found.items() if value != stored[name]}


def _names(kinds: list[type]) -> tuple[str, ...]:
    constructors = (vars(kind).get("__init__") for kind in kinds)
    named = map(_parameter_names, filter(inspect.isfunction, constructors))
    return tuple(dict.fromkeys(name for own in named for name in own[1:]))


def _parameter_names(function: Any) -> Sequence[str]:
    if not vars(function):  # Nothing has wrapped it, and `signature` would slow every start.
        code = function.__code__
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return list(named_parameters(function))


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield from (subclass, *_subclasses(subclass))
