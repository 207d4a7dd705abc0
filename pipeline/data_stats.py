"""A dataset's statistics: fitted, restored, or taken from a file, a folder or another dataset."""

import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..episodes import ACTION, LATENT, STATE
from ..episodes.cached import cached
from ..episodes.errors import mismatch
from ..transforms import FeatureTransform, Normalizer
from ..transforms.foreign_stats import Foreign
from ..transforms.scaling import NEEDS, OWNERS, Scaling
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
from .data_split import DataSplit
from .differences import steps_when_saved
from .opened_data import OpenedData
from .options import Options
from .populations import populations


class Shared(NamedTuple):
    """What a mixture gives a dataset in place of its own statistics.

    Attributes:
        normalizer: Gives the one that the mixture hands out, or None if that is this dataset's.
    """

    statistics: Callable[[str], Statistics]
    normalizer: Callable[[], Normalizer | None]


class DataStats:
    """A function of the split and the options. Each part is computed once.

    A model may hold the normalizer and load other statistics into it. So where one would come out
    as that of the feed before, or of the dataset that a mixture shares it with, it is that object.
    """

    def __init__(self, split: DataSplit, options: Options, shared: Shared | None) -> None:
        self._split, self._options, self._shared = split, options, shared
        self.opened, self._restored = split.opened, split.restored
        self._carried_stats = split.carried.stats if split.carried else None
        self._earlier: Normalizer | None = None

    def go_on_from(self, before: "DataStats", is_apart: bool = False) -> None:
        """A feed that lives on beside the one before gets only a copy of what was loaded."""
        if before._restored is self._restored and before._named == self._named:
            held = vars(before).get("normalizer", before._earlier)
            if is_apart:
                held = deepcopy(held) if held and held.loaded else None
            self._earlier = held

    @cached
    def foreign(self) -> Foreign | None:
        """Another project's statistics, from `stats_file` or by way of the checkpoint."""
        if self._options.stats_file is not None:
            return load_foreign(self._options.stats_file, self.opened.recorded.name)
        then = self._restored["processor"]["normalizer"] if self._restored else {}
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
    def by_feature(self) -> dict[str, Statistics]:
        stats = _OnDemand(self._own_stats_of)
        if self._carried_stats:
            stats.update(self._carried_stats)
            return stats
        if self._restored is None:
            return self._own_stats()
        stats.update(restored := from_plain(self._restored["stats"]))
        if self._named and (found := first_difference(restored, self._own_stats())):
            fix = "Drop the option to go on with the checkpoint's, or start a new run."
            raise mismatch(self._named, "statistics", "those of the checkpoint", found, fix)
        for name in filter(self.opened.data.features.__contains__, restored):
            then = steps_when_saved(self._restored, name, now := self.opened.steps_of(name))
            if lists_differ(then, now):
                stats[name] = self._refitted(name, then, now)
        for name in self.modes:
            _ = stats[name]
        return stats

    @cached
    def normalizer(self) -> Normalizer:
        own = self.normalizer_of(self.by_feature)
        for held in self._held():
            if _stands_for(held, own):
                held.features = list(dict.fromkeys([*(held.features or ()), *self._names]))
                return held
        if self._earlier and self._earlier.loaded:
            warnings.warn(
                "The statistics that came with the model's weights no longer fit the options, so "
                "the data's own apply. Give the model the new `normalizer`.",
                stacklevel=2,
            )
        return own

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
    def in_force(self) -> dict[str, Statistics]:
        """A model that holds the normalizer may have loaded others into it."""
        is_held = "normalizer" in vars(self) or any(held.loaded for held in self._held())
        for name in self.normalizer.loaded if is_held else ():
            self.by_feature[name] = {**self.by_feature[name], **self.normalizer.stats[name]}
        return self.by_feature

    def known(self) -> Mapping[str, Statistics] | None:
        """Those that are at hand without fitting any."""
        return ("by_feature" in vars(self) and dict(self.in_force)) or self._carried_stats

    @property
    def stored_normalizer(self) -> Normalizer:
        ranges = self.opened.recorded.stored_ranges.items()
        stats = {n: {"min": np.array(low), "max": np.array(high)} for n, (low, high) in ranges}
        return Normalizer(stats, dict.fromkeys(stats, "min_max"), "dppo", self._names)

    def is_per_step(self, name: str) -> bool:
        return Scaling.of(name, self.modes.get(name, {})).per_step

    def training_steps(self, name: str) -> list[Population]:
        return populations(self.opened, self._split.fitted_on, name, self.is_per_step(name))

    def save(
        self, stats: dict[str, Statistics], path: str | Path, style: str | None = None
    ) -> None:
        if style is not None:
            borrowed_stats.save_as(
                path, style, self.opened, stats, self.normalizer, self._split.fitted_on
            )
            return
        if not is_act_file(path):
            content = self.to_plain(stats) | {"after": self._described, "columns": self._columns}
            content |= {"names": names} if (names := self._column_names) else {}
            content |= {"offsets": offsets} if (offsets := self._offsets) else {}
            formula = (
                {"floors": self.foreign.owner, "modes": self.normalizer.entries}
                if self.foreign
                else {}
            )
            write_stats_json(path, content | formula)
            return
        data, last = self.opened.data, int(self._split.indices("train")[-1])
        for name in (STATE, ACTION):
            data.feature(name, "ACT's statistics file")
        write_act_stats(path, stats, data.read(STATE, last))

    def to_plain(self, stats: Mapping[str, Statistics]) -> dict[str, Any]:
        """The statistics, and the records of what each was fitted after."""
        known = filter(self.opened.data.features.__contains__, stats)
        return {"stats": to_plain(stats), "steps": {n: self.opened.steps_of(n) for n in known}}

    def _held(self) -> list[Normalizer]:
        return list(filter(None, [self._shared and self._shared.normalizer(), self._earlier]))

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
    def _offsets(self) -> dict[str, list[int]]:
        """The windows of the features whose statistics depend on them."""
        chain, data = self.opened.chain(), self.opened.data
        names = {n for n in self.modes if self.is_per_step(n) or chain.only([n]).needs}
        windows = self._options.collate.windows(data).values() if names else ()
        return {n: list(map(int, w.offsets)) for w in windows for n in w.features if n in names}

    @property
    def _described(self) -> list[str]:
        return [repr(t) for t in self._options.transforms if isinstance(t, FeatureTransform)]

    def _own_stats(self) -> dict[str, Statistics]:
        options, opened = self._options, self.opened
        if options.stats_file is not None and self.foreign and self.foreign.is_theirs:
            return borrowed_stats.borrowed(self.foreign, opened, self._wanted)
        if options.stats_file is not None:
            columns = self._columns, self._column_names, self._offsets
            return load_stats(options.stats_file, self._described, self._steps_if_known, *columns)
        if options.stats_dir is not None:
            needs_all = LATENT in self.modes or not opened.chain().touches.isdisjoint(self._wanted)
            opened = opened.elsewhere(options.stats_dir, "stats_dir", needs_all)
        episodes = (
            self._split.fitted_on if opened is self.opened else np.arange(len(opened.data.ids))
        )
        own = partial(_describe, opened, episodes, self.modes)
        stats = _OnDemand(self._shared.statistics if self._shared else own)
        for name in self._wanted:
            if name in self.modes or name in opened.data.features:
                _ = stats[name]
        return stats

    @property
    def _wanted(self) -> list[str]:
        return [STATE, ACTION, *self.modes]

    def _compare_with_data(self, name: str, theirs: Statistics) -> None:
        # Data that only tests has nothing to be fitted on.
        episodes = self._split.indices("train" if len(self._split.by_side["train"]) else "predict")
        ours = _describe(self.opened, episodes, self.modes, name)
        label = self.opened.features[name].label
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


def _stands_for(held: Normalizer, own: Normalizer) -> bool:
    """Whether they are the same, apart from values that were loaded."""
    first, second = (
        (each.entries, each.floors, each.fitted_after["after"]) for each in (held, own)
    )
    if first != second:
        return False
    for name, stats in own.stats.items():
        if lists_differ(*(each.fitted_after["steps"][name] for each in (held, own))):
            return False
        for kind in NEEDS[own.modes[name]] if name in held.loaded else stats:
            then, now = held.stats[name].get(kind, np.empty(0)), stats[kind]
            if then.shape != now.shape or not (name in held.loaded or np.all(then == now)):
                return False
    return True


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
