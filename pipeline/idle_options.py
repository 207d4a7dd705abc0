"""Finds options that would do nothing: misspelt names, and transforms that no batch passes."""

import difflib
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from ..episodes import ACTION, DONE, LATENT, REWARD, STATE, TASK, DatasetError
from ..episodes.errors import check_choice, listing
from ..storage import EpisodeStore
from ..transforms import FeatureTransform, StateNoise
from ..transforms.chain import Chain
from ..transforms.depth import can_follow
from ..transforms.frames import OnSomeCameras
from ..transforms.image_steps import OnFrames, PerSample
from ..transforms.poses import check_order

_USUAL_NAMES = (STATE, ACTION, LATENT, REWARD, DONE, TASK)
_NEARLY_THE_SAME = 0.83


def check_names(data: EpisodeStore, transforms: Sequence[Any], has_latent: bool) -> None:
    images = [name for name, feature in data.features.items() if feature.is_image]
    check_order(transforms)
    for transform in transforms:
        for camera in (transform.cameras or ()) if isinstance(transform, OnSomeCameras) else ():
            check_choice(f"{transform}: cameras", camera, images)
        for inner in _parts_of(transform):
            if isinstance(inner, OnSomeCameras) and inner.cameras is not None:
                fix = "In there it cannot tell the cameras apart: list it by itself."
                raise DatasetError(
                    f"{inner}: expected it outside of {type(transform).__name__}. {fix}"
                )
        if isinstance(transform, StateNoise):
            data.feature(transform.feature, "StateNoise")
        if isinstance(transform, FeatureTransform):
            for name in (transform.changes, *transform.needs):
                if not (has_latent and name == LATENT):
                    data.feature(name, type(transform).__name__)
            if needed := [name for name in transform.needs if name in images]:
                raise DatasetError(f"{transform}: needs: expected numbers or text, found {needed}.")


def check_keys(data: EpisodeStore, read: Collection[str]) -> None:
    """A misspelt name in `keys` makes a feature of its own, and leaves the usual one as it was."""
    for name in sorted(data.chosen.difference(read, _USUAL_NAMES, data.recorded.cameras)):
        unnamed = set(_USUAL_NAMES) - data.chosen
        if near := difflib.get_close_matches(name, unnamed, 1, _NEARLY_THE_SAME):
            raise DatasetError(
                f"keys: expected features that the collator reads, found {name!r}. "
                f"Did you mean {near[0]!r}?"
            )


def check_shift(data: EpisodeStore, shift: Collection[str], collator: object) -> None:
    if ACTION in shift and getattr(collator, "shift_real_actions", False) and data.real_robot.any():
        warnings.warn(
            f"{collator} starts a real robot's actions one step early, on top of `shift`. "
            "For `shift` alone, give it shift_real_actions=False.",
            stacklevel=2,
        )


def check_used(chain: Chain, used: Collection[str], collator: object) -> None:
    called = chain.only(used)
    idle = [each for each in chain.runs if not any(each is other for other in called.runs)]
    for transform in idle:
        if isinstance(transform, FeatureTransform | StateNoise):
            raise DatasetError(
                f"{transform}: expected {collator} to read {transform.changes!r}, found that it "
                f"reads only {listing(sorted(used))}. Ask it for that feature, or drop the transform."
            )
    for turn in (t for t in called.runs if isinstance(t, OnSomeCameras) and t.cameras is not None):
        if _misses(turn, called):
            warnings.warn(
                f"The batches hold none of its cameras, so {turn} never runs.", stacklevel=2
            )
    # One config may well serve with cameras and without, so this is no error.
    if idle:
        warnings.warn(f"The batches hold no image, so {listing(idle)} never run.", stacklevel=2)
    for step in called.steps:
        if isinstance(step, OnFrames | PerSample) and (maps := step.touches & set(step.depths)):
            for transform in (each for each in step.runs if not can_follow(each)):
                message = f"If {transform!r} moves pixels, {listing(sorted(maps))} will not follow."
                warnings.warn(message, stacklevel=2)


def _misses(turn: OnSomeCameras, called: Chain) -> bool:
    steps = (step for step in called.steps if isinstance(step, OnFrames | PerSample))
    cameras = {
        s.depths[name].camera if name in s.depths else name for s in steps for name in s.touches
    }
    return cameras.isdisjoint(turn.cameras or ())


def _parts_of(transform: Any) -> Iterator[Any]:
    """What a container, such as torchvision's `Compose`, runs."""
    parts = (
        transform if isinstance(transform, nn.Sequential) else getattr(transform, "transforms", ())
    )
    for part in parts if isinstance(parts, Iterable) else ():
        yield from (part, *_parts_of(part))
