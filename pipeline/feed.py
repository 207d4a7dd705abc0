"""The batches of one dataset, of any format, without Lightning."""

import warnings
from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..episodes import ACTION, LATENT, STATE, DatasetError, Feature, Reader
from ..episodes.errors import check_choice
from ..episodes.reader import Split
from ..formats.registry import detect, reader_class
from ..formats.source import Roots, Source, options_of
from ..storage import Cache, EpisodeStore
from ..storage.episode_arrays import EpisodeArrays
from ..transforms import Normalizer, Processor
from ..transforms.chain import Chain
from ..transforms.scaling import Owner
from ..transforms.statistics import Statistics
from ..transforms.storing import check_settings
from ..transforms.value_steps import Fill, Normalize
from . import differences
from .base_feed import SAMPLE_COUNT, BaseFeed
from .batching.batches import Batches
from .batching.image_batches import ImageBatcher
from .batching.lane import Road
from .batching.pending_batches import PENDING, PendingBatches
from .batching.roads import Roads
from .choosing.choices import Lent
from .choosing.division import Division
from .choosing.refreshing import refresh
from .choosing.table import Table
from .data_split import Carried
from .loading.host import Host, Stage
from .loading.workers import ImageWork
from .opened_data import OpenedData
from .option_changes import (
    FOR_BATCHES,
    FOR_DRAWING,
    FOR_EPISODES,
    FOR_SPLIT_AND_STATS,
    choices_changed,
    settings_of,
)
from .options import Options, copied
from .order.chances import Chances, Weighted
from .order.lazy_order import LazyOrder
from .order.stream import Order, Shuffled
from .processor_settings import processor_settings
from .split_and_stats import Membership, SplitAndStats


