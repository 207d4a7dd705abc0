"""Several feeds, of any formats, as one."""

import warnings
from collections import ChainMap
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from ..episodes import Feature
from ..episodes.cached import cached
from ..episodes.errors import DatasetError, check_choice, listing, mismatch
from ..episodes.reader import Split
from ..storage.episode_arrays import EpisodeArrays
from ..transforms import Normalizer, Processor
from ..transforms.statistics import (
    Statistics,
    describe_steps,
    first_difference,
    from_plain,
)
from ..transforms.storing import spelled
from .base_feed import BaseFeed
from .batching.aligner import Aligner
from .batching.batches import Batches
from .batching.lane import Lane
from .batching.mixed_batches import MixedBatches
from .choosing.choices import Choices, Lent
from .choosing.mixed_choices import check_split, groups_in, joint_chances
from .choosing.refreshing import refresh
from .choosing.table import Table
from .data_stats import Shared
from .feed import Feed
from .loading.host import Host, Stage
from .loading.workers import ImageWork
from .mixture_checks import check_feeds, check_latent_slots, warn_of_column_orders
from .options import MixOptions
from .order.chances import Chances
from .order.lazy_order import LazyOrder
from .order.mixed_order import MixedOrder
from .split_and_stats import Membership, SplitAndStats


