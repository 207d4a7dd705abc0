"""Where the DynaMo family's datasets keep each episode's arrays."""

import re
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, mismatch
from ...episodes.selection import natural_key
from ...storage.files import as_spelled, files_in, is_there, warn_of_dangling
from ...storage.tensor_files import TensorFiles
from ..voters import votes_of
from .parts import (
    LIBERO_CAMERAS,
    LIBERO_STATE_FILES,
    LastFrames,
    PaddedState,
    Part,
    Refused,
    Row,
    View,
)

STATES, ACTIONS, GOALS, CAMERA = "states", "actions", "goal", "cameras/"
VIDEO_SUFFIXES = (".avi", ".mkv", ".mp4")

_FRAME_SUFFIXES = (*VIDEO_SUFFIXES, ".pth")
_KITCHEN_STATE_WIDTH = 30
_LIBERO_IMAGE_FILES = {f"{camera}_image.pth" for camera in LIBERO_CAMERAS}
_LIBERO_FILES = _LIBERO_IMAGE_FILES | {f"{name}.npy" for name in (ACTIONS, *LIBERO_STATE_FILES)}


class Layout(ABC):
    """One folder. Episodes are numbered, unless a subclass names them."""

    marker: str
    counted_in: str
    """The name of the file that tells how many episodes there are."""
    episode_axis = 0
    action_scale = 1.0
    padded_length = 0
    """The steps that its tensors have room for, and that frames may be padded to as well."""

    def __init__(self, folder: Path, files: TensorFiles, relative: bool) -> None:
        self.folder, self.files, self.relative = folder, files, relative
        self.unread_frames: list[Path] = []
        self.chosen: list[str] = []
        self._unopened: dict[Path, str] = {}

    @classmethod
    def fits(cls, folder: Path) -> bool:
        return as_spelled(folder / cls.marker).exists()

    def ids(self) -> list[str]:
        return [str(number) for number in range(len(self.lengths))]

    def length(self, episode_id: str) -> int:
        return self.lengths[int(episode_id)]

    @cached
    def lengths(self) -> list[int]:
        return self._read_lengths().astype(int).tolist()

    def _read_lengths(self) -> np.ndarray:
        raise NotImplementedError

    @abstractmethod
    def parts(self, episode_id: str) -> dict[str, Part]:
        """An episode's arrays by key."""

    def _file(self, name: str) -> Path:
        return as_spelled(self.folder / name)

    def _row(self, path: Path, number: int, *columns: slice) -> Part:
        index = (*[slice(None)] * self.episode_axis, number, *columns)
        return Row(path, index, self.episode_axis, len(self.lengths), self.counted_in)

    def _cameras(self, subfolder: str, number: int) -> dict[str, Part]:
        """The views in an episode's frame file. None if the dataset has no such files at all."""
        paths = self._frame_files(subfolder)
        if not paths:
            return {}
        sample = next(iter(paths.values()))
        path = paths.get(number, sample.with_name(f"episode_{number:03d}{sample.suffix}"))
        views = self._views
        # They may count from 1, or an episode in the middle may have been taken out of the tensors.
        if self._last_number >= (count := len(self.lengths)):
            expected = f"0 to {count - 1}, as in {self.counted_in}"
            found = f"{self._last_number}{', and no 0' * (0 not in paths)}"
            fix = "Keep one for each episode, under its number; or set cameras=[]."
            why = str(mismatch(sample.parent, "file numbers", expected, found, fix))
            return {f"{CAMERA}{v}": Refused(sample.parent, why=why) for v in range(views or 1)}
        if views is None:
            # One that opens only now may hold several views, which would pass for one camera.
            why = self._unopened.get(path)
            return {f"{CAMERA}0": Refused(path, why=why) if why else Part(path)}
        return {f"{CAMERA}{view}": View(path, (slice(None), view), views) for view in range(views)}

    def _frame_files(self, subfolder: str) -> dict[int, Path]:
        if not hasattr(self, "_found"):
            warn_of_dangling(self.folder / subfolder)
            names = sorted(self.folder.glob(f"{subfolder}/*"))
            # Of an episode's several files, the one with the later suffix is read.
            self._found = {
                int(match[1]): path
                for suffix in _FRAME_SUFFIXES
                for path in names
                if path.suffix.lower() == suffix
                and (match := re.fullmatch(r"(?:episode_)?(\d+)", path.stem, re.I))
            }
            self._last_number = max(self._found, default=0)
            stems = {path.stem for path in self._found.values()}
            others = (p for p in names if p.name[0] != "." and p.stem not in stems)
            self.unread_frames = [
                p for p in others if not stems or p.suffix.lower() in _FRAME_SUFFIXES
            ]
        return self._found

    @cached
    def _views(self) -> int | None:
        """As most chosen frame files have. One that differs or does not open is its own episode's fault."""

        def views_in(path: Path) -> int | None:
            if path.suffix.lower() in VIDEO_SUFFIXES:
                return None
            try:
                shape = self.files.outline(path).shape
            except DatasetError as error:
                self._unopened[path] = str(error)
                raise
            return shape[1] if len(shape) == 5 else None

        # Others would have to be fetched, if they are in a store.
        chosen = [self._found[n] for n in map(int, self.chosen) if n in self._found]
        votes = list(votes_of(chosen or list(self._found.values()), views_in))
        return max(votes, key=votes.count, default=None)


