"""One ordered list of steps, which the loaders, the statistics and the `Processor` all run."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any, TypeVar

from ..episodes import Feature
from ..storage.sizing import Sizing
from .depth import depths_among
from .encoding import Embed
from .features import FeatureTransform
from .fixed import ImageNetNormalize
from .flow import Flow, Step
from .frames import FrameTransform
from .idle import IdleFilter
from .image_steps import ImageDtype, OnBatches, OnFrames, PerSample, Resize
from .noise import AddNoise, StateNoise
from .value_steps import Change

Kind = TypeVar("Kind", bound=Step)


class Chain:
    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps = tuple(steps)
        self.touches = frozenset().union(*(step.touches for step in self.steps))

    def forward(self, flow: Flow) -> None:
        for step in self.steps:
            step.forward(flow)

    def backward(self, flow: Flow) -> None:
        for step in reversed(self.steps):
            step.backward(flow)

    @property
    def runs(self) -> list[Any]:
        """The user's transforms that it calls, in order."""
        return [transform for step in self.steps for transform in step.runs]

    @property
    def needs(self) -> list[str]:
        """The features that it reads at the anchor."""
        return [name for s in self.steps if isinstance(s, Change) for name in s.transform.needs]

    def then(self, *steps: Step) -> "Chain":
        return Chain([*self.steps, *steps])

    def only(self, names: Collection[str]) -> "Chain":
        """What happens to these features."""
        narrowed = (replace(step, touches=step.touches.intersection(names)) for step in self.steps)
        return Chain(step for step in narrowed if step.touches)

    def find(self, kind: type[Kind]) -> Kind:
        return next(step for step in self.steps if isinstance(step, kind))

    def edited(self, kind: type[Kind], edit: Callable[[Kind], Step]) -> "Chain":
        return Chain(edit(step) if isinstance(step, kind) else step for step in self.steps)


def compile_chain(
    features: Mapping[str, Feature],
    sizing: Sizing,
    dtype: ImageDtype,
    transforms: Sequence[Any],
    embed: Embed | None = None,
    moves_depth: bool = True,
) -> Chain:
    """The steps up to normalization: first those on pictures, and then those on all else.

    Each feature passes its own steps in the order of `transforms`. An `IdleFilter` is no step: it
    decides which steps of an episode there are.
    """
    images = frozenset(name for name, feature in features.items() if feature.is_image)
    depths = depths_among(features) if moves_depth else {}
    pictures = images.union(depths)
    changed_as_pictures = pictures - (embed.touches if embed else frozenset())

    on_pictures, last, on_values = [], [], []
    for transform in transforms:
        if isinstance(transform, ImageNetNormalize):
            last.append(OnBatches(images, transform))
        elif isinstance(transform, StateNoise):
            on_values.append(AddNoise(frozenset([transform.feature]), transform, len(on_values)))
        elif isinstance(transform, FeatureTransform):
            change = Change(frozenset([transform.changes]), transform)
            (on_pictures if transform.changes in changed_as_pictures else on_values).append(change)
        elif not isinstance(transform, IdleFilter):
            on_pictures.append(transform)

    head = tuple(takewhile(lambda each: isinstance(each, FrameTransform), on_pictures))
    steps: list[Step] = [
        Resize(pictures if sizing else frozenset(), depths, sizing),
        OnFrames(pictures if head else images, depths, head, dtype),
    ]
    for are_changes, group in groupby(on_pictures[len(head) :], lambda t: isinstance(t, Change)):
        earlier = sum(isinstance(step, PerSample) for step in steps)
        purpose = "tensors" + " again" * earlier
        run = tuple(group)
        steps += run if are_changes else [PerSample(pictures, depths, run, purpose)]
    return Chain([*steps, *last, *([embed] if embed else []), *on_values])
