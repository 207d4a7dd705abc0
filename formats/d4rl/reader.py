"""D4RL and OGBench: all episodes end to end in flat arrays, with flags where they end."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, check_at_least, listing, mismatch
from ...episodes.features import ACTION, DONE, REWARD, STATE, TRUNCATED, Feature
from ...episodes.reader import Episode, KeyMap, Reader, Span, Split
from ...storage.cache import Cache
from ...storage.files import as_spelled, is_there
from ...storage.hdf5 import HDF5_SUFFIXES, open_hdf5
from ...storage.notes import Notes
from ...storage.npz import array_names, is_npz
from ...storage.rows import FetchedRows
from ..conventions import cameras_by_name
from .file import ACTIONS, NEXT, OBSERVATIONS, REWARDS, TERMINALS, TIMEOUTS, FlatFile, Layout

_SUFFIXES = (*HDF5_SUFFIXES, ".npz")
_VAL = "-val"
_NAMES = {
    OBSERVATIONS: STATE,
    ACTIONS: ACTION,
    REWARDS: REWARD,
    TERMINALS: DONE,
    TIMEOUTS: TRUNCATED,
}


class D4rlReader(Reader):
    """Reads one file, with the `-val` file beside it. `D4rlDataModule` explains the options."""

    is_resident = True
    landmarks = (OBSERVATIONS, ACTIONS, TERMINALS, TIMEOUTS)

    def __init__(
        self,
        root: Path,
        layout: Layout = "auto",
        max_episode_steps: int | None = None,
        cache: Cache | None = None,
    ) -> None:
        super().__init__(root)
        check_at_least(1, max_episode_steps=max_episode_steps)
        self._layout: Layout = layout
        self._most_steps, self._cache = max_episode_steps, cache or Cache()

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        with suppress(DatasetError):
            if len(paths := _main_files(root)) == 1:
                names = _array_names(paths[0])
                return {OBSERVATIONS, ACTIONS} <= names and bool({TERMINALS, TIMEOUTS} & names)
        return False

    def list_episodes(self) -> Mapping[str, Split | None]:
        for file in self._files.values():
            self._remark_on_ends(file)
            if unread := file.unread:
                self.remark("unread", f"left out {listing(unread)}. {unread[min(unread)]}")
            if others := file.not_numbers:
                self.remark("others", f"left out {listing(others)}, which are no rows of numbers.")
        splits: dict[str, Split] = {"train/": "train", "val/": "val"}
        return {
            f"{prefix}{number}": splits.get(prefix)
            for prefix, file in self._files.items()
            for number in range(len(file.stops))
        }

    def describe(self, episode_id: str) -> Episode:
        file = self._file_of(episode_id)
        start, length = file.bounds(int(episode_id.rpartition("/")[2]))
        faults = file.faults_at(start)
        return Episode(episode_id, file.path, length, file.features, start, unreadable=faults)

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        cameras = {
            key: "0" if key == OBSERVATIONS else key.rpartition("/")[2]
            for key, feature in stored.items()
            if feature.is_image and not key.startswith(NEXT)
        }
        named = {name: [key] for key, name in _NAMES.items() if key in stored.keys() - cameras}
        return named | cameras_by_name(cameras) | chosen

    def flat(self, episode: Episode, key: str) -> np.ndarray | None:
        file = self._file_of(episode.id)
        return None if file.has_next(key) or self.seekable(episode, key) else file.array(key)

    def seekable(self, episode: Episode, key: str) -> bool:
        file = self._file_of(episode.id)
        is_wide = len(episode.arrays[key].shape) > 1
        return is_wide and (file.has_next(key) or isinstance(file.array(key), FetchedRows))

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        array = self._file_of(episode.id).array(key)
        stop = min(len(array), episode.start + episode.arrays[key].rows(episode.length))
        return [array.span(episode.start, stop)] if isinstance(array, FetchedRows) else []

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        file, rows = self._file_of(episode.id), episode.start + steps
        self.pins.check(file.path)  # A mapping of a cut file kills the process.
        is_next = (steps == episode.length) & file.has_next(key)
        out[...] = file.array(key)[rows - is_next]
        if is_next.any():
            out[is_next] = file.array(NEXT + key)[rows[is_next] - 1]

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        stamps = self.pins.stamps(file.path for file in self._files.values())
        return [stamps, self._layout, self._most_steps]

    def _remark_on_ends(self, file: FlatFile) -> None:
        if file.jumps:
            found = f"{len(file.jumps)} rows without a flag, first at row {file.jumps[0]}"
            self.remark("jumps", f"episodes also end where the observations jump: at {found}.")
        if count := file.overruled_terminals:
            self.remark(
                "masks", f"'masks' and 'terminals' disagree in {count} rows. 'masks' count."
            )
        is_told = file.is_ogbench or file.has_next(OBSERVATIONS) or TIMEOUTS in file.shapes
        if not (is_told or self._most_steps):
            self.remark(
                "no timeouts",
                f"it has no {TIMEOUTS!r}. If its environment has a step limit, give that as "
                f"`max_episode_steps`, or transitions will pair two episodes.",
            )

    def _file_of(self, episode_id: str) -> FlatFile:
        return self._files[episode_id[: episode_id.rfind("/") + 1]]

    @cached
    def _files(self) -> dict[str, FlatFile]:
        """By the prefix of their episodes' ids."""
        if len(paths := _main_files(self.root)) != 1:
            expected, found = "one .hdf5, .h5 or .npz file", listing(path.name for path in paths)
            raise mismatch(self.root, "D4RL data", expected, found, "Point `root` at the file.")
        (path,), notes = paths, Notes(self.root, self._cache, self.pins)
        val = as_spelled(path.with_name(path.stem + _VAL + path.suffix.lower()))
        files = {"train/": path, "val/": val} if is_there(val) else {"": path}
        options = self._layout, self._most_steps, self._cache, notes
        return {prefix: FlatFile(own, *options) for prefix, own in files.items()}


def _main_files(root: Path) -> list[Path]:
    """The files that are not the validation part of another."""
    paths = [root] if root.is_file() else sorted(root.iterdir())
    paths = [path for path in paths if path.suffix.lower() in _SUFFIXES and path.name[0] != "."]
    companions = {path.stem + _VAL for path in paths}
    return [path for path in paths if path.stem not in companions]


def _array_names(path: Path) -> set[str]:
    if is_npz(path):
        return set(array_names(path))
    with open_hdf5(path) as file:
        return {name for name in _NAMES if isinstance(file.get(name), h5py.Dataset)}
