"""The way from a stored frame to the tensor that a model gets."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, cast, get_args

import numpy as np
import torch

from ..episodes import Draws
from ..episodes.errors import DatasetError, check_at_least, check_choice
from ..episodes.global_generators import restored_afterwards, seed_all
from .features import FeatureTransform, TrimIdle
from .fixed import ImageNetNormalize
from .frames import FrameTransform, as_bytes, convert_into

ImageDtype = Literal["float32", "uint8"]


def checked_size(size: Sequence[int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, Sequence) or len(size) != 2:
        raise DatasetError(f"image_size: expected (height, width), found {size!r}.")
    check_at_least(1, **{"image_size[0]": size[0], "image_size[1]": size[1]})
    return int(size[0]), int(size[1])


class ImagePipeline:
    """Resize, then each transform in turn.

    Our own transforms at the head of the list run on uint8 frames, on any thread. From the first
    other one on, transforms get tensors of `dtype` and may draw from the process-wide generators,
    so they run on the calling thread, with those seeded and then put back.
    """

    def __init__(
        self,
        size: Sequence[int] | None = None,
        dtype: ImageDtype = "float32",
        transforms: Sequence[Any] = (),
    ) -> None:
        check_choice("image_dtype", dtype, get_args(ImageDtype))
        self.size, self.dtype = checked_size(size), dtype
        self.last = [step for step in transforms if isinstance(step, ImageNetNormalize)]
        others = (FeatureTransform, TrimIdle, ImageNetNormalize)
        transforms = [step for step in transforms if not isinstance(step, others)]
        head = list(takewhile(lambda transform: isinstance(transform, FrameTransform), transforms))
        self.on_frames = cast(list[FrameTransform], head)
        self.on_tensors = list(transforms[len(head) :])

    def draw(self, generator: np.random.Generator) -> list[Any]:
        """One sample's settings for `finish_frames`."""
        return [transform.draw(generator) for transform in self.on_frames]

    def frame_size(self, resized: tuple[int, ...], feature: str) -> tuple[int, ...]:
        """The (height, width) that `finish_frames` turns a frame of this size into."""
        blank = np.zeros((*resized, 3), np.uint8)
        return self._apply(blank, self.draw(np.random.default_rng(0)), feature).shape[:2]

    def finish_frames(
        self, frames: np.ndarray, settings: list[Any], feature: str, out: np.ndarray
    ) -> None:
        """Transform one sample's resized frames, (..., height, width, 3), into `out`."""
        for index in np.ndindex(frames.shape[:-3]):
            convert_into(self._apply(frames[index], settings, feature), out[index])

    def finish_tensors(
        self, images: Mapping[Any, torch.Tensor], features: Mapping[Any, str], seeds: np.ndarray
    ) -> dict[Any, torch.Tensor]:
        """Run the remaining transforms on batches of (batch, ..., 3, height, width), by sample."""
        if self.on_tensors and images:
            images = self._by_sample(images, features, seeds)
        for transform in self.last:
            images = {key: transform(batch) for key, batch in images.items()}
        return dict(images)

    def finish_on_device(
        self, images: Mapping[Any, torch.Tensor], features: Mapping[Any, str], draws: Draws
    ) -> dict[Any, torch.Tensor]:
        """All that follows resizing, on batches of uint8 tensors wherever they are."""
        done = {
            key: batch / 255 if self.dtype == "float32" else batch for key, batch in images.items()
        }
        settings = [self.draw(generator) for generator in draws.per_sample("frames")]
        for position, transform in enumerate(self.on_frames):
            for key, batch in done.items():
                pairs = zip(batch, settings, strict=True)
                done[key] = torch.stack(
                    [transform.apply_on_device(s, d[position], features[key]) for s, d in pairs]
                )
        return self.finish_tensors(done, features, draws.seeds("tensors"))

    def _by_sample(
        self, images: Mapping[Any, torch.Tensor], features: Mapping[Any, str], seeds: np.ndarray
    ) -> dict[Any, torch.Tensor]:
        done: dict[Any, list[torch.Tensor]] = {key: [] for key in images}
        with restored_afterwards(next(iter(images.values())).device):
            for index, seed in enumerate(seeds.tolist()):
                sample = {key: batch[index] for key, batch in images.items()}
                generator = np.random.default_rng(seed)
                for transform in self.on_tensors:
                    if isinstance(transform, FrameTransform):
                        settings = transform.draw(generator)
                        for key, frames in sample.items():
                            apply = (
                                transform.apply_to_tensor
                                if frames.is_cpu
                                else transform.apply_on_device
                            )
                            sample[key] = apply(frames, settings, features[key])
                    else:
                        sample = _call_once_per_size(
                            transform, sample, int(generator.integers(2**63))
                        )
                for key, frames in sample.items():
                    done[key].append(frames)
        for key, samples in done.items():
            if len(shapes := {tuple(sample.shape) for sample in samples}) > 1:
                raise DatasetError(
                    f"{features[key]!r}: expected the transforms to give every sample one shape, "
                    f"found {sorted(shapes)}. End the list with a resize or a crop."
                )
        return {key: torch.stack(samples) for key, samples in done.items()}

    def _apply(self, frame: np.ndarray, settings: list[Any], feature: str) -> np.ndarray:
        for transform, drawn in zip(self.on_frames, settings, strict=True):
            frame = transform.apply(as_bytes(frame), drawn, feature)
        return frame


def _call_once_per_size(
    transform: Callable[..., Any], sample: dict[Any, torch.Tensor], seed: int
) -> dict[Any, torch.Tensor]:
    """Give a transform all frames of one size in one tensor, so that they share a draw."""
    by_size: dict[torch.Size, list[Any]] = {}
    for key, frames in sample.items():
        by_size.setdefault(frames.shape[-3:], []).append(key)
    result = {}
    for size, keys in by_size.items():
        parts = [sample[key].reshape(-1, *size) for key in keys]
        counts = [len(part) for part in parts]
        seed_all(seed, parts[0].device)
        output = transform(torch.cat(parts))
        if not isinstance(output, torch.Tensor) or output.ndim != 4 or len(output) != sum(counts):
            found = (
                tuple(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
            )
            raise DatasetError(
                f"{transform!r}: expected it to return a tensor of ({sum(counts)}, channels, "
                f"height, width), found {found}. A transform gets all frames of one sample."
            )
        for key, part in zip(keys, output.as_subclass(torch.Tensor).split(counts), strict=True):
            result[key] = part.reshape(*sample[key].shape[:-3], *part.shape[1:])
    return {key: result[key] for key in sample}
