"""All options as frozen values. The DataModules' constructors explain each of them."""

import math
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Integral
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import nn

from ..collate import Collator, WindowCollator
from ..episodes import ACTION, LATENT, STATE
from ..episodes.errors import DatasetError, both_given, check_at_least, check_choice
from ..episodes.naming import Cameras, Keys
from ..episodes.selection import Patterns, Selection
from ..episodes.splits import Splitter
from ..formats.source import Roots
from ..storage import EpisodeStore
from ..storage.eviction import bytes_in
from ..storage.remote import refuse_secrets_in
from ..storage.sizing import ResizeMode
from ..storage.trimmed import steps_lost_to
from ..transforms import DropIdle, FeatureTransform, StateNoise, TrimIdle
from ..transforms.described import Described
from ..transforms.idle import IdleFilter
from ..transforms.image_steps import ImageDtype
from ..transforms.normalizer import check_modes
from .choosing.choices import CHOICES, Choices, Lent, accepted_choice, check_agreement, overlaid

FrameCache = bool | Literal["jpeg"]
Transform = FeatureTransform | TrimIdle | DropIdle | Callable[..., Any]
Augmentation = StateNoise | Callable[..., Any]

_LEAST = dict.fromkeys(["seed", "num_workers", "prefetch_factor"], 0)
_LEAST |= dict.fromkeys(["batch_size", "val_batch_size", "batches_per_epoch", "num_threads"], 1)
_LEAST |= dict.fromkeys(["max_episodes", "encoder_batch_size", "shuffle_window"], 1)
_KINDS = {
    "collate": (Collator, "an instance of a Collator"),
    "encoder": (nn.Module, "an nn.Module"),
    "keys": (Mapping, "a dict of feature to stored keys"),
    "pad_to": (Mapping, "a dict of feature to width"),
    "camera_slots": (Mapping, "a dict of slot to camera"),
    "storage_options": (Mapping, "a dict"),
    "default_task": (str, "text"),
    "shift": (Mapping, "a dict of feature to steps"),
    "normalize": (Mapping, "a dict of feature to mode"),
}
_SAY_NO = ("false", "no", "off", "0", "none")
_RIVALS = [("camera_slots", "cameras"), ("camera_slots", "encoder"), ("eval_transforms", "encoder")]
_MOST_WATCHED = 4096
_PLAIN = (type(None), bool, int, float, str, Path, torch.device)


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How samples become batches, for one dataset or a mixture."""

    batch_size: int = 32
    val_batch_size: int | None = None
    batches_per_epoch: int | None = None
    seed: int = 42
    num_workers: int | None = None
    num_threads: int | None = None
    pin_memory: bool | None = None
    prefetch_factor: int | None = None
    persistent_workers: bool = True
    allow_data_change: bool = False
    device: str | None = None
    resident: bool | None = None
    decode_on_device: bool = False
    shuffle_window: int | None = None

    def __post_init__(self) -> None:
        vars(self).update({name: accepted(name, value) for name, value in vars(self).items()})
        on_device = [name for name in ("resident", "decode_on_device") if getattr(self, name)]
        if len(both := on_device + ["num_workers"] * bool(self.num_workers)) > 1:
            raise DatasetError(f"Expected `{both[0]}` or `{both[1]}`, found both. Drop one.")

    @property
    def target(self) -> str | None:
        """The device that batches are to be on."""
        return self.device or ("auto" if self.resident or self.decode_on_device else None)

    @classmethod
    def names(cls) -> list[str]:
        return [name for name in cls.__dataclass_fields__ if name != "lent"]


@dataclass(frozen=True, kw_only=True)
class Options(Choices, Loading):
    """All that a feed of one dataset follows from, beside its source and a restored state."""

    collate: Collator = field(default_factory=WindowCollator)
    cameras: Cameras | None = None
    keys: Keys | None = None
    shift: Mapping[str, int] | None = None
    val_fraction: float | None = None
    test_fraction: float | None = None
    split_seed: int = 42
    include: Patterns | Callable[[str], bool] | None = None
    exclude: Patterns | None = None
    max_episodes: int | None = None
    skip_broken: bool = False
    cache_dir: str | Path | None = None
    cache_limit: int | str | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    normalize: Mapping[str, Any] | None = None
    stats_dir: Roots | None = None
    stats_file: str | Path | None = None

    image_size: tuple[int, int] | Mapping[str, tuple[int, int]] | None = None
    resize: ResizeMode | None = None
    image_dtype: ImageDtype | None = None
    transforms: Sequence[Transform] = ()
    augment: Sequence[Augmentation] = ()
    eval_transforms: Sequence[Callable[..., Any]] = ()
    pad_to: Mapping[str, int] | None = None
    camera_slots: Mapping[str, str | int | None] | None = None
    default_task: str | None = None
    cache_frames: FrameCache = False
    images_on_device: bool = False
    encoder: nn.Module | None = None
    embed_goal: bool = False
    encoder_batch_size: int = 64

    lent: Lent | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_agreement(vars(self))
        _ = self.splitter
        if self.stats_dir is not None and self.stats_file is not None:
            raise DatasetError("Expected `stats_dir` or `stats_file`, found both. Drop one.")
        if self.embed_goal and self.encoder is None:
            raise DatasetError("embed_goal: expected an `encoder` to embed with, found none.")
        if self.camera_slots and not any(c is not None for c in self.camera_slots.values()):
            raise DatasetError("camera_slots: expected a camera in at least one slot, found none.")
        for first, second in _RIVALS:
            if getattr(self, first) and getattr(self, second) is not None:
                raise both_given(first, second)
        if self.resize and not (self.image_size or "image_size" in self.collate.defaults()):
            raise DatasetError(f"resize: expected an `image_size` to {self.resize} to, found none.")
        if self.encoder is not None and not all(isinstance(a, StateNoise) for a in self.augment):
            raise DatasetError(
                "Expected `encoder` or `augment`, found both. Images are embedded once, so every "
                "epoch would see the same draw. Drop one, or move the encoder into the model."
            )
        if self.target and self.images_on_device:
            raise DatasetError("Expected `device` or `images_on_device`, found both. Drop one.")

    @property
    def selection(self) -> Selection:
        by_id = self.include, self.exclude, self.max_episodes
        return Selection(*by_id, self.skip_broken, steps_lost=sum(steps_lost_to(self.shift)))

    @property
    def splitter(self) -> Splitter:
        shares = self.val_fraction, self.test_fraction
        return Splitter(*shares, self.split_seed, self.split_method or "random", self.fold)

    def features_in_use(self, data: EpisodeStore) -> list[str]:
        """The stored features that batches are made from."""
        if self.encoder is None:
            names = [n for window in self.collate.windows(data).values() for n in window.features]
        else:
            names = [*data.cameras, LATENT]
        return [name for name in dict.fromkeys([STATE, ACTION, *names]) if name in data.features]

    def of_stage(self, is_training: bool) -> Sequence[Any]:
        """What runs after `transforms`."""
        return self.augment if is_training else self.eval_transforms

    @property
    def holds_nothing_out(self) -> bool:
        return self.val_fraction == self.test_fraction == 0

    @property
    def in_force(self) -> "Options":
        """With a mixture's choices for the split and the draw in place of its own."""
        return overlaid(self, self.lent)


