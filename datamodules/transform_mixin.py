"""The options that decide what happens to images."""

from collections.abc import Callable
from typing import Any, get_args

from ..episodes.errors import DatasetError, check_choice
from ..transforms.images import ImageDtype, ImagePipeline, checked_size
from .base import FormatDataModule


class TransformMixin(FormatDataModule):
    """Resizes, transforms and augments. Images come out as RGB, channels first.

    Args:
        image_size: (height, width) to resize every camera to.
        image_dtype: `float32` in [0, 1], or `uint8`. Default: the collator's, usually float32.
        transforms: Applied in every stage, in order. A callable that is not one of robofeed's gets
            all frames of one sample as (frames, 3, height, width), in `image_dtype`.
        augment: Applied after `transforms`, in training only, with a fresh draw for each sample.
    """

    def __init__(
        self,
        *,
        image_size: tuple[int, int] | None = None,
        image_dtype: ImageDtype | None = None,
        transforms: list[Callable[..., Any]] | None = None,
        augment: list[Callable[..., Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if image_dtype is not None:
            check_choice("image_dtype", image_dtype, get_args(ImageDtype))
        self.image_size = checked_size(image_size)
        self.image_dtype: ImageDtype | None = image_dtype
        self.transforms = _callables("transforms", transforms)
        self.augment = _callables("augment", augment)

    def _image_pipeline(self, training: bool) -> ImagePipeline:
        transforms = self.transforms + self.augment if training else self.transforms
        return ImagePipeline(
            self.image_size, self.image_dtype or self.collate.image_dtype, transforms
        )


def _callables(option: str, given: Any) -> list[Callable[..., Any]]:
    transforms = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    for transform in transforms:
        if isinstance(transform, type) or not callable(transform):
            raise DatasetError(
                f"{option}: expected a list of transform objects, found {transform!r}."
            )
    return transforms
