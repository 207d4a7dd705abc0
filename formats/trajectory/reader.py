"""The DynaMo family's dataset directories."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import (
    ACTION,
    STATE,
    UNKNOWN_ARRAY,
    UNKNOWN_CAMERA,
    Feature,
    camera_feature,
)
from ...episodes.reader import Episode, KeyMap, Reader, Split, Traits
from ...storage.cache import Cache
from ...storage.files import warn_of_dangling
from ...storage.notes import Notes
from ...storage.tensor_files import TensorFiles
from ...storage.video import Video, import_decoder
from ..float_images import to_uint8, white_level
from ..stored_splits import SPLIT_NAMES
from .dataset import TrajectoryDatasetReader
from .layouts import ACTIONS, CAMERA, STATES, VIDEO_SUFFIXES, Layout, PaddedTensors, layout_of
from .parts import LastFrames, Part


class TrajectoryReader(Reader):
    """Reads one dataset, or its split folders. `TrajectoryDataModule` explains the options."""

    key_prefixes = (CAMERA,)
    landmarks = (".pth", "states.pth", "seq_lengths.pkl", "obses")

    def __init__(
        self,
        root: Path,
        relative: bool = False,
        action_scale: float | None = None,
        cache: Cache | None = None,
    ) -> None:
        super().__init__(root)
        self._relative, self._given_scale = relative, action_scale
        self._notes = Notes(root, cache, self.pins)
        self._files = TensorFiles(self._notes)
        self._parts: dict[str, dict[str, Part]] = {}
        self._videos: dict[Path, Video] = {}
        self._shared: dict[tuple[object, ...], dict[str, Feature]] = {}
        # For each camera whose files cannot be mapped, what the first of them holds.
        self._unmapped: dict[str, Feature] = {}
        self._float_keys: set[str] = set()
        self._white_levels: dict[tuple[str, str], float] = {}

    @classmethod
    def without_root(cls, dataset: Any) -> Reader:
        return TrajectoryDatasetReader(dataset)

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        return bool(_find_folders(root))

    @property
    def traits(self) -> Traits:
        if self._action_scale == 1:
            return Traits()
        width = max(arrays[ACTIONS].size for arrays in self._shared.values())
        return Traits(
            stored_ranges={ACTION: ([-self._action_scale] * width, [self._action_scale] * width)}
        )

    def list_episodes(self) -> Mapping[str, Split | None]:
        return {
            prefix + episode_id: SPLIT_NAMES.get(prefix[:-1].lower())
            for prefix, layout in self._layouts.items()
            for episode_id in layout.ids()
        }

    def unlisted_episodes(self) -> Mapping[str, str]:
        """Split folders that have some of the files of `train/`, but too few to be recognized."""
        if "train/" not in self._layouts:
            return {}
        warn_of_dangling(*(self.root / name for name in SPLIT_NAMES))
        usual, faults = _names_in(self.root / "train"), {}
        for name in (name for name in SPLIT_NAMES if f"{name}/" not in self._layouts):
            if usual & (own := _names_in(folder := self.root / name)):
                expected, found = f"those of train/, {listing(sorted(usual))}", listing(sorted(own))
                faults[name] = str(mismatch(folder, "files", expected, found, "Copy it again."))
        return faults

    def prepare_episodes(self, episode_ids: Sequence[str]) -> None:
        for layout, own_id in map(self._locate, episode_ids):
            layout.chosen.append(own_id)

    def describe(self, episode_id: str) -> Episode:
        layout, own_id = self._locate(episode_id)
        length, arrays, faults = layout.length(own_id), {}, {}
        self._parts[episode_id] = layout.parts(own_id)
        if layout.unread_frames:
            expected = "Frames are read from .pth, .mp4, .mkv or .avi files named like episode_000."
            self.remark("frames", f"{layout.unread_frames[0]} is not read. {expected}")
        for key, part in self._parts[episode_id].items():
            try:
                arrays[key] = self._unmapped.get(key) or self._describe(
                    key, part, length, layout.padded_length
                )
            except DatasetError as error:
                is_camera = key.startswith(CAMERA)
                arrays[key] = UNKNOWN_CAMERA if is_camera else UNKNOWN_ARRAY
                faults[key] = str(error)
        arrays = self._shared.setdefault(tuple(arrays.items()), arrays)
        return Episode(episode_id, layout.folder, length, arrays, unreadable=faults)

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        cameras = {
            camera_feature(k.removeprefix(CAMERA)): [k] for k in stored if k.startswith(CAMERA)
        }
        return {STATE: [STATES], ACTION: [ACTIONS]} | cameras | chosen

    def check_array(self, episode: Episode, key: str) -> None:
        # Otherwise unpacking raises the same at set-up, and each file is loaded only once.
        if self.wishes.skip_broken:
            self._check_unmapped(episode, key)

    def prepare_reading(self, episode: Episode, key: str) -> None:
        if self._parts[episode.id][key].path in self._videos:
            import_decoder()

    def seekable(self, episode: Episode, key: str) -> bool:
        return episode.arrays[key].is_image and key not in self._unmapped

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        part, feature = self._parts[episode.id][key], episode.arrays[key]
        if part.path in self._videos:
            self._videos[part.path].read_into(steps, out)
            return
        self._check_unmapped(episode, key)
        for path in part.files:  # A mapping of a cut file kills the process.
            self.pins.check(path)
        array = part.load(self._files.load)
        rows = steps if feature.per_step else 0 * steps
        if not feature.is_image:
            out[...] = (
                array[rows].astype(out.dtype) / self._action_scale
                if key == ACTIONS
                else array[rows]
            )
            return
        frames = _channels_last(array)
        if (white := self._white_levels.get((episode.id, key))) is None:
            white = self._white_levels[episode.id, key] = _white_level(frames)
        for position, row in enumerate(rows.tolist()):
            out[position] = to_uint8(
                frames[row : row + 1], white, part.path, episode.id, rows[position:]
            )[0]

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        parts = (part for episode in episodes for part in self._parts[episode.id].values())
        files = dict.fromkeys(path for part in parts for path in part.files)
        return [self._relative, self._action_scale, self.pins.stamps(files)]

    def array_fingerprint(self, episodes: Sequence[Episode], key: str) -> object:
        return "scaled by their white level" if key in self._float_keys else None

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        return self._parts[episode.id][key].files

    def close(self) -> None:
        for video in self._videos.values():
            video.close()

    @cached
    def _layouts(self) -> dict[str, Layout]:
        if not (folders := _find_folders(self.root)):
            expected = "the files of Push-T, block push, kitchen, LIBERO goal, Cube or DINO-WM"
            fix = "Point `root` at the folder with the tensors, or give `dataset`."
            raise mismatch(self.root, "layout", expected, "none of them", fix)
        layouts = {
            prefix: kind(folder, self._files, self._relative)
            for prefix, (folder, kind) in folders.items()
        }
        actions = {
            prefix: f"{own.counted_in.lower()} over {self._given_scale or own.action_scale:g}"
            for prefix, own in layouts.items()
            if isinstance(own, PaddedTensors)
        }
        if len(set(actions.values())) > 1:
            fix = "Copy each in full: velocities.pth sets the scale, unless `action_scale` does."
            raise mismatch(self.root, "actions", "one kind in all splits", actions, fix)
        return layouts

    @cached
    def _action_scale(self) -> float:
        return self._given_scale or next(iter(self._layouts.values())).action_scale

    def _locate(self, episode_id: str) -> tuple[Layout, str]:
        prefix = next(prefix for prefix in self._layouts if episode_id.startswith(prefix))
        return self._layouts[prefix], episode_id.removeprefix(prefix)

    def _check_unmapped(self, episode: Episode, key: str) -> None:
        """Such a file was taken to be like the first, since a look at it loads all of it."""
        if key in self._unmapped:
            part, feature = self._parts[episode.id][key], episode.arrays[key]
            longest = self._locate(episode.id)[0].padded_length
            if (found := self._describe(key, part, episode.length, longest)) != feature:
                raise mismatch(part.path, "frames", feature, found, f"Exclude {episode.id!r}.")

    def _describe(self, key: str, part: Part, length: int, longest: int) -> Feature:
        if part.path.suffix.lower() in VIDEO_SUFFIXES:
            video = self._videos.setdefault(part.path, Video(part.path, self._notes))
            video.check_start(0)
            shape, dtype = (len(video), *video.size, 3), "uint8"
        else:
            array = part.load(self._files.outline)
            shape, dtype = array.shape, "float32" if key == ACTIONS else array.dtype.name
        is_goal_image = isinstance(part, LastFrames)
        if not is_goal_image:
            self._check_steps(key, part.path, shape, length, longest)
        if not (is_goal_image or key.startswith(CAMERA)):
            return Feature(shape[1:], dtype)
        if len(shape) < 4 or 3 not in (shape[-1], shape[-3]):
            raise mismatch(part.path, "frames", "RGB images", f"shape {shape}", "Set cameras=[].")
        if np.dtype(dtype).kind == "f":
            self._float_keys.add(key)
        size = shape[-3:-1] if shape[-1] == 3 else shape[-2:]
        feature = Feature(
            (*shape[1:-3], *size, 3), "uint8", is_image=True, per_step=not is_goal_image
        )
        if not (is_goal_image or part.path in self._videos or self._files.is_mapped(part.path)):
            self._unmapped.setdefault(key, feature)
        return feature

    def _check_steps(
        self, key: str, path: Path, shape: tuple[int, ...], length: int, longest: int
    ) -> None:
        if not shape or shape[0] < length:
            raise mismatch(path, "steps", f"at least {length}", f"shape {shape}", "Copy it again.")
        is_camera = key.startswith(CAMERA)
        if shape[0] in (length, longest) or (longest and not is_camera):
            return
        if is_camera and shape[0] == length + 1 and path not in self._videos:
            message = f"{path.name} has one frame more than its episode has steps, as others may."
            self.remark("last frame", f"{message} The last frame is left out.")
            return
        what, expected = "frames" if is_camera else key, f"{length}, one for each step"
        fix = "Nothing tells which they are: cut it, or correct the episode's length."
        raise mismatch(path, what, expected, shape[0], fix)


def _channels_last(frames: np.ndarray) -> np.ndarray:
    return frames if frames.shape[-1] == 3 else np.moveaxis(frames, -3, -1)


def _white_level(frames: np.ndarray) -> float:
    if frames.dtype.kind != "f":
        return 255
    # A few from all over come first, since an episode may begin in the dark.
    return white_level(chain([frames[:: len(frames) // 4 + 1]], frames))


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*") if path.name[0] != "."}


def _find_folders(root: Path) -> dict[str, tuple[Path, type[Layout]]]:
    """Each folder of the dataset with its layout, by the prefix of its episodes' ids."""
    splits = {
        f"{name}/": (root / name, kind) for name in SPLIT_NAMES if (kind := layout_of(root / name))
    }
    if "train/" in splits:
        return splits
    return {"": (root, kind)} if (kind := layout_of(root)) else {}