@dataclass(frozen=True, kw_only=True)
class MixOptions(Choices, Loading):
    weights: Mapping[str, float] | None = None
    temperature: float | None = None
    mix_batches: bool = True
    pad: bool = False
    stats_from: str = "each"
    val_per_dataset: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_agreement(vars(self))
        if self.weights is not None and self.temperature is not None:
            raise DatasetError("Expected `weights` or `temperature`, found both. Drop one.")
        if self.temperature is not None and not self.temperature > 0:
            raise DatasetError(f"temperature: expected a number above 0, found {self.temperature}.")


_FLAGS = {
    own.name for own in fields(Options) + fields(MixOptions) if own.type in (bool, bool | None)
}


def accepted(name: str, value: Any) -> Any:
    """One option's value, checked on its own, in lists and dicts that its caller does not hold."""
    value = value.item() if isinstance(value, np.generic) else copied(value)
    if name in ("transforms", "augment", "eval_transforms"):
        return _steps(name, value)
    if value is None:
        return WindowCollator() if name == "collate" else None
    if name in CHOICES:
        return accepted_choice(name, value)
    if name in _LEAST:
        check_at_least(_LEAST[name], **{name: value})
    if name in _KINDS and not isinstance(value, _KINDS[name][0]):
        found = f"a {type(value).__name__}" if name == "storage_options" else repr(value)
        raise DatasetError(f"{name}: expected {_KINDS[name][1]}, found {found}.")
    if name == "cache_limit":
        bytes_in(value)
    if name in ("root", "stats_dir"):
        refuse_secrets_in(value, name)
    if name == "normalize":
        check_modes(value)
    if name == "shift":
        if not all(isinstance(steps, Integral) for steps in value.values()):
            raise DatasetError(f"shift: expected whole numbers of steps, found {value}.")
        return {feature: int(steps) for feature, steps in value.items()}
    if name in _FLAGS and isinstance(value, str) and value.lower() in _SAY_NO:
        raise DatasetError(f"{name}: expected True or False, found the text {value!r}.")
    if name == "device" and type(value) is int:
        value = f"cuda:{value}"
    if name == "device" and value != "auto":
        try:
            torch.device(value)
        except (RuntimeError, TypeError) as error:
            raise DatasetError(
                f"device: expected 'auto' or a device's name, found {value!r}."
            ) from error
    if name == "cache_frames" and isinstance(value, str):
        check_choice(name, value, ["jpeg"])
    if name == "pad_to" and isinstance(value, dict):
        check_at_least(1, **{f"pad_to[{key!r}]": width or 0 for key, width in value.items()})
    if name == "resize":
        check_choice(name, value, get_args(ResizeMode))
    if name == "image_size" and isinstance(value, dict):
        return {camera: _size(size) for camera, size in value.items()}
    if name == "image_dtype":
        check_choice(name, value, get_args(ImageDtype))
    return _size(value) if name == "image_size" else value


