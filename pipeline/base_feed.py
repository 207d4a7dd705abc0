"""What a feed of one dataset and a mixture share: the four loaders and the place in the stream."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import ref

from ..episodes import DatasetError
from ..storage.episode_arrays import EpisodeArrays
from ..transforms import Normalizer
from ..transforms.checkpoints import (
    STATE_MARKER,
    STATE_VERSION,
    check_version,
    read_checkpoint,
    state_to_adopt,
    states_in,
)
from ..transforms.statistics import first_difference, from_plain
from .batching.batches import BatchDataset
from .batching.lane import Lane, Road
from .choosing.table import Table
from .exporting.export import export
from .exporting.options import ExportOptions
from .loading.fetching import Fetcher
from .loading.host import Host, Stage, calling_trainer
from .loading.loader import BatchLoader, Route, TrainLoader
from .loading.ranks import check_ranks_agree
from .loading.workers import ImageWork, crew_for, warn_if_shared_memory_is_short
from .options import Loading
from .order.lazy_order import LazyOrder
from .order.samplers import EvalSampler, ShardingSampler, TrainSampler
from .order.stream import Layout, Mark, Order, Progress
from .preparing.preparation import prepare
from .split_and_stats import SplitAndStats

SAMPLE_COUNT = "the number of samples"

OwnOptions = TypeVar("OwnOptions", bound=Loading)
Own = TypeVar("Own", bound="BaseFeed[Any]")


class BaseFeed(ABC, Generic[OwnOptions]):
    """Turns samples into loaders of finished batches. A loader's `trainer` is one that will run it."""

    def __init__(self, options: OwnOptions) -> None:
        self.options, self.progress = options, Progress()
        self.restored: Mapping[str, Any] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if "options" in vars(self) and name in self._option_names():
            raise DatasetError(
                f"{name}: a feed's options are fixed. Use `with_options({name}=...)`."
            )
        super().__setattr__(name, value)

    @property
    @abstractmethod
    def parts(self) -> list[SplitAndStats]:
        """Each dataset's split and statistics, as they are now."""

    @property
    @abstractmethod
    def normalizers(self) -> list[Normalizer]:
        """The one that each dataset's batches pass."""

    @property
    def episodes(self) -> list[str]:
        return self.ids("predict")

    @property
    def train_episodes(self) -> list[str]:
        return self.ids("train")

    @property
    def val_episodes(self) -> list[str]:
        return self.ids("val")

    @property
    def test_episodes(self) -> list[str]:
        return self.ids("test")

    @property
    def table(self) -> Any:
        """A pandas DataFrame with a row for each of `episodes`."""
        return self.plain_table().frame()

    @abstractmethod
    def plain_table(self) -> Table: ...

    @abstractmethod
    def refresh(self, stats: bool = False) -> list[str]:
        """Take in episodes that were recorded since, and give their ids. Build the loaders again.

        Known episodes keep their side, and the statistics stay unless `stats` is set. Every rank
        must call it.
        """

    @abstractmethod
    def ids(self, stage: Stage) -> list[str]: ...

    @abstractmethod
    def episode(self, id: str | int) -> EpisodeArrays:
        """One episode's arrays by feature name, after `keys` and `shift` and before any transform."""

    @abstractmethod
    def batches(self, stage: Stage, threads: int, host: Host) -> BatchDataset:
        """A stage's samples. With 0 threads, the caller's does the work."""

    @abstractmethod
    def image_work(self, stage: Stage) -> ImageWork: ...

    @abstractmethod
    def check_restored(self, stage: Stage, host: Host) -> None:
        """Refuse, or point out, batches that a restored model would take for something else."""

    def prepare(self, executor: Executor | None = None) -> None:
        """Do all that a first start would, as tasks on `executor`, or else in this process."""
        prepare(self.parts, executor)

    def export(
        self,
        path: str | Path,
        version: str = "v3.0",
        fps: float | None = None,
        *,
        features: Sequence[str] | None = None,
        split: str | None = None,
        codec: str = "h264",
        crf: int | None = None,
        executor: Executor | None = None,
    ) -> Path:
        """Write the chosen episodes as a LeRobot dataset, unnormalized, and give its folder.

        Args:
            path: A new or empty folder, or one in which the same export was stopped.
            version: `v3.0` or `v2.1`.
            fps: Steps per second, as a label. Default: the dataset's own.
            features: What to write beside the cameras and the task. Default: all that fits.
            split: Only the episodes of `train`, `val` or `test`.
            codec: `h264`, `av1`, or `png` for frames that come back exactly.
            crf: The video's quality: lower is better and larger.
            executor: Takes the work. Default: threads of this process.
        """
        options = ExportOptions(version, fps, features, split, codec, crf)
        return export(
            [part.opened for part in self.parts], self.plain_table, path, options, executor
        )

    def train_dataloader(self, trainer: Any = None) -> TrainLoader:
        """Shuffled, augmented batches. Every iteration goes on where the last one stopped."""
        host, options = Host(trainer), self.options
        batches = self.batches("train", self._threads("train", host), host)
        (order, lazy), length = self._orders(batches), options.batches_per_epoch
        sampler = TrainSampler(order, options.batch_size, host.placement, length, lazy)
        # A DataModule's own state holds the position.
        stateful = {} if host.trainer else {"save": self.state_dict, "load": self.load_state_dict}
        return TrainLoader(batches, self._route("train", batches, sampler, host, **stateful))

    def val_dataloader(self, trainer: Any = None) -> Any:
        """Every validation sample once, the same each time."""
        return self._eval_loader("val", Host(trainer))

    def test_dataloader(self, trainer: Any = None) -> Any:
        """Every test sample once, the same each time."""
        loader = self._eval_loader("test", Host(trainer))
        if not len(loader):
            warnings.warn("There are no test samples. Set `test_fraction`.", stacklevel=2)
        return loader

    def predict_dataloader(self, trainer: Any = None) -> Any:
        """Every sample of every episode once, in order, without augmentation."""
        return self._eval_loader("predict", Host(trainer))

    def state_dict(self) -> dict[str, Any]:
        """Plain, versioned data, which loads under `weights_only=True`."""
        stream = {name: int(value) for name, value in self.progress.now._asdict().items()}
        order = {"layout": self.progress.layout._asdict(), "settings": self._stream_settings()}
        return {STATE_MARKER: STATE_VERSION, "stream": stream} | order

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_version(state_dict)
        self.restored = state_dict
        self.go_back_to(state_dict)

    def go_back_to(self, state_dict: Mapping[str, Any]) -> None:
        """Take only a state's place in the stream."""
        layout = Layout(**state_dict.get("layout", {"is_lazy": False}))
        self.progress.restore(Mark(**state_dict["stream"]), layout)

    def adopt_checkpoint(self, path: str | Path) -> None:
        """Take a checkpoint's robofeed state, whichever class saved it. Warns if it has none."""
        if (state := state_to_adopt(path)) is not None:
            self.load_state_dict(state)

    def taking_over_from(self: Own, earlier: Own) -> Own:
        """Itself, from now on at the place of `earlier`, whose loaders may still be running."""
        self.progress = earlier.progress
        self.progress.latest_feed = ref(self)
        self.go_on_from(earlier)
        return self

    @abstractmethod
    def go_on_from(self, earlier: Any, is_apart: bool = False) -> None:
        """Keep the normalizers of `earlier` where they still fit, since a model may hold them."""

    def changes(self, beside_additions: bool = False) -> list[str]:
        """How the stream differs from the one that the restored state was saved with."""
        then = {"shuffle_window": None, **self.restored["settings"]} if self.restored else {}
        now = self._stream_settings()
        then = {k: v for k, v in then.items() if not (beside_additions and k == SAMPLE_COUNT)}
        return [f"{k} was {v} and is {now.get(k)}" for k, v in then.items() if now.get(k) != v]

    def _option_names(self) -> list[str]:
        return self.options.names()

    def _stream_settings(self) -> dict[str, Any]:
        """What the order of samples depends on, beside the data."""
        return {"seed": int(self.options.seed), "shuffle_window": self.options.shuffle_window}

    @abstractmethod
    def _orders(self, batches: Any) -> tuple[Order, LazyOrder]:
        """The same draws in two ways: laid out whole, and worked out as they are read."""

    def _segments(self, batches: Any) -> list[int]:
        return [len(batches)]

    def _threads(self, stage: Stage, host: Host) -> int:
        return crew_for(self.options, partial(self.image_work, stage), host.cores).threads

    def _road(self, stage: Stage, host: Host) -> Road | None:
        if not (target := self.options.target):
            return None
        crew = crew_for(self.options, partial(self.image_work, stage), host.cores)
        lane = Lane(host.device_named(target), pins=self.options.pin_memory is not False)
        return Road(lane, crew.workers > 0)

    def _eval_loader(self, stage: Stage, host: Host, batches: Any = None) -> BatchLoader:
        if batches is None:
            batches = self.batches(stage, self._threads(stage, host), host)
        size = self.options.val_batch_size or self.options.batch_size
        sampler = EvalSampler(self._segments(batches), size, host.placement)
        return BatchLoader(batches, self._route(stage, batches, sampler, host))

    def _route(
        self, stage: Stage, batches: BatchDataset, sampler: ShardingSampler, host: Host, **more: Any
    ) -> Route:
        options, work = self.options, partial(self.image_work, stage)
        workers, _, ahead = crew_for(options, work, host.cores)
        pins, prefetch = options.pin_memory, options.prefetch_factor or 2
        if options.target and not workers:  # Its lane pins what travels.
            pins = False
        elif pins is None:
            pins = work() != "none" and host.device.type == "cuda"
        if workers:
            batch_bytes = batches.sample_bytes * min(len(batches), sampler.batch_size)
            warn_if_shared_memory_is_short(batch_bytes, workers, prefetch)
        if batches.is_fetched:
            window = (options.shuffle_window or len(batches)) if stage == "train" else None
            sampler.fetched = Fetcher(batches, window, lag=ahead + workers * prefetch)
        sampler.on_begin = partial(self._begin, stage, host, self.parts)
        settings = {
            "num_workers": workers,
            "pin_memory": pins,
            "prefetch_factor": prefetch if workers else None,
            "persistent_workers": options.persistent_workers and workers > 0,
        }
        return Route(sampler, settings, options.seed, ahead, host.trainer is not None, **more)

    def _begin(
        self, stage: Stage, host: Host, built_on: list[SplitAndStats], sampler: ShardingSampler
    ) -> Progress:
        """Called as an iteration starts."""
        latest = self.progress.latest_feed and self.progress.latest_feed()
        if latest and latest.restored is not self.restored:  # An option was set, and then a state.
            latest._check_loader(stage, host, built_on)
            if isinstance(sampler, TrainSampler):
                latest._check_resuming()
        if not isinstance(sampler, TrainSampler):
            self._check_loader(stage, host, built_on)
            if not (host.trainer or self.restored):
                _warn_of_other_statistics(self.normalizers)
            return Progress()
        trainer = host.trainer if host.is_fitting else self._resuming_or_overfitting_caller()
        self._check_loader(stage, host, built_on)
        self.progress.follow(trainer, is_bare=not host.is_fitting)
        self._check_resuming()
        nodes = None
        if self.options.shuffle_window:
            nodes = min(sampler.nodes or host.nodes, sampler.placement()[1])
        start, sampler.layout = self.progress.begin(sampler.pace, nodes), self.progress.layout
        if nodes and (lanes := sampler.layout.lanes or 1) % nodes:
            warnings.warn(
                f"This run began on {lanes} node(s) and keeps that order, so some of these {nodes} "
                "fetch the same episodes. To deal them anew, resume with another `shuffle_window` "
                "and allow_data_change=True.",
                stacklevel=2,
            )
        sampler.start = Mark() if trainer and trainer.overfit_batches else start
        if (caller := calling_trainer()) and not caller.training:
            return Progress()  # Validating on the training data does not use it up.
        if host.is_fitting:
            check_ranks_agree(host.trainer, self)
        if caller and not trainer:
            self.progress.renumber(caller.fit_loop.epoch_loop.batch_progress.total.processed)
        return self.progress

    def _check_resuming(self, beside_additions: bool = False) -> None:
        if not (self.progress.resumes and (changes := "; ".join(self.changes(beside_additions)))):
            return
        if not self.options.allow_data_change:
            raise DatasetError(
                f"Expected the checkpoint's data, to resume exactly, found changes: {changes}. Set "
                "allow_data_change=True to go on anyway. To fine-tune, load only the model."
            )
        warnings.warn(f"Going on from a checkpoint with changes: {changes}.", stacklevel=2)
        # The run is not exact anyway, so its lanes may as well suit the nodes that it has now.
        self.progress.layout = self.progress.layout._replace(lanes=None)

    def _resuming_or_overfitting_caller(self) -> Any:
        trainer = calling_trainer()
        if trainer and trainer.ckpt_path and self.restored is None:
            states = states_in(read_checkpoint(trainer.ckpt_path))
            if len(states) == 1:  # Of several loaders' states, there is no telling which is ours.
                self.load_state_dict(states[0])
        return trainer if trainer and (trainer.ckpt_path or trainer.overfit_batches) else None

    def _check_loader(self, stage: Stage, host: Host, built_on: list[SplitAndStats]) -> None:
        """A state may be loaded after a loader is built, as Fabric's users do."""
        if (parts := self.parts) == built_on:
            return
        self.check_restored(stage, host)
        for then, now in zip(built_on, parts, strict=True):
            is_same_split = then.split.indices(stage).tolist() == now.split.indices(stage).tolist()
            stats = (part.stats.normalizer.stats for part in (then, now))
            if not is_same_split or first_difference(*stats):
                raise DatasetError(
                    "Expected a loader with the restored or refreshed split and statistics, found one "
                    "that was built before they were loaded. Build it afterwards, or give `fit` the "
                    "DataModule."
                )


def _warn_of_other_statistics(normalizers: list[Normalizer]) -> None:
    """Lightning hands a bare loader no state when it evaluates from `ckpt_path`."""
    if not ((trainer := calling_trainer()) and trainer.ckpt_path and trainer.state.fn != "fit"):
        return
    try:
        states = states_in(read_checkpoint(trainer.ckpt_path))
    except DatasetError:  # Lightning has loaded it, so it is in a strategy's own format.
        return
    datasets = [own for state in states for own in state.get("datasets", {"": state}).values()]
    trained = [from_plain(own["processor"]["normalizer"]["stats"]) for own in datasets]
    for normalizer in normalizers:
        if (found := [first_difference(own, normalizer.stats) for own in trained]) and all(found):
            warnings.warn(
                f"This loader normalizes otherwise than {trainer.ckpt_path} was trained: {found[0]}. "
                "Pass the DataModule, or call `adopt_checkpoint` before building the loader.",
                stacklevel=2,
            )
