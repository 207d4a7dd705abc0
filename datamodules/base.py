"""The base of every format's DataModule: episodes, their split, and a collator."""

import logging
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ..collate import Collator, WindowCollator
from ..episodes import ACTION, LATENT, STATE, AnchorRanges, DatasetError, Feature, Reader
from ..episodes.cached import cached
from ..episodes.errors import listing, mismatch
from ..episodes.reader import Split
from ..episodes.selection import Selection
from ..episodes.splits import Splitter
from ..pipeline import data_record
from ..pipeline.batches import Batches
from ..pipeline.image_batches import ImageBatcher
from ..pipeline.sample_plan import SamplePlan
from ..storage import Cache, EpisodeStore
from ..storage.broken import broken_episodes
from ..storage.files import existing
from ..transforms import FeatureTransform, Normalizer
from ..transforms.image_pipeline import ImagePipeline
from .hooks import RobotDataModule, Stage

log = logging.getLogger(__name__)

Roots = str | Path | list[str | Path]


class FormatDataModule(RobotDataModule):
    """Reads one format. The constructor touches no file; attributes work before `setup`.

    Args:
        root: The dataset's path, or a list of them. `~` and `$VARS` are expanded.
        collate: What a sample is, and how a batch is laid out. Default: `WindowCollator()`.
        cameras: Which cameras, in order. Default: all; `[]` for none.
        keys: For a feature's name, the stored key that holds it, or a list of keys to join.
        val_fraction: The share of episodes held out for validation. Default: the dataset's
            stored split, else 0.05.
        test_fraction: The share held out for testing. Default: the stored split, else 0.
        split_seed: Decides the split, together with the sorted episode ids.
        include: Use only episodes whose id matches one of these globs, or this predicate.
        exclude: Leave out episodes whose id matches one of these globs.
        max_episodes: Use only the first so many episodes, before the split.
        skip_broken: Leave out episodes that do not open, lack an array or hold NaN, with a warning.
        cache_dir: Where derived files go. Default: $ROBOFEED_CACHE, else the user's cache folder.
    """

    reader_class: ClassVar[type[Reader]]

    def __init__(
        self,
        root: Roots,
        *,
        collate: Collator | None = None,
        cameras: list[str | int] | None = None,
        keys: dict[str, str | list[str]] | None = None,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
        split_seed: int = 42,
        include: list[str | int] | str | Callable[[str], bool] | None = None,
        exclude: list[str | int] | str | None = None,
        max_episodes: int | None = None,
        skip_broken: bool = False,
        cache_dir: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if collate is not None and not isinstance(collate, Collator):
            raise DatasetError(f"collate: expected an instance of a Collator, found {collate!r}.")
        self.root = root
        self.collate = collate or WindowCollator()
        self.cameras, self.keys = cameras, keys
        self._selection = Selection(include, exclude, max_episodes, skip_broken)
        self._splitter = Splitter(val_fraction, test_fraction, split_seed)
        self._cache = Cache(cache_dir)

    @abstractmethod
    def _image_pipeline(self, training: bool) -> ImagePipeline:
        """Given by `TransformMixin`."""

    @abstractmethod
    def _feature_transforms(self) -> list[FeatureTransform]:
        """Given by `TransformMixin`."""

    @abstractmethod
    def _derive(self, data: EpisodeStore) -> EpisodeStore:
        """Given by `TransformMixin`."""

    @property
    @abstractmethod
    def normalizer(self) -> Normalizer:
        """Given by `NormalizationMixin`."""

    def open_reader(self, root: Path) -> Reader:
        """The format's reader for one root. A format with options of its own passes them here."""
        return self.reader_class(root)

    @cached
    def data(self) -> EpisodeStore:
        """The chosen episodes, before transforms and normalization."""
        return self._open(self.root, "root", self._selection, self.cameras)

    @property
    def episodes(self) -> list[str]:
        """The ids of all splits, in natural order. `episode_index` points into this."""
        return list(self.data.ids)

    @property
    def train_episodes(self) -> list[str]:
        return [self.data.ids[index] for index in self._indices("train")]

    @property
    def val_episodes(self) -> list[str]:
        return [self.data.ids[index] for index in self._indices("val")]

    @property
    def test_episodes(self) -> list[str]:
        return [self.data.ids[index] for index in self._indices("test")]

    @property
    def features(self) -> dict[str, Feature]:
        """Everything that a collator can ask for, with a step's shape and dtype."""
        return dict(self.data.features)

    @property
    def state_dim(self) -> int:
        """The width of the state, or 0 if there is none."""
        return self.data.features[STATE].size if STATE in self.data.features else 0

    @property
    def action_dim(self) -> int:
        """The width of one step's action, or 0 if there is none."""
        return self.data.features[ACTION].size if ACTION in self.data.features else 0

    @property
    def skipped_episodes(self) -> dict[str, str]:
        """With `skip_broken`, the ids that were left out, each with the reason."""
        return dict(self.data.skipped)

    def readable_episodes(self) -> EpisodeStore:
        """The chosen episodes that open, as stored, whatever else is wrong with them."""
        selection = replace(self._selection, skip_broken=True)
        return EpisodeStore(
            self._open_readers(self.root, "root"), selection, self.keys, self.cameras, self._cache
        )

    def split_of(self, data: EpisodeStore) -> dict[Split, np.ndarray]:
        """The episode indices of each split, as these options divide `data`."""
        return self._splitter.split(data.entries, data.where)

    def features_in_use(self, data: EpisodeStore) -> list[str]:
        """The stored features that batches are made from."""
        names = [STATE, ACTION]
        if getattr(self, "encoder", None) is None:
            names += [
                name for window in self.collate.windows(data).values() for name in window.features
            ]
        else:
            names += [*data.cameras, LATENT]
        return [name for name in dict.fromkeys(names) if name in data.features]

    def prepare_data(self) -> None:
        """Fill the cache, once on each node."""
        _ = self._plan

    def setup(self, stage: str | None = None) -> None:
        """Check the options against the data, so that a mismatch shows before training starts."""
        trains = stage in (None, "fit")
        ImageBatcher(self._plan, self._image_pipeline(trains))
        if trains:
            self._plan.anchors_of(self._indices("train"), must_exist=True)

    def teardown(self, stage: str | None = None) -> None:
        if "data" in vars(self):
            self.data.close()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "data": self._record,
            "processor": self._processor_settings(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "datasets" in state_dict:
            raise DatasetError(
                "Expected one dataset's state, found a mixture's. Put it in a mixture, under its name."
            )
        super().load_state_dict(state_dict)
        self._forget("_split", "_record")

    def _processor_settings(self) -> dict[str, Any]:
        """What a `Processor` is built from. Each mixin adds its part."""
        return {}

    @cached
    def _record(self) -> dict[str, Any]:
        split = {name: [self.data.ids[i] for i in indices] for name, indices in self._split.items()}
        return data_record.record(self.data, self._plan.features) | {"split": split}

    def _stream_settings(self) -> dict[str, Any]:
        return super()._stream_settings() | {"the number of samples": len(self._plan.anchors)}

    def _changes(self) -> list[str]:
        if self._restored is None:
            return []
        return data_record.differences(self._restored["data"], self._record) + super()._changes()

    def _warn_of_leak(self, stage: Stage) -> None:
        if self._restored is not None and stage in ("val", "test"):
            then, now = self._restored["data"], self._record
            trained = {
                i for i in then["split"]["train"] if then["episodes"][i] == now["episodes"].get(i)
            }
            if leaked := [episode for episode in now["split"][stage] if episode in trained]:
                message = (
                    f"The checkpoint was trained on these {stage} episodes: {listing(leaked)}."
                )
                warnings.warn(message, stacklevel=2)

    def _reconfigure(self, options: Mapping[str, Any]) -> None:
        """Take a mixture's options in place of our own."""
        names = {
            "val_fraction": "val_fraction",
            "test_fraction": "test_fraction",
            "split_seed": "seed",
        }
        self._splitter = replace(
            self._splitter, **{names[k]: options[k] for k in names.keys() & options}
        )
        vars(self).update({name: value for name, value in options.items() if name not in names})
        self._forget("data", "_split", "_plan", "_record")

    def _forget(self, *cached: str) -> None:
        for name in cached:
            vars(self).pop(name, None)

    def _open(
        self, roots: Roots, option: str, selection: Selection, cameras: Sequence[str | int] | None
    ) -> EpisodeStore:
        readers = self._open_readers(roots, option)
        try:
            data = EpisodeStore(readers, selection, self.keys, cameras, self._cache)
            # Leaving some out may let others in under `max_episodes`.
            while selection.skip_broken and (
                broken := broken_episodes(data, self.features_in_use(data))
            ):
                selection = replace(selection, broken=data.skipped | broken)
                data = EpisodeStore(readers, selection, self.keys, cameras, self._cache)
            if data.skipped:
                log.warning(
                    "Skipped %d broken episodes:\n%s",
                    len(data.skipped),
                    "\n".join(data.skipped.values()),
                )
            return self._derive(data)
        except DatasetError as error:
            from .registry import other_format_hint  # The registry imports this module.

            if hint := other_format_hint(type(self), [reader.root for reader in readers]):
                raise DatasetError(f"{error} {hint}") from error
            raise

    def _open_readers(self, roots: Roots, option: str) -> list[Reader]:
        paths = [roots] if isinstance(roots, str | Path) else list(roots or [])
        if not paths or "" in paths:
            raise DatasetError(f"{option}: expected a path or a list of paths, found {roots!r}.")
        return [self.open_reader(existing(path, option)) for path in paths]

    @cached
    def _split(self) -> dict[Split, np.ndarray]:
        known = self._restored["data"]["split"] if self._restored and self.allow_data_change else {}
        pinned = {episode: name for name, ids in known.items() for episode in ids}
        return self._splitter.split(self.data.entries, self.data.where, pinned)

    @cached
    def _plan(self) -> SamplePlan:
        return SamplePlan(self.data, self.collate, self._feature_transforms())

    def _indices(self, stage: Stage) -> np.ndarray:
        if stage == "predict":
            return np.arange(len(self.data.ids))
        if stage == "train" and not len(self._split["train"]):
            val, test = len(self._split["val"]), len(self._split["test"])
            found = f"none, with {val} for validation and {test} for testing"
            fix = "Lower val_fraction or test_fraction."
            raise mismatch(self.data.where, "split", "a training episode", found, fix)
        return self._split[stage]

    def _batches(self, stage: Stage, threads: int) -> Batches:
        trains = stage == "train"
        self._warn_of_leak(stage)
        anchors = self._plan.anchors_of(self._indices(stage), must_exist=trains)
        return self._batches_of(anchors, trains, threads)

    def _batches_of(self, anchors: AnchorRanges, training: bool, threads: int) -> Batches:
        images = ImageBatcher(self._plan, self._image_pipeline(training), threads)
        return Batches(self._plan, anchors, images, self.normalizer, self.seed)

    def _image_work(self, stage: Stage) -> Literal["none", "threaded", "serial"]:
        if not any(window.is_image for window in self._plan.windows.values()):
            return "none"
        return "serial" if self._image_pipeline(stage == "train").on_tensors else "threaded"
