"""The protocol that a format implements: files in, episodes out."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from .bulk import Bulk
from .cached import cached
from .features import Feature
from .pins import Pins
from .wishes import Overview, Wishes

log = logging.getLogger(__name__)

Split = Literal["train", "val", "test"]
KeyMap = dict[str, list[str]]
"""Feature names, each with the stored keys that are joined to form it."""


class Encoded(NamedTuple):
    """Image files, which may be padded. `is_bgr` if an image viewer would show them wrongly."""

    files: Sequence[bytes | bytearray]
    is_bgr: bool = False


class Span(NamedTuple):
    """A file's bytes from `start` up to `stop`."""

    path: Path
    start: int
    stop: int


@dataclass(slots=True)
class Episode:
    """What a reader knows about an episode without reading its steps.

    Attributes:
        id: Its path under the root, with its name or number inside a shared file.
        path: The file or folder that holds it, for messages.
        length: Its number of steps, which is that of its actions.
        arrays: What it holds, by stored key. Episodes that are alike should share one mapping.
        start: Its first row, where episodes lie end to end in shared arrays.
        source: The id of the episode that it is a copy of, whose split it must share.
        real_robot: Whether the format marks it as recorded on a real robot.
        unreadable: By stored key, an error message to raise only if that array is used.
    """

    id: str
    path: Path
    length: int
    arrays: Mapping[str, Feature]
    start: int = 0
    source: str | None = None
    real_robot: bool = False
    unreadable: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Traits:
    """What a format stores about a dataset as a whole.

    Attributes:
        name: The dataset's own name.
        fps: Steps per second.
        latent_scale: What models multiply the stored latents by.
        vocab_size: How many values a stored token can take.
        has_view_axis: False if the single camera is stored with no axis for cameras, and models
            that stack cameras should get it that way too.
        stored_ranges: For features that are served already scaled, each column's raw values that
            -1 and 1 stand for, as (lows, highs).
        orientation: The `Reorient` that frames need, whether they are stored or live.
    """

    name: str | None = None
    fps: float | None = None
    latent_scale: float = 1.0
    vocab_size: int | None = None
    has_view_axis: bool = True
    stored_ranges: Mapping[str, tuple[list[float], list[float]]] = field(default_factory=dict)
    orientation: str | None = None


