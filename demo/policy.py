"""A small behaviour-cloning policy that sizes itself from the data."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from einops import rearrange
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import MeanMetric

from ..datamodules import RobotDataModule
from ..episodes import DatasetError
from .examples import as_examples

_IMAGE_SIDE = 48
_KEYPOINTS = 8


class Keypoints(nn.Module):
    """Finds a few points in each frame, as the expected positions of learned heat maps."""

    def __init__(self) -> None:
        super().__init__()
        self.heat = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, _KEYPOINTS, 3, padding=1),
        )
        axis = torch.linspace(-2, 2, _IMAGE_SIDE // 2)
        self.register_buffer("grid", torch.cartesian_prod(axis, axis), persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        frames = rearrange(images, "... c h w -> (...) c h w")
        frames = frames if frames.is_floating_point() else frames / 255
        if frames.shape[-2:] != (_IMAGE_SIDE, _IMAGE_SIDE):
            frames = F.adaptive_avg_pool2d(frames, _IMAGE_SIDE)
        frames = frames - frames.mean(dim=(2, 3), keepdim=True)
        weights = (self.heat(4 * frames) * 4).flatten(2).softmax(dim=-1)
        return (weights @ self.get_buffer("grid")).reshape(len(images), -1)


class Policy(LightningModule):
    """Predicts a chunk of actions from keypoints and the state, with a squared-error loss.

    Args:
        sizes: The batch's dimensions. `robofeed fit` and `size_for` take them from the data.
        width: Units in each hidden layer.
        lr: The peak learning rate, which falls to zero over a run of known length.
    """

    def __init__(
        self, sizes: dict[str, int] | None = None, width: int = 256, lr: float = 3e-4
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.sizes, self.width, self.lr = sizes, width, lr
        # Unlike `self.log`, a metric weighs ranks with unequal batches exactly.
        self.losses = nn.ModuleDict({"val_loss": MeanMetric(), "test_loss": MeanMetric()})
        if sizes is not None:
            self._build(sizes)

    def size_for(self, data: RobotDataModule) -> "Policy":
        """Build the network for this data, or check that the one that is built fits it."""
        if not getattr(data, "mix_batches", True):
            # Each batch has its own dataset's shapes, so the widest sets the size.
            sizes = [
                Policy().size_for(child).sizes or {} for child in cast(Any, data).datasets.values()
            ]
            return self._adopt({key: max(own[key] for own in sizes) for key in sizes[0]})
        batch = next(iter(data.predict_dataloader()), None)
        if batch is None:
            data.setup("fit")  # It explains why there is no sample.
        sizes = as_examples(getattr(data, "finish_batch", lambda same: same)(batch)).sizes
        return self._adopt(sizes)

    def _adopt(self, sizes: dict[str, int]) -> "Policy":
        if self.sizes is None:
            self.sizes = self.hparams["sizes"] = sizes
            self._build(sizes)
        elif dict(self.sizes) != sizes:
            raise DatasetError(
                f"The policy expected batches of {dict(self.sizes)}, found {sizes}. "
                "Give the data options that it was trained with, such as the run's config.yaml."
            )
        return self

    def forward(self, images: list[torch.Tensor], vectors: list[torch.Tensor]) -> torch.Tensor:
        """Actions as (batch, steps, width), in the units of the training batches."""
        points = [self.keypoints(camera) for camera in images]
        inputs = torch.cat(points + [vector.flatten(1).float() for vector in vectors], dim=1)
        # The datasets of a mixture may be narrower than the network.
        return self.head(F.pad(inputs, (0, self.width_in - inputs.shape[1])))

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        losses = self._sample_losses(batch)
        self.log("train_loss", losses.mean(), prog_bar=True, batch_size=len(losses))
        return losses.mean()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("val_loss", batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("test_loss", batch)

    def on_validation_epoch_start(self) -> None:
        self._metric("val_loss").reset()

    def on_test_epoch_start(self) -> None:
        self._metric("test_loss").reset()

    def on_validation_epoch_end(self) -> None:
        self._report("val_loss")

    def on_test_epoch_end(self) -> None:
        self._report("test_loss")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> torch.Tensor:
        examples = as_examples(batch)
        return self(examples.images, examples.vectors)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < float("inf"):
            return optimizer
        # A function of the step alone, so that a resumed run may be longer than the first.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: max(0, 1 - s / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _build(self, sizes: dict[str, int]) -> None:
        inputs = sizes["frames"] * 2 * _KEYPOINTS + sizes["inputs"]
        if not inputs:
            raise DatasetError("The built-in policy expected a state or a camera, found neither.")
        self.width_in = inputs
        self.keypoints = Keypoints() if sizes["frames"] else nn.Identity()
        chunk = (sizes["action_steps"], sizes["action_dim"])
        self.head = nn.Sequential(
            nn.Linear(inputs, self.width),
            nn.ReLU(),
            nn.Linear(self.width, self.width),
            nn.ReLU(),
            nn.Linear(self.width, chunk[0] * chunk[1]),
            nn.Unflatten(1, chunk),
        )

    def _sample_losses(self, batch: Any) -> torch.Tensor:
        images, vectors, actions, is_pad = as_examples(batch)
        predicted = self(images, vectors)[:, : actions.shape[1], : actions.shape[2]]
        errors = (predicted - actions).square().mean(dim=2)
        if is_pad is None:
            return errors.mean(dim=1)
        return (errors * ~is_pad).sum(dim=1) / (~is_pad).sum(dim=1).clamp(min=1)

    def _evaluate(self, name: str, batch: Any) -> None:
        self._metric(name).update(self._sample_losses(batch))

    def _report(self, name: str) -> None:
        self.log(name, self._metric(name).compute(), prog_bar=True, sync_dist=True)

    def _metric(self, name: str) -> MeanMetric:
        metric = self.losses[name]
        assert isinstance(metric, MeanMetric)
        return metric
