"""The steps from a stored frame to the tensor that a model gets. Depth maps follow their camera."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from ..episodes import Draws
from ..episodes.devices import sent
from ..episodes.errors import DatasetError
from ..episodes.global_generators import restored_afterwards, seed_all
from ..storage.images import resize
from ..storage.sizing import Size, Sizing
from . import depth
from .flow import Flow, Step
from .frames import FrameTransform, OnBatch, as_bytes, as_frames, as_tensor, convert_into
from .whole_batches import fitted, resized

ImageDtype = Literal["float32", "uint8"]

_NEED_THE_CPU = ("Lambda", "JPEG", "LinearTransformation", "ToPILImage")


@dataclass(frozen=True)
class Resize(Step):
    depths: Mapping[str, depth.Depth]
    sizing: Sizing
    on_device: bool = False

    def size_of(self, name: str) -> Size | None:
        return self.sizing.of(self.depths[name].camera if name in self.depths else name)

    def forward(self, flow: Flow) -> None:
        for key, name in self.within(flow):
            if (size := self.size_of(name)) is None:
                continue
            fit, values = partial(fitted, sizing=self.sizing, size=size), flow.values[key]
            if name in self.depths:
                flow.values[key] = self.depths[name].moved(
                    values, partial(fit, stretch=depth.nearest)
                )
            else:
                flow.values[key] = fit(values, stretch=resized if self.on_device else _stretched)


def _stretched(images: torch.Tensor, size: Size) -> torch.Tensor:
    frames = [resize(frame, size) for frame in as_frames(images.flatten(0, -4))]
    return as_tensor(np.stack(frames)).unflatten(0, images.shape[:-3])


@dataclass(frozen=True)
class OnFrames(Step):
    """Our own transforms at the head of the list, and then the conversion to `dtype`.

    They work on uint8 frames and draw from a generator of their own, so any thread may run them.
    """

    depths: Mapping[str, depth.Depth]
    transforms: tuple[FrameTransform, ...]
    dtype: ImageDtype
    on_device: bool = False

    @property
    def runs(self) -> tuple[Any, ...]:
        return self.transforms

    def forward(self, flow: Flow) -> None:
        settings = self.draw(flow.draws)
        pairs = enumerate(self.transforms if self.on_device else ())
        on_batches = [
            each.for_batches([drawn[place] for drawn in settings]) for place, each in pairs
        ]
        for key, name in self.within(flow):
            if name in self.depths:
                flow.values[key] = self._follow(flow.values[key], settings, self.depths[name])
            elif self.on_device:
                flow.values[key] = self._on_device(flow.values[key], on_batches, name)
            else:
                flow.values[key] = self._on_cpu(flow.values[key], settings, name)

    def draw(self, draws: Draws) -> list[list[Any]]:
        """Each sample's settings for `finish_frames`, or none if there is no transform."""
        generators = draws.per_sample("frames") if self.transforms else []
        return [[each.draw(generator) for each in self.transforms] for generator in generators]

    def frame_size(self, resized: tuple[int, ...], feature: str) -> tuple[int, ...]:
        """The (height, width) that `finish_frames` turns a frame of this size into."""
        if not self.transforms:
            return resized
        generator, blank = np.random.default_rng(0), np.zeros((*resized, 3), np.uint8)
        return self._apply(blank, [t.draw(generator) for t in self.transforms], feature).shape[:2]

    def finish_frames(
        self, frames: np.ndarray, settings: list[Any], feature: str, out: np.ndarray
    ) -> None:
        """Transform one sample's resized frames, (..., height, width, 3), into `out`."""
        for index in np.ndindex(frames.shape[:-3]):
            convert_into(self._apply(frames[index], settings, feature), out[index])

    def _apply(self, frame: np.ndarray, settings: list[Any], feature: str) -> np.ndarray:
        for transform, drawn in zip(self.transforms, settings, strict=True):
            frame = transform.apply(as_bytes(frame), drawn, feature)
        return frame

    def _on_cpu(self, images: torch.Tensor, settings: list[Any], name: str) -> torch.Tensor:
        frames = as_frames(images)
        size = self.frame_size(frames.shape[-3:-1], name)
        out = np.empty((*frames.shape[:-3], *size, 3), self.dtype)
        for sample, own in enumerate(frames):
            self.finish_frames(own, settings[sample] if settings else [], name, out[sample])
        return as_tensor(out)

    def _on_device(self, images: torch.Tensor, work: list[OnBatch], name: str) -> torch.Tensor:
        if images.is_floating_point() != (self.dtype == "float32"):
            white = torch.tensor(255, dtype=torch.float32)  # Whatever torch's default dtype is.
            images = images / white if self.dtype == "float32" else (images * 255).round().byte()
        for transform in work:
            images = transform(images, name)
        return images

    def _follow(self, maps: torch.Tensor, settings: list[Any], kind: depth.Depth) -> torch.Tensor:
        for position, transform in enumerate(self.transforms):
            moves = [
                partial(depth.with_frames, transform, d[position], kind.camera) for d in settings
            ]
            maps = torch.stack(list(map(kind.moved, maps, moves)))
        return maps


