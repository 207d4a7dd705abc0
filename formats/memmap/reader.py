"""HMA and 1X directories of latents, tokens or pixels."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import ACTION, LATENT, Feature, camera_feature
from ...episodes.reader import Episode, KeyMap, Reader, Span, Split, Traits
from ...storage.files import as_spelled, files_in, read_json, warn_of_lost_folder
from ...storage.remote import is_remote
from ..stored_splits import SPLIT_NAMES
from .folder import METADATA, SEGMENTS, VIDEO, MemmapFolder

_ERROR = "error.json"
_SVD_SCALE = 0.18215
_PIXEL_LATENT_SIDE = 32


class _Part(NamedTuple):
    folder: MemmapFolder
    bounds: list[int]
    features: dict[str, Feature]


class MemmapReader(Reader):
    """Reads one folder, or the shards and splits inside one. `MemmapDataModule` has the options."""

    shares_arrays = True
    key_prefixes = ("actions/",)
    landmarks = ("metadata.json", "video.bin", ".bin")

    def __init__(
        self,
        root: Path,
        domain: str | None = None,
        filter_interrupts: bool = True,
        use_raw_image_as_latent: bool = False,
        is_one_of_several: bool = False,
    ) -> None:
        super().__init__(root)
        self._domain, self._splits_episodes = domain, filter_interrupts
        self._pixels_as_latent = use_raw_image_as_latent
        self._is_one_of_several = is_one_of_several
        self._unopened: dict[str, str] = {}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        try:
            return any(
                as_spelled(folder / VIDEO).exists()
                or "num_shards" in read_json(as_spelled(folder / METADATA))
                for folder in _find_folders(root)
            )
        except (DatasetError, TypeError):
            return False

    @cached
    def traits(self) -> Traits:  # pyright: ignore[reportIncompatibleMethodOverride]
        first, *others = (part.folder for part in self._parts.values())
        for folder in others:
            if (found := self._traits_of(folder)) != self._traits_of(first):
                fix = "Point `root` at one dataset. Several belong in a MixtureDataModule."
                raise mismatch(folder.path, "metadata", self._traits_of(first), found, fix)
        return self._traits_of(first)

    def list_episodes(self) -> Mapping[str, Split | None]:
        listed = {}
        for prefix, part in self._parts.items():
            has_peers = self._is_one_of_several or bool(prefix)
            split = _split_by_name(part.folder.path.name) if has_peers else None
            listed |= {f"{prefix}{number}": split for number in range(len(part.bounds) - 1)}
        return listed

    def unlisted_episodes(self) -> Mapping[str, str]:
        return self._unopened

    def describe(self, episode_id: str) -> Episode:
        folder, bounds, features = self._part_of(episode_id)
        number = int(episode_id.rpartition("/")[2])
        start = bounds[number]
        return Episode(episode_id, folder.path, bounds[number + 1] - start, features, start)

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        named = {camera_feature(0) if stored["video"].is_image else LATENT: ["video"]}
        actions = [key for key in stored if key != "video"]
        return named | ({ACTION: actions} if actions else {}) | chosen

    def flat(self, episode: Episode, key: str) -> np.ndarray | None:
        if is_remote(self.root) or self.seekable(episode, key):
            return None
        return self._part_of(episode.id).folder.array(key)

    def seekable(self, episode: Episode, key: str) -> bool:
        return key == "video" and (self._pixels_as_latent or is_remote(self.root))

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        rows = self._part_of(episode.id).folder.array(key)
        return [rows.span(episode.start, episode.start + episode.length)]

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        # A mapping of a cut file kills the process.
        self.pins.check(self.files_of(episode, key)[0])
        array, rows = self._part_of(episode.id).folder.array(key), episode.start + steps
        if not (self._pixels_as_latent and key == "video"):
            out[...] = array[rows]
            return
        if is_remote(self.root):
            array, rows = array[rows], np.arange(len(rows))
        nearest = [
            np.arange(_PIXEL_LATENT_SIDE) * side // _PIXEL_LATENT_SIDE for side in array.shape[1:3]
        ]
        pixels = np.moveaxis(array[np.ix_(rows, *nearest)], -1, 1)
        out[...] = pixels.astype(np.float32) / np.float32(255) - np.float32(0.5)

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        folders = [part.folder for part in self._parts.values()]
        paths = [stored.path for folder in folders for stored in folder.stored.values()]
        paths += [
            as_spelled(folder.path / name) for folder in folders for name in (METADATA, SEGMENTS)
        ]
        return [self._pixels_as_latent, self.pins.stamps(path for path in paths if path.exists())]

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        return (self._part_of(episode.id).folder.stored[key].path,)

    def _part_of(self, episode_id: str) -> _Part:
        return self._parts[episode_id[: episode_id.rfind("/") + 1]]

    @cached
    def _parts(self) -> dict[str, _Part]:
        paths = _find_folders(self.root)
        if paths and paths != [self.root] and not is_remote(self.root):
            for entry in self.root.glob("[!.]*"):
                warn_of_lost_folder(self.root, entry.name)
        failed = []
        for path in _unfinished_folders(self.root, paths):
            (failed if as_spelled(path / _ERROR).exists() else paths).append(path)
        for path in failed:
            self.remark(f"failed {path}", f"skipped {path.name!r}, a shard that failed to encode.")
        if not paths and failed != [self.root]:
            fix = f"Point `root` at the folder with {VIDEO}, or at the one above it."
            raise mismatch(self.root, "HMA data", METADATA, "none", fix)
        parts = {}
        for path in paths:
            prefix = f"{path.name}/" if len(paths) > 1 else ""
            try:
                parts[prefix] = self._open(MemmapFolder(path))
            except DatasetError as error:
                self._unopened[f"{prefix}episodes"] = str(error)
        if self._unopened:
            if not (parts or self._is_one_of_several):
                raise DatasetError(next(iter(self._unopened.values())))
            self.remark("unopened", f"cannot list {listing(self._unopened)}.")
        return parts

    def _open(self, folder: MemmapFolder) -> _Part:
        features = {key: Feature(s.shape, s.dtype.name) for key, s in folder.stored.items()}
        video = features["video"]
        is_pixels = video.dtype == "uint8" and len(video.shape) == 3
        if self._pixels_as_latent and not is_pixels:
            fix = "Drop use_raw_image_as_latent."
            raise mismatch(folder.path / VIDEO, "frames", "raw uint8 pixels", video, fix)
        if self._pixels_as_latent:
            features["video"] = Feature((3, _PIXEL_LATENT_SIDE, _PIXEL_LATENT_SIDE), "float32")
        elif is_pixels:
            features["video"] = Feature(video.shape, "uint8", is_image=True)
        bounds = folder.episode_bounds() if self._splits_episodes else [0, folder.frames]
        return _Part(folder, bounds, features)

    def _traits_of(self, folder: MemmapFolder) -> Traits:
        name = self._domain or folder.metadata.get("name")
        if name is None and "actions/driving_command" in folder.stored:
            name = "1x_humanoid"
        kind = folder.stored["video"].dtype.kind
        return Traits(
            name=name and str(name).replace("_noquant", ""),
            fps=folder.number("hz"),
            latent_scale=_SVD_SCALE if kind == "f" else 1.0,
            vocab_size=int(folder.number("vocab_size") or 0) or None,
        )


def _find_folders(root: Path) -> list[Path]:
    if as_spelled(root / METADATA).exists():
        return [root]
    return [path.parent for path in files_in(root, f"*/{METADATA}")]


def _unfinished_folders(root: Path, finished: list[Path]) -> list[Path]:
    """Those with a writer's other files, but without the metadata."""
    if finished == [root]:
        return []
    names = (VIDEO, SEGMENTS, _ERROR)
    if not finished and any(as_spelled(root / name).exists() for name in names):
        return [root]
    folders = {path.parent for name in names for path in files_in(root, f"*/{name}")}
    return sorted(path for path in folders.difference(finished) if path.name[0] != ".")


def _split_by_name(name: str) -> Split | None:
    """The split in names such as `val`, `train_v1.1` and `bridge_magvit_max1000_val`."""
    words = re.split("[_-]", name.lower())
    return SPLIT_NAMES.get(words[-1]) or SPLIT_NAMES.get(words[0])