def copied(value: Any) -> Any:
    """Any sequence or mapping, such as Hydra's, as lists and dicts."""
    if type(value) in (list, tuple):
        return list(map(copied, value))
    # The first test of a type against an abstract class takes most of a millisecond.
    if isinstance(value, (*_PLAIN, bytes)) or not hasattr(value, "__getitem__"):
        return value
    if type(value) is dict or isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    is_object = callable(value) or hasattr(value, "get_frames")
    return list(map(copied, value)) if isinstance(value, Sequence) and not is_object else value


def snapshot(value: Any) -> Any:
    """Equal to a later one unless the value was replaced, or a list or a setting in it edited."""
    if isinstance(value, _PLAIN):
        return value
    if type(value) in (Lent, Choices):
        return snapshot(vars(value))
    if type(value) in (list, tuple, dict):
        return list(map(snapshot, value.items() if isinstance(value, dict) else value))
    return [_Itself(value), snapshot(_settings_of(value))]


@dataclass(eq=False)
class _Itself:
    """Equal only for the same object. Unlike its id, that still holds after both were pickled."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value


def _settings_of(value: Any) -> Any:
    """What its user can edit. Private attributes may be a count or a memo, which change nothing."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return repr(value.tolist()) if math.prod(value.shape) <= _MOST_WATCHED else None
    kind = type(value)
    if not (
        isinstance(value, Collator | Described | SimpleNamespace | Namespace)
        or (is_dataclass(kind) and hasattr(value, "__dict__"))
        or kind.__module__.startswith("torchvision.transforms")
    ):
        return None
    members = (member for base in kind.__mro__ for member in vars(base).items())
    settable = (name for name, member in members if type(member) is property and member.fset)
    return {name: getattr(value, name) for name in (*vars(value), *settable) if name[0] != "_"}


def _steps(option: str, given: Any) -> list[Any]:
    steps = given if isinstance(given, list) else [given] * (given is not None)
    others = {"transforms": (FeatureTransform, IdleFilter), "augment": (StateNoise,)}.get(
        option, ()
    )
    for step in steps:
        if isinstance(step, StateNoise) and option != "augment":
            raise DatasetError(f"{step}: expected it in `augment`, found it in `{option}`.")
        if isinstance(step, type) or not (callable(step) or isinstance(step, others)):
            kinds = "transform objects" + " for images" * (option != "transforms")
            raise DatasetError(f"{option}: expected a list of {kinds}, found {step!r}.")
        if isinstance(step, FeatureTransform) and not isinstance(getattr(step, "changes", 0), str):
            raise DatasetError(f"{step}: expected a feature's name as `changes`, found none.")
    return steps


def _size(size: Any) -> tuple[int, int]:
    if not isinstance(size, list) or len(size) != 2:
        raise DatasetError(f"image_size: expected (height, width), found {size!r}.")
    check_at_least(1, **{"image_size[0]": size[0], "image_size[1]": size[1]})
    return int(size[0]), int(size[1])