class PaddedTensors(Layout):
    """Push-T, Cube and DINO-WM's: tensors of (episodes, longest, ...) beside `obses/`."""

    marker = "states.pth"

    def __init__(self, folder: Path, files: TensorFiles, relative: bool) -> None:
        super().__init__(folder, files, relative)
        self._paths = {path.stem: path for path in files_in(folder, "*.pth")}
        self._paths.pop("seq_lengths", None)
        self._paths[STATES] = self._paths.pop(STATES, None) or self._paths.pop("latents")
        choices = ["rel_actions"] if relative else ["abs_actions", ACTIONS, "rel_actions"]
        if not (found := [name for name in choices if name in self._paths]):
            fix = "Copy the dataset in full, or change `relative`."
            raise mismatch(folder, "actions", f"{choices[0]}.pth", sorted(self._paths), fix)
        self._paths[ACTIONS] = self._paths.pop(found[0])
        self.counted_in = self._paths[ACTIONS].name
        self.action_scale = 100.0 if "velocities" in self._paths else 1.0

    @classmethod
    def fits(cls, folder: Path) -> bool:
        return super().fits(folder) or as_spelled(folder / "latents.pth").exists()

    def _read_lengths(self) -> np.ndarray:
        episodes, longest = self.files.outline(self._paths[ACTIONS]).shape[:2]
        self.padded_length = longest
        paths = self._file("seq_lengths.pkl"), self._file("seq_lengths.pth")
        for path in sorted(paths, key=lambda path: not path.exists()):
            if is_there(path):
                if (lengths := self.files.load(path)).shape != (episodes,):
                    raise mismatch(
                        path, "lengths", f"{episodes} of them", lengths.shape, "Copy it again."
                    )
                return lengths
        # Only DINO-WM's wall has episodes of one length, and no file for them.
        if not self._paths.keys() & {"door_locations", "wall_locations"}:
            fix = "Without it, padding would be taken for steps: copy the dataset in full."
            raise mismatch(self.folder, "lengths", "seq_lengths.pkl", "no such file", fix)
        return np.full(episodes, longest)

    def parts(self, episode_id: str) -> dict[str, Part]:
        number = int(episode_id)
        tensors = {key: self._row(path, number) for key, path in self._paths.items()}
        return tensors | self._cameras("obses", number)


class Masked(Layout):
    """Padded arrays beside a mask of the steps that are real."""

    def length(self, episode_id: str) -> int:
        length = super().length(episode_id)
        if (gap := self._first_gaps[int(episode_id)]) < length:
            found = f"a gap at step {gap}"
            fix = f"Correct it, set skip_broken, or exclude episode {episode_id}."
            where, what = self._file(self.counted_in), f"episode {episode_id}"
            raise mismatch(where, what, f"{length} steps in a row", found, fix)
        return length

    def _read_lengths(self) -> np.ndarray:
        mask = np.moveaxis(self.files.load(self._file(self.counted_in)), self.episode_axis, 0)
        self.padded_length = mask.shape[1]
        self._first_gaps = np.logical_and.accumulate(mask, axis=1).sum(axis=1).tolist()
        return mask.sum(axis=1, dtype=float)


