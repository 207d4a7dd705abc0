"""The base of every format's DataModule: episodes, their split, and a collator."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from ..collate import Collator
from ..episodes import Reader
from ..episodes.reader import Split
from ..formats.source import Roots, Source, options_of
from ..pipeline import Feed
from ..pipeline.option_changes import WITH_CONTENTS
from ..pipeline.options import Options, copied
from ..storage import Cache, EpisodeStore
from ..transforms import Normalizer
from . import arguments
from .arguments import StorageOptions
from .choosing import ChoosingDataModule

_AS_FIRST_RELEASED = "reads_as_first_release"
# What a subclass may replace, and the members that each follows from.
_OVERRIDABLE = {
    "stats": ["stats"],
    "normalizer": ["stats", "normalizer"],
    "stored_normalizer": ["stored_normalizer"],
}


class FormatDataModule(ChoosingDataModule):
    """Reads one format. The constructor touches no file; attributes work before `setup`.

    Args:
        root: The dataset's path or fsspec URL, or a list of them. `~` and `$VARS` are expanded.
        collate: What a sample is, and how a batch is laid out. Default: `WindowCollator()`.
        cameras: Which cameras, in order. Default: all; `[]` for none.
        keys: For a feature's name, the stored key that holds it, or a list of keys to join.
            A key may select columns: `qpos[0:7]`, `action[left_*]`.
        shift: For a feature's name, how many steps later to take it. Episodes get shorter to fit.
        val_fraction: The share of episodes held out for validation. Default: the dataset's
            stored split, else 0.05.
        test_fraction: The share held out for testing. Default: the stored split, else 0.
        split_seed: Decides the split, together with the sorted episode ids.
        include: Use only episodes whose id matches one of these globs, or this predicate.
        exclude: Leave out episodes whose id matches one of these globs.
        max_episodes: Use only the first so many episodes, before the split.
        skip_broken: Leave out episodes that do not open, lack an array or hold NaN, with a warning.
        cache_dir: Where derived files go. Default: $ROBOFEED_CACHE, else the user's cache folder.
        cache_limit: The most that the cache may hold, in bytes or such as `200GB`. What was used
            longest ago goes first, and nothing that is in use.
        storage_options: For a `root` that is a URL, fsspec's options: an endpoint, a key or a token.
            Secrets are left out of whatever is saved.
    """

    reader_class: ClassVar[type[Reader]] = Reader
    _once_otherwise: ClassVar[Mapping[str, tuple[str, str]]] = {}
    """For an option, a default or a shipped config's value, and what the first release did."""
    _lineage: Mapping[str, bool] = {}
    """For later checkpoints of a run that the first release began."""
    _feed: Feed | None = None
    _ask_mixture: Callable[[], Feed] | None = None

    def __init__(
        self,
        root: Roots,
        *,
        collate: Collator | None = None,
        cameras: list[str | int] | None = None,
        keys: dict[str, str | list[str]] | None = None,
        shift: dict[str, int] | None = None,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
        split_seed: int = 42,
        include: list[str | int] | str | Callable[[str], bool] | None = None,
        exclude: list[str | int] | str | None = None,
        max_episodes: int | None = None,
        skip_broken: bool = False,
        cache_dir: str | Path | None = None,
        cache_limit: int | str | None = None,
        storage_options: StorageOptions | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.cameras, self.keys = root, cameras, keys
        self.collate: Collator = collate  # pyright: ignore[reportAttributeAccessIssue]
        self._set_newer_options(
            shift=shift, cache_limit=cache_limit, storage_options=storage_options
        )
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.split_seed, self.include, self.exclude = split_seed, include, exclude
        self.max_episodes, self.skip_broken, self.cache_dir = max_episodes, skip_broken, cache_dir
        # Subclasses have set their options by now. Those that contradict each other fail at once.
        Feed(self._source(), **self._values_of(Options.names()))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._look_again_at(name)

    @property
    def feed(self) -> Feed:
        return self._ask_mixture() if self._ask_mixture else self._own_feed()

    def open_reader(self, root: Path) -> Reader:
        """The format's reader for one root. It gets the options that its constructor names."""
        return self._source().reader(
            root, Cache(self.cache_dir, self._values_of(["cache_limit"]).get("cache_limit"))
        )

    @property
    def data(self) -> EpisodeStore:
        """The chosen episodes, before transforms and normalization."""
        return self.feed.data

    @property
    def normalizer(self) -> Normalizer:
        (own,) = self._restored_feed.parts
        if arguments.overrides(type(self), "stats"):
            return own.stats.normalizer_of(cast(Any, self).stats)
        return own.stats.normalizer

    @property
    def skipped_episodes(self) -> dict[str, str]:
        """With `skip_broken`, the ids that were left out, each with the reason."""
        return dict(self.data.skipped)

    def readable_episodes(self) -> EpisodeStore:
        """The chosen episodes that open, as stored, whatever else is wrong with them."""
        return self.feed.readable_episodes()

    def split_of(self, data: EpisodeStore) -> dict[Split, np.ndarray]:
        """The episode indices of each split, as these options divide `data`."""
        return self.feed.split_of(data)

    def features_in_use(self, data: EpisodeStore) -> list[str]:
        """The stored features that batches are made from."""
        return self.feed.options.features_in_use(data)

    def prepare_data(self) -> None:
        """Fill the cache, once on each node."""
        self.feed.fill_cache()

    def setup(self, stage: str | None = None) -> None:
        """Check the options against the data, so that a mismatch shows before training starts."""
        self.feed.check(trains=stage in (None, "fit"))

    def teardown(self, stage: str | None = None) -> None:
        super().teardown(stage)
        self.feed.close()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | dict(self._lineage)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._suit(state_dict)
        super().load_state_dict(state_dict)

    def _suit(self, state: Mapping[str, Any]) -> None:
        """A checkpoint of the first release, which has no `steps`, was trained on what that read."""
        is_old = "steps" not in state or state.get(_AS_FIRST_RELEASED)
        for name, (now, then) in self._once_otherwise.items() if is_old else ():
            if getattr(self, name, None) == now:
                setattr(self, name, then)
            self._lineage = {_AS_FIRST_RELEASED: True}

    def _look_again_at(self, option: str) -> None:
        """The same object, or the file of the same name, may differ by now."""
        if option in WITH_CONTENTS and self._feed:
            earlier, self._feed = self._feed, self._feed.reopened()
            if option not in ("stats_file", "stats_dir"):
                self._feed.go_on_from(earlier)

    def _own_feed(self) -> Feed:
        source, options = self._source(), self._values_of(Options.names())
        if self._feed is None:
            if arguments.overrides(type(self), "data"):
                found = f"{type(self).__name__} has its own `data`, which the loaders do not read."
                warnings.warn(
                    f"{found} To change what they do, override `open_reader`.", stacklevel=2
                )
            self._feed = Feed(source, **options)
        else:
            self._feed = self._feed.with_options(source, **options).taking_over_from(self._feed)
        self._feed.overrides = {
            name: partial(getattr, self, name)
            for name, sources in _OVERRIDABLE.items()
            if arguments.overrides(type(self), *sources)
        }
        return self._feed

    def _source(self) -> Source:
        # A subclass's own `open_reader` may use any argument that it has kept.
        is_overridden = arguments.overrides(type(self), "open_reader")
        read = arguments.all_names(type(self)) if is_overridden else options_of(self.reader_class)
        ours = {"root", *self._values_of(Options.names())}
        own = {name: vars(self)[name] for name in read if name in vars(self) and name not in ours}
        open_root = self.open_reader if is_overridden else None
        in_use = (
            self.features_in_use if arguments.overrides(type(self), "features_in_use") else None
        )
        return Source(self.reader_class, copied(self.root), own, open_root, in_use)
