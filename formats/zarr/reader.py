"""Diffusion Policy replay buffers: `data/<key>` arrays cut by `meta/episode_ends`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import (
    ACTION,
    DONE,
    REWARD,
    STATE,
    UNKNOWN_ARRAY,
    UNKNOWN_CAMERA,
    Feature,
)
from ...episodes.pins import Pins
from ...episodes.reader import Episode, KeyMap, Reader, Span, Split, Traits
from ...episodes.scalars import Columns, as_written
from ...storage.cache import Cache, digest
from ...storage.files import warn_of_dangling
from ...storage.notes import Notes
from ...storage.video import import_decoder
from ..conventions import (
    cameras_by_name,
    first_stored,
    remark_on_the_future,
    robots_own,
    with_fallbacks,
)
from ..voters import votes_of
from .arrays import ZarrArray, arrays_of, has_image_chunks, lost_arrays
from .frames import Frames, describe_step
from .store import ENDS, find_store
from .videos import RobotVideos, rate_of

MissingChunks = Literal["error", "fill"]

PushTState = Literal["all", "agent"]

_STATE_KEY, _TIMES_KEY = "data/state", "data/timestamp"
_IMPLAUSIBLE_RATE = 0.5  # What 500 Hz would give in milliseconds.
_TIMED_ROWS = 100
_PUSHT_SHAPES = {_STATE_KEY: (5,), "data/keypoint": (9, 2), "data/n_contacts": (1,)}
_UMI_ACTION = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_CUSTOMARY_KEYS = {
    STATE: ("state", "obs", "agent_pos"),
    ACTION: ("action", "actions"),
    REWARD: ("reward", "rewards"),
    DONE: ("done", "dones", "terminals"),
}


class ZarrReader(Reader):
    """Reads one replay buffer. `ZarrDataModule` explains the options."""

    key_prefixes = ("data/", "obs/")
    landmarks = (".zarr", "episode_ends", "meta")

    def __init__(
        self,
        root: Path,
        float_image_max: float | None = None,
        missing_chunks: MissingChunks = "error",
        cache: Cache | None = None,
        pusht_state: PushTState = "all",
    ) -> None:
        super().__init__(root)
        self._cache, self._notes = cache or Cache(), Notes(root, cache, self.pins)
        self._store = find_store(root, self.pins)
        self._frames = Frames(float_image_max)
        self._fills_missing = missing_chunks == "fill"
        self._pusht_state = pusht_state

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        return find_store(root, Pins()).is_replay_buffer

    @property
    def traits(self) -> Traits:
        return Traits(fps=self._rate if self._videos else None)

    def list_episodes(self) -> Mapping[str, Split | None]:
        return dict.fromkeys(map(str, range(len(self._bounds) - 1)))

    def unlisted_episodes(self) -> Mapping[str, str]:
        """A recorder adds an episode's rows first, and its end last."""
        if (rows := self._rows_of_most) <= self._bounds[-1]:
            return {}
        array = next(array for array in self._steps.values() if array.shape[0] == rows)
        return {str(len(self._bounds) - 1): str(self._wrong_length(array))}

    def describe(self, episode_id: str) -> Episode:
        start, stop = self._bounds[int(episode_id) : int(episode_id) + 2]
        path, faults = self._store.root, self._faults
        return Episode(episode_id, path, stop - start, self._features, start, unreadable=faults)

    def episode_values(self, episodes: Sequence[Episode]) -> Columns:
        count, rows = len(self._bounds) - 1, [int(episode.id) for episode in episodes]
        return {
            key.removeprefix("meta/"): as_written(array.decode(slice(None))[rows])
            for key, array in self._arrays.items()
            if key.startswith("meta/") and key != ENDS and array.dtype is not None
            if tuple(array.shape) in ((count,), (count, 1))
            if self._fills_missing or not array.absent_in(0, count)
            if not array.damage_in(0, count)
        }

    def prepare_arrays(self, episodes: Sequence[Episode], keys: KeyMap) -> None:
        remark_on_the_future(self, keys)
        for key, *_ in keys.values():
            # Only once, since episodes that have passed are not checked again.
            if (videos := self._videos_of(key)) and self._features[key] == UNKNOWN_CAMERA:
                self._features[key] = Feature((*videos.size(episodes, key), 3), "uint8", True)

    def check_array(self, episode: Episode, key: str) -> None:
        if videos := self._videos_of(key):
            seconds = partial(self._seconds, episode)
            videos.match(episode, key, seconds, self._store_digest)
            return
        if key in self._faults:
            raise DatasetError(self._faults[key])
        array, stop = self._arrays[key], episode.start + episode.length
        if stop > self._sound_rows(array):
            raise self._wrong_length(array)
        if damage := array.damage_in(episode.start, stop):
            fix = (
                "Copy the store again, or do without this array (cameras=[] for images). "
                f"Or set skip_broken, or exclude {episode.id!r}."
            )
            raise mismatch(array.where, f"episode {episode.id}", *damage, fix)
        if not self._fills_missing and (absent := array.absent_in(episode.start, stop)):
            fewer = f"set max_episodes={episode.id}, " if episode.id != "0" else ""
            fix = (
                f"Copy the store in full, {fewer}or do without this array (cameras=[] for images). "
                f"If its writer leaves out constant chunks, set missing_chunks='fill'. "
                f"Or exclude {episode.id!r}."
            )
            raise mismatch(array.where, f"episode {episode.id}", *absent, fix)
        if self.seekable(episode, key):
            array.check_codecs()

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        named = cameras_by_name({k: k.rpartition("/")[2] for k in stored if stored[k].is_image})
        named |= first_stored(
            stored, {n: [f"data/{w}" for w in words] for n, words in _CUSTOMARY_KEYS.items()}
        )
        # UMI's buffers have no action: it is each robot's own pose and gripper width.
        robots = sorted({match[0] for key in stored if (match := re.match(r"data/robot\d+", key))})
        poses = [f"{robot}_{part}" for robot in robots for part in _UMI_ACTION]
        fallbacks = {
            STATE: robots_own(stored, stored),
            ACTION: poses * all(key in stored for key in poses),
        }
        return with_fallbacks(self.root, named | chosen, fallbacks)

    def prepare_reading(self, episode: Episode, key: str) -> None:
        if self._videos_of(key):
            import_decoder()

    def seekable(self, episode: Episode, key: str) -> bool:
        array = self._arrays.get(key)
        return array is None or (array.chunks[0] == 1 and len(array.shape) > 2)

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if videos := self._videos_of(key):
            self.check_array(episode, key)
            videos.read(episode, key, steps, out)
            return
        array = self._arrays[key]
        blocks, rows = np.divmod(episode.start + steps, array.chunks[0])
        for block in np.unique(blocks).tolist():
            chosen = blocks == block
            values = array.block(block)[rows[chosen]]
            if self._features[key].is_image:
                values = self._frames.as_bytes(array, values, episode.id, steps[chosen])
            elif key == _STATE_KEY and self._hides_block:
                values = values[:, :2]
            out[chosen] = values

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        return [self._frames.white, self._hides_block, self._store_digest]

    def array_fingerprint(self, episodes: Sequence[Episode], key: str) -> object:
        videos = self._videos_of(key)
        return videos and self.pins.stamps(videos.video(episode, key).path for episode in episodes)

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        """An array checks its chunks as it decodes them."""
        return (videos.video(episode, key).path,) if (videos := self._videos_of(key)) else ()

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        if self._videos_of(key):
            return super().spans_of(episode, key)
        return self._arrays[key].spans(episode.start, episode.start + episode.length)

    def close(self) -> None:
        if self._videos:
            self._videos.close()

    def _videos_of(self, key: str) -> RobotVideos | None:
        return self._videos if key.startswith("videos/") else None

    def _seconds(self, episode: Episode) -> np.ndarray:
        if (times := self._features.get(_TIMES_KEY)) is None or times.size > 1:
            fix = "Without it, rows cannot be matched to the videos' frames: set cameras=[]."
            found = times or "none"
            raise mismatch(self._store.root, repr(_TIMES_KEY), "a time for each row", found, fix)
        self.check_array(episode, _TIMES_KEY)
        rows = slice(episode.start, episode.start + episode.length)
        return self._arrays[_TIMES_KEY].decode(rows).astype(np.float64).ravel()

    @cached
    def _store_digest(self) -> str:
        return digest(self._store.fingerprint())

    @cached
    def _videos(self) -> RobotVideos | None:
        warn_of_dangling(folder := self._store.root.with_name("videos"))
        if not folder.is_dir():
            return None
        if not self._store.root.name.startswith("replay_buffer."):
            if (folder / "0").is_dir():
                self.remark("videos", f"{folder} is read only beside a `replay_buffer.zarr`.")
            return None
        videos = RobotVideos(
            folder, self._notes, len(self._bounds) - 1 + len(self.unlisted_episodes())
        )
        if videos.unread:
            expected = "Cameras are read from videos/<episode's number>/<camera>.mp4."
            self.remark("videos", f"{videos.unread[0]} is not read. {expected}")
        return videos

    @cached
    def _rate(self) -> float | None:
        def first_gaps(episode: Episode) -> list[float]:
            start = replace(episode, length=min(episode.length, _TIMED_ROWS))
            facts = ["gaps between rows", self._store_digest, self._fills_missing, episode.id]
            return self._cache.json(facts, lambda: np.diff(self._seconds(start)).tolist())

        episodes = [e for e in map(self.describe, self.list_episodes()) if e.length > 1]
        votes = list(votes_of(episodes, first_gaps))
        rate = rate_of([gap for gaps in votes for gap in gaps])
        if episodes and rate is None:
            why = "gives no rising times" if votes else "is absent or cannot be read"
            self.remark("rate", f"it has no rate, since {_TIMES_KEY!r} {why}.")
        elif rate is not None and rate <= _IMPLAUSIBLE_RATE:
            self.remark("rate", f"it has no rate, since {_TIMES_KEY!r} seems not to be in seconds.")
            return None
        return rate

    @cached
    def _found(self) -> tuple[dict[str, ZarrArray], dict[str, str]]:
        if not self._store.is_replay_buffer:
            fix = "Point `root` at the .zarr folder or .zip file that holds `data` and `meta`."
            raise mismatch(self.root, "replay buffer", f"the array {ENDS!r}", "none", fix)
        return arrays_of(self._store, self._notes)

    @property
    def _arrays(self) -> dict[str, ZarrArray]:
        return self._found[0]

    @cached
    def _stand_ins(self) -> dict[str, Feature]:
        """For arrays with damaged metadata. They keep their roles, so that no other takes one."""
        return {
            key: UNKNOWN_CAMERA if has_image_chunks(self._store, key) else UNKNOWN_ARRAY
            for key in self._found[1]
            if key.startswith("data/")
        }

    @cached
    def _faults(self) -> dict[str, str]:
        return {
            key: self._found[1][key] + " Or leave the camera out of `cameras`." * feature.is_image
            for key, feature in self._stand_ins.items()
        }

    @cached
    def _lost(self) -> list[str]:
        return lost_arrays(self._store, [*self._arrays, *self._found[1]])

    @cached
    def _bounds(self) -> list[int]:
        """Each episode's first row, and the row after the last."""
        _ = self._arrays  # It says so if this is no replay buffer.
        # From the cache, a later start need not import zarr, which takes most of its time.
        return self._cache.json(["episode ends", self._store_digest], self._read_bounds)

    def _read_bounds(self) -> list[int]:
        array = self._arrays[ENDS]
        ends = array.decode(slice(None))
        is_absent = ends.ndim == 1 and (
            array.absent_in(0, len(ends)) or array.damage_in(0, len(ends))
        )
        if ends.ndim != 1 or is_absent or (np.diff(ends.astype(int), prepend=0) < 0).any():
            found = "absent chunks" if is_absent else np.array2string(ends, threshold=8)
            expected = "the rising row numbers at which episodes end"
            raise mismatch(self._store.root, repr(ENDS), expected, found, "Copy the store again.")
        return [0, *ends.astype(int).tolist()]

    @cached
    def _hides_block(self) -> bool:
        """Push-T's state is the agent's position, and then the block's pose."""
        shapes = {key: array.shape[1:] for key, array in self._arrays.items()}
        shapes |= {key: _PUSHT_SHAPES.get(key) for key in [*self._lost, *self._faults]}
        return self._pusht_state == "agent" and _PUSHT_SHAPES.items() <= shapes.items()

    @cached
    def _steps(self) -> dict[str, ZarrArray]:
        """The arrays that may hold a row for each step."""
        own = {key: array for key, array in self._arrays.items() if key.startswith("data/")}
        if others := [key for key, array in own.items() if not array.shape or array.dtype is None]:
            self.remark("unread", f"left out {listing(others)}, which are no rows of numbers.")
        if damaged := self._found[1]:
            self.remark("metadata", f"cannot read {listing(damaged)}, whose metadata is damaged.")
        if self._lost:
            why = "which have no .zarray or zarr.json, or link to nothing. Copy the store again."
            self.remark("lost", f"left out {listing(self._lost)}, {why}")
        return {key: array for key, array in own.items() if key not in others}

    @cached
    def _features(self) -> dict[str, Feature]:
        """A video's size is found out when its camera is chosen."""
        shapes = {_STATE_KEY: (2,)} if self._hides_block else {}
        videos = self._videos.keys if self._videos else ()
        return {
            key: describe_step(
                key, shapes.get(key, array.shape[1:]), np.dtype(array.dtype), self.wishes
            )
            for key, array in self._steps.items()
        } | (self._stand_ins | dict.fromkeys(videos, UNKNOWN_CAMERA))

    @cached
    def _longest(self) -> int:
        return int(np.diff(self._bounds).max(initial=0))

    @cached
    def _rows_of_most(self) -> int:
        """The length that over half of the arrays share, or else the one that the ends say."""
        lengths = [array.shape[0] for array in self._steps.values()]
        shared = (rows for rows in lengths if 2 * lengths.count(rows) > len(lengths))
        return next(shared, self._bounds[-1])

    def _sound_rows(self, array: ZarrArray) -> int:
        """A killed recorder spoils only the last episode. Any other length may be of another rate."""
        rows, (last, total) = array.shape[0], self._bounds[-2:]
        if rows in (total, self._rows_of_most):
            return rows
        is_near = last <= rows <= total + min(self._longest, total / 2) and 2 * rows > total + 1
        return last if is_near and (rows - total) % (len(self._bounds) - 1) else 0

    def _wrong_length(self, array: ZarrArray) -> DatasetError:
        expected = f"{self._bounds[-1]} rows, as {ENDS!r} says"
        return mismatch(array.where, "length", expected, array.shape[0], "Repair the store.")