class Feed(BaseFeed[Options]):
    """A dataset's loaders, split, statistics and saved state, for any PyTorch loop.

    Everything follows from its options and a restored state. No file is touched before it is needed.

    Args:
        format: A format's name, a `Reader` class, or a `Source`. Default: detected from `root`.
        root: The dataset's path, or a list of them.
        options: Those of the format's DataModule.
    """

    overrides: Mapping[str, Callable[[], Any]] = {}
    """What gives the `stats`, `normalizer` or `stored_normalizer` to use in place of its own."""

    def __init__(
        self,
        format: str | type[Reader] | Source | None = None,
        root: Roots | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(source := format, Source):
            first = root if isinstance(root, str | Path) else next(iter(root or []), None)
            if format is None and first is None:
                raise DatasetError("Expected a format's name or a `root`, found neither.")
            if source is None:
                cache = Cache(options.get("cache_dir"), options.get("cache_limit"))
                source = detect(first or "", options.get("storage_options"), cache)
            kind = source if isinstance(source, type) else reader_class(source)
            own = {name: options.pop(name) for name in options_of(kind) if name in options}
            source = Source(kind, copied(root), own)
        for name in sorted(options.keys() - Options.names()):
            check_choice("option", name, [*Options.names(), *options_of(source.reader_class)])
        self.source, self._membership = source, Membership()
        super().__init__(Options(**options))
        if options.get("collate") is not None:
            check_settings(self.options.collate)
        self._settings = settings_of(source, self.options)
        self._carried: Carried | None = None
        self._fit(OpenedData(source, self.options))
        self._roads.check_workers()

    def with_options(self, source: Source | None = None, **options: Any) -> "Feed":
        """A feed with other options, at the same place in the stream. Itself, if none differs."""
        source = source or self.source
        own = {
            name: options.pop(name) for name in options_of(source.reader_class) if name in options
        }
        root = copied(options.pop("root", source.root))
        source = replace(source, root=root, options={**source.options, **own})
        for name in sorted(options.keys() - Options.names()):
            check_choice("option", name, Options.names())
        return self._with(source, replace(self.options, **options))

    def with_lent(self, lent: Lent | None, **options: Any) -> "Feed":
        """The same, with a mixture's choices."""
        return self._with(self.source, replace(self.options, lent=lent, **options))

    def _with(self, source: Source, chosen: Options) -> "Feed":
        settings = settings_of(source, chosen)
        changed = {name for name, value in settings.items() if value != self._settings[name]}
        if not changed:
            return self
        check_settings(chosen.collate)
        feed = copy(self)
        feed.source, feed.options, feed._settings, feed._finishers = source, chosen, settings, {}
        feed._roads.check_workers()
        feed.overrides, feed.progress = {}, copy(self.progress)
        named = changed - {"lent"} | choices_changed(self.options.lent, chosen.lent)
        if not named.isdisjoint([*FOR_EPISODES, "test_fraction"]):
            feed._carried = None
        if self.restored and (moved := sorted(named & FOR_EPISODES)):
            warnings.warn(
                f"The checkpoint's statistics stay in force, although {moved} changed. For the "
                "data's own, start from new options.",
                stacklevel=2,
            )
        if not changed <= FOR_BATCHES:
            is_open = changed <= FOR_BATCHES | FOR_SPLIT_AND_STATS
            opened = self._opened if is_open else OpenedData(source, chosen)
            feed._fit(opened, keeps_stats=named <= FOR_DRAWING)
            feed.go_on_from(self, is_apart=True)
        return feed

    def reopened(self) -> "Feed":
        """The same feed, with nothing worked out yet."""
        feed = copy(self)
        feed._fit(OpenedData(self.source, self.options))
        return feed

    def go_on_from(self, earlier: "Feed", is_apart: bool = False) -> None:
        if self._fitted is not earlier._fitted:
            self._fitted.stats.go_on_from(earlier._fitted.stats, is_apart)

    def follow_edits(self) -> None:
        """Its caller may still hold a transform or the collator, and edit a setting."""
        if (settings := settings_of(self.source, self.options)) != self._settings:
            check_settings(self.options.collate)
            self._settings = settings
            self._refit(OpenedData(self.source, self.options))
            self._membership.on_edit()

    def fit_anew(self) -> None:
        """For a mixture, once what this feed shares with the others has changed."""
        self._refit(self._opened)

    def opened_anew(self, carried: Carried, among: Collection[str] | None) -> "Feed":
        """The same feed on the data as it is now. Only `among` count, if they are given."""
        if carried.fitted_on is not None and (edited := self._opened.edited_encoder()):
            raise DatasetError(f"{edited} Or refresh with stats=True.")
        feed = copy(self)
        feed._carried = carried
        feed.restored = self.restored if carried.fitted_on is not None else None
        feed._fit(OpenedData(self.source, self.options, among=among), keeps_stats=True)
        if carried.fitted_on is not None:
            feed.go_on_from(self)
        feed.fill_cache()
        return feed

    def refresh(self, stats: bool = False) -> list[str]:
        if self._membership.loading is not None:
            raise DatasetError("refresh: expected a call on the mixture, found one on its dataset.")
        self._check_resuming(beside_additions=True)
        return refresh({"": self}, self.progress, stats)

    def carries_stats(self, stats_from: str) -> bool:
        """Whether it has statistics from before a refresh, which were shared in this way."""
        then = getattr(self._membership.loading, "stats_from", "each")
        return bool(self._carried and self._carried.stats) and then == stats_from

    def as_member(self, membership: Membership, keeps_stats: bool) -> "Feed":
        """A mixture's own copy."""
        feed = copy(self)
        feed._membership, feed.progress = membership, copy(self.progress)
        feed._roads.check_workers()
        feed._fit(self._opened, keeps_stats)
        return feed

    @property
    def needs_device(self) -> bool:
        return self._roads.needs_device

    @property
    def data(self) -> EpisodeStore:
        """The chosen episodes, before the chain."""
        return self._opened.data

    @property
    def features(self) -> dict[str, Feature]:
        self.follow_edits()
        features = dict(self._opened.features)
        for name, (_, width) in self._opened.arrangement.widths.items():
            features[name] = replace(
                features[name], shape=(*features[name].shape[:-1], width), names=None
            )
        return features

    @property
    def state_dim(self) -> int:
        return self._width(STATE)

    @property
    def action_dim(self) -> int:
        return self._width(ACTION)

    @property
    def stats(self) -> dict[str, Statistics]:
        self.follow_edits()
        return self._fitted.stats.in_force

    @property
    def normalizer(self) -> Normalizer:
        self.follow_edits()
        return self._normalizer

    @property
    def stored_normalizer(self) -> Normalizer:
        return self._fitted.stats.stored_normalizer

    @property
    def normalizers(self) -> list[Normalizer]:
        return [self._normalizer]

    @property
    def parts(self) -> list[SplitAndStats]:
        return [self._fitted]

    def unnormalize(self, name: str, values: Any) -> torch.Tensor:
        own, padded = self._opened.arrangement.widths.get(name, (0, 0))
        values = values[..., :own] if np.shape(values)[-1:] == (padded,) else values
        return self._stored_normalizer.unnormalize(name, self.normalizer.unnormalize(name, values))

    def save_stats(self, path: str | Path, style: Owner | None = None) -> None:
        self.follow_edits()
        stats = self._in_force("stats", lambda: self._fitted.stats.in_force)
        self._fitted.stats.save(stats, path, style)

    def processor(self) -> Processor:
        self.follow_edits()
        if edited := self._opened.edited_encoder():
            raise DatasetError(edited)
        settings, encoder = self._processor_settings(), self.options.encoder
        transforms = [*self.options.transforms, *self.options.eval_transforms]
        return Processor(settings, encoder, transforms, check=False, collate=self.options.collate)

    def indices(self, stage: Stage) -> np.ndarray:
        return self._fitted.split.indices(stage)

    def ids(self, stage: Stage) -> list[str]:
        return [self.data.ids[index] for index in self.indices(stage).tolist()]

    def plain_table(self) -> Table:
        return self._fitted.split.table

    def split_of(self, data: EpisodeStore) -> dict[Split, np.ndarray]:
        """The episode indices of each split, as these options divide other episodes."""
        return Division(data, partial(self.table_of, data), self.options).split

    def table_of(self, data: EpisodeStore) -> Table:
        """The table of other episodes, with gaps for what cannot be read."""
        return self._opened.chooser.table(data, skips_broken=True)

    def episode(self, id: str | int) -> EpisodeArrays:
        return EpisodeArrays(self._opened.shifted, str(id))

    def steps_of(self, name: str) -> list[dict[str, Any]]:
        return self._opened.steps_of(name)

    @property
    def embedded_cameras(self) -> list[str]:
        """Those that the batches' latents stack, in order."""
        is_read = self.options.encoder is not None and LATENT in self._opened.plan.features
        return self._opened.recorded.cameras * is_read

    def features_in_use(self, data: EpisodeStore) -> list[str]:
        return self._opened.features_in_use(data)

    def readable_episodes(self) -> EpisodeStore:
        return self._opened.readable_episodes()

    def fill_cache(self) -> None:
        """All but the statistics, which a checkpoint may yet replace."""
        _ = self._opened.plan

    def check(self, trains: bool = True) -> None:
        """Compare the options with the data, so that a mismatch shows before a run starts."""
        plan, options = self._opened.plan, self.options
        self._opened.check_used([*options.augment, *options.eval_transforms])
        ImageBatcher(plan, self._opened.chain(options.of_stage(trains)))
        if trains:
            plan.anchors_of(self.indices("train"), must_exist=True)
            _ = self._fitted.split.chances
        _ = self._fitted.stats.modes
        # Computed statistics wait, since a checkpoint that replaces them may yet be loaded.
        if options.stats_file is not None or options.stats_dir is not None:
            _ = self.normalizer

    def close(self) -> None:
        """Let go of open files. Reading on opens them again."""
        self._opened.close()

    def batches(self, stage: Stage, threads: int, host: Host, road: Road | None = None) -> Batches:
        self.follow_edits()
        if edited := self._opened.edited_encoder():
            warnings.warn(edited, stacklevel=2)
        _ = self._normalizer  # It fails sooner than the plan, which may embed or cache every frame.
        plan, options, trains = self._opened.plan, self.options, stage == "train"
        self._opened.check_used([*options.augment, *options.eval_transforms])
        self.check_restored(stage, host)
        anchors = plan.anchors_of(self.indices(stage), must_exist=trains)
        if trains:
            self._opened.record_content_if_large()
        road = road or self._road(stage, host)
        return self._roads.batches(stage, anchors, self._chain(trains), threads, road)

    def examples(self, training: bool) -> Batches:
        """The samples of all episodes, for a look at their shapes."""
        plan = self._opened.plan
        return Batches(plan, plan.anchors, self._chain(training), self.options.seed)

    def finish_batch(self, batch: Any) -> Any:
        """With `images_on_device`: convert and augment a loader's batch where it is, and lay it out."""
        if not (isinstance(batch, dict) and PENDING in batch):
            return batch
        if (trains := batch[PENDING] == "train") not in self._finishers:
            plan, chain = self._opened.plan, self._chain(trains)
            self._finishers[trains] = PendingBatches(plan, plan.anchors, chain, 0, 0, trains)
        return self._finishers[trains].finished(batch)

    def image_work(self, stage: Stage) -> ImageWork:
        return self._roads.image_work(stage)

    def state_dict(self) -> dict[str, Any]:
        self.follow_edits()
        own = {"processor": self._processor_settings()}
        return super().state_dict() | own | self._fitted.to_plain()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "datasets" in state_dict:
            raise DatasetError(
                "Expected one dataset's state, found a mixture's. Put it in a mixture, under its name."
            )
        super().load_state_dict(state_dict)
        self._carried = self._carried and self._fitted.split.carried_past(state_dict.get("data"))
        self._fit(self._opened)

    def changes(self, beside_additions: bool = False) -> list[str]:
        if not (then := (self.restored or {}).get("data")):
            return []
        compare = differences.of_known_data if beside_additions else differences.of_data
        return compare(then, self._fitted.split.record()) + super().changes(beside_additions)

    def check_restored(self, stage: Stage, host: Host) -> None:
        if (then := self.restored) is None:
            return
        if "data" in then and stage in ("val", "test"):
            differences.warn_of_leak(then["data"], self._fitted.split.record(), stage)
        stacks = any(w.is_image and w.is_stacked for w in self._opened.plan.windows.values())
        stacks |= bool(self.embedded_cameras)
        fine_tunes = host.is_fitting and not host.trainer.ckpt_path
        may_differ = self.options.allow_data_change or fine_tunes
        settings = then["processor"], self._processor_settings()
        differences.check_inputs(*settings, stacks, may_differ, trains=stage == "train")

    def _option_names(self) -> list[str]:
        return ["root", *Options.names(), *options_of(self.source.reader_class)]

    @property
    def _normalizer(self) -> Normalizer:
        return self._in_force("normalizer", lambda: self._fitted.stats.normalizer)

    @property
    def _stored_normalizer(self) -> Normalizer:
        return self._in_force("stored_normalizer", lambda: self.stored_normalizer)

    def _in_force(self, name: str, own: Callable[[], Any]) -> Any:
        return self.overrides.get(name, own)()

    @property
    def _roads(self) -> Roads:
        loading = self._membership.loading or self.options
        return Roads(self._opened, self.options, loading, self.source.reader_class.is_resident)

    def _fit(self, opened: OpenedData, keeps_stats: bool = False) -> None:
        """Start afresh on all that follows from the data, the options and the restored state."""
        self._opened, self._finishers = opened, {}
        if self._carried and not keeps_stats:
            self._carried = self._carried._replace(stats=None)
        state = self.restored, self._membership, self._carried
        self._fitted = SplitAndStats(opened, self.options, *state)

    def _refit(self, opened: OpenedData) -> None:
        before = self._fitted.stats
        self._fit(opened)
        self._fitted.stats.go_on_from(before)

    def _orders(self, batches: Batches) -> tuple[Order, LazyOrder]:
        chances, seed = self._fitted.split.chances, self.options.seed
        whole = Weighted(chances, seed) if chances else Shuffled(len(batches), seed)
        chances = chances or Chances.even(self._fitted.split.samples[self.indices("train")])
        return whole, LazyOrder([chances], [1], seed, self.options.shuffle_window)

    def _chain(self, training: bool) -> Chain:
        windows = self._opened.plan.windows.values()
        filled = frozenset(n for w in windows if w.window.fill is not None for n in w.features)
        for name in self._opened.plan.derived.keys() & self._normalizer.modes.keys():
            found = f"The collator derives {name!r}, which is normalized as the stored one is."
            warnings.warn(f"{found} Give it another name, or change `normalize`.", stacklevel=2)
        chain = self._opened.chain(self.options.of_stage(training))
        return chain.then(
            Fill(filled), Normalize.by(self._normalizer), self._opened.plan.arrangement.step
        )

    def _width(self, name: str) -> int:
        if name not in self.data.features:
            return 0
        return self.features[name].size

    def _processor_settings(self) -> dict[str, Any]:
        return processor_settings(self._opened, self.options) | {
            "normalizer": self._normalizer.to_plain(),
            "stored_normalizer": self._stored_normalizer.to_plain(),
            "padding": self._membership.padding(),
        }

    def _stream_settings(self) -> dict[str, Any]:
        samples = {SAMPLE_COUNT: len(self._opened.plan.anchors)}
        return super()._stream_settings() | samples
