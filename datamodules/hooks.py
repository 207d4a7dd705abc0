"""What every robofeed DataModule shares: Lightning's hooks, handed on to a feed."""

import difflib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule

from ..episodes import Feature
from ..episodes.errors import suggestion
from ..pipeline import Feed, MixedFeed
from ..pipeline.loading.host import Host
from ..pipeline.options import Options, accepted
from ..transforms import Normalizer
from ..transforms.checkpoints import only_state, read_checkpoint, state_to_adopt, states_in
from . import arguments

_TUNERS_FILES = (".lr_find_", ".scale_batch_size_")
_HOW_TO_LOAD = ("map_location", "hparams_file", "weights_only")

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    _EitherLightning = LightningDataModule
else:
    import pytorch_lightning

    class _EitherLightning(LightningDataModule, pytorch_lightning.LightningDataModule):
        """The Trainer of the old package accepts only its own DataModule class."""


class RobotDataModule(_EitherLightning, ABC):
    """Holds options as attributes, and a feed that follows them.

    Args:
        batch_size: Samples in a training batch, per rank.
        val_batch_size: The same for validation, test and prediction. Default: `batch_size`.
        batches_per_epoch: A fixed length for an epoch. Default: one pass over the data.
        seed: Decides the order and every other random choice, except the split.
        num_workers: Loader processes. Default: none, since threads are faster, unless transforms
            other than robofeed's have to run and there are cores to spare.
        num_threads: Threads that read, decode and augment, counting the caller's, which joins in
            while it waits. Default: this rank's cores, up to 16; one in each worker process.
        pin_memory: As in torch. Default: on for images, when training on CUDA.
        prefetch_factor: Batches that are read ahead during the training step. Default: 1, or 2
            for each worker. With 0, threads read a batch only when it is asked for.
        persistent_workers: As in torch, when there are workers.
        allow_data_change: Go on from a checkpoint although the data, the seed, the transforms or
            the normalization has changed. Episodes that it knows keep their split.
        device: Give batches on this device, or with `auto` on the Trainer's. Images travel as
            uint8 and get their transforms there, beside the training step.
        resident: Keep the data on the device, and gather batches there. Default: no, but for
            `stitched` with a `device`.
        decode_on_device: Send JPEG bytes, and decode them on the device.
        shuffle_window: Shuffle within so many episodes at a time on each node, so that data in a
            bucket or on a slow disk is fetched once a pass. Default: over all episodes.
    """

    _kept_apart: Mapping[str, Any] = {}

    def __init__(
        self,
        *,
        batch_size: int = 32,
        val_batch_size: int | None = None,
        batches_per_epoch: int | None = None,
        seed: int = 42,
        num_workers: int | None = None,
        num_threads: int | None = None,
        pin_memory: bool | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
        allow_data_change: bool = False,
        device: str | None = None,
        resident: bool | None = None,
        decode_on_device: bool = False,
        shuffle_window: int | None = None,
    ) -> None:
        super().__init__()
        self._set_newer_options(device=device, resident=resident, decode_on_device=decode_on_device)
        self.batch_size, self.val_batch_size = batch_size, val_batch_size
        self.batches_per_epoch, self.seed = batches_per_epoch, seed
        self.num_workers, self.num_threads = num_workers, num_threads
        self.pin_memory, self.prefetch_factor = pin_memory, prefetch_factor
        self.persistent_workers, self.allow_data_change = persistent_workers, allow_data_change
        self._set_newer_options(shuffle_window=shuffle_window)
        self._subclass_arguments = arguments.of_subclass(self)
        self._set_later: set[str] = set()
        self._restored_from: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        is_option = name in arguments.our_names(type(self))
        if name[0] != "_" and "_restored_from" in vars(self):
            self._note_attribute(name, is_option)
        super().__setattr__(name, accepted(name, value) if is_option else value)

    @property
    @abstractmethod
    def feed(self) -> Feed | MixedFeed:
        """What does the work. It is a new one once an option has changed."""

    @property
    def episodes(self) -> list[str]:
        """All ids in natural order, in a mixture as `<dataset>/<id>`. `episode_index` points here."""
        return self.feed.episodes

    @property
    def train_episodes(self) -> list[str]:
        """The ids of the episodes that train."""
        return self.feed.train_episodes

    @property
    def val_episodes(self) -> list[str]:
        """The ids of those that are held out for validation."""
        return self.feed.val_episodes

    @property
    def test_episodes(self) -> list[str]:
        """The ids of those that are held out for testing."""
        return self.feed.test_episodes

    @property
    def features(self) -> dict[str, Feature]:
        """Everything that a collator can ask for, with a step's shape and dtype."""
        return self.feed.features

    @property
    def state_dim(self) -> int:
        """The width of the state, after any transform, or 0 if there is none."""
        return self.feed.state_dim

    @property
    def action_dim(self) -> int:
        """The width of one step's action, after any transform, or 0 if there is none."""
        return self.feed.action_dim

    @property
    def normalizer(self) -> Normalizer:
        """What the loaders normalize with. Its `unnormalize` takes predictions back."""
        return self._restored_feed.normalizer

    @property
    def hparams(self) -> Any:
        """The options as plain data, unless a subclass saves hyperparameters of its own."""
        hparams = super().hparams
        if hasattr(self, "_hparams_name"):
            return _without_secrets(hparams)
        hparams.update(arguments.to_plain(self._arguments()))
        return _Hyperparameters(hparams, self)

    @property
    def hparams_initial(self) -> Any:
        """What loggers get."""
        return _without_secrets(super().hparams_initial)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *given: Any, **options: Any) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        """As Lightning's. An option that is no plain data, such as an encoder, must be passed."""
        checkpoint = read_checkpoint(checkpoint_path)
        stored = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
        if cls.__qualname__ in checkpoint or not (states := states_in(checkpoint)):
            rebuilt = arguments.objects_among(stored, options, RobotDataModule, checkpoint_path)
            module = super().load_from_checkpoint(checkpoint_path, *given, **rebuilt, **options)
            later = checkpoint.get(cls.__qualname__, {}).get("attributes", {})
            later |= arguments.objects_among(later, options, RobotDataModule, checkpoint_path)
            for name in later.keys() - options.keys():
                setattr(module, name, later[name])
            return module
        # Another class saved it, whose own options mean nothing here.
        shared = {name: stored[name] for name in arguments.all_names(cls) if name in stored}
        shared |= arguments.objects_among(shared, options, RobotDataModule, checkpoint_path)
        module = cls(**shared | {k: v for k, v in options.items() if k not in _HOW_TO_LOAD})
        module.load_state_dict(only_state(states, checkpoint_path))
        return module

    def prepare(self, executor: Executor | None = None) -> None:
        """Do all that a first start would, as tasks on `executor`, or else in this process."""
        self.feed.prepare(executor)

    def export(
        self, path: str | Path, version: str = "v3.0", fps: float | None = None, **options: Any
    ) -> Path:
        """Write the chosen episodes as a LeRobot dataset. The options are those of `Feed.export`."""
        return self.feed.export(path, version, fps, **options)

    def teardown(self, stage: str | None = None) -> None:
        self._restored_from = None  # The next run may find another checkpoint at that path.

    def train_dataloader(self) -> Any:
        """Shuffled, augmented batches. Every iteration goes on where the last one stopped."""
        return self._restored_feed.train_dataloader(self.trainer)

    def val_dataloader(self) -> Any:
        """Every validation sample once, the same each time."""
        return self._restored_feed.val_dataloader(self.trainer)

    def test_dataloader(self) -> Any:
        """Every test sample once, the same each time."""
        return self._restored_feed.test_dataloader(self.trainer)

    def predict_dataloader(self) -> Any:
        """Every sample of every episode once, in order, without augmentation."""
        return self._restored_feed.predict_dataloader(self.trainer)

    def state_dict(self) -> dict[str, Any]:
        """Plain, versioned data, which loads under `weights_only=True`."""
        later = arguments.to_plain(self._values_of(sorted(self._set_later)))
        return self.feed.state_dict() | ({"attributes": later} if later else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        path = self._trainers_checkpoint
        # A tuner only undoes its trial steps, so its statistics must not bind later options.
        if path and Path(path).name.startswith(_TUNERS_FILES) and Path(path).exists():
            self.feed.go_back_to(state_dict)
        else:
            self.feed.load_state_dict(state_dict)
        self._restored_from = path

    def adopt_checkpoint(self, path: str | Path) -> None:
        """Take a checkpoint's robofeed state, whichever class saved it. Warns if it has none."""
        if (state := state_to_adopt(path)) is not None:
            self.load_state_dict(state)

    @property
    def _restored_feed(self) -> Any:
        # Lightning hands state only to a class of the same name. Another format, or a subclass,
        # would normalize with statistics that the model has never seen.
        if (path := self._trainers_checkpoint) and path != self._restored_from:
            self.adopt_checkpoint(path)
            self._restored_from = path
        return self.feed

    @property
    def _trainers_checkpoint(self) -> Any:
        return getattr(Host(self.trainer).trainer, "ckpt_path", None)

    def _set_newer_options(self, **options: Any) -> None:
        for name, value in options.items():
            if name not in arguments.claimed_names(type(self)):
                vars(self)[name] = None if value is None else accepted(name, value)
            elif value is not None:
                self._kept_apart = {**self._kept_apart, name: accepted(name, value)}

    def _note_attribute(self, name: str, is_option: bool) -> None:
        if name in arguments.claimed_names(type(self)) and name not in self._kept_apart:
            warnings.warn(
                f"{type(self).__name__} has an attribute {name!r} of its own. For robofeed's option "
                "of that name, pass it to super().__init__.",
                stacklevel=3,
            )
        elif self._subclass_arguments is not None:
            # Its constructor's arguments will not bring this back.
            if is_option and arguments.of_subclass(self) is None:
                self._set_later = {*self._set_later, name}
        elif not (is_option or hasattr(type(self), name) or name in vars(self)):
            options = [*Options.names(), *arguments.our_names(type(self))]
            if not arguments.is_subclass(type(self)) and difflib.get_close_matches(
                name, options, 1, 0.85
            ):
                near = suggestion(name, arguments.our_names(type(self)))
                warnings.warn(
                    f"{name!r} is no option of {type(self).__name__}, and does nothing.{near}",
                    stacklevel=3,
                )

    def _values_of(self, names: Iterable[str]) -> dict[str, Any]:
        ours, apart = arguments.our_names(type(self)), self._kept_apart
        given = (name for name in names if name in ours or name in apart)
        return {name: apart[name] if name in apart else getattr(self, name) for name in given}

    def _arguments(self) -> dict[str, Any]:
        if self._subclass_arguments is not None:
            return self._subclass_arguments
        return self._values_of(arguments.our_names(type(self)))


def _without_secrets(hparams: Any) -> Any:
    """Those that a subclass has saved. They stay the same object, unless they hold a secret."""
    if "storage_options" not in repr(hparams):
        return hparams
    return AttributeDict(arguments.without_secrets(hparams))


class _Hyperparameters(AttributeDict):
    """Lightning's users set an option through `hparams` too."""

    def __init__(self, stored: Any, module: RobotDataModule) -> None:
        super().__init__(stored)
        vars(self).update(_stored=stored, _module=module)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._stored[name] = value
        if name in arguments.our_names(type(self._module)):
            setattr(self._module, name, value)

    def update(self, *given: Any, **named: Any) -> None:
        for name, value in dict(*given, **named).items():
            # An option that is given back as it was read may be an object's plain record.
            if type(value) is not type(self.get(name, ...)) or value != self[name]:
                self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeDict, (dict(self),)
