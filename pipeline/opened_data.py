"""A dataset as its options leave it: the episodes, the chain, and the collator's plan."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..episodes import LATENT, DatasetError, Draws, Feature, Reader
from ..episodes.cached import cached
from ..episodes.garbage import collection_paused
from ..episodes.outages import outages_raised
from ..episodes.selection import Opened, Selection
from ..episodes.wishes import Wishes
from ..formats.registry import other_format_hint
from ..formats.source import Roots, Source
from ..storage import Cache, EpisodeStore
from ..storage.broken import broken_episodes
from ..storage.default_task import WithDefaultTask
from ..storage.frame_cache import Threads, with_cached_frames
from ..storage.sizing import FittedStore, Sizing
from ..storage.trimmed import shifted
from ..transforms import Reorient
from ..transforms.arrangement import Arrangement, for_real_cameras
from ..transforms.chain import Chain, compile_chain
from ..transforms.encoding import encoder_record, glance_at, weights_digest
from ..transforms.flow import Flow
from ..transforms.idle import IdleFilter
from ..transforms.image_steps import ImageDtype, Resize
from ..transforms.storing import to_stored
from ..transforms.value_steps import Change
from . import model_shapes
from .batching.resident import copy_to_device
from .batching.sample_plan import SamplePlan
from .choosing.chooser import Chooser
from .choosing.table import Table
from .differences import content_record
from .embedding import Embedder, goal_feature
from .idle_options import check_keys, check_names, check_shift, check_used
from .loading.host import usable_cores
from .loading.threads import in_turn, later
from .options import Options
from .packed_records import MOST_PLAIN_EPISODES

log = logging.getLogger(__name__)

_MOST_DECODING_THREADS = 16


class Recipe(NamedTuple):
    """All that it takes to open a dataset again, in another process too."""

    source: Source
    options: Options
    option: str
    column_names: Mapping[str, list[str]] | None
    among: Collection[str] | None
    cache: Cache


class OpenedData:
    """Each part is worked out when it is first asked for. None depends on the split or a checkpoint."""

    def __init__(
        self,
        source: Source,
        options: Options,
        option: str = "root",
        column_names: Mapping[str, list[str]] | None = None,
        among: Collection[str] | None = None,
        cache: Cache | None = None,
    ) -> None:
        self._given_cache = self._stores_cache = cache
        self._column_names, self._among, self.chooser = column_names, among, Chooser(options)
        self._source, self._options, self._option = source, options, option
        self._embedded_by: tuple[list[Any], str] | None = None
        self._on_device: dict[torch.device, dict[str, torch.Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": {}}

    @property
    def recipe(self) -> Recipe:
        chosen = self._column_names, self._among
        cache = self._stores_cache or self._cache_after(self.readers())
        return Recipe(self._source, self._options, self._option, *chosen, cache)

    @property
    def is_open(self) -> bool:
        return "candidates" in vars(self)

    def readers(self) -> list[Reader]:
        """New ones, which have opened no episode."""
        readers = self._source.readers(self._cache, self._option, self._options.storage_options)
        self._cache_after(readers)
        cameras = model_shapes.cameras_to_read(self._options)
        wishes = Wishes(self._options.keys or {}, cameras, self._options.skip_broken)
        for reader in readers:
            reader.wishes = wishes
        return readers

    @cached
    @collection_paused()
    def candidates(self) -> EpisodeStore:
        """The chosen episodes, before `skip_broken` has looked at their arrays."""
        readers = self.readers()
        with _with_the_true_cause(readers):
            return self._store(readers, self.selection(readers))

    @cached
    @collection_paused()
    def recorded(self) -> EpisodeStore:
        """The chosen episodes as they are stored."""
        data = self.candidates
        readers, selection = data.readers, self.selection(data.readers)
        try:
            with _with_the_true_cause(readers):
                # Leaving some out may let others in under `max_episodes`.
                while selection.skip_broken and (
                    broken := broken_episodes(data, self.features_in_use(data))
                ):
                    selection = replace(selection, broken=data.skipped | broken)
                    data = self._store(readers, selection)
            self.chooser.check_labels(readers, data.ids)
        except BaseException:
            vars(self).pop("candidates", None)  # Another try looks at the files anew.
            raise
        if data.skipped:
            reasons = "\n".join(data.skipped.values())
            log.warning("Skipped %d broken episodes:\n%s", len(data.skipped), reasons)
        return data

    @cached
    def table(self) -> Table:
        return self.chooser.table(self.recorded)

    @cached
    def shifted(self) -> EpisodeStore:
        data, text = self.recorded, self._options.default_task
        return shifted(data if text is None else WithDefaultTask(data, text), self._options.shift)

    @cached
    def sizing(self) -> Sizing:
        return model_shapes.sizing_of(self._options, self.recorded)

    @cached
    def framed(self) -> EpisodeStore:
        """The same behind the frame cache."""
        data, options = self.shifted, self._options
        check_names(data, self.transforms, options.encoder is not None)
        if self.sizing and self.sizing.how != "stretch":
            data = FittedStore(data, self.sizing)
        if options.cache_frames:
            as_jpeg, threads = options.cache_frames == "jpeg", _threads(options.num_threads)
            data = with_cached_frames(data, self.sizing, as_jpeg, threads)
        return data

    @cached
    def embedded(self) -> EpisodeStore:
        """The same behind the encoder."""
        data, options = self.framed, self._options
        if options.encoder is not None:
            # A transform of the embedded goal runs on its embedding.
            goal = goal_feature(data) if options.embed_goal else None
            chain = self._chain_on(data).edited(
                Change, lambda s: replace(s, touches=s.touches - {goal})
            )
            self._embedded_by = glance_at(options.encoder), weights_digest(options.encoder)
            embedder = Embedder(data, options.encoder, chain, options.encoder_batch_size)
            data = embedder.embedded(options.embed_goal)
        return data

    @cached
    def data(self) -> EpisodeStore:
        """The same behind `TrimIdle`."""
        data = self.embedded
        for each in self._idle_filters:
            data = each.trimmed(data)
        return data

    @cached
    def transforms(self) -> list[Any]:
        """The option, after the turn that the format asks for. The robot's frames need that too."""
        turn: Any = self.recorded.traits.orientation
        return [*([Reorient(turn)] if turn else []), *self._resolved(self._options.transforms)]

    @cached
    def eval_transforms(self) -> list[Any]:
        return self._resolved(self._options.eval_transforms)

    @cached
    def arrangement(self) -> Arrangement:
        options, data = self._options, self.data
        if not (options.pad_to or options.camera_slots or options.collate.defaults()):
            return Arrangement()
        read = [
            name for window in options.collate.windows(data).values() for name in window.features
        ]
        return model_shapes.arrangement_of(options, self.features, read, data.where)

    @cached
    def plan(self) -> SamplePlan:
        plan = SamplePlan(self.data, self._options.collate, self._idle_filters)
        check_keys(self.data, plan.features)
        check_shift(self.data, self._options.shift or (), self._options.collate)
        plan.arrangement = self.arrangement
        return plan

    @cached
    def features(self) -> dict[str, Feature]:
        """What a collator can ask for. Numbers that it reads have the shape that the chain gives."""
        features, chain = dict(self.data.features), self.chain()
        changed = {name for name in chain.touches if name in features and features[name].is_numeric}
        for window in self._options.collate.windows(self.data).values() if changed else ():
            for name in changed.intersection(window.features):
                given = self._first_sample(chain.only([name]), name, window.offsets)
                dtype = str(given.dtype).removeprefix("torch.")
                shape, stored = tuple(given.shape[2:]), features[name]
                names = stored.names if shape == stored.shape else None
                features[name] = replace(stored, shape=shape, dtype=dtype, names=names)
        return features

    @cached
    def content(self) -> dict[str, Any]:
        return content_record(self.data, self.plan.features)

    def record_content_if_large(self) -> None:
        """Its checksums take seconds, which would otherwise hold up the first checkpoint."""
        if len(self.data.ids) > MOST_PLAIN_EPISODES:
            _ = self.content

    @cached
    def records(self) -> list[dict[str, Any]]:
        return list(map(to_stored, self.transforms))

    @cached
    def encoder_record(self) -> dict[str, Any] | None:
        encoder, data = self._options.encoder, self.recorded
        goal = goal_feature(data) if self._options.embed_goal else None
        how = {"stacks_cameras": data.traits.has_view_axis, "goal": goal}
        return None if encoder is None else encoder_record(encoder) | how

    def edited_encoder(self) -> str | None:
        """A message, if the encoder's weights have changed since it embedded the data."""
        if (encoder := self._options.encoder) is None or self._embedded_by is None:
            return None
        glance, weights = self._embedded_by
        if glance_at(encoder) == glance or weights_digest(encoder) == weights:
            return None
        return "encoder: its weights have changed since it embedded the data. Set the option again."

    def chain(self, augment: Sequence[Any] = ()) -> Chain:
        """The steps between `data` and normalization."""
        self._check_names(augment)
        return self._chain_on(self.data, augment)

    def check_used(self, augment: Sequence[Any]) -> None:
        """Refuse, or point out, transforms that no batch would pass."""
        self._check_names(augment)
        used = {*self.plan.features, *self.embedded_from(self.plan.features)}
        check_used(self._chain_on(self.shifted, augment), used, self._options.collate)

    def _check_names(self, augment: Sequence[Any]) -> None:
        check_names(self.shifted, self._resolved(augment), self._options.encoder is not None)

    def steps_of(self, name: str) -> list[dict[str, Any]]:
        """Records of all that changes a feature's values before they are normalized."""
        chain, encoder = self.chain().only([name]), self.encoder_record
        if sources := self.embedded_from([name]):
            chain = self._chain_on(self.shifted).only(sources).then(*chain.steps)
        resized = (
            s.size_of(n) for s in chain.steps if isinstance(s, Resize) for n in sorted(s.touches)
        )
        how = {} if self.sizing.how == "stretch" else {"resize": self.sizing.how}
        sizes = [{"size": list(size)} | how for size in dict.fromkeys(resized) if size]
        records = dict(zip(map(id, self.transforms), self.records, strict=True))
        return [
            *({"class": "image_size", "options": size} for size in sizes),
            *(records[id(transform)] for transform in chain.runs),
            *([encoder] if encoder and name in (LATENT, encoder["goal"]) else []),
        ]

    def features_in_use(self, data: EpisodeStore) -> list[str]:
        own = self._source.in_use
        return own(data) if own else self._options.features_in_use(data)

    def readable_episodes(self) -> EpisodeStore:
        readers = self.readers()
        return self._store(readers, replace(self.selection(readers), skip_broken=True))

    def elsewhere(self, roots: Roots, option: str, with_pictures: bool) -> "OpenedData":
        """All episodes of other roots, read in the same way."""
        options = replace(
            self._options, include=None, exclude=None, max_episodes=None, skip_broken=False
        )
        options = replace(options, labels=None, where=None, lent=None, pad_to=None)
        if not with_pictures:
            trims = self._idle_filters
            shift = {
                n: s for n, s in (options.shift or {}).items() if n not in self.recorded.cameras
            }
            options = replace(options, shift=shift, camera_slots=None, image_size=None, resize=None)
            options = replace(options, cameras=[], transforms=trims, encoder=None, embed_goal=False)
        return OpenedData(self._source.at(roots), options, option, self.recorded.column_order.names)

    def on_device(self, device: torch.device) -> dict[str, torch.Tensor]:
        if device not in self._on_device:
            self._on_device.clear()
            self._on_device[device] = copy_to_device(self.plan, self.sizing, device)
        return self._on_device[device]

    def close(self) -> None:
        for tables in self._on_device.values():
            tables.clear()  # A Trainer keeps its loaders after its run.
        self._on_device = {}
        if self.is_open:
            self.candidates.close()

    @cached
    def _cache(self) -> Cache:
        options = self._options
        return self._given_cache or self._source.cache(options.cache_dir, options.cache_limit)

    @property
    def _idle_filters(self) -> list[Any]:
        return [each for each in self._options.transforms if isinstance(each, IdleFilter)]

    @property
    def image_dtype(self) -> ImageDtype:
        return self._options.image_dtype or self._options.collate.image_dtype

    def selection(self, readers: Sequence[Any]) -> Selection:
        # Without cameras, so that no video is looked at or fetched for an episode that then goes.
        to_judge = partial(self._store, readers, has_cameras=False)
        return self.chooser.sieving(replace(self._options.selection, among=self._among), to_judge)

    def _store(
        self, readers: Sequence[Any], selection: Selection | Opened, has_cameras: bool = True
    ) -> EpisodeStore:
        keys, cameras = (
            self._options.keys,
            model_shapes.cameras_to_read(self._options) if has_cameras else [],
        )
        cache = self._cache_after(readers)
        return EpisodeStore(readers, selection, keys, cameras, cache, self._column_names)

    def _cache_after(self, readers: Sequence[Reader]) -> Cache:
        """The first readers decide, before any use has changed them."""
        self._stores_cache = self._stores_cache or self._source.cache_after(readers, self._cache)
        return self._stores_cache

    def _chain_on(self, data: EpisodeStore, augment: Sequence[Any] = ()) -> Chain:
        transforms = [*self.transforms, *self._resolved(augment)]
        return compile_chain(data.features, self.sizing, self.image_dtype, transforms)

    def _resolved(self, transforms: Sequence[Any]) -> list[Any]:
        return for_real_cameras(transforms, model_shapes.slots_of(self._options))

    def embedded_from(self, names: Sequence[str]) -> list[str]:
        """The images that the encoder makes these features of."""
        if (encoder := self.encoder_record) is None:
            return []
        data, goal = self.recorded, encoder["goal"]
        is_picture = goal in names and data.features[goal].is_image
        return data.cameras * (LATENT in names) + [goal] * is_picture

    def _first_sample(self, chain: Chain, name: str, offsets: Sequence[int]) -> Any:
        def read(name: str, steps: Sequence[int]) -> Any:
            values = self.data.read(name, 0, np.clip(steps, 0, self.data.lengths[0] - 1))[None]
            return values if values.dtype == object else torch.from_numpy(values)

        draws = Draws(0, np.zeros(1, np.int64), 0)
        flow = Flow({0: read(name, offsets)}, {0: name}, draws, lambda _, other: read(other, [0]))
        chain.forward(flow)
        return flow.values[0]


@contextmanager
def _with_the_true_cause(readers: Sequence[Reader]) -> Iterator[None]:
    """What looks like broken data may be an outage of its store, or another format."""
    with outages_raised():
        try:
            yield
        except DatasetError as error:
            if hint := other_format_hint(readers):
                raise DatasetError(f"{error} {hint}") from error
            raise


def _threads(wanted: int | None) -> Threads | None:
    """All of a node's cores, since its other ranks wait while one fills the cache."""
    count = wanted or min(_MOST_DECODING_THREADS, usable_cores(local_ranks=1))
    return Threads(partial(_in_order, count - 1, 2 * count), 2 * count) if count > 1 else None


def _in_order(threads: int, ahead: int, tasks: Iterable[Callable[[], Any]]) -> Iterator[Any]:
    return in_turn((later(task, threads) for task in tasks), ahead)