class Reader(ABC):
    """Reads one root of one format. It must pickle, and `read` may run on several threads.

    The constructor's arguments after `root` are the format's own options.
    """

    key_prefixes: ClassVar[tuple[str, ...]] = ()
    """Parts of stored keys that users may leave out."""

    is_resident: ClassVar[bool] = False
    """Whether a `device` means by default that the data is kept there."""

    shares_arrays: ClassVar[bool] = False
    """Whether episodes with one `path` have the same `flat` and `files_of`. It is not inherited."""

    landmarks: ClassVar[tuple[str, ...]] = ()
    """Suffixes and names of files and arrays that are typical of it, for an unknown file's error."""

    wishes: Wishes = Wishes()
    """Set before any episode is listed or described."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.shares_arrays = vars(cls).get("shares_arrays", False)
        # A subclass's own `read` may change the frames, so the stored files must not stand for them.
        nearest = next(vars(c) for c in cls.__mro__ if {"read", "read_encoded"} & vars(c).keys())
        if "read_encoded" not in nearest:
            cls.read_encoded = Reader.read_encoded

    @cached
    def pins(self) -> Pins:
        """Its files as it first saw them."""
        return Pins()

    @cached
    def remarks(self) -> dict[str, str]:
        """By topic, what it has repaired or left out. `robofeed check` lists these."""
        return {}

    def remark(self, topic: str, message: str) -> None:
        """Log a warning, once for each topic."""
        if topic not in self.remarks:
            self.remarks[topic] = f"{self.root}: {message}"
            log.warning("%s", self.remarks[topic])

    @property
    def traits(self) -> Traits:
        return Traits()

    @classmethod
    @abstractmethod
    def recognizes(cls, root: Path) -> bool:
        """Whether `root` looks like this format, by a quick look."""

    @classmethod
    def without_root(cls, *_: Any, **__: Any) -> "Path | Reader | None":
        """A format whose data may lie elsewhere takes that as the first of these options."""
        return None

    @abstractmethod
    def list_episodes(self) -> Mapping[str, Split | None]:
        """Every episode id with its stored split, without opening an episode's own file."""

    @abstractmethod
    def describe(self, episode_id: str) -> Episode | None:
        """Open a listed episode. None if it turns out to be something else."""

    @abstractmethod
    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        """Give stored keys our names, by the format's convention.

        `chosen` holds the user's choices, which the result must include. A key that is left out
        is served under its own name.
        """

    @abstractmethod
    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        """Fill `out[i]` with step `steps[i]`. Steps may repeat.

        They lie inside the episode, or at `episode.length` if the array `has_final`.
        """

    @abstractmethod
    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        """JSON data that changes whenever what `read` gives for these episodes does."""

    def array_fingerprint(self, episodes: Sequence[Episode], key: str) -> object:
        """What one array follows from beside `fingerprint`. It is asked only if the array is used."""
        return None

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        """The files that an array is read from. A change to one during a run is an error."""
        return (episode.path,)

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        """The bytes that `read` needs of a seekable array. From a store, they are fetched ahead."""
        return [Span(path, 0, path.stat().st_size) for path in self.files_of(episode, key)]

    def in_bulk(self) -> Bulk | None:
        """A quicker way to list, describe and read very many episodes, if it has one."""
        return None

    def prepare_episodes(self, episode_ids: Sequence[str]) -> None:  # noqa: B027
        """Told which episodes it is about to `describe`."""

    def prepare_arrays(self, episodes: Sequence[Episode], keys: KeyMap) -> None:  # noqa: B027
        """Told the chosen features. It may complete their descriptions in the episodes' `arrays`."""

    def check_array(self, episode: Episode, key: str) -> None:  # noqa: B027
        """Raise at set-up what `read` would raise later. It is asked only if the array is used."""

    def prepare_reading(self, episode: Episode, key: str) -> None:  # noqa: B027
        """Told that batches will `read` an array, before threads or workers start on them."""

    def unlisted_episodes(self) -> Mapping[str, str]:
        """By a made-up id, errors about data that lies there but is in no listed episode."""
        return {}

    def hidden_episodes(self) -> Sequence[str]:
        """The ids that its own options have kept out of `list_episodes`."""
        return ()

    def episode_values(self, episodes: Sequence[Episode]) -> Mapping[str, Sequence[Any]]:
        """By name, a number, truth value, text or None for each episode, beside its `arrays`."""
        return {}

    def overview(self, episode_id: str) -> Overview | None:
        """For `robofeed inspect`, if a listed episode stores more than `describe` gives."""
        return None

    def read_all(self, episodes: Sequence[Episode], key: str) -> np.ndarray:
        """Every step of a narrow array, with the episodes end to end."""
        parts = []
        for episode in episodes:
            if (table := self.flat(episode, key)) is not None:
                parts.append(table[episode.start : episode.start + episode.length])
                continue
            self.check_array(episode, key)
            feature = episode.arrays[key]
            parts.append(np.empty((episode.length, *feature.shape), feature.dtype))
            self.read(episode, key, np.arange(episode.length), parts[-1])
        return np.concatenate(parts)

    def column_names(self, key: str) -> list[str] | None:
        """The names of a vector's columns, if they are stored."""
        return None

    def column_groups(self, key: str) -> Mapping[str, range]:
        """Named runs of a vector's columns, if they are stored."""
        return {}

    def seekable(self, episode: Episode, key: str) -> bool:
        """Whether to `read` this array batch by batch. If not, it is unpacked once, in order."""
        return False

    def resizes(self, episode: Episode, key: str) -> bool:
        """Whether `read` fills frames of any size, as a decoder can at less cost."""
        return False

    def read_encoded(self, episode: Episode, key: str, steps: np.ndarray) -> Encoded | None:
        """Frames as the image files that they are stored as, if they are. `read` gives the same."""
        return None

    def flat(self, episode: Episode, key: str) -> np.ndarray | None:
        """A mapped or loaded array that holds the episode from row `episode.start`, if any."""
        return None

    def has_files(self, key: str) -> bool:
        """False for a camera that is declared but has no file at all. It is then no default."""
        return True

    def lerobot_kind(self, key: str) -> str | None:
        """For a key that is LeRobot's own, how it is stored: `video`, `image` or anything else."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of open files. Reading on reopens them."""
