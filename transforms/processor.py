"""Training's preprocessing, for a live robot. It needs neither the data nor Lightning."""

import json
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ..episodes import ACTION, TASK, Draws, Feature
from ..episodes.errors import check_choice, listing, mismatch
from ..episodes.features import TEXT
from ..storage.default_task import is_blank
from ..storage.files import PathLike, atomic_write, existing, on_disk, read_json
from ..storage.sizing import Sizing
from ..storage.tensors import as_numpy
from . import live_columns
from .arrangement import Arrangement, for_real_cameras
from .chain import Chain, compile_chain
from .checkpoints import STATE_MARKER, STATE_VERSION, check_version, read_dataset_state
from .encoding import embed_step
from .features import FeatureTransform
from .flow import Flow
from .frames import as_bytes, as_tensor
from .images import ImagePipeline
from .live_axes import Axes, LiveAxes
from .normalizer import Normalizer
from .processor_module import ProcessorModule
from .stats_files import checked_stats
from .storing import description, rebuilt
from .value_steps import Normalize, Pad


class Processor:
    """Turns live observations into what the model saw in training, and predictions into commands.

    Attributes:
        cameras: The cameras' feature names, in training's order.
        normalizer: The normalizer that training used.
        collate: Training's collator, if the processor came from a DataModule.
        check: Whether what is passed in place of training's objects is compared with them.
        names: By feature, its column names as the robot has them, if the data stored any.
        columns: For each feature that `keys` selected, its columns as (stored key, place).
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        encoder: nn.Module | None = None,
        transforms: Sequence[Any] | None = None,
        check: bool = True,
        collate: Any = None,
    ) -> None:
        self.collate, self.check, self.default_task = collate, check, settings.get("default_task")
        self._settings, padding = dict(settings), settings.get("padding") or {}
        self.cameras: list[str] = list(padding.get("cameras", settings["cameras"]))
        self.normalizer = Normalizer.from_plain(settings["normalizer"])
        self._stored_normalizer = Normalizer.from_plain(settings["stored_normalizer"])
        self._features = {
            name: Feature(tuple(f["shape"]), f["dtype"], f["is_image"])
            for name, f in settings["features"].items()
        }
        self.names: dict[str, list[str]] = dict(settings.get("names", {}))
        self._sources = settings.get("columns", {})
        self.columns = {n: [(key, at) for key, at, _ in own] for n, own in self._sources.items()}
        self._sizing = Sizing.from_plain(settings["image_size"], settings.get("resize", "stretch"))
        padded = {name: (own, to) for name, (own, to) in settings.get("pad_to", {}).items()}
        self.arrangement = Arrangement(
            padded, settings.get("camera_slots", {}), settings.get("slot_sizes", {})
        )
        self._axes, self._masks = LiveAxes(settings.get("windows", {})), padding.get("masks", {})
        widths = padding.get("widths", {})
        self._pad = Pad(
            frozenset(widths), widths, padding.get("absent", {}), bool(settings["cameras"])
        )
        if settings.get("collator_transforms"):
            message = "Training's collator had a `transform`, which a Processor does not run."
            warnings.warn(f"{message} Apply it yourself, or move it to `transforms`.", stacklevel=2)
        given = for_real_cameras(list(transforms or []), self.arrangement.slots)
        chain = compile_chain(
            self._features,
            self._sizing,
            settings["image_dtype"],
            rebuilt(settings["transforms"], given, check),
            embed_step(settings["encoder"], encoder, self._features, settings["cameras"], check),
            # A model that was stored without its windows was trained on depth as it was stored.
            moves_depth="windows" in settings,
        )
        self._chain = Chain([Normalize.by(self._stored_normalizer), *chain.steps]).then(
            Normalize.by(self.normalizer), self.arrangement.step, self._pad
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not isinstance(images := state.get("_images"), ImagePipeline):
            vars(self).update(state)
            return
        held = [*state["_feature_transforms"], *images.on_frames, *images.on_tensors]
        names = [
            own["unstorable"] for own in state["_settings"]["transforms"] if "unstorable" in own
        ]
        # Lambdas have one description, so each is taken once, in order.
        given = [held.pop(list(map(description, held)).index(name)) for name in names]
        self.__init__(state["_settings"], state["_encoder"], given, check=False)

    @classmethod
    def from_checkpoint(
        cls,
        path: PathLike,
        dataset: str | None = None,
        encoder: nn.Module | None = None,
        transforms: Sequence[Any] | None = None,
        check: bool = True,
    ) -> "Processor":
        """Read it from a Lightning checkpoint, or from a saved `state_dict` of a DataModule or feed.

        Args:
            path: The file, or its fsspec URL.
            dataset: Which dataset, if training was on a mixture.
            encoder: The DataModule's encoder, which is never stored.
            transforms: The DataModule's `transforms`, or just those that could not be stored.
            check: Refuse an encoder, transforms or a `Runner`'s collator that are not training's.
        """
        return cls(read_dataset_state(path, dataset)["processor"], encoder, transforms, check)

    def save(self, path: PathLike) -> None:
        """Write a small JSON file for `load`."""
        content = {STATE_MARKER: STATE_VERSION, "processor": self._settings}
        with atomic_write(on_disk(path, "processor file")) as file:
            file.write(json.dumps(content).encode())

    @classmethod
    def load(
        cls,
        path: PathLike,
        encoder: nn.Module | None = None,
        transforms: Sequence[Any] | None = None,
        check: bool = True,
    ) -> "Processor":
        """Read a file of `save`. The other arguments are those of `from_checkpoint`."""
        content = read_json(existing(path, "processor file"))
        check_version(content if isinstance(content, dict) else {}, path)
        try:
            for key in ("normalizer", "stored_normalizer"):
                checked_stats(path, content["processor"][key]["stats"])
            return cls(content["processor"], encoder, transforms, check)
        except (KeyError, TypeError, AttributeError) as error:
            expected, fix = "all that `save` writes", "Save it again."
            raise mismatch(path, "processor", expected, repr(error), fix) from error

    def select(self, arrays: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The features that training's selectors take from whole arrays, given by stored key."""
        return live_columns.from_arrays(self._sources, arrays)

    def observation(self, features: Mapping[str, Any]) -> dict[str, Any]:
        """Live features by name, in the robot's units, as the model's inputs. Leading axes are kept.

        Images are RGB of (..., height, width, 3), uint8 or floats in [0, 1]. With an encoder, the
        result also has `observation.latent`, and after a padded mixture its zeros and masks.
        A feature that `keys` selected may come as the whole array, if that is wider.
        """
        features = self.completed(features)
        result, leading, by_samples = {}, {}, {}
        for name, given in features.items():
            if self._features[name].dtype == TEXT and name not in self._chain.touches:
                result[name] = given
                continue
            values, leading[name] = self._as_stored(name, given)
            values = self._as_samples(name, values, leading[name], features, is_prediction=False)
            by_samples.setdefault(len(values), {})[name] = values
        for values in by_samples.values():
            self._chain.forward(flow := self._flow(values, leading, features))
            for name, done in flow.values.items():
                axes = leading[name] = leading[flow.born_of.get(name, name)]
                done = done.reshape(axes + tuple(done.shape[2:]))
                result[name] = done if isinstance(done, torch.Tensor) else done.tolist()
        masks = self._fill_slots(result, leading) | self._masks
        for name in self.arrangement.widths.keys() - masks.keys():
            masks[name] = {"real": self.arrangement.real_columns(name).tolist(), "has_steps": True}
        for name in masks.keys() & result.keys():
            mask, axes = torch.tensor(masks[name]["real"]), leading[name]
            samples = axes[:-1] if masks[name]["has_steps"] else axes
            for ending in masks[name].get("endings") or ["_mask"]:
                result[name + ending] = mask.expand(samples + mask.shape).to(result[name].device)
        return {name: result[name] for name in (*features, *result) if name in result}

    def action(self, prediction: Any, observation: Mapping[str, Any] | None = None) -> torch.Tensor:
        """A prediction of (..., action) in the robot's units. Relative ones need the raw observation.

        The observation may be the current step, or a history as training had it. A state and a
        prediction that are both (n, width) are a batch, unless they could also be one sample.
        """
        check_choice("Processor: feature", ACTION, self._features)
        values = torch.as_tensor(prediction).clone()
        observation = live_columns.where_plain(self._sources, observation or {})
        shape = tuple(self._settings.get("shapes", {}).get(ACTION, self._features[ACTION].shape))
        for widths in (self.arrangement.widths, self._pad.widths):
            if ACTION in widths and values.shape[-1:] != shape[-1:]:
                shape = (*shape[:-1], widths[ACTION][1])
        leading = _leading_axes(ACTION, values, shape)
        values = self._as_samples(ACTION, values, leading, observation, is_prediction=True)
        self._chain.backward(flow := self._flow({ACTION: values}, {ACTION: leading}, observation))
        done = flow.values[ACTION]
        _leading_axes(ACTION, done, self._features[ACTION].shape)
        return done.reshape(leading + tuple(done.shape[2:]))

    def windows(self, steps: Mapping[str, Sequence[Any]], now: Mapping[str, Any]) -> dict[str, Any]:
        """Each feature's raw steps as one sample leaves the chain, (1, steps, ...), anchored at `now`."""
        values = {name: self._one_sample(name, own) for name, own in steps.items()}
        self._chain.forward(flow := self._flow(values, {n: (1, len(steps[n])) for n in steps}, now))
        return flow.values

    def completed(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Raw features under their names, with the selected columns and the default task."""
        features = live_columns.where_plain(self._sources, observation)
        if self.default_task is not None and TASK in features:
            texts = np.array(features[TASK], object)
            blanks = np.reshape([t is None or is_blank(str(t)) for t in texts.flat], texts.shape)
            features[TASK] = np.where(blanks, self.default_task, texts).tolist()
        for name in features:
            if not live_columns.is_source(self._sources, name):
                check_choice("observation", name, self._features | dict(self._pad.absent))
        return {name: values for name, values in features.items() if name in self._features}

    def as_module(self) -> ProcessorModule:
        """The tensor work as a module, which `torch.export` and ONNX export accept."""
        slots = self.arrangement.slots
        if taken := [slot for slot in slots if slot != slots[slot] and slot in slots.values()]:
            message = f"The module fills no slots, so its {listing(taken)} are not training's."
            warnings.warn(f"{message} Rename them as `camera_slots` did.", stacklevel=2)
        shape = tuple(self._settings.get("shapes", {}).get(ACTION, ()))
        widths = {
            *shape[-1:],
            *(w[ACTION][1] for w in (self.arrangement.widths, self._pad.widths) if ACTION in w),
        }
        return ProcessorModule(
            self._chain, self._features, self._stored_normalizer, self._sources, widths, self._axes
        )

    @property
    def transforms(self) -> list[Any]:
        return self._chain.runs

    @property
    def settings(self) -> Mapping[str, Any]:
        """What it was built from, as plain data."""
        return self._settings

    def one_step(self, name: str, given: Any) -> Any:
        """A live feature as a loader reads it. Raises unless it is a single step."""
        values, leading = self._as_stored(name, given)
        if leading:
            fix = "Give one step, without axes for samples or time."
            raise mismatch(
                "Runner", repr(name), self._features[name], f"the further axes {leading}", fix
            )
        return values

    def _one_sample(self, name: str, steps: Sequence[Any]) -> Any:
        values = [self.one_step(name, step) for step in steps]
        return (torch.stack(values) if torch.is_tensor(values[0]) else np.stack(values))[None]

    def _fill_slots(self, result: dict[str, Any], leading: dict[str, Axes]) -> dict[str, Any]:
        """Move the cameras into their slots, and give the slots' masks."""
        slots = self.arrangement.slots
        if not (given := [camera for camera in self.cameras if slots and camera in result]):
            return {}
        if missing := [camera for camera in self.cameras if camera not in result]:
            fix = "A slot that training had filled cannot stay empty."
            raise mismatch("Processor", "observation", listing(missing), listing(given), fix)
        result |= self.arrangement.in_slots({camera: result.pop(camera) for camera in given})
        leading |= {slot: leading[camera or given[0]] for slot, camera in slots.items()}
        how = {"has_steps": True, "endings": self._settings.get("slot_masks")}
        return {slot: {"real": bool(camera)} | how for slot, camera in slots.items()}

    def _flow(
        self, values: dict[str, Any], leading: Mapping[str, Axes], observation: Mapping[str, Any]
    ) -> Flow:
        samples, born_of = len(next(iter(values.values()))), {}

        def current(key: str, name: str) -> Any:
            now, axes = self._needed(name, observation)
            own = leading[born_of.get(key, key)]
            is_batch = len(own) == 1 and samples > 1
            now = self._axes.at_anchor(name, now, axes, own if is_batch else own[:-1])
            if name in self._stored_normalizer.modes:
                now = self._stored_normalizer.normalize(name, now)
            return now.to(getattr(values[key], "device", "cpu")) if torch.is_tensor(now) else now

        draws = Draws(0, np.zeros(samples, np.int64), 0)
        return Flow(values, {name: name for name in values}, draws, current, born_of=born_of)

    def _as_samples(
        self, name: str, values: Any, leading: Axes, raw: Mapping[str, Any], is_prediction: bool
    ) -> Any:
        changes = [t for t in self._chain.runs if isinstance(t, FeatureTransform)]
        needed = {n: self._needed(n, raw)[1] for t in changes if t.changes == name for n in t.needs}
        axes = self._axes.samples_and_steps(name, leading, needed, is_prediction)
        return values.reshape(axes + tuple(values.shape[len(leading) :]))

    def _needed(self, name: str, observation: Mapping[str, Any]) -> tuple[Any, Axes]:
        if name not in observation:
            fix = "Pass the raw observation that the prediction was made from."
            raise mismatch("Processor", "observation", repr(name), listing(observation), fix)
        return self._as_stored(name, observation[name])

    def _as_stored(self, name: str, given: Any) -> tuple[Any, Axes]:
        """A live feature as a loader reads it, and its leading axes."""
        feature = self._features[name]
        if feature.is_image:
            frames = self._as_frames(name, given)
            return as_tensor(frames), frames.shape[: -min(frames.ndim, len(feature.shape))]
        if feature.dtype == TEXT:
            return (texts := np.array(given, object)), texts.shape
        if not isinstance(given, torch.Tensor):
            given = torch.from_numpy(_as_array(name, given, feature.dtype))
        # A step may work in place.
        return given.to(getattr(torch, feature.dtype), copy=True), _leading_axes(
            name, given, feature.shape
        )

    def _as_frames(self, name: str, given: Any) -> np.ndarray:
        stored = self._features[name]
        frames = as_numpy(given) if isinstance(given, torch.Tensor) else _as_array(name, given)
        height, width = ("height", "width") if self._sizing.of(name) else stored.shape[-3:-1]
        is_pixels = frames.dtype == np.uint8 or frames.dtype.kind == "f"
        has_size = self._sizing.of(name) or frames.shape[-3:-1] == (height, width)
        if not (is_pixels and frames.ndim >= 3 and frames.shape[-1] == 3 and has_size):
            expected, found = f"uint8 (..., {height}, {width}, 3)", f"{frames.dtype} {frames.shape}"
            fix = "Give frames as the camera does."
            raise mismatch("Processor", repr(name), expected, found, fix)
        if stored.dtype == "uint8":
            return np.array(as_bytes(frames), order="C")
        return frames.astype(np.float32) / np.float32(255 if frames.dtype == np.uint8 else 1)


def _as_array(name: str, given: Any, dtype: str | None = None) -> np.ndarray:
    try:
        return np.array(given, dtype) if dtype else np.asarray(given)
    except (TypeError, ValueError):
        found, fix = reprlib.repr(given), "Give it as training's data had it."
        raise mismatch("Processor", repr(name), "an array of numbers", found, fix) from None


def _leading_axes(name: str, values: torch.Tensor, shape: Axes) -> Axes:
    if values.shape[max(0, values.ndim - len(shape)) :] != shape:
        expected, fix = f"a shape that ends in {shape}", "Give it as training's data had it."
        raise mismatch("Processor", repr(name), expected, tuple(values.shape), fix)
    return tuple(values.shape[: values.ndim - len(shape)])
