"""The two things that a checkpoint fixes about a dataset: its split and its statistics."""

import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..episodes import ACTION, LATENT, STATE
from ..episodes.cached import cached
from ..episodes.entries import taken
from ..episodes.errors import mismatch
from ..episodes.reader import Split
from ..transforms import FeatureTransform, Normalizer
from ..transforms.checkpoints import PACKED_STATE_VERSION, STATE_MARKER
from ..transforms.foreign_stats import Foreign
from ..transforms.scaling import OWNERS, Scaling
from ..transforms.statistics import (
    Population,
    Statistics,
    describe_steps,
    first_difference,
    from_plain,
    to_plain,
)
from ..transforms.stats_files import (
    is_act_file,
    load_foreign,
    load_stats,
    write_act_stats,
    write_stats_json,
)
from ..transforms.storing import lists_differ, spelled
from . import borrowed_stats
from .choosing import choice_records
from .choosing.division import Division
from .choosing.table import Table
from .differences import steps_when_saved
from .loading.host import Stage
from .opened_data import OpenedData
from .options import Loading, Options
from .order.chances import Chances
from .packed_records import PACKED, packed_split
from .populations import populations


class Membership(NamedTuple):
    """What a mixture lends a feed that it owns.

    Attributes:
        statistics: Gives a feature's statistics in place of the dataset's own.
        known_groups: Gives the sides of the groups in the datasets before this one.
        on_edit: Is told when a setting of the dataset's transforms or collator was edited.
    """

    statistics: Callable[[str], Statistics] | None = None
    padding: Callable[[], Mapping[str, Any]] = dict
    loading: Loading | None = None
    known_groups: Callable[[], Mapping[Any, Split]] = dict
    on_edit: Callable[[], object] = list


class Carried(NamedTuple):
    """What a refresh keeps from before.

    Attributes:
        sides: The split of each episode that was known.
        fitted_on: The episodes that statistics describe, unless those are all that train.
        stats: Those that were in force, as long as no option has changed since.
    """

    sides: Mapping[str, Split]
    fitted_on: Collection[str] | None = None
    stats: Mapping[str, Statistics] | None = None


