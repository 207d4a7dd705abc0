"""Diffusion Policy replay buffers: `data/<key>` arrays cut by `meta/episode_ends`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, mismatch
from ...episodes.features import ACTION, DONE, REWARD, STATE, Feature, camera_feature
from ...episodes.pins import Pins
from ...episodes.reader import Episode, KeyMap, Reader, Split, Traits
from ...storage.cache import Cache
from ...storage.notes import Notes
from ...storage.video import Video
from ..conventions import first_stored, robots_own, with_fallbacks
from ..float_images import to_uint8, white_level
from .arrays import ZarrArray, arrays_of
from .store import ENDS, find_store
from .videos import RobotVideos

MissingChunks = Literal["error", "fill"]

PushTState = Literal["all", "agent"]

_STATE_KEY = "data/state"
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

    def __init__(
        self,
        root: Path,
        float_image_max: float | None = None,
        missing_chunks: MissingChunks = "error",
        cache: Cache | None = None,
        pusht_state: PushTState = "all",
    ) -> None:
        super().__init__(root)
        self._notes = Notes(root, cache, self.pins)
        self._store = find_store(root, self.pins)
        self._float_image_max = float_image_max
        self._fills_missing = missing_chunks == "fill"
        self._pusht_state = pusht_state
        self._white_levels: dict[str, float] = {}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        return find_store(root, Pins()).is_replay_buffer

    @property
    def traits(self) -> Traits:
        return Traits(fps=round(1 / self._step_seconds, 3) if self._videos else None)

    def list_episodes(self) -> Mapping[str, Split | None]:
        return dict.fromkeys(map(str, range(len(self._bounds) - 1)))

    def describe(self, episode_id: str) -> Episode:
        start, stop = self._bounds[int(episode_id) : int(episode_id) + 2]
        faults = {
            key: str(fault)
            for key in self._features
            if key in self._arrays
            and (fault := self._fault(self._arrays[key], episode_id, start, stop))
        }
        faults |= self._videos.faults(episode_id) if self._videos else {}
        return Episode(
            episode_id, self._store.root, stop - start, self._features, start, unreadable=faults
        )

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        named = {
            camera_feature(key.rpartition("/")[2]): [key] for key in stored if stored[key].is_image
        }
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

    def seekable(self, episode: Episode, key: str) -> bool:
        array = self._arrays.get(key)
        return array is None or (array.chunks[0] == 1 and len(array.shape) > 2)

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        if self._videos and key in self._videos.features:
            self._videos.read(episode.id, key, steps * self._step_seconds, out)
            return
        array = self._arrays[key]
        blocks, rows = np.divmod(episode.start + steps, array.chunks[0])
        for block in np.unique(blocks).tolist():
            chosen = blocks == block
            values = array.block(block)[rows[chosen]]
            if self._features[key].is_image:
                values = self._as_frames(array, values, episode, steps[chosen])
            elif key == _STATE_KEY and self._hides_block:
                values = values[:, :2]
            out[chosen] = values

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        return [
            self._float_image_max,
            self._hides_block,
            self._store.fingerprint(),
            self.pins.stamps(video.path for video in self._all_videos),
        ]

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        """An array checks its chunks as it decodes them."""
        is_video = self._videos and key in self._videos.features
        return (self._videos.videos[episode.id, key].path,) if self._videos and is_video else ()

    def close(self) -> None:
        for video in self._all_videos:
            video.close()

    @property
    def _all_videos(self) -> list[Video]:
        return list(self._videos.videos.values()) if self._videos else []

    @cached
    def _videos(self) -> RobotVideos | None:
        folder = self._store.root.with_name("videos")
        is_real_robot = self._store.root.name.startswith("replay_buffer.") and folder.is_dir()
        return RobotVideos(folder, self._notes) if is_real_robot else None

    @cached
    def _step_seconds(self) -> float:
        """The gap between the first two timestamps, which is how Diffusion Policy finds its frames."""
        array = self._arrays.get("data/timestamp")
        times = array.decode(slice(2)).ravel() if array else ()
        if len(times) < 2 or not times[1] > times[0]:
            fix = "Without it, rows cannot be matched to the videos' frames."
            raise mismatch(self._store.root, "'data/timestamp'", "rising times", list(times), fix)
        return float(times[1] - times[0])

    @cached
    def _arrays(self) -> dict[str, ZarrArray]:
        if not self._store.is_replay_buffer:
            fix = "Point `root` at the .zarr folder or .zip file that holds `data` and `meta`."
            raise mismatch(self.root, "replay buffer", f"the array {ENDS!r}", "none", fix)
        return {array.key: array for array in arrays_of(self._store)}

    @cached
    def _bounds(self) -> list[int]:
        """Each episode's first row, and the row after the last."""
        array = self._arrays[ENDS]
        ends = array.decode(slice(None))
        if (
            ends.ndim != 1
            or array.absent_chunks
            or (np.diff(ends.astype(int), prepend=0) < 0).any()
        ):
            found = "absent chunks" if array.absent_chunks else np.array2string(ends, threshold=8)
            expected = "the rising row numbers at which episodes end"
            raise mismatch(self._store.root, repr(ENDS), expected, found, "Copy the store again.")
        return [0, *ends.astype(int).tolist()]

    @cached
    def _hides_block(self) -> bool:
        """Push-T's state is the agent's position, and then the block's pose."""
        shapes = {key: array.shape[1:] for key, array in self._arrays.items()}
        return self._pusht_state == "agent" and _PUSHT_SHAPES.items() <= shapes.items()

    @cached
    def _features(self) -> dict[str, Feature]:
        shapes = {_STATE_KEY: (2,)} if self._hides_block else {}
        return {
            key: _describe(shapes.get(key, array.shape[1:]), array.dtype)
            for key, array in self._arrays.items()
            if key.startswith("data/") and array.shape and array.dtype is not None
        } | (self._videos.features if self._videos else {})

    def _fault(
        self, array: ZarrArray, episode_id: str, start: int, stop: int
    ) -> DatasetError | None:
        if array.shape[0] != self._bounds[-1]:
            expected = f"{self._bounds[-1]} rows, as {ENDS!r} says"
            return mismatch(array.where, "length", expected, array.shape[0], "Repair the store.")
        if self._fills_missing or not array.absent_chunks:
            return None
        for block in range(start // array.chunks[0], (stop - 1) // array.chunks[0] + 1):
            if block in array.absent_chunks:
                fewer = f"set max_episodes={episode_id}, " if episode_id != "0" else ""
                fix = (
                    f"Copy the store in full, {fewer}or do without this array (cameras=[] for "
                    "images). If its writer leaves out constant chunks, set missing_chunks='fill'."
                )
                expected = f"the chunk {array.absent_chunks[block]!r}"
                return mismatch(array.where, f"episode {episode_id}", expected, "no such file", fix)
        return None

    def _as_frames(
        self, array: ZarrArray, values: np.ndarray, episode: Episode, steps: np.ndarray
    ) -> np.ndarray:
        if values.shape[-1] != 3:
            values = np.moveaxis(values, 1, -1)
        if values.dtype == np.uint8:
            return values
        if array.key not in self._white_levels:
            self._white_levels[array.key] = self._float_image_max or white_level(
                _present_blocks(array)
            )
        return to_uint8(values, self._white_levels[array.key], array.where, episode.id, steps)


def _present_blocks(array: ZarrArray) -> Iterator[np.ndarray]:
    for index, start in enumerate(range(0, array.shape[0], array.chunks[0])):
        if index not in array.absent_chunks:
            yield array.decode(slice(start, start + array.chunks[0]))


def _describe(shape: tuple[int, ...], dtype: np.dtype) -> Feature:
    if len(shape) == 3 and 3 in (shape[0], shape[2]) and (dtype == np.uint8 or dtype.kind == "f"):
        size = shape[:2] if shape[2] == 3 else shape[1:]
        return Feature((*size, 3), "uint8", is_image=True)
    return Feature(shape, dtype.name)
