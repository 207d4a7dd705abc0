"""Whether a config's loader or its model sets the pace of training."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import jsonargparse
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer

from ..demo import Policy
from ..episodes import DatasetError
from ..episodes.progress import with_progress
from ..pipeline.loading.host import Host
from .errors import UsageError
from .tools import datasets_of

_WARM_UP_STEPS, _FEWEST_STEPS = 3, 3
_AT_THE_FLOOR = 1.1


class _Timer(Callback):
    def __init__(self, seconds: float) -> None:
        self._seconds, self._start, self._steps, self.step_seconds = seconds, 0.0, 0, 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._steps += 1
        if self._steps == _WARM_UP_STEPS:
            self._start = _now()
        timed = self._steps - _WARM_UP_STEPS
        if timed >= _FEWEST_STEPS and time.perf_counter() > self._start + self._seconds:
            self.step_seconds, trainer.should_stop = (_now() - self._start) / timed, True


def pace(module: Any, config: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    """A step's time with the loader and with one batch that is there already, and what helps."""
    model, precision = (
        _model(config.get("model"), module),
        (config.get("trainer") or {}).get("precision"),
    )

    def step_ms(**data: Any) -> float:
        options = {"devices": 1, "max_epochs": -1, "limit_val_batches": 0, "barebones": True}
        Trainer(precision=precision, callbacks=[timer := _Timer(seconds)], **options).fit(
            model, **data
        )
        return 1e3 * timer.step_seconds

    batch = move_data_to_device(next(iter(module.train_dataloader())), Host().device)
    floor = step_ms(
        train_dataloaders=repeat(getattr(module, "finish_batch", lambda same: same)(batch))
    )
    fed, gains = step_ms(datamodule=module), {}
    for owners, options in with_progress(
        list(_trials(module)) * (fed > _AT_THE_FLOOR * floor), "Training", "trial"
    ):
        try:
            with changed(owners, **options):
                gains[", ".join(f"{k}={v}" for k, v in options.items())] = fed / step_ms(
                    datamodule=module
                )
        except (TypeError, DatasetError, RuntimeError):
            continue  # The data, the model, the device, a user's step or another option rules it out.
    return {
        "model": type(model).__name__,
        "step_ms": fed,
        "floor_ms": floor,
        "set_by": "loader" if fed > _AT_THE_FLOOR * floor else "model",
        "gains": {option: gain for option, gain in gains.items() if gain > _AT_THE_FLOOR},
    }


@contextmanager
def changed(owners: list[Any], **options: Any) -> Iterator[None]:
    before = [(owner, name, getattr(owner, name)) for owner in owners for name in options]
    try:
        for owner, name, _ in before:
            setattr(owner, name, options[name])
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


def _trials(module: Any) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    datasets = list(datasets_of(module).values())
    has_images = any(each.data.cameras for each in datasets)
    if Host().device.type != "cpu":
        yield [module], {"device": "auto"}
        yield [module], {"resident": True}
        yield from [([module], {"decode_on_device": True})] * has_images
    yield from [(datasets, {"image_dtype": "uint8"})] * has_images


def _model(section: Any, module: Any) -> LightningModule:
    """The config's, or else the built-in policy."""
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(
        LightningModule, "model", default={"class_path": "robofeed.demo.Policy"}
    )
    try:
        model = parser.instantiate_classes(
            parser.parse_object({"model": section} if section else {})
        )["model"]
    except ValueError as error:
        raise UsageError(str(error)) from error
    return model.size_for(module) if isinstance(model, Policy) else model


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