class SplitAndStats:
    """A function of the data, the options and a restored state. Each part is computed once."""

    def __init__(
        self,
        opened: OpenedData,
        options: Options,
        restored: Mapping[str, Any] | None,
        membership: Membership,
        carried: Carried | None = None,
    ) -> None:
        self.opened, self.restored, self.carried = opened, restored, carried
        self._options, self._shared = options, membership.statistics
        self._known_groups = membership.known_groups

    @cached
    def division(self) -> Division:
        table = partial(getattr, self.opened, "table")
        return Division(
            self.opened.recorded, table, self._options, self._pinned, self._known_groups
        )

    @property
    def split(self) -> dict[Split, np.ndarray]:
        return self.division.split

    @property
    def table(self) -> Table:
        return self.opened.table.adding(split=self.division.sides)

    @cached
    def samples(self) -> np.ndarray:
        """Each episode's number of them."""
        anchors, count = self.opened.plan.anchors, len(self.opened.recorded.ids)
        return np.bincount(anchors.episodes, anchors.stop - anchors.first, count).astype(np.int64)

    @cached
    def chances(self) -> Chances | None:
        return self.division.chances(self.samples) if self.division.drawn_by else None

    @property
    def fitted_on(self) -> np.ndarray:
        """The episodes that statistics describe."""
        episodes, ids = self.indices("train"), self.opened.recorded.ids
        if not (earlier := self.carried and self.carried.fitted_on):
            return episodes
        return np.array([e for e in episodes.tolist() if ids[e] in earlier] or episodes)

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps about the data, its split and the choices that led there."""
        ids, options, content = self.opened.recorded.ids, self._options, self.opened.content
        choices: dict[str, Any] = {}
        if PACKED in content:
            record = content | {PACKED: content[PACKED] | self._packed_split}
        else:
            record = content | {
                "split": {side: taken(ids, own) for side, own in self.split.items()}
            }
            choices |= self._choices_by_episode
        then = (self.restored or {}).get("data", {})
        if self.carried or "left" in then.get("choices", {}):
            choices["left"] = {i: self._pinned[i] for i in sorted(self._pinned.keys() - ids)}
        if not (options.given or options.lent or "left" in choices):
            return record
        choices["options"] = choice_records.spelled_options(options)
        return record | {"choices": choices}

    def to_carry(self, is_resuming: bool, keeps_stats: bool) -> Carried:
        """Before a restored run has gone on, only the checkpoint's episodes count as known."""
        ids, then = self.opened.recorded.ids, (self.restored or {}).get("data")
        if is_resuming and then:
            sides = choice_records.sides_in(then)
        else:
            sides = dict(self._pinned) | dict(zip(ids, self.division.sides, strict=True))
        if not keeps_stats:
            return Carried(sides)
        stats = dict(self.stats_in_force) if "stats" in vars(self) else None
        stats = stats or (self.carried and self.carried.stats)
        return Carried(sides, {ids[episode] for episode in self.fitted_on.tolist()}, stats)

    def carried_past(self, then: Mapping[str, Any] | None) -> Carried | None:
        """The sides that refreshing has given, if a checkpoint is from earlier in the same run."""
        sides = self.to_carry(is_resuming=False, keeps_stats=False).sides
        is_earlier = then and choice_records.sides_in(then).items() <= sides.items()
        return Carried(sides) if is_earlier else None

    def indices(self, stage: Stage) -> np.ndarray:
        data = self.opened.recorded
        if stage == "predict":
            return np.arange(len(data.ids))
        if stage == "train" and not len(self.split["train"]):
            val, test = len(self.split["val"]), len(self.split["test"])
            found = f"none, with {val} for validation and {test} for testing"
            fix = "Lower val_fraction or test_fraction."
            raise mismatch(data.where, "split", "a training episode", found, fix)
        return self.split[stage]

    @cached
    def foreign(self) -> Foreign | None:
        """Another project's statistics, from `stats_file` or by way of the checkpoint."""
        if self._options.stats_file is not None:
            return load_foreign(self._options.stats_file, self.opened.recorded.name)
        then = self.restored["processor"]["normalizer"] if self.restored else {}
        return Foreign(then["floors"], {}, then["modes"]) if then.get("floors") in OWNERS else None

    @cached
    def modes(self) -> dict[str, Any]:
        data, modes = self.opened.data, self._options.normalize
        if modes is None and self.foreign:
            modes = {name: own for name, own in self.foreign.modes.items() if name in data.features}
            if (path := self._options.stats_file) is not None:
                modes |= borrowed_stats.models_modes(
                    path, self.foreign, self._options.collate, data
                )
        modes = self._options.collate.normalization(data) if modes is None else modes
        for name in modes:
            if not data.feature(name, "`normalize`").is_numeric:
                fix = "For images, put torchvision's Normalize in `transforms`."
                raise mismatch("normalize", repr(name), "numbers", "images or text", fix)
        return dict(modes)

    @cached
    def stats(self) -> dict[str, Statistics]:
        stats = _OnDemand(self._own_stats_of)
        if self.carried and self.carried.stats:
            stats.update(self.carried.stats)
            return stats
        if self.restored is None:
            return self._own_stats()
        stats.update(restored := from_plain(self.restored["stats"]))
        if self._named and (found := first_difference(restored, self._own_stats())):
            fix = "Drop the option to go on with the checkpoint's, or start a new run."
            raise mismatch(self._named, "statistics", "those of the checkpoint", found, fix)
        for name in filter(self.opened.data.features.__contains__, restored):
            then = steps_when_saved(self.restored, name, now := self.opened.steps_of(name))
            if lists_differ(then, now):
                stats[name] = self._refitted(name, then, now)
        for name in self.modes:
            _ = stats[name]
        return stats

    @cached
    def normalizer(self) -> Normalizer:
        return self.normalizer_of(self.stats)

    def normalizer_of(self, statistics: Mapping[str, Statistics]) -> Normalizer:
        floors: Any = self.foreign.owner if self.foreign else self._options.collate.floors
        normalizer = Normalizer(statistics, self.modes, floors, self._names)
        for name, stats in normalizer.stats.items():
            shape = self.opened.features[name].shape
            if self.is_per_step(name):
                shape = (len(self.training_steps(name)), *shape)
            found = next((v.shape for kind, v in stats.items() if kind != "count"), shape)
            if shape != found:
                source = self._named or "a checkpoint or another dataset"
                fix = "They are of other data, or of other `keys`, `base_action` or `per_step`."
                raise mismatch(source, f"statistics of {name!r}", f"shape {shape}", found, fix)
            if self.foreign and self._options.stats_file is not None:
                self._compare_with_data(name, stats)
        steps = {name: self.opened.steps_of(name) for name in self.modes}
        normalizer.fitted_after = {"steps": steps, "after": self._described}
        return normalizer

    @property
    def stats_in_force(self) -> dict[str, Statistics]:
        """A model that holds the normalizer may have loaded others into it."""
        for name in self.normalizer.loaded if "normalizer" in vars(self) else ():
            self.stats[name] = {**self.stats[name], **self.normalizer.stats[name]}
        return self.stats

    @property
    def stored_normalizer(self) -> Normalizer:
        ranges = self.opened.recorded.stored_ranges.items()
        stats = {n: {"min": np.array(low), "max": np.array(high)} for n, (low, high) in ranges}
        return Normalizer(stats, dict.fromkeys(stats, "min_max"), "dppo", self._names)

    def to_plain(self) -> dict[str, Any]:
        """What a checkpoint keeps beside `record`. A release that cannot read that must say so."""
        is_packed = PACKED in self.opened.content
        return self._plain_stats() | ({STATE_MARKER: PACKED_STATE_VERSION} if is_packed else {})

    def is_per_step(self, name: str) -> bool:
        return Scaling.of(name, self.modes.get(name, {})).per_step

    def training_steps(self, name: str) -> list[Population]:
        return populations(self.opened, self.fitted_on, name, self.is_per_step(name))

    def save(self, path: str | Path, style: str | None = None) -> None:
        if style is not None:
            borrowed_stats.save_as(
                path, style, self.opened, self.stats_in_force, self.modes, self.fitted_on
            )
            return
        if not is_act_file(path):
            content = self._plain_stats() | {"after": self._described, "columns": self._columns}
            content |= {"names": names} if (names := self._column_names) else {}
            formula = (
                {"floors": self.foreign.owner, "modes": self.normalizer.entries}
                if self.foreign
                else {}
            )
            write_stats_json(path, content | formula)
            return
        data, last = self.opened.data, int(self.indices("train")[-1])
        for name in (STATE, ACTION):
            data.feature(name, "ACT's statistics file")
        write_act_stats(path, self.stats_in_force, data.read(STATE, last))

    def _plain_stats(self) -> dict[str, Any]:
        """The statistics, and the records of what each was fitted after."""
        known = filter(self.opened.data.features.__contains__, stats := self.stats_in_force)
        return {"stats": to_plain(stats), "steps": {n: self.opened.steps_of(n) for n in known}}

    @property
    def _choices_by_episode(self) -> dict[str, Any]:
        return {"labels": self.opened.chooser.labels, "drawn_by": self.division.drawn_by}

    @cached
    def _packed_split(self) -> dict[str, Any]:
        return packed_split(self.split, self._choices_by_episode)

    @cached
    def _pinned(self) -> Mapping[str, Split]:
        if self.carried:
            return self.carried.sides
        then, options = (self.restored or {}).get("data"), self._options
        if then and (options.allow_data_change or choice_records.was_refreshed(then, options)):
            return choice_records.sides_in(then)
        return {}

    @property
    def _named(self) -> Any:
        return self._options.stats_file or self._options.stats_dir

    @property
    def _names(self) -> list[str]:
        return list(self.opened.recorded.features | self.opened.data.features)

    @property
    def _columns(self) -> dict[str, list[str]]:
        """What each feature that is normalized is made of."""
        parts = self.opened.recorded.parts
        return {name: list(map(str, parts[name])) for name in self._wanted if name in parts}

    @property
    def _column_names(self) -> dict[str, list[str]]:
        features = self.opened.recorded.features
        return {n: list(own) for n in self._wanted if n in features and (own := features[n].names)}

    @property
    def _described(self) -> list[str]:
        return [repr(t) for t in self._options.transforms if isinstance(t, FeatureTransform)]

    def _own_stats(self) -> dict[str, Statistics]:
        options, opened = self._options, self.opened
        if options.stats_file is not None and self.foreign:
            return borrowed_stats.borrowed(self.foreign, opened, self._wanted)
        if options.stats_file is not None:
            columns = self._columns, self._column_names
            return load_stats(options.stats_file, self._described, self._steps_if_known, *columns)
        if options.stats_dir is not None:
            needs_all = LATENT in self.modes or not opened.chain().touches.isdisjoint(self._wanted)
            opened = opened.elsewhere(options.stats_dir, "stats_dir", needs_all)
        episodes = self.fitted_on if opened is self.opened else np.arange(len(opened.data.ids))
        stats = _OnDemand(self._shared or partial(_describe, opened, episodes, self.modes))
        for name in self._wanted:
            if name in self.modes or name in opened.data.features:
                _ = stats[name]
        return stats

    @property
    def _wanted(self) -> list[str]:
        return [STATE, ACTION, *self.modes]

    def _compare_with_data(self, name: str, theirs: Statistics) -> None:
        # Data that only tests has nothing to be fitted on.
        episodes = self.split["train"] if len(self.split["train"]) else self.indices("predict")
        ours, label = (
            _describe(self.opened, episodes, self.modes, name),
            self.opened.features[name].label,
        )
        skip = Scaling.of(name, self.modes[name]).skip
        borrowed_stats.warn_if_far_outside(self._named, name, theirs, ours, label, skip)

    def _steps_if_known(self, name: str) -> list[Any] | None:
        return self.opened.steps_of(name) if name in self.opened.data.features else None

    def _own_stats_of(self, name: str) -> Statistics:
        own = self._own_stats()
        if name not in own and not isinstance(own, _OnDemand):
            fix = "Correct `normalize`, or take statistics from elsewhere."
            raise mismatch(self._named, "statistics", f"those of {name!r}", list(own), fix)
        return own[name]

    def _refitted(self, name: str, then: list[Any], now: list[Any]) -> Statistics:
        was, is_now = ([spelled(record) for record in records] for records in (then, now))
        found = "the same with other code or settings" if was == is_now else is_now
        if name in self.modes and not self._options.allow_data_change:
            fix = (
                "Use training's transforms and encoder, or set allow_data_change=True to fit anew."
            )
            raise mismatch("checkpoint", f"statistics of {name!r}", f"the steps {was}", found, fix)
        message = (
            f"The checkpoint's statistics of {name!r} followed {was}, not {found}: fitted anew."
        )
        warnings.warn(message, stacklevel=2)
        return self._own_stats_of(name)


def _describe(
    opened: OpenedData, episodes: np.ndarray, modes: Mapping[str, Any], name: str
) -> Statistics:
    """No method, since a circle of references would keep a dropped feed's files open."""
    per_step = Scaling.of(name, modes.get(name, {})).per_step
    return describe_steps(
        opened.data.cache, [populations(opened, episodes, name, per_step)], per_step
    )


class _OnDemand(dict[str, Statistics]):
    def __init__(self, compute: Callable[[str], Statistics]) -> None:
        super().__init__()
        self._compute = compute

    def __missing__(self, name: str) -> Statistics:
        return self.setdefault(name, self._compute(name))
