"""One DPPO file, whichever of its three forms it has, as arrays with episodes end to end."""

from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.errors import listing, mismatch
from ...episodes.features import ACTION, DONE, REWARD, STATE, Feature
from ...episodes.pins import Pins
from ...storage.cache import Cache
from ...storage.npz import Npz, is_npz
from ...storage.pickles import load_plain_pickle

LENGTHS, IMAGES = "traj_lengths", "images"
NAMES = {"states": STATE, "actions": ACTION, "rewards": REWARD, "terminals": DONE}


class StitchedFile:
    """Arrays by key. Each camera of `images` is the key `images/<number>`, channels last.

    Attributes:
        lengths: Steps in each episode.
        features: What each key holds.
        faults: For keys that cannot be served, why.
    """

    def __init__(self, path: Path, cache: Cache, pins: Pins) -> None:
        self.path, self._pins = path, pins
        self._npz = Npz(path, cache, pins) if is_npz(path) else None
        self._loaded: dict[str, np.ndarray] = {}
        self._unusable = {
            key: f"an array of dtype {dtype}"
            for key, dtype in (self._npz.others if self._npz else {}).items()
        }
        stored = self._npz.members if self._npz else self._unpickled()
        if LENGTHS not in stored:
            fix = "Give a file that DPPO's dataset scripts wrote."
            raise mismatch(path, "DPPO data", f"the key {LENGTHS!r}", listing(stored), fix)
        lengths = self.array(LENGTHS)
        if lengths.ndim != 1 or (lengths < 0).any() or (lengths % 1).any():
            raise mismatch(path, repr(LENGTHS), "a list of step counts", lengths, "Save it again.")
        self.lengths: list[int] = lengths.astype(int).tolist()
        self.features: dict[str, Feature] = {}
        self.faults: dict[str, str] = {}
        for key, array in stored.items():
            if key != LENGTHS and array.shape and self.lengths:
                self._describe(key, array.shape, array.dtype)
        # Other keys may hold notes of any kind.
        for key in (*NAMES, IMAGES):
            if key in self._unusable:
                self._describe_unusable(key)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": {}}

    def whole(self, key: str) -> Any:
        """The stored array that a key is, or is a camera of. From a store, it may be `FetchedRows`."""
        return self.array(IMAGES if key.startswith(f"{IMAGES}/") else key)

    def rows(self, key: str, rows: np.ndarray) -> np.ndarray:
        if isinstance(whole := self.whole(key), np.ndarray):
            return self.array(key)[rows]
        return _camera(whole[rows], key) if key.startswith(f"{IMAGES}/") else whole[rows]

    def array(self, key: str) -> np.ndarray:
        if key not in self._loaded:
            if key.startswith(f"{IMAGES}/"):
                self._loaded[key] = _camera(self.array(IMAGES), key)
            elif self._npz:
                self._loaded[key] = self._npz.load(key)
            else:
                self._unpickled()
        return self._loaded[key]

    def _describe(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        described = {key: Feature(shape[1:], dtype.name)}
        fault = None
        if key == IMAGES:
            is_stacked = len(shape) == 4 and shape[1] % 3 == 0 and min(shape[2:]) > 3
            camera = Feature((*shape[2:], 3), "uint8", is_image=True)
            described = {f"{key}/{n}": camera for n in range(shape[1] // 3 if is_stacked else 1)}
            if not is_stacked:
                expected = "(steps, 3 x cameras, height, width)"
                fault = mismatch(
                    self.path, repr(key), expected, shape, "Store RGB, channels first."
                )
        if shape[0] != sum(self.lengths):
            expected = f"{sum(self.lengths)} rows, the sum of {LENGTHS!r}"
            fault = mismatch(self.path, repr(key), expected, shape[0], "Save the file again.")
        self.features |= described
        self.faults |= dict.fromkeys(described, str(fault)) if fault else {}

    def _describe_unusable(self, key: str) -> None:
        """It stays a feature, so that it is an error if it is used."""
        expected = f"numbers for {sum(self.lengths)} steps in {len(self.lengths)} episodes"
        fix = "Save it as one array of numbers, with the episodes end to end."
        fault = mismatch(self.path, repr(key), expected, self._unusable[key], fix)
        name = f"{key}/0" if key == IMAGES else key
        camera = Feature((1, 1, 3), "uint8", is_image=True)
        self.features[name] = camera if key == IMAGES else Feature((1,), "float32")
        self.faults[name] = str(fault)

    def _unpickled(self) -> dict[str, np.ndarray]:
        with self._pins.unchanged(self.path):
            content = load_plain_pickle(self.path)
        if not isinstance(content, dict):
            fix = "Give a file that DPPO's dataset scripts wrote."
            raise mismatch(self.path, "DPPO data", "a dict of arrays", type(content).__name__, fix)
        if "traj_length" in content and LENGTHS not in content:
            content = self._unpadded(content)
        arrays = {}
        for key, value in content.items():
            if (array := _numbers(value)) is not None:
                arrays[str(key)] = array
            else:
                self._note_unusable(key, value)
        self._loaded |= arrays
        return arrays

    def _note_unusable(self, key: str, value: Any) -> None:
        # None and an empty list stand for what was not recorded.
        if value is not None and (count := length_hint(value, 1)):
            self._unusable[key] = f"{type(value).__name__} of length {count} that does not fit"

    def _unpadded(self, content: dict[str, Any]) -> dict[str, Any]:
        """The first release's layout, (episodes, longest, ...), as today's."""
        lengths = [int(length) for length in content.pop("traj_length")]
        arrays: dict[str, Any] = {LENGTHS: lengths}
        for key, episodes in content.items():
            name = "states" if key == "observations" else key
            try:
                joined = np.concatenate([e[:n] for e, n in zip(episodes, lengths, strict=True)])
            except (TypeError, ValueError, IndexError):
                self._note_unusable(name, episodes)
                continue
            is_frames = key == IMAGES and joined.ndim == 4
            arrays[name] = np.moveaxis(joined, -1, 1) if is_frames else joined
        return arrays


def _camera(images: np.ndarray, key: str) -> np.ndarray:
    first = 3 * int(key.partition("/")[2])
    return np.moveaxis(images[:, first : first + 3], 1, -1)


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.dtype.kind in "fiub" else None
