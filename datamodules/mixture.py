"""Several datasets, of any formats, as one."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import partial
from typing import Any

from ..collate import Collator
from ..episodes.errors import DatasetError, check_choice
from ..pipeline import Feed, MixedFeed
from ..pipeline.choosing.choices import check_agreement
from ..pipeline.options import Augmentation, MixOptions, Transform, accepted, copied, snapshot
from ..storage.sizing import ResizeMode
from ..transforms import Processor
from ..transforms.image_steps import ImageDtype
from ..transforms.scaling import Entry
from ..transforms.statistics import Statistics
from . import arguments
from .arguments import StorageOptions
from .base import FormatDataModule
from .choosing import ChoosingDataModule

_SHARED = ["collate", "normalize", "val_fraction", "test_fraction", "split_seed", "cameras", "seed"]
_SHARED += ["image_size", "image_dtype", "transforms", "augment", "shift"]
_SHARED += ["resize", "eval_transforms", "pad_to", "camera_slots", "default_task"]
_SHARED += ["cache_limit", "storage_options"]
_HOLDING_OUT = ["val_where", "test_where", "fold", "stratify_by"]


class MixtureDataModule(ChoosingDataModule):
    """Draws from several DataModules. They read, split and normalize; it batches and orders.

    A dict batch gets `dataset_index`, a place in `datasets`. The options from `collate` on, if
    given, replace those of every dataset.

    Args:
        datasets: The DataModules by name. The mixture works on copies, which are in its `datasets`.
        weights: Each dataset's share of the training samples. Default: by size.
        temperature: In place of `weights`: shares by size to the power of 1 / temperature.
        mix_batches: Whether a batch may hold several datasets. If not, their shapes may differ.
        pad: Pad unequal widths and missing cameras with zeros. In a dict batch, each such
            feature gets a `<feature>_mask` that is True where it is real.
        stats_from: `each` dataset's own statistics, those `pooled` over all, or one dataset's.
        val_per_dataset: Give one validation loader for each dataset.
        train_only: Datasets that hold nothing out.
        collate: The collator.
        normalize: The features to normalize, with their modes.
        val_fraction: The share of episodes for validation.
        test_fraction: The share of episodes for testing.
        split_seed: The split's seed.
        cameras: Which cameras, in order.
        image_size: (height, width).
        image_dtype: `float32` or `uint8`.
        transforms: Applied in every stage.
        augment: Applied in training.
        shift: For a feature's name, how many steps later to take it.
        resize: `stretch`, `pad` or `crop`.
        eval_transforms: Applied outside training.
        pad_to: For a feature, its padded width.
        camera_slots: For each of a model's slots, its camera.
        default_task: The instruction wherever the data has none.
        cache_limit: The most that a dataset's cache may hold.
        storage_options: fsspec's, for datasets at a URL.
    """

    _feed: MixedFeed | None = None

    def __init__(
        self,
        datasets: dict[str, FormatDataModule],
        *,
        weights: dict[str, float] | None = None,
        temperature: float | None = None,
        mix_batches: bool = True,
        pad: bool = False,
        stats_from: str = "each",
        val_per_dataset: bool = False,
        train_only: list[str] | None = None,
        collate: Collator | None = None,
        normalize: dict[str, Entry] | None = None,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
        split_seed: int | None = None,
        cameras: list[str | int] | None = None,
        image_size: tuple[int, int] | dict[str, tuple[int, int]] | None = None,
        image_dtype: ImageDtype | None = None,
        transforms: list[Transform] | None = None,
        augment: list[Augmentation] | None = None,
        shift: dict[str, int] | None = None,
        resize: ResizeMode | None = None,
        eval_transforms: list[Callable[..., Any]] | None = None,
        pad_to: dict[str, int] | None = None,
        camera_slots: dict[str, str | int | None] | None = None,
        default_task: str | None = None,
        cache_limit: int | str | None = None,
        storage_options: StorageOptions | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.datasets: dict[str, Any] = datasets
        self.weights, self.temperature, self.mix_batches = weights, temperature, mix_batches
        self.pad, self.stats_from, self.val_per_dataset = pad, stats_from, val_per_dataset
        self.train_only = [train_only] if isinstance(train_only, str) else train_only or []
        self.collate, self.normalize, self.cameras = collate, normalize, cameras
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.split_seed, self.image_size, self.image_dtype = split_seed, image_size, image_dtype
        self.transforms, self.augment = transforms, augment
        self._set_newer_options(shift=shift)
        self._set_newer_options(resize=resize, eval_transforms=eval_transforms, pad_to=pad_to)
        self._set_newer_options(camera_slots=camera_slots, default_task=default_task)
        self._set_newer_options(cache_limit=cache_limit, storage_options=storage_options)
        self._members: dict[str, _Member] = {}
        _ = self.feed

    def __setattr__(self, name: str, value: Any) -> None:
        if value is None and name in _SHARED:  # Each dataset keeps its own, and not the default.
            vars(self)[name] = None
        else:
            super().__setattr__(name, value)
        for member in vars(self).get("_members", {}).values():
            member.module._look_again_at(name)

    @property
    def feed(self) -> MixedFeed:
        feeds = {
            name: member.feed(self._lent(name)) for name, member in self._own_members().items()
        }
        options = self._values_of(MixOptions.names())
        check_agreement(options | self._values_of(["val_fraction", "test_fraction"]))
        if self._feed is None:
            self._feed = MixedFeed(feeds, **options)
        else:
            self._feed = self._feed.with_options(feeds, **options).taking_over_from(self._feed)
        for name, feed in self._feed.feeds.items():
            self.datasets[name]._feed = feed
        return self._feed

    @property
    def stats(self) -> dict[str, Statistics]:
        """The statistics that all datasets share."""
        return self._restored_feed.stats

    def processor(self, dataset: str) -> Processor:
        """The preprocessing of one dataset's robot, with the mixture's padding and camera order."""
        return self._restored_feed.processor(dataset)

    def prepare_data(self) -> None:
        for member in self._own_members().values():
            member.module.prepare_data()

    def setup(self, stage: str | None = None) -> None:
        for member in self._own_members().values():
            member.module.setup(stage)
        self.feed.check_shapes(trains=stage in (None, "fit"))

    def teardown(self, stage: str | None = None) -> None:
        super().teardown(stage)
        for member in self._own_members().values():
            member.module.teardown(stage)

    @property
    def state_dim(self) -> int:
        """The widest of its datasets'."""
        return max(self.datasets[name].state_dim for name in self.feed.feeds)

    @property
    def action_dim(self) -> int:
        """The widest of its datasets'."""
        return max(self.datasets[name].action_dim for name in self.feed.feeds)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        for name, module in self.datasets.items():
            state["datasets"][name] |= module._lineage
            if arguments.overrides(type(module), "state_dict"):
                state["datasets"][name] = module.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        stored = state_dict.get("datasets", {})
        for name in stored.keys() & self._own_members().keys():
            self.datasets[name]._suit(stored[name])
        super().load_state_dict(state_dict)
        for name, module in self.datasets.items():
            if name in stored and arguments.overrides(type(module), "load_state_dict"):
                module.load_state_dict(stored[name])

    def _arguments(self) -> dict[str, Any]:
        if self._subclass_arguments is not None:
            return self._subclass_arguments
        members = self._own_members()
        # An option that one dataset was given since is saved with each, and not with the mixture.
        apart = {o for name, member in members.items() for o in member.set_since(self._lent(name))}
        datasets = {name: member.as_given(apart) for name, member in members.items()}
        return super()._arguments() | dict.fromkeys(apart) | {"datasets": datasets}

    def _own_members(self) -> dict[str, "_Member"]:
        """Whatever has been put into `datasets` is replaced by a copy."""
        given = list(self.datasets.values()) if isinstance(self.datasets, Mapping) else []
        if not given or not all(isinstance(module, FormatDataModule) for module in given):
            raise DatasetError(
                f"datasets: expected a dict of formats' DataModules, found {self.datasets!r}."
            )
        known, self._members = self._members, {}
        for name, module in self.datasets.items():
            is_ours = name in known and known[name].module is module
            self._members[name] = (
                known[name] if is_ours else _Member(module, partial(self._feed_of, name))
            )
            self.datasets[name] = self._members[name].module
        return self._members

    def _feed_of(self, name: str) -> Feed:
        return self.feed.feeds[name]

    def _lent(self, name: str) -> dict[str, Any]:
        held_in = [self.train_only] if isinstance(self.train_only, str) else self.train_only or []
        for each in held_in:
            check_choice("train_only", each, self.datasets)
        lent = {
            option: value for option, value in self._values_of(_SHARED).items() if value is not None
        }
        lent |= {"allow_data_change": True} if self.allow_data_change else {}
        if name not in held_in:
            return lent
        holding_out = self.datasets[name]._values_of(_HOLDING_OUT).keys()
        return lent | {"val_fraction": 0, "test_fraction": 0} | dict.fromkeys(holding_out)