@dataclass(frozen=True)
class PerSample(Step):
    """Transforms that get tensors, one sample at a time.

    They may draw from the process-wide generators, so they run on the calling thread, with those
    seeded and then put back.
    """

    depths: Mapping[str, depth.Depth]
    transforms: tuple[Any, ...]
    purpose: str

    @property
    def runs(self) -> tuple[Any, ...]:
        return self.transforms

    def forward(self, flow: Flow) -> None:
        if not (names := dict(self.within(flow))):
            return
        # Depth maps may still be on the CPU while their cameras are on a device.
        done, devices = [], (flow.values[key].device for key in names)
        with restored_afterwards(max(devices, key=lambda device: device.type != "cpu")):
            for index, seed in enumerate(flow.draws.seeds(self.purpose).tolist()):
                sample = {key: flow.values[key][index] for key in names}
                done.append(self._transformed(sample, names, np.random.default_rng(seed)))
        for key, name in names.items():
            if len(shapes := {tuple(sample[key].shape) for sample in done}) > 1:
                raise DatasetError(
                    f"{name!r}: expected the transforms to give every sample one shape, "
                    f"found {sorted(shapes)}. End the list with a resize or a crop."
                )
            flow.values[key] = torch.stack([sample[key] for sample in done])

    def _transformed(
        self, sample: dict[Any, torch.Tensor], names: dict[Any, str], generator: np.random.Generator
    ) -> dict[Any, torch.Tensor]:
        kinds = {key: self.depths[name] for key, name in names.items() if name in self.depths}
        maps = {key: sample.pop(key) for key in kinds}
        for transform in self.transforms:
            if isinstance(transform, FrameTransform):
                settings = transform.draw(generator)
                for key, frames in sample.items():
                    apply = (
                        transform.apply_to_tensor if frames.is_cpu else transform.apply_on_device
                    )
                    sample[key] = apply(frames, settings, names[key])
                for key, kind in kinds.items():
                    move = partial(depth.with_frames, transform, settings, kind.camera)
                    maps[key] = kind.moved(maps[key], move)
                continue
            seed, groups = int(generator.integers(2**63)), _by_size(sample)
            done = _call_once_per_size(transform, sample, groups, seed)
            for key, kind in kinds.items():
                own = [k for k in sample if names[k] == kind.camera]
                group = groups[sample[own[0]].shape[-3:]][1] if own else None
                is_resized = any(done[k].shape[-2:] != sample[k].shape[-2:] for k in own)
                move = partial(_follow_tensors, transform, group, is_resized, seed)
                maps[key] = kind.moved(maps[key], move)
            sample = done
        return sample | maps


@dataclass(frozen=True)
class OnBatches(Step):
    """A transform that draws nothing, and so takes a whole batch at once."""

    transform: Callable[[torch.Tensor], torch.Tensor]

    @property
    def runs(self) -> tuple[Any, ...]:
        return (self.transform,)

    def forward(self, flow: Flow) -> None:
        for key, _ in self.within(flow):
            flow.values[key] = self.transform(flow.values[key])


@dataclass(frozen=True)
class OnHost(Step):
    """A step that may not know about devices. Its tensors make the trip to the CPU and back."""

    step: Step

    @property
    def runs(self) -> tuple[Any, ...]:
        return self.step.runs

    def forward(self, flow: Flow) -> None:
        homes = {key: flow.values[key].device for key, _ in self.within(flow)}
        flow.values.update({key: flow.values[key].cpu() for key in homes})
        replace(self.step, touches=self.touches).forward(flow)
        flow.values.update({key: sent(flow.values[key], home) for key, home in homes.items()})


def knows_devices(step: Step) -> bool:
    """Whether it runs only robofeed's transforms and torchvision's."""
    return all(map(_knows_devices, step.runs))


def _knows_devices(transform: Any) -> bool:
    if isinstance(transform, FrameTransform):
        return transform.is_robofeeds
    kind, parts = type(transform), getattr(transform, "transforms", ())
    is_known = (
        kind.__module__.startswith(("torchvision.", f"{__package__}."))
        and kind.__name__ not in _NEED_THE_CPU
    )
    return is_known and all(map(_knows_devices, parts))


_Groups = dict[torch.Size, tuple[dict[Any, int], torch.Tensor]]


def _by_size(sample: dict[Any, torch.Tensor]) -> _Groups:
    """For each size of frame: how many each key has, and all of them in one tensor."""
    parts: dict[torch.Size, dict[Any, torch.Tensor]] = {}
    for key, frames in sample.items():
        parts.setdefault(frames.shape[-3:], {})[key] = frames.reshape(-1, *frames.shape[-3:])
    return {
        size: ({key: len(frames) for key, frames in own.items()}, torch.cat(list(own.values())))
        for size, own in parts.items()
    }


def _call_once_per_size(
    transform: Callable[..., Any], sample: dict[Any, torch.Tensor], groups: _Groups, seed: int
) -> dict[Any, torch.Tensor]:
    """Frames of one size go in one call and each call has one seed, so all share a draw."""
    result = {}
    for counts, frames in groups.values():
        seed_all(seed, frames.device)
        output = transform(frames)
        if not isinstance(output, torch.Tensor) or output.ndim != 4 or len(output) != len(frames):
            found = tuple(output.shape) if torch.is_tensor(output) else type(output).__name__
            raise DatasetError(
                f"{transform!r}: expected it to return a tensor of ({len(frames)}, channels, "
                f"height, width), found {found}. A transform gets all frames of one sample."
            )
        parts = output.as_subclass(torch.Tensor).split(list(counts.values()))
        for key, part in zip(counts, parts, strict=True):
            result[key] = part.reshape(*sample[key].shape[:-3], *part.shape[1:])
    return {key: result[key] for key in sample}


def _follow_tensors(
    transform: Any, frames: torch.Tensor | None, is_resized: bool, seed: int, maps: torch.Tensor
) -> torch.Tensor:
    if depth.can_follow(transform):
        frames = torch.zeros(1, 3, *maps.shape[-2:]) if frames is None else frames
        seed_all(seed, frames.device)
        return depth.with_tensors(transform, frames, maps)
    if is_resized:
        raise DatasetError(
            f"{transform!r}: expected depth to stay on its camera, found that it resizes the camera "
            "alone. Use `image_size`, or a transform of robofeed's or of torchvision's v2."
        )
    return maps
