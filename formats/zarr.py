"""Diffusion Policy replay buffers: `data/<key>` arrays cut by `meta/episode_ends`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from ..episodes.errors import DatasetError, listing, mismatch
from ..episodes.features import ACTION, DONE, REWARD, STATE, Feature, camera_feature
from ..episodes.reader import Episode, KeyMap, Reader, Split
from .float_images import to_uint8, white_level
from .zarr_arrays import ZarrArray, ZarrStore

log = logging.getLogger(__name__)

MissingChunks = Literal["error", "fill"]

_ENDS = "meta/episode_ends"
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
    ) -> None:
        super().__init__(root)
        self._store = _find_store(root)
        self._float_image_max = float_image_max
        self._fills_missing = missing_chunks == "fill"
        self._white_levels: dict[str, float] = {}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        return _is_replay_buffer(_find_store(root))

    def list_episodes(self) -> Mapping[str, Split | None]:
        return dict.fromkeys(map(str, range(len(self._bounds) - 1)))

    def describe(self, episode_id: str) -> Episode:
        start, stop = self._bounds[int(episode_id) : int(episode_id) + 2]
        faults = {
            key: str(fault)
            for key in self._features
            if (fault := self._fault(self._arrays[key], episode_id, start, stop))
        }
        return Episode(
            episode_id, self._store.root, stop - start, self._features, start, unreadable=faults
        )

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        named = {
            camera_feature(key.rpartition("/")[2]): [key] for key in stored if stored[key].is_image
        }
        for name, customary in _CUSTOMARY_KEYS.items():
            if found := [key for word in customary if (key := f"data/{word}") in stored]:
                named[name] = found[:1]
        own = [key for key in stored if _is_robot_state(key, stored[key])]
        if STATE not in named | chosen and own:
            log.info("%s: the state is %s, joined. `keys` overrides it.", self.root, listing(own))
            named[STATE] = own
        return named | chosen

    def seekable(self, episode: Episode, key: str) -> bool:
        return self._arrays[key].chunks[0] == 1 and len(self._arrays[key].shape) > 2

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        array = self._arrays[key]
        blocks, rows = np.divmod(episode.start + steps, array.chunks[0])
        for block in np.unique(blocks).tolist():
            chosen = blocks == block
            values = array.block(block)[rows[chosen]]
            if self._features[key].is_image:
                values = self._as_frames(array, values, episode, steps[chosen])
            out[chosen] = values

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        return [self._float_image_max, self._store.fingerprint()]

    @cached_property
    def _arrays(self) -> dict[str, ZarrArray]:
        if not _is_replay_buffer(self._store):
            fix = "Point `root` at the .zarr folder that holds `data` and `meta`."
            raise mismatch(self.root, "replay buffer", f"the array {_ENDS!r}", "none", fix)
        return {array.key: array for array in self._store.arrays()}

    @cached_property
    def _bounds(self) -> list[int]:
        """Each episode's first row, and the row after the last."""
        array = self._arrays[_ENDS]
        ends = array.decode(slice(None))
        if (
            ends.ndim != 1
            or array.absent_chunks
            or (np.diff(ends.astype(int), prepend=0) < 0).any()
        ):
            found = "absent chunks" if array.absent_chunks else np.array2string(ends, threshold=8)
            expected = "the rising row numbers at which episodes end"
            raise mismatch(self._store.root, repr(_ENDS), expected, found, "Copy the store again.")
        return [0, *ends.astype(int).tolist()]

    @cached_property
    def _features(self) -> dict[str, Feature]:
        return {
            key: _describe(array.shape[1:], array.dtype)
            for key, array in self._arrays.items()
            if key.startswith("data/") and array.shape and array.dtype is not None
        }

    def _fault(
        self, array: ZarrArray, episode_id: str, start: int, stop: int
    ) -> DatasetError | None:
        if array.shape[0] != self._bounds[-1]:
            expected = f"{self._bounds[-1]} rows, as {_ENDS!r} says"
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


def _find_store(root: Path) -> ZarrStore:
    """The store at `root`, or the only one in it."""
    inner = [] if root.is_file() else sorted(root.glob("*.zarr"))
    outer = ZarrStore(root)
    return ZarrStore(inner[0]) if len(inner) == 1 and not _is_replay_buffer(outer) else outer


def _is_replay_buffer(store: ZarrStore) -> bool:
    return store.has(f"{_ENDS}/.zarray") or store.has(f"{_ENDS}/zarr.json")


def _describe(shape: tuple[int, ...], dtype: np.dtype) -> Feature:
    if len(shape) == 3 and 3 in (shape[0], shape[2]) and (dtype == np.uint8 or dtype.kind == "f"):
        size = shape[:2] if shape[2] == 3 else shape[1:]
        return Feature((*size, 3), "uint8", is_image=True)
    return Feature(shape, dtype.name)


def _is_robot_state(key: str, feature: Feature) -> bool:
    name = key.rpartition("/")[2]
    is_own = name.startswith(("robot", "gripper", "joint", "eef")) and "_demo_" not in name
    return is_own and len(feature.shape) <= 1
