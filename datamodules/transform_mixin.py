"""The options that decide what happens to features between the reader and the normalizer."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..pipeline.options import Augmentation, FrameCache, Transform
from ..storage.sizing import ResizeMode
from ..transforms import Processor
from ..transforms.image_steps import ImageDtype
from .base import FormatDataModule


class TransformMixin(FormatDataModule):
    """Resizes, transforms and augments. Images come out as RGB, channels first.

    Args:
        image_size: (height, width) to resize every camera to, or a dict of one for each of some.
        image_dtype: `float32` in [0, 1], or `uint8`. Default: the collator's, usually float32.
        transforms: Applied in every stage, in order. A callable that is not one of robofeed's gets
            all frames of one sample as (frames, 3, height, width), in `image_dtype`.
        augment: Applied after `transforms`, in training only, with a fresh draw for each sample.
        cache_frames: Decode and resize every frame once, into the cache: raw, or as `jpeg`.
        images_on_device: Let images travel as uint8, to be converted and augmented on the device.
            A Trainer does that by itself; a manual loop calls `finish_batch`.
        encoder: Embeds the cameras, or else the state, once into the cache. The result replaces
            the cameras, as `observation.latent`. It gets (frames, 3, height, width).
        embed_goal: Embed the goal too.
        encoder_batch_size: The most steps that the encoder gets at once.
        resize: How frames get to `image_size`: `stretch`, `pad` with black, or `crop` to the middle.
            Default: the collator's, usually `stretch`.
        eval_transforms: Applied after `transforms` outside training, and on the robot.
        pad_to: For a feature, the width that zeros bring it to after normalization. A dict batch
            gets a `<feature>_mask` that is True where it is real.
        camera_slots: For each of a model's slots in order, its camera. None leaves one black and masked.
        default_task: The instruction wherever the data has none.
    """

    def __init__(
        self,
        *args: Any,
        image_size: tuple[int, int] | dict[str, tuple[int, int]] | None = None,
        image_dtype: ImageDtype | None = None,
        transforms: list[Transform] | None = None,
        augment: list[Augmentation] | None = None,
        cache_frames: FrameCache = False,
        images_on_device: bool = False,
        encoder: nn.Module | None = None,
        embed_goal: bool = False,
        encoder_batch_size: int = 64,
        resize: ResizeMode | None = None,
        eval_transforms: list[Callable[..., Any]] | None = None,
        pad_to: dict[str, int] | None = None,
        camera_slots: dict[str, str | int | None] | None = None,
        default_task: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.image_size, self.image_dtype = image_size, image_dtype
        self.transforms: list[Any] = transforms  # pyright: ignore[reportAttributeAccessIssue]
        self.augment: list[Any] = augment  # pyright: ignore[reportAttributeAccessIssue]
        self.cache_frames, self.images_on_device = cache_frames, images_on_device
        self.encoder, self.embed_goal = encoder, embed_goal
        self.encoder_batch_size = encoder_batch_size
        self._set_newer_options(resize=resize, eval_transforms=eval_transforms, pad_to=pad_to)
        self._set_newer_options(camera_slots=camera_slots, default_task=default_task)
        super().__init__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Only if it is needed, since Lightning ignores a model's own hook if the DataModule has one.
        if name == "images_on_device" and value:
            self.on_after_batch_transfer = self._finish_for_trainer
        elif name == "images_on_device":
            vars(self).pop("on_after_batch_transfer", None)

    def processor(self) -> Processor:
        """The preprocessing that a checkpoint of this DataModule holds, for live observations."""
        return self._restored_feed.processor()

    def finish_batch(self, batch: Any) -> Any:
        """With `images_on_device`: convert and augment a loader's batch where it is, and lay it out."""
        return (self._feed or self.feed).finish_batch(batch)

    def _finish_for_trainer(self, batch: Any, dataloader_idx: int) -> Any:
        assert self.trainer is not None
        # A `-true` precision has cast the batch already, when its images were no floats yet.
        batch = self.trainer.precision_plugin.convert_input(self.finish_batch(batch))
        return self.trainer.lightning_module.on_after_batch_transfer(batch, dataloader_idx)
