"""The base of every format's DataModule: episodes, their split, and a collator."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ..collate import Collator, WindowCollator
from ..episodes import ACTION, STATE, AnchorRanges, DatasetError, Feature, Reader
from ..episodes.errors import mismatch
from ..episodes.reader import Split
from ..episodes.selection import Selection
from ..episodes.splits import Splitter
from ..storage import Cache, EpisodeStore
from ..storage.files import existing
from ..transforms import Normalizer
from ..transforms.images import ImagePipeline
from .batches import Batches
from .image_batches import ImageBatcher
from .plan import SamplePlan
from .robot import RobotDataModule, Stage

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
        cache_dir: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if collate is not None and not isinstance(collate, Collator):
            raise DatasetError(f"collate: expected an instance of a Collator, found {collate!r}.")
        self.root = root
        self.collate = collate or WindowCollator()
        self.cameras, self.keys = cameras, keys
        self._selection = Selection(include, exclude, max_episodes)
        self._splitter = Splitter(val_fraction, test_fraction, split_seed)
        self._cache = Cache(cache_dir)

    @abstractmethod
    def _image_pipeline(self, training: bool) -> ImagePipeline:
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

    @cached_property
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

    def _open(
        self, roots: Roots, option: str, selection: Selection, cameras: Sequence[str | int] | None
    ) -> EpisodeStore:
        readers = self._open_readers(roots, option)
        try:
            return self._derive(EpisodeStore(readers, selection, self.keys, cameras, self._cache))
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

    @cached_property
    def _split(self) -> dict[Split, np.ndarray]:
        return self._splitter.split(self.data.entries, self.data.where)

    @cached_property
    def _plan(self) -> SamplePlan:
        return SamplePlan(self.data, self.collate)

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
        anchors = self._plan.anchors_of(self._indices(stage), must_exist=trains)
        images = ImageBatcher(self._plan, self._image_pipeline(trains), threads)
        return self._batches_of(anchors, images)

    def _batches_of(self, anchors: AnchorRanges, images: ImageBatcher) -> Batches:
        return Batches(self._plan, anchors, images, self.normalizer, self.seed)

    def _image_work(self, stage: Stage) -> Literal["none", "threaded", "serial"]:
        if not any(window.is_image for window in self._plan.windows.values()):
            return "none"
        return "serial" if self._image_pipeline(stage == "train").on_tensors else "threaded"
