"""A LeRobot dataset's video cameras, and which frame belongs to which row."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...episodes.errors import DatasetError, mismatch
from ...episodes.reader import Episode
from ...storage.notes import Notes, from_runs, to_runs
from ...storage.video import Video
from .locations import Locations, Names
from .metadata import Metadata
from .rows import Rows
from .spans import Share, Span, shares_of, tolerance, whole


class VideoCamera:
    """Frames are counted where there are as many as rows, and else matched by time."""

    def __init__(
        self, key: str, meta: Metadata, files: Locations, rows: Rows, notes: Notes
    ) -> None:
        self._key, self._meta, self._files, self._rows, self._notes = key, meta, files, rows, notes
        self._videos: dict[Path, Video] = {}
        self._spans: dict[Names, list[Span]] | None = None
        self._shares: dict[Path, dict[int, Share | str]] = {}
        self._frames: dict[str, tuple[Video, int | np.ndarray]] = {}

    def names(self, index: int) -> Names:
        """What its file may be called. Nothing, if the table has gaps there."""
        row, prefix = self._meta.episodes[index], f"videos/{self._key}"
        if self._meta.version == 3 and f"{prefix}/from_timestamp" not in row:
            return self._files.video_beside(self._rows.file_of(index), index, self._key)
        return self._files.of_video(index, self._key)

    def path(self, index: int) -> Path | None:
        return self._files.find(names) if (names := self.names(index)) else None

    def has_files(self, indices: Sequence[int]) -> bool:
        return any(map(self._exists, indices))

    def size(self, episodes: Sequence[Episode]) -> tuple[int, int] | None:
        """By the first file that opens."""
        for episode in episodes:
            with suppress(DatasetError):
                return self._video_of(int(episode.id)).size
        return None

    def frames(self, episode: Episode) -> tuple[Video, int | np.ndarray]:
        """The episode's video, and in it either its first frame or the frame of each row."""
        if episode.id not in self._frames:
            video = self._video_of(int(episode.id))
            frames = self._match(episode, video)
            video.check_size(episode.arrays[self._key].shape[:2])
            video.check_start(frames if isinstance(frames, int) else int(frames[0]))
            self._frames[episode.id] = video, frames
        return self._frames[episode.id]

    def read(self, episode: Episode, steps: np.ndarray, out: np.ndarray) -> None:
        video, frames = self.frames(episode)
        video.read_into(frames + steps if isinstance(frames, int) else frames[steps], out)

    def close(self) -> None:
        for video in self._videos.values():
            video.close()

    def _exists(self, index: int) -> bool:
        with suppress(DatasetError):
            return (path := self.path(index)) is not None and path.exists()
        return False

    def _video_of(self, index: int) -> Video:
        if (path := self.path(index)) is None:
            columns = {k: v for k, v in self._meta.episodes[index].items() if self._key in k}
            what, fix = f"episode {index}", f"Do without the camera, or exclude '{index}'."
            raise mismatch(
                self._meta.root / "meta/episodes", what, "its place in a video", columns, fix
            )
        if path not in self._videos:
            self._videos[path] = Video(path, self._notes)
        return self._videos[path]

    def _match(self, episode: Episode, video: Video) -> int | np.ndarray:
        if self._meta.version == 2 and len(video) == episode.length:
            return 0
        try:
            if isinstance(share := self._share(episode, video), str):
                raise LookupError(share)
            if share.stop - share.first == episode.length:
                return share.first
            topic = [self._notes.pins.stamp(episode.path), episode.id, share, self._meta.fps]
            return from_runs(
                self._notes.about(video.path, topic, lambda: self._by_time(episode, video, share))
            )
        except LookupError as found:
            expected = f"a frame for each of its {episode.length} rows"
            fix = f"Leave the camera out of `cameras`, set skip_broken, or exclude {episode.id!r}."
            raise mismatch(video.path, f"episode {episode.id}", expected, found, fix) from None

    def _by_time(self, episode: Episode, video: Video, share: Share) -> list[list[int]]:
        seconds, within = self._rows.seconds(episode), tolerance(video, self._meta.fps)
        matches, failures = [], []
        for origin in share.origins:
            try:
                matches.append(
                    to_runs(video.frames_at(origin + seconds, within, share.first, share.stop))
                )
            except LookupError as error:
                failures.append(error)
        if not matches:
            raise failures[0]
        if matches[0] != matches[-1]:
            start = f"from {video.seconds[0]:.3f} s"
            raise LookupError(
                f"{len(video)} frames {start}, and its timestamps may count from then or from 0"
            )
        return matches[0]

    def _share(self, episode: Episode, video: Video) -> Share | str:
        index, fps = int(episode.id), self._meta.fps
        if self._meta.version == 2:
            return whole(video, fps)
        if f"videos/{self._key}/from_timestamp" not in self._meta.episodes[index]:
            return self._share_by_rows(episode, video)
        if video.path not in self._shares:
            self._shares[video.path] = shares_of(video, self._spans_in(self.names(index)), fps)
        return self._shares[video.path][index]

    def _share_by_rows(self, episode: Episode, video: Video) -> Share | str:
        """Without spans, a video has to hold just the frames of its data file."""
        first, rows = self._rows.first(episode), self._rows.count(episode.path)
        if rows == episode.length:
            return whole(video, self._meta.fps)
        if rows == len(video):
            return Share(first, first + episode.length, ())
        return f"{len(video)} frames for the {rows} rows of {episode.path.name}, and no spans"

    def _spans_in(self, names: Names) -> list[Span]:
        """Those of all listed episodes: one that is not chosen still owns its frames."""
        if self._spans is None:
            spans, prefix = {}, f"videos/{self._key}"
            for index, row in self._meta.episodes.items():
                if (
                    f"{prefix}/from_timestamp" in row
                    and row["length"]
                    and (own := self.names(index))
                ):
                    start, end = row[f"{prefix}/from_timestamp"], row.get(f"{prefix}/to_timestamp")
                    spans.setdefault(own, []).append(Span(start, end, row["length"], index))
            self._spans = spans
        return self._spans[names]