class BlockPush(Masked):
    marker = "multimodal_push_actions.npy"
    counted_in = "multimodal_push_masks.npy"
    action_scale = 0.03

    def parts(self, episode_id: str) -> dict[str, Part]:
        number, goals = int(episode_id), self._file("onehot_goals.pth")
        parts = {
            STATES: self._row(self._file("multimodal_push_observations.npy"), number),
            ACTIONS: self._row(self._file(self.marker), number),
        }
        parts |= {GOALS: self._row(goals, number)} if is_there(goals) else {}
        return parts | self._cameras("obs_multiview", number)


class Kitchen(Masked):
    """Its arrays have time first, and episodes second."""

    marker = "actions_seq.npy"
    counted_in = "existence_mask.npy"
    episode_axis = 1

    def parts(self, episode_id: str) -> dict[str, Part]:
        number, goals = int(episode_id), self._file("onehot_goals.pth")
        states = self._file("observations_seq.npy")
        parts = {
            STATES: self._row(states, number, slice(_KITCHEN_STATE_WIDTH)),
            ACTIONS: self._row(self._file(self.marker), number),
        }
        parts |= {GOALS: self._row(goals, number)} if is_there(goals) else {}
        return parts | self._cameras("obses", number)


class LiberoGoal(Layout):
    """A folder for each demo, in a folder for each task."""

    _PATTERNS = ("*/demo_*", "*/*/demo_*", "demo_*")

    @classmethod
    def fits(cls, folder: Path) -> bool:
        return any(files_in(folder, f"{pattern}/actions.npy") for pattern in cls._PATTERNS)

    def ids(self) -> list[str]:
        return list(self._demos)

    def length(self, episode_id: str) -> int:
        return len(
            self.files.outline(as_spelled(self.folder / episode_id / "robot0_joint_pos.npy"))
        )

    def parts(self, episode_id: str) -> dict[str, Part]:
        demo = self.folder / episode_id
        parts = {STATES: PaddedState(demo), ACTIONS: Part(as_spelled(demo / "actions.npy"))}
        if goal_demo := self._goal_demos.get(episode_id.rpartition("/")[0]):
            parts |= {
                f"{CAMERA}{c}": Part(as_spelled(demo / f"{c}_image.pth")) for c in LIBERO_CAMERAS
            }
            parts[GOALS] = LastFrames(self.folder / goal_demo)
        return parts

    @cached
    def _demos(self) -> dict[str, set[str]]:
        """Each demo's file names. One that lacks some is a broken episode, and so is listed."""
        names: dict[Path, set[str]] = {}
        for pattern in self._PATTERNS:
            for path in self.folder.glob(f"{pattern}/*"):
                if (name := path.name.lower()) in _LIBERO_FILES:
                    names.setdefault(path.parent, set()).add(name)
        demos = {demo.relative_to(self.folder).as_posix(): own for demo, own in names.items()}
        return {demo: demos[demo] for demo in sorted(demos, key=natural_key)}

    @cached
    def _goal_demos(self) -> dict[str, str]:
        """For each task with images, the lowest of its demos that have the most cameras."""
        cameras = {demo: len(names & _LIBERO_IMAGE_FILES) for demo, names in self._demos.items()}
        best_first = sorted(cameras, key=cameras.__getitem__, reverse=True)
        return {demo.rpartition("/")[0]: demo for demo in best_first[::-1] if cameras[demo]}


def layout_of(folder: Path) -> type[Layout] | None:
    layouts = (PaddedTensors, BlockPush, Kitchen, LiberoGoal)
    return next((layout for layout in layouts if folder.is_dir() and layout.fits(folder)), None)
