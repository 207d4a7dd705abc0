"""What a collator is asked, and what it is given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np

from ..episodes import AnchorRanges, DatasetError, Window
from ..episodes.errors import mismatch
from ..episodes.features import CAMERA_PREFIX
from ..episodes.subclasses import names_bound_by
from ..storage import EpisodeStore
from ..storage.samples import Samples


class Collator(ABC):
    """Decides which steps form a sample, and lays the batch out as a model expects it.

    A subclass needs `windows` and `layout`. It must pickle, and keeps no state of its own, since
    one collator may serve several datasets: all that it knows about one comes as `data`.
    """

    image_dtype: ClassVar[Literal["float32", "uint8"]] = "float32"
    """The default of the DataModule's `image_dtype`."""

    floors: ClassVar[Literal["robofeed", "act"]] = "robofeed"
    """How the normalizer treats columns that hardly move."""

    project: ClassVar[str | None] = None
    """Whose pretrained model it serves. Its `normalization` then holds with any `stats_file`."""

    has_own_slots: ClassVar[bool] = False
    """Whether it places cameras itself, so that `camera_slots` would do nothing."""

    slot_masks: ClassVar[tuple[str, ...]] = ("_mask",)
    """The endings of the keys under which a dict gets the mask of a slot, or of a padded camera."""

    has_policy_batches: ClassVar[bool] = True
    """Whether a robot can know its batches' inputs, so that a `Runner` can make them."""

    @abstractmethod
    def windows(self, data: EpisodeStore) -> Mapping[str, Window]:
        """What each sample reads, under keys of the collator's choice."""

    @abstractmethod
    def layout(self, samples: Samples) -> Any:
        """The batch that the model gets."""

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        """The steps that form a sample each. By default, all."""
        return AnchorRanges(0, data.lengths)

    def derive(self, data: EpisodeStore) -> Mapping[str, np.ndarray]:
        """Features of the collator's own for windows to name, with all episodes end to end."""
        return {}

    def normalization(self, data: EpisodeStore) -> Mapping[str, Any]:
        """The default of the DataModule's `normalize`."""
        return {}

    def defaults(self) -> Mapping[str, Any]:
        """Those of the DataModule's `image_size`, `resize` and `pad_to`."""
        return {}

    def at_own_rate(self) -> "Collator":
        """Itself, with offsets that count a robot's calls where it would resample the data."""
        return self

    def steps_per_call(self, data: EpisodeStore) -> float:
        """How many stored steps lie between two calls of a robot."""
        return 1

    @property
    def treats_samples_apart(self) -> bool:
        """Whether a sample is known not to depend on the others in its batch."""
        return type(self).__module__.startswith(f"{__package__}.")

    @property
    def why_batches_cannot_join(self) -> str | None:
        """What keeps several datasets' batches from being joined row by row, and the fix."""
        return None

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


class ResamplingCollator(Collator):
    """One whose steps count at a model's rate `fps`, where that is set."""

    fps: float | None = None
    data_fps: float | None = None

    def at_own_rate(self) -> Collator:
        if self._model_rate is None:
            return self
        (own := copy(self)).fps = None
        return own

    def steps_per_call(self, data: EpisodeStore) -> float:
        return self._stored_rate(data) / fps if (fps := self._model_rate) else 1

    @property
    def _model_rate(self) -> float | None:
        """A subclass from before this option may keep an `fps` of its own."""
        if not self.fps or "data_fps" in vars(self):
            return self.fps
        theirs = (
            kind for kind in type(self).__mro__ if not kind.__module__.startswith(f"{__package__}.")
        )
        return None if "fps" in names_bound_by(theirs) else self.fps

    def _set_rates(self, fps: float | None, data_fps: float | None) -> None:
        for name, rate in {"fps": fps, "data_fps": data_fps}.items():
            if rate is not None and not (isinstance(rate, Real) and float(rate) > 0 and fps):
                raise DatasetError(
                    f"{name}: expected a rate above 0, with `fps` set, found {rate!r}."
                )
        if fps:
            self.fps, self.data_fps = fps, data_fps

    def _stored_steps(self, steps: Sequence[int], data: EpisodeStore) -> Sequence[int]:
        """The stored steps nearest to a model's. Of two the earlier, so each is held equally long."""
        if not (fps := self._model_rate):
            return steps
        stored = self._stored_rate(data)
        return [math.ceil(step * stored / fps - 0.5) for step in steps]

    def _stored_rate(self, data: EpisodeStore) -> float:
        if not (stored := data.traits.fps or self.data_fps):
            what, fix = f"fps={self.fps:g}", "Give the collator `data_fps`."
            raise mismatch(data.where, what, "a stored rate to resample", "none", fix)
        return stored


def required_cameras(data: EpisodeStore, collator: Collator) -> list[str]:
    if not data.cameras:
        data.feature(f"{CAMERA_PREFIX}<camera>", type(collator).__name__)
    return data.cameras