class MixedFeed(BaseFeed[MixOptions]):
    """Draws from several feeds. They read, split and normalize; it batches and orders.

    Args:
        feeds: The feeds by name. It works on copies of them, which are in its own `feeds`.
        options: `MixtureDataModule`'s, up to `val_per_dataset`, and those for choosing and loading.
    """

    def __init__(self, feeds: Mapping[str, Feed], **options: Any) -> None:
        for name in options:
            check_choice("option", name, MixOptions.names())
        super().__init__(own := MixOptions(**options))
        check_feeds(feeds, own)
        lent = {"seed": own.seed} | ({"allow_data_change": True} if own.allow_data_change else {})
        self.feeds: dict[str, Feed] = {}
        for name, feed in feeds.items():
            choices = Lent(name, list(feeds), Choices(**own.given)) if own.given else None
            self.feeds[name] = feed.with_lent(choices, **lent)
        carries = {name: feed.carries_stats(own.stats_from) for name, feed in self.feeds.items()}
        for name, feed in self.feeds.items():
            shared = None
            if own.stats_from not in ("each", name):
                shared = Shared(self._shared_statistics, partial(self._normalizer_beside, name))
            padding, groups = partial(self._padding, name), partial(self._groups_before, name)
            membership = Membership(shared, padding, own, groups, self._fit_anew)
            # Those that are shared stay for all or for none.
            keeps_stats = carries[name] if own.stats_from == "each" else all(carries.values())
            self.feeds[name] = feed.as_member(membership, keeps_stats)

    def with_options(self, feeds: Mapping[str, Feed] | None = None, **options: Any) -> "MixedFeed":
        """A mixture with other feeds or options, at the same place. Itself, if none differs."""
        feeds = self.feeds if feeds is None else feeds
        has_same_feeds = list(feeds.items()) == list(self.feeds.items())
        if has_same_feeds and replace(self.options, **options) == self.options:
            return self
        mixed = MixedFeed(feeds, **vars(self.options) | options)
        mixed.progress, mixed.restored = copy(self.progress), self.restored
        mixed.go_on_from(self, is_apart=True)
        return mixed

    def go_on_from(self, earlier: "MixedFeed", is_apart: bool = False) -> None:
        if self.options.stats_from == earlier.options.stats_from:
            for name in self.feeds.keys() & earlier.feeds.keys():
                self.feeds[name].go_on_from(earlier.feeds[name], is_apart)

    @property
    def features(self) -> dict[str, Feature]:
        """Every dataset's features, each as the dataset in which it is widest has it."""
        found = [item for feed in self.feeds.values() for item in feed.features.items()]
        return dict(found) | dict(sorted(found, key=lambda item: item[1].size))

    @property
    def state_dim(self) -> int:
        return max(feed.state_dim for feed in self.feeds.values())

    @property
    def action_dim(self) -> int:
        return max(feed.action_dim for feed in self.feeds.values())

    @property
    def stats(self) -> dict[str, Statistics]:
        return self._representative("stats").stats

    @property
    def normalizer(self) -> Normalizer:
        return self._representative("normalizer").normalizer

    @property
    def normalizers(self) -> list[Normalizer]:
        return [own for feed in self.feeds.values() for own in feed.normalizers]

    @property
    def parts(self) -> list[SplitAndStats]:
        return [part for feed in self.feeds.values() for part in feed.parts]

    def plain_table(self) -> Table:
        check_split(self._parts_by_name, self.options)
        return Table.joined([f.plain_table().in_mixture(name) for name, f in self.feeds.items()])

    def refresh(self, stats: bool = False) -> list[str]:
        self._check_resuming(beside_additions=True)
        feeds = {f"{name}/": feed for name, feed in self.feeds.items()}
        return refresh(feeds, self.progress, stats, partial(self.ids, "train"))

    def ids(self, stage: Stage) -> list[str]:
        check_split(self._parts_by_name, self.options)
        return [f"{name}/{i}" for name, feed in self.feeds.items() for i in feed.ids(stage)]

    def episode(self, id: str | int) -> EpisodeArrays:
        for name in sorted(self.feeds, key=len, reverse=True):
            if str(id).startswith(f"{name}/"):
                return self.feeds[name].episode(str(id).removeprefix(f"{name}/"))
        expected = f"<dataset>/<id> for one of {listing(self.feeds)}"
        raise DatasetError(f"episode: expected {expected}, found {id!r}.")

    def processor(self, dataset: str) -> Processor:
        check_choice("dataset", dataset, self.feeds)
        self._follow_edits()
        return self.feeds[dataset].processor()

    def batches(
        self, stage: Stage, threads: int, host: Host, only: str | None = None
    ) -> MixedBatches:
        self._follow_edits()
        if not self.options.allow_data_change:
            self._check_shared_statistics()
        self._check_loaded_statistics()
        check_split(self._parts_by_name, self.options)
        warn_of_column_orders(self.feeds)
        road = self._road(stage, host)
        parts = {
            name: feed.batches(stage, threads, host, road) for name, feed in self.feeds.items()
        }
        chosen = {i: parts[n] for i, n in enumerate(parts) if len(parts[n]) and only in (None, n)}
        return self._mixed(chosen, stage == "train", road and road.lane)

    def examples(self, dataset: str, training: bool) -> MixedBatches:
        """The samples of all episodes of one dataset, with the mixture's padding."""
        own = self.feeds[dataset].examples(training)
        return self._mixed({list(self.feeds).index(dataset): own}, training)

    def val_dataloader(self, trainer: Any = None) -> Any:
        """One loader or, with `val_per_dataset`, a dict of one for each that has validation samples."""
        if not self.options.val_per_dataset:
            return super().val_dataloader(trainer)
        threads = self._threads("val", host := Host(trainer))
        parts = {name: self.batches("val", threads, host, only=name) for name in self.feeds}
        return {n: self._eval_loader("val", host, part) for n, part in parts.items() if len(part)}

    def check_shapes(self, trains: bool = True) -> None:
        """Make sure that the datasets' samples fit into one batch."""
        check_split(self._parts_by_name, self.options)
        if self.options.mix_batches:
            self._aligner(trains)
        elif self.options.pad:
            message = "`pad` does nothing with mix_batches=False. For fixed shapes, set `pad_to`."
            warnings.warn(message, stacklevel=2)

    def image_work(self, stage: Stage) -> ImageWork:
        kinds = {feed.image_work(stage) for feed in self.feeds.values()}
        if "serial" in kinds and not any(feed.needs_device for feed in self.feeds.values()):
            return "serial"
        return "none" if kinds == {"none"} else "threaded"

    def state_dict(self) -> dict[str, Any]:
        self._follow_edits()
        states = {name: feed.state_dict() for name, feed in self.feeds.items()}
        return super().state_dict() | {"datasets": states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # A single dataset's checkpoint gives its statistics to all.
        stored = state_dict.get("datasets") or dict.fromkeys(self.feeds, state_dict)
        for name, feed in self.feeds.items():
            if name in stored:
                feed.load_state_dict(stored[name])
            elif self.options.stats_from != "each":
                first = next(iter(stored.values()))
                feed.load_state_dict({key: value for key, value in first.items() if key != "data"})
            else:
                warnings.warn(
                    f"The checkpoint has statistics for {listing(stored)}, so those of {name!r} are "
                    "fitted on its own data. If it is one of them, give it that name.",
                    stacklevel=2,
                )

    def changes(self, beside_additions: bool = False) -> list[str]:
        feeds = self.feeds.items()
        own = [f"{name}: {each}" for name, feed in feeds for each in feed.changes(beside_additions)]
        return super().changes() + own

    def check_restored(self, stage: Stage, host: Host) -> None:
        for feed in self.feeds.values():
            feed.check_restored(stage, host)

    def _follow_edits(self) -> None:
        for feed in self.feeds.values():
            feed.follow_edits()

    def _fit_anew(self) -> None:
        vars(self).pop("_paddings", None)
        for feed in self.feeds.values() if self.options.stats_from != "each" else ():
            feed.fit_anew()

    def _stream_settings(self) -> dict[str, Any]:
        weights, temperature = self.options.weights, self.options.temperature
        return super()._stream_settings() | {
            "datasets": list(self.feeds),
            "weights": weights and {name: float(weight) for name, weight in weights.items()},
            "temperature": temperature and float(temperature),
            "mix_batches": bool(self.options.mix_batches),
            "the mixture's balance_by": self.options.balance_by,
            "the mixture's weight_by": self.options.weight_by,
        }

    def _orders(self, batches: MixedBatches) -> tuple[MixedOrder, LazyOrder]:
        options = self.options
        shares = [size ** (1 / (options.temperature or 1)) for size in batches.sizes]
        shares = [options.weights[name] for name in self.feeds] if options.weights else shares
        joint = joint_chances(self.parts, options)
        shares = [each.total for each in joint] if joint else shares
        chances = joint or [part.split.chances for part in self.parts]
        datasets = [
            own or Chances.even(part.split.samples[part.split.indices("train")])
            for own, part in zip(chances, self.parts, strict=True)
        ]
        seed, apart = options.seed, not options.mix_batches
        lazy = LazyOrder(datasets, shares, seed, options.shuffle_window, apart)
        return MixedOrder(batches.sizes, shares, seed, apart, chances), lazy

    @property
    def _parts_by_name(self) -> dict[str, SplitAndStats]:
        return dict(zip(self.feeds, self.parts, strict=True))

    def _groups_before(self, name: str) -> Mapping[Any, Split]:
        if self.options.group_by is None or self.feeds[name].options.holds_nothing_out:
            return {}
        parts, place = list(self._parts_by_name.items()), list(self.feeds).index(name)
        # After a refresh, a later dataset may have had a group first.
        later = (part.split.division.settled_groups for _, part in parts[place + 1 :])
        return ChainMap(groups_in(dict(parts[:place])), *later)

    def _segments(self, batches: MixedBatches) -> list[int]:
        return [len(batches)] if self.options.mix_batches else batches.sizes

    def _mixed(
        self, parts: Mapping[int, Batches], training: bool, lane: Lane | None = None
    ) -> MixedBatches:
        first_episodes = [0, *accumulate(len(feed.data.ids) for feed in self.feeds.values())]
        aligner = self._aligner(training) if self.options.mix_batches else None
        return MixedBatches(parts, first_episodes, aligner, lane)

    def _aligner(self, training: bool) -> Aligner:
        """A dataset that is absent from a split still has a say in the shape of its batches."""
        check_latent_slots({name: feed.embedded_cameras for name, feed in self.feeds.items()})
        examples = {name: feed.examples(training) for name, feed in self.feeds.items()}
        if not (examples := {name: each for name, each in examples.items() if len(each)}):
            fix = "Shorten the collator's windows, or let it pad."
            raise mismatch(listing(self.feeds), "episodes", "one that gives a sample", "none", fix)
        return Aligner(examples, self.options.pad)

    @cached
    def _paddings(self) -> dict[str, dict[str, Any]]:
        return self._aligner(training=False).paddings() if self.options.mix_batches else {}

    def _padding(self, name: str) -> Mapping[str, Any]:
        return self._paddings.get(name, {}) | {"dataset_index": list(self.feeds).index(name)}

    def _shared_statistics(self, name: str) -> Statistics:
        having = {key: feed for key, feed in self.feeds.items() if name in feed.data.features}
        steps = {key: list(map(spelled, feed.steps_of(name))) for key, feed in having.items()}
        # One dataset may well be converted to the units of another.
        if len(set(map(tuple, steps.values()))) > 1:
            warnings.warn(
                f"{name!r} shares statistics, but not its transforms: {steps}.", stacklevel=2
            )
        if (source := self.options.stats_from) in self.feeds:
            if self.feeds[source].parts[0].stats.foreign:
                fix = "Their formula would be lost: give every dataset that `stats_file`."
                raise mismatch(source, "stats_from", "our own statistics", "another project's", fix)
            return self.feeds[source].stats[name]
        shapes = {key: feed.parts[0].opened.features[name].shape for key, feed in having.items()}
        if len(set(shapes.values())) != 1:
            raise DatasetError(
                f"{name!r}: expected one shape to pool, found {shapes}. Set stats_from='each'."
            )
        fitted = [feed.parts[0].stats for feed in having.values()]
        populations = [own.training_steps(name) for own in fitted]
        per_step = {own.is_per_step(name) for own in fitted}
        if len(per_step) > 1 or len(set(map(len, populations))) > 1:
            raise DatasetError(
                f"{name!r}: expected one `per_step` and window to pool, found several."
            )
        return describe_steps(fitted[0].opened.data.cache, populations, per_step.pop())

    def _check_shared_statistics(self) -> None:
        restored = [
            from_plain(feed.restored["stats"]) for feed in self.feeds.values() if feed.restored
        ]
        for pair in pairwise(restored) if self.options.stats_from != "each" else ():
            shared = ({name: own[name] for name in pair[0].keys() & pair[1].keys()} for own in pair)
            if first_difference(*shared):
                raise DatasetError(
                    f"stats_from: expected the checkpoint's 'each', found {self.options.stats_from!r}. "
                    "Use training's, or load only the model."
                )

    def _representative(self, attribute: str) -> Feed:
        if self.options.stats_from == "each" and len(self.feeds) > 1:
            raise DatasetError(
                f"Each dataset has its own: use `datasets[name].{attribute}`, or set `stats_from`."
            )
        self._follow_edits()
        self._check_shared_statistics()
        return self._lead

    @property
    def _lead(self) -> Feed:
        return self.feeds.get(self.options.stats_from) or next(iter(self.feeds.values()))

    def _normalizer_beside(self, name: str) -> Normalizer | None:
        return None if self.feeds[name] is self._lead else self._lead.parts[0].stats.normalizer

    def _check_loaded_statistics(self) -> None:
        if self.options.stats_from == "each":
            return
        lead = self._lead.parts[0].stats.normalizer
        for name, part in self._parts_by_name.items() if lead.loaded else ():
            if found := first_difference(lead.stats, part.stats.normalizer.stats):
                fix = (
                    "Give all datasets one `normalize` and `transforms`, or use `adopt_checkpoint`."
                )
                raise mismatch(name, "statistics", "those of the model's weights", found, fix)
