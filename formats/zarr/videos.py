"""Diffusion Policy's real-robot videos, `videos/<episode>/<camera>.mp4` beside the buffer."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, mismatch
from ...episodes.reader import Episode
from ...episodes.selection import natural_key
from ...storage.files import warn_of_dangling
from ...storage.notes import Notes
from ...storage.runs import from_runs, to_runs
from ...storage.video import Video
from ..voters import votes_of

_MOST_ROUNDING = 0.01
_VIDEO_SUFFIXES = (".avi", ".mkv", ".mov", ".mp4", ".webm")


def rate_of(gaps: Sequence[float]) -> float | None:
    """Rows in a second, as the roundest number that the jitter of the gaps between them allows."""
    seconds = np.sort(np.array(gaps)[np.isfinite(gaps)])
    if not len(seconds) or (usual := seconds[(len(seconds) - 1) // 2]) <= 0:
        return None
    regular = seconds[np.abs(seconds - usual) < usual / 2]
    rate = float(1 / regular.mean())
    doubt = rate * min(np.ptp(regular) * rate, _MOST_ROUNDING)
    rounded = (round(rate, digits) for digits in range(3))
    return next((own for own in rounded if abs(own - rate) <= doubt), round(rate, 3))


def _is_a_camera(path: Path) -> bool:
    return path.suffix.lower() == ".mp4" and path.parent.name.isdecimal()


class RobotVideos:
    """Cameras by the key `videos/<camera>`. They usually run faster than the buffer's rows."""

    def __init__(self, folder: Path, notes: Notes, episodes: int) -> None:
        self._folder, self._notes, self._episodes = folder, notes, episodes
        warn_of_dangling(*folder.glob("[0-9]*"))
        found = (p for p in folder.glob("*/[!.]*") if p.suffix.lower() in _VIDEO_SUFFIXES)
        found = sorted(found, key=lambda path: natural_key(str(path)))
        paths, self.unread = (
            list(filter(_is_a_camera, found)),
            list(filterfalse(_is_a_camera, found)),
        )
        self._videos = {(p.parent.name, f"videos/{p.stem}"): Video(p, notes) for p in paths}
        self.keys = list(dict.fromkeys(key for _, key in self._videos))
        self._frames: dict[tuple[str, str], np.ndarray] = {}

    def video(self, episode: Episode, key: str) -> Video:
        usual = self._folder / episode.id / f"{key.partition('/')[2]}.mp4"
        known = self._videos.get((episode.id, key))
        return Video(usual, self._notes) if known is None else known

    def size(self, episodes: Sequence[Episode], key: str) -> tuple[int, int]:
        """That of most among a few files, which are spread through the episodes."""
        sizes = list(votes_of(episodes, lambda episode: self.video(episode, key).size))
        return max(sizes, key=sizes.count, default=(0, 0))

    def match(
        self,
        episode: Episode,
        key: str,
        seconds: Callable[[], np.ndarray],
        rows: object,
    ) -> None:
        """Find each row's frame: by counting, or else by time within half a step.

        Args:
            seconds: Gives the rows' timestamps.
            rows: What those follow from.
        """
        if (episode.id, key) in self._frames:
            return
        if self._surplus is not None:
            expected = f"folders 0 to {self._episodes - 1}, one for each episode of the buffer"
            fix = (
                "Keep each under its episode's number and move the others away, or set cameras=[]."
            )
            raise mismatch(self._folder, "videos", expected, f"{self._surplus} too", fix)
        video = self.video(episode, key)

        def by_time() -> list[list[int]]:
            if len(video) == episode.length:
                return to_runs(np.arange(episode.length))
            times = seconds()
            step = np.median(np.diff(times)) if len(times) > 1 else 0
            return to_runs(video.frames_at(times - times[0] + video.seconds[:1].sum(), 0.49 * step))

        try:
            runs = self._notes.about(video.path, [rows, episode.id], by_time)
        except LookupError as found:
            expected = f"a frame for each of its {episode.length} rows"
            fix = f"Leave the camera out of `cameras`, set skip_broken, or exclude {episode.id!r}."
            raise mismatch(video.path, f"episode {episode.id}", expected, found, fix) from None
        video.check_size(episode.arrays[key].shape[:2])
        video.check_start(runs[0][0])
        self._frames[episode.id, key] = from_runs(runs)

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        self.video(episode, key).read_into(self._frames[episode.id, key][steps], out)

    @cached
    def _surplus(self) -> int | None:
        """They may count from 1, or an episode in the middle may have been taken out of the buffer."""
        for (number, _), video in self._videos.items():
            with suppress(DatasetError):  # A killed recorder leaves one that does not open.
                if int(number) >= self._episodes and len(video):
                    return int(number)
        return None

    def close(self) -> None:
        for video in self._videos.values():
            video.close()
