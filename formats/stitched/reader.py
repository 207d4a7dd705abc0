"""DPPO's stitched trajectories: all episodes end to end in one .npz or .pkl file."""

import zipfile
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import listing, mismatch
from ...episodes.features import ACTION, STATE, Feature, camera_feature
from ...episodes.reader import Episode, KeyMap, Reader, Span, Split, Traits
from ...storage.cache import Cache
from ...storage.files import as_spelled, for_library, is_there
from ...storage.npz import Npz, array_names
from ...storage.rows import FetchedRows
from ..float_images import to_uint8, white_level
from ..stored_splits import SPLIT_NAMES
from .file import IMAGES, LENGTHS, NAMES, StitchedFile

_SUFFIXES = (".npz", ".pkl")
_NORMALIZATION = "normalization.npz"


class StitchedReader(Reader):
    """Reads one file, or a folder with `train` and `val` files."""

    is_resident = shares_arrays = True
    landmarks = (".npz", "traj_lengths", "states", "actions")

    def __init__(self, root: Path, cache: Cache | None = None) -> None:
        super().__init__(root)
        self._cache = cache or Cache()
        self._white_levels: dict[Path, float] = {}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        for path in _find_files(root).values():
            if zipfile.is_zipfile(for_library(path)):
                return LENGTHS in array_names(path)
            return path == root or path.stem.lower() in SPLIT_NAMES
        return False

    @cached
    def traits(self) -> Traits:  # pyright: ignore[reportIncompatibleMethodOverride]
        folder = self.root if self.root.is_dir() else self.root.parent
        path = as_spelled(folder / _NORMALIZATION)
        if not is_there(path):
            return Traits()
        file, ranges = Npz(path, self._cache, self.pins), {}
        for prefix, name in (("obs", STATE), ("action", ACTION)):
            keys = [f"{prefix}_min", f"{prefix}_max"]
            if not set(keys) <= file.members.keys():
                raise mismatch(
                    path, "ranges", listing(keys), listing(file.members), "Copy it again."
                )
            ranges[name] = tuple(file.load(key).ravel().tolist() for key in keys)
        return Traits(stored_ranges=ranges)

    def list_episodes(self) -> Mapping[str, Split | None]:
        return {
            f"{prefix}{number}": SPLIT_NAMES.get(prefix[:-1].lower())
            for prefix, (file, _) in self._files.items()
            for number in range(len(file.lengths))
        }

    def describe(self, episode_id: str) -> Episode:
        file, starts = self._file_of(episode_id)
        number = int(episode_id.rpartition("/")[2])
        length, start = file.lengths[number], starts[number]
        return Episode(episode_id, file.path, length, file.features, start, unreadable=file.faults)

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        cameras = {
            camera_feature(key.partition("/")[2]): [key] for key in stored if stored[key].is_image
        }
        return {name: [key] for key, name in NAMES.items() if key in stored} | cameras | chosen

    def flat(self, episode: Episode, key: str) -> np.ndarray | None:
        if self.seekable(episode, key):
            return None
        array = self._file_of(episode.id)[0].array(key)
        return None if array.dtype != np.uint8 and episode.arrays[key].is_image else array

    def seekable(self, episode: Episode, key: str) -> bool:
        return isinstance(self._file_of(episode.id)[0].whole(key), FetchedRows)

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        rows = self._file_of(episode.id)[0].whole(key)
        return [rows.span(episode.start, episode.start + episode.length)]

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        file = self._file_of(episode.id)[0]
        self.pins.check(file.path)  # A mapping of a cut file kills the process.
        values = file.rows(key, episode.start + steps)
        if episode.arrays[key].is_image and values.dtype != np.uint8:
            if file.path not in self._white_levels:
                self._white_levels[file.path] = white_level(file.array(IMAGES))
            values = to_uint8(values, self._white_levels[file.path], file.path, episode.id, steps)
        out[...] = values

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        return self.pins.stamps(file.path for file, _ in self._files.values())

    def _file_of(self, episode_id: str) -> tuple[StitchedFile, list[int]]:
        return self._files[episode_id[: episode_id.rfind("/") + 1]]

    @cached
    def _files(self) -> dict[str, tuple[StitchedFile, list[int]]]:
        """Each file that has episodes, with their first rows, by the prefix of their ids."""
        paths = _find_files(self.root)
        if not paths:
            fix = "Point `root` at the file, or at a folder with train.npz or train.pkl."
            raise mismatch(self.root, "DPPO data", "an .npz or .pkl file", "none", fix)
        files = {name: StitchedFile(path, self._cache, self.pins) for name, path in paths.items()}
        files = {name: file for name, file in files.items() if file.lengths}
        # The shape of a faulty array must not outvote that of a sound one.
        sound = {k: f.features[k] for f in files.values() for k in f.features if k not in f.faults}
        for file in files.values():
            file.features |= {key: sound[key] for key in file.faults if key in sound}
        return {
            f"{name}/" if len(files) > 1 or name in ("val", "test") else "": (
                file,
                [0, *accumulate(file.lengths)],
            )
            for name, file in files.items()
        }


def _find_files(root: Path) -> dict[str, Path]:
    """The data files by name: those of the splits if there is a `train`, else the only one."""
    if root.is_file():
        return {"": root} if root.suffix.lower() in _SUFFIXES else {}
    found = {
        path.stem.lower(): path
        for suffix in reversed(_SUFFIXES)
        for path in sorted(root.iterdir())
        if path.suffix.lower() == suffix
        and path.name.lower() != _NORMALIZATION
        and path.name[0] != "."
    }
    if "train" in found:
        return {name: found[name] for name in SPLIT_NAMES if name in found}
    return {"": found.popitem()[1]} if len(found) == 1 else {}
