"""The options that decide what happens to images."""

from collections.abc import Callable
from typing import Any, get_args

from torch import nn

from ..episodes.errors import DatasetError, check_at_least, check_choice
from ..storage import EpisodeStore
from ..transforms.images import ImageDtype, ImagePipeline, checked_size
from .base import FormatDataModule
from .embedding import Embedder


class TransformMixin(FormatDataModule):
    """Resizes, transforms and augments. Images come out as RGB, channels first.

    Args:
        image_size: (height, width) to resize every camera to.
        image_dtype: `float32` in [0, 1], or `uint8`. Default: the collator's, usually float32.
        transforms: Applied in every stage, in order. A callable that is not one of robofeed's gets
            all frames of one sample as (frames, 3, height, width), in `image_dtype`.
        augment: Applied after `transforms`, in training only, with a fresh draw for each sample.
        encoder: Embeds the cameras, or else the state, once into the cache. The result replaces
            the cameras, as `observation.latent`. It gets (frames, 3, height, width).
        embed_goal: Embed the goal too.
        encoder_batch_size: The most steps that the encoder gets at once.
    """

    def __init__(
        self,
        *,
        image_size: tuple[int, int] | None = None,
        image_dtype: ImageDtype | None = None,
        transforms: list[Callable[..., Any]] | None = None,
        augment: list[Callable[..., Any]] | None = None,
        encoder: nn.Module | None = None,
        embed_goal: bool = False,
        encoder_batch_size: int = 64,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if image_dtype is not None:
            check_choice("image_dtype", image_dtype, get_args(ImageDtype))
        self.image_size = checked_size(image_size)
        self.image_dtype: ImageDtype | None = image_dtype
        self.transforms = _callables("transforms", transforms)
        self.augment = _callables("augment", augment)
        check_at_least(1, encoder_batch_size=encoder_batch_size)
        if encoder is not None and not isinstance(encoder, nn.Module):
            raise DatasetError(f"encoder: expected an nn.Module, found {encoder!r}.")
        if encoder is not None and self.augment:
            raise DatasetError(
                "Expected `encoder` or `augment`, found both. Images are embedded once, so every "
                "epoch would see the same draw. Drop one, or move the encoder into the model."
            )
        if embed_goal and encoder is None:
            raise DatasetError("embed_goal: expected an `encoder` to embed with, found none.")
        self.encoder, self.embed_goal = encoder, embed_goal
        self.encoder_batch_size = encoder_batch_size

    def _derive(self, data: EpisodeStore) -> EpisodeStore:
        if self.encoder is None:
            return data
        embedder = Embedder(
            data, self.encoder, self._image_pipeline(False), self.encoder_batch_size
        )
        return embedder.embedded(self.embed_goal)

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
