"""The options that decide what happens to features between the reader and the normalizer."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from torch import nn

from ..episodes import AnchorRanges
from ..episodes.cached import cached
from ..episodes.errors import DatasetError, check_at_least, check_choice
from ..pipeline.batches import Batches
from ..pipeline.embedding import Embedder, goal_feature
from ..pipeline.image_batches import ImageBatcher
from ..pipeline.pending_batches import PENDING, PendingBatches, finish
from ..storage import EpisodeStore
from ..storage.frame_cache import with_cached_frames
from ..transforms import FeatureTransform, Processor, Reorient, TrimIdle
from ..transforms.encoding import weights_digest
from ..transforms.image_pipeline import ImageDtype, ImagePipeline, checked_size
from ..transforms.storing import to_stored
from .base import FormatDataModule
from .hooks import Stage

Transform = FeatureTransform | TrimIdle | Callable[..., Any]


class TransformMixin(FormatDataModule):
    """Resizes, transforms and augments. Images come out as RGB, channels first.

    Args:
        image_size: (height, width) to resize every camera to.
        image_dtype: `float32` in [0, 1], or `uint8`. Default: the collator's, usually float32.
        transforms: Applied in every stage, in order. A callable that is not one of robofeed's gets
            all frames of one sample as (frames, 3, height, width), in `image_dtype`.
        augment: Applied after `transforms`, in training only, with a fresh draw for each sample.
        cache_frames: Decode and resize every frame once, into the cache.
        images_on_device: Let images travel as uint8, to be converted and augmented on the device.
            A Trainer does that by itself; a manual loop calls `finish_batch`.
        encoder: Embeds the cameras, or else the state, once into the cache. The result replaces
            the cameras, as `observation.latent`. It gets (frames, 3, height, width).
        embed_goal: Embed the goal too.
        encoder_batch_size: The most steps that the encoder gets at once.
    """

    def __init__(
        self,
        *args: Any,
        image_size: tuple[int, int] | None = None,
        image_dtype: ImageDtype | None = None,
        transforms: list[Transform] | None = None,
        augment: list[Callable[..., Any]] | None = None,
        cache_frames: bool = False,
        images_on_device: bool = False,
        encoder: nn.Module | None = None,
        embed_goal: bool = False,
        encoder_batch_size: int = 64,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_at_least(1, encoder_batch_size=encoder_batch_size)
        self.image_size, self.images_on_device = image_size, images_on_device
        self.cache_frames = cache_frames
        self.image_dtype: ImageDtype | None = image_dtype
        self.transforms: list[Any] = _as_list(transforms)
        self.augment: list[Any] = _as_list(augment)
        self.encoder, self.embed_goal = encoder, embed_goal
        self.encoder_batch_size = encoder_batch_size
        self._check_transforms()
        if images_on_device:
            # Only then, since Lightning ignores a model's own hook if the DataModule has one.
            self.on_after_batch_transfer = self._finish_for_trainer

    def processor(self) -> Processor:
        """The preprocessing that a checkpoint of this DataModule holds, for live observations."""
        return Processor(self._processor_settings(), self.encoder, self._all_transforms())

    def finish_batch(self, batch: Any) -> Any:
        """With `images_on_device`: convert and augment a loader's batch where it is, and lay it out."""
        if not (isinstance(batch, dict) and PENDING in batch):
            return batch
        return finish(
            batch,
            self._plan,
            self._travelling_images,
            self._image_pipeline(batch[PENDING] == "train"),
        )

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        known = self.data.recorded.features
        for transform in self._all_transforms() + self.augment:
            for camera in (transform.cameras or ()) if isinstance(transform, Reorient) else ():
                check_choice(
                    f"{transform}: cameras", camera, [n for n in known if known[n].is_image]
                )

    def _finish_for_trainer(self, batch: Any, dataloader_idx: int) -> Any:
        assert self.trainer is not None
        return self.trainer.lightning_module.on_after_batch_transfer(
            self.finish_batch(batch), dataloader_idx
        )

    def _all_transforms(self) -> list[Any]:
        """`transforms`, after any that the format needs."""
        return self.transforms

    def _image_pipeline(self, training: bool) -> ImagePipeline:
        transforms = self._all_transforms() + (self.augment if training else [])
        return ImagePipeline(
            self.image_size, self.image_dtype or self.collate.image_dtype, transforms
        )

    def _feature_transforms(self) -> list[FeatureTransform]:
        return [step for step in self.transforms if isinstance(step, FeatureTransform)]

    def _derive(self, data: EpisodeStore) -> EpisodeStore:
        if self.cache_frames:
            data = with_cached_frames(data, self.image_size)
        if self.encoder is not None:
            images = self._image_pipeline(training=False)
            data = Embedder(data, self.encoder, images, self.encoder_batch_size).embedded(
                self.embed_goal
            )
        for transform in self.transforms:
            data = transform.trimmed(data) if isinstance(transform, TrimIdle) else data
        return data

    @cached
    def _travelling_images(self) -> ImageBatcher:
        return ImageBatcher(self._plan, ImagePipeline(self.image_size, "uint8"))

    def _batches_of(self, anchors: AnchorRanges, training: bool, threads: int) -> Batches:
        if not self.images_on_device or self._image_work("predict") == "none":
            return super()._batches_of(anchors, training, threads)
        images = ImageBatcher(self._plan, ImagePipeline(self.image_size, "uint8"), threads)
        return PendingBatches(training, self._plan, anchors, images, self.normalizer, self.seed)

    def _image_work(self, stage: Stage) -> Literal["none", "threaded", "serial"]:
        work = super()._image_work(stage)
        return "threaded" if work == "serial" and self.images_on_device else work

    def _processor_settings(self) -> dict[str, Any]:
        data, pipeline = self.data.recorded, self._image_pipeline(training=False)
        encoder = None
        if self.encoder is not None:
            encoder = {
                "class": type(self.encoder).__name__,
                "weights": self._encoder_weights,
                "stacks_cameras": data.traits.has_view_axis,
                "goal": goal_feature(data) if self.embed_goal else None,
            }
        features = {
            str(name): {"shape": list(map(int, f.shape)), "dtype": f.dtype, "is_image": f.is_image}
            for name, f in data.features.items()
        }
        return super()._processor_settings() | {
            "features": features,
            "cameras": list(map(str, data.cameras)),
            "image_size": pipeline.size and list(pipeline.size),
            "image_dtype": str(pipeline.dtype),
            "transforms": list(map(to_stored, self._all_transforms())),
            "encoder": encoder,
        }

    @cached
    def _encoder_weights(self) -> str | None:
        return weights_digest(self.encoder) if self.encoder is not None else None

    def _reconfigure(self, options: Mapping[str, Any]) -> None:
        super()._reconfigure(options)
        self.transforms, self.augment = _as_list(self.transforms), _as_list(self.augment)
        self._check_transforms()

    def _check_transforms(self) -> None:
        self.image_size = checked_size(self.image_size)
        check_choice("image_dtype", self.image_dtype or "float32", get_args(ImageDtype))
        for option, others in (("transforms", (FeatureTransform, TrimIdle)), ("augment", ())):
            for step in getattr(self, option):
                if isinstance(step, type) or not (callable(step) or isinstance(step, others)):
                    kinds = "transform objects" + " for images" * (not others)
                    raise DatasetError(f"{option}: expected a list of {kinds}, found {step!r}.")
        if self.encoder is None:
            if self.embed_goal:
                raise DatasetError("embed_goal: expected an `encoder` to embed with, found none.")
        elif not isinstance(self.encoder, nn.Module):
            raise DatasetError(f"encoder: expected an nn.Module, found {self.encoder!r}.")
        elif self.augment:
            raise DatasetError(
                "Expected `encoder` or `augment`, found both. Images are embedded once, so every "
                "epoch would see the same draw. Drop one, or move the encoder into the model."
            )


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
