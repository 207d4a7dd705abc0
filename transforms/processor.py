"""Training's preprocessing, for a live robot. It needs neither the data nor Lightning."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ..episodes import ACTION, LATENT, STATE, Draws
from ..episodes.errors import DatasetError, check_choice, listing, mismatch
from ..storage.files import PathLike, atomic_write, existing, expand, read_json
from ..storage.images import resize
from .checkpoints import STATE_MARKER, STATE_VERSION, check_version, read_dataset_state
from .encoding import device_of, encode, evaluating, weights_digest
from .features import FeatureTransform
from .frames import as_bytes, as_tensor
from .image_steps import ImagePipeline
from .normalizer import Normalizer
from .storing import from_stored


class Processor:
    """Turns live observations into what the model saw in training, and predictions into commands.

    Attributes:
        cameras: The cameras' feature names, in training's order.
        normalizer: The normalizer that training used.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        encoder: nn.Module | None = None,
        transforms: Sequence[Any] | None = None,
    ) -> None:
        self._settings, self._encoder = (
            dict(settings),
            _checked_encoder(settings["encoder"], encoder),
        )
        self.cameras: list[str] = list(settings["cameras"])
        self.normalizer = Normalizer.from_plain(settings["normalizer"])
        self._stored_normalizer = Normalizer.from_plain(settings["stored_normalizer"])
        steps = _rebuilt(settings["transforms"], transforms)
        self._feature_transforms = [step for step in steps if isinstance(step, FeatureTransform)]
        self._images = ImagePipeline(settings["image_size"], settings["image_dtype"], steps)

    @classmethod
    def from_checkpoint(
        cls,
        path: PathLike,
        dataset: str | None = None,
        encoder: nn.Module | None = None,
        transforms: Sequence[Any] | None = None,
    ) -> "Processor":
        """Read it from a Lightning checkpoint, or from a saved `state_dict` of a DataModule.

        Args:
            path: The file.
            dataset: Which dataset, if training was on a mixture.
            encoder: The DataModule's encoder, which is never stored.
            transforms: The DataModule's `transforms`, or just those that could not be stored.
        """
        return cls(read_dataset_state(path, dataset)["processor"], encoder, transforms)

    def save(self, path: PathLike) -> None:
        """Write a small JSON file for `load`."""
        with atomic_write(expand(path)) as file:
            file.write(
                json.dumps({STATE_MARKER: STATE_VERSION, "processor": self._settings}).encode()
            )

    @classmethod
    def load(
        cls,
        path: PathLike,
        encoder: nn.Module | None = None,
        transforms: Sequence[Any] | None = None,
    ) -> "Processor":
        content = read_json(existing(path, "processor file"))
        check_version(content if isinstance(content, dict) else {}, path)
        return cls(content["processor"], encoder, transforms)

    def observation(self, features: Mapping[str, Any]) -> dict[str, Any]:
        """Live features by name, in the robot's units, as the model's inputs. Leading axes are kept.

        Images are RGB of (..., height, width, 3), uint8 or floats in [0, 1]. With an encoder, the
        result also has `observation.latent`.
        """
        known = self._settings["features"]
        for name in features:
            check_choice("observation", name, known)
        images = {name: features[name] for name in features if known[name]["is_image"]}
        result = self._process_images(images)
        result |= {
            name: self._as_stored(name, features[name]) for name in features if name not in images
        }
        result = {name: result[name] for name in features}
        if self._encoder is not None:
            result |= self._embeddings(self._encoder, result)
        for transform in self._feature_transforms:
            if (name := transform.changes) in result:
                current = self._current(transform, result[name], features)
                result[name] = transform.forward(result[name], current)
        return self.normalizer(result)

    def action(self, prediction: Any, observation: Mapping[str, Any] | None = None) -> torch.Tensor:
        """A prediction of (..., action) in the robot's units. Relative ones need the raw observation.

        If the state has a time axis, its last step is the current one. A state of (n, width) beside
        a prediction of (n, width) is taken as a batch.
        """
        values = self.normalizer.unnormalize(ACTION, prediction)
        self._check_shape(ACTION, values)
        for transform in reversed(self._feature_transforms):
            if transform.changes == ACTION:
                values = transform.inverse(
                    values, self._current(transform, values, observation or {})
                )
        return self._stored_normalizer.unnormalize(ACTION, values)

    def _as_stored(self, name: str, values: Any) -> Any:
        dtype = self._settings["features"][name]["dtype"]
        if dtype == "object":
            return values
        tensor = (
            values
            if isinstance(values, torch.Tensor)
            else torch.from_numpy(np.array(values, dtype))
        )
        self._check_shape(name, tensor)
        return self._stored_normalizer.normalize(name, tensor.to(getattr(torch, dtype)))

    def _check_shape(self, name: str, values: torch.Tensor) -> None:
        shape = tuple(self._settings["features"][name]["shape"])
        if values.shape[values.ndim - len(shape) :] != shape:
            fix = "Give it as training's data had it."
            raise mismatch(
                "Processor", repr(name), f"a shape that ends in {shape}", tuple(values.shape), fix
            )

    def _current(
        self, transform: FeatureTransform, values: torch.Tensor, observation: Mapping[str, Any]
    ) -> dict[str, torch.Tensor]:
        current = {}
        for name in transform.needs:
            if name not in observation:
                fix = "Pass the raw observation that the prediction was made from."
                raise mismatch(transform, "observation", repr(name), listing(observation), fix)
            now = self._as_stored(name, observation[name]).to(values.device)
            if now.ndim > values.ndim:
                now = now[..., -1, :]
            elif now.ndim == values.ndim >= 2 and (now.ndim > 2 or len(now) != len(values)):
                now = now[..., -1:, :]
            elif now.ndim < values.ndim:
                now = now.unsqueeze(-2)
            current[name] = now
        return current

    def _process_images(self, images: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        pipeline, draws = self._images, Draws(0, np.zeros(1, np.int64), 0)
        settings, done = pipeline.draw(draws.per_sample("frames")[0]), {}
        for name, given in images.items():
            frames = self._resized(name, given)
            size = pipeline.frame_size(frames.shape[-3:-1], name)
            out = np.empty((*frames.shape[:-3], *size, 3), pipeline.dtype)
            pipeline.finish_frames(frames, settings, name, out)
            done[name] = as_tensor(out)[None]
        done = pipeline.finish_tensors(done, {name: name for name in done}, draws.seeds("tensors"))
        return {name: batch[0] for name, batch in done.items()}

    def _resized(self, name: str, given: Any) -> np.ndarray:
        stored = self._settings["features"][name]
        frames = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
        size = self._images.size or tuple(stored["shape"][-3:-1])
        is_pixels = frames.dtype == np.uint8 or frames.dtype.kind == "f"
        fits = (
            frames.ndim >= 3
            and frames.shape[-1] == 3
            and (self._images.size or frames.shape[-3:-1] == size)
        )
        if not (is_pixels and fits):
            expected = f"uint8 (..., {'height, width' if self._images.size else f'{size[0]}, {size[1]}'}, 3)"
            found = f"{frames.dtype} {frames.shape}"
            raise mismatch(
                "Processor", repr(name), expected, found, "Give frames as the camera does."
            )
        if stored["dtype"] == "uint8":
            frames = as_bytes(frames)
        else:
            frames = frames.astype(np.float32) / np.float32(255 if frames.dtype == np.uint8 else 1)
        flat = np.ascontiguousarray(frames).reshape(-1, *frames.shape[-3:])
        return np.stack([resize(frame, size) for frame in flat]).reshape(
            *frames.shape[:-3], *size, 3
        )

    def _embeddings(self, encoder: nn.Module, result: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        settings, inputs = self._settings["encoder"], {}
        observed = self.cameras or [LATENT if LATENT in self._settings["features"] else STATE]
        if given := [name for name in observed if name in result]:
            if given != observed:
                raise mismatch(
                    "Processor", "encoder", listing(observed), listing(given), "Give them all."
                )
            stacks = self.cameras and settings["stacks_cameras"]
            inputs[LATENT] = (
                given[0],
                torch.stack([result[n] for n in given], -4) if stacks else result[given[0]],
            )
        if settings["goal"] in result:
            inputs[settings["goal"]] = settings["goal"], result[settings["goal"]]
        embeddings, device = {}, device_of(encoder)
        with evaluating(encoder, device):
            for name, (source, values) in inputs.items():
                feature = self._settings["features"][source]
                own_axes = 3 if feature["is_image"] else len(feature["shape"])
                embeddings[name] = encode(encoder, values.to(device), values.ndim - own_axes).cpu()
        return embeddings


def _checked_encoder(
    stored: Mapping[str, Any] | None, encoder: nn.Module | None
) -> nn.Module | None:
    expected = stored and f"a {stored['class']} with weights {stored['weights']}"
    found = encoder and f"a {type(encoder).__name__} with weights {weights_digest(encoder)}"
    if (stored and stored["weights"]) != (weights_digest(encoder) if encoder is not None else None):
        fix = "Pass the encoder that the DataModule had, if any, as `encoder`."
        raise mismatch("Processor", "encoder", expected, found, fix)
    return encoder


def _rebuilt(stored: Sequence[Mapping[str, Any]], given: Sequence[Any] | None) -> list[Any]:
    missing = [step["unstorable"] for step in stored if "unstorable" in step]
    given = list(given or [])
    if given and len(given) == len(stored):
        return given
    if len(given) != len(missing):
        raise DatasetError(
            f"Training ran {len(stored)} transforms, of which {listing(missing)} could not be stored, "
            f"and {len(given)} were given. Pass those, or the whole list, as `transforms`."
        )
    return [given.pop(0) if "unstorable" in step else from_stored(step) for step in stored]