class _Member:
    """A mixture's copy of a DataModule, and the options of its own that the mixture has replaced."""

    def __init__(self, given: FormatDataModule, ask_mixture: Callable[[], Feed]) -> None:
        self.module = module = copy(given)
        module._feed = module._ask_mixture = None
        vars(module).pop("_hparams", None)
        for name, value in given._values_of(arguments.our_names(type(given))).items():
            vars(module)[name] = copied(value)
        if given._feed and given._feed.restored:
            module.load_state_dict(given._feed.restored)
        module._ask_mixture = ask_mixture
        self._own: dict[str, Any] = {}
        self._lent: dict[str, Any] = {}

    def as_given(self, keeping: Collection[str]) -> FormatDataModule:
        """Without what the mixture has lent it, which a checkpoint must not take for its own."""
        module = copy(self.module)
        vars(module).update({name: own for name, own in self._own.items() if name not in keeping})
        return module

    def set_since(self, lent: Mapping[str, Any]) -> set[str]:
        """The shared options that its user has set after the mixture did."""
        self._take(lent)
        own = self.module._values_of(name for name in _SHARED if name in lent and name != "seed")
        return {n for n, value in own.items() if snapshot(value) != snapshot(accepted(n, lent[n]))}

    def feed(self, lent: Mapping[str, Any]) -> Feed:
        self._take(lent)
        return self.module._own_feed()

    def _take(self, lent: Mapping[str, Any]) -> None:
        for name in self._lent.keys() - lent.keys():
            setattr(self.module, name, self._own.pop(name))
        for name, value in lent.items():
            if name not in self._lent or snapshot(value) != self._lent[name]:
                self._own.setdefault(name, getattr(self.module, name, None))
                setattr(self.module, name, value)
        self.module._set_later = self.module._set_later - lent.keys()
        self._lent = {name: snapshot(value) for name, value in lent.items()}
