"""A LeRobot dataset's video cameras, and which frame belongs to which row."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, mismatch
from ...episodes.reader import Episode
from ...storage.notes import Notes
from ...storage.runs import from_runs, to_runs
from ...storage.video import Video
from ..voters import votes_of
from .hub import Snapshot
from .locations import Files, Locations, Names
from .metadata import DEEP_GREY, Metadata
from .rows import Rows
from .spans import Share, Span, counted_firsts, shares_of, tolerance, unplaced_frames, whole
from .table import EpisodeTable, grouped
from .usual import is_declared_size


class VideoCamera:
    """Frames are counted where there are as many as rows, and else matched by time."""

    def __init__(
        self,
        key: str,
        meta: Metadata,
        files: Locations,
        rows: Rows,
        notes: Notes,
        remark: Callable[[str, str], None],
    ) -> None:
        self._remark = remark
        self._key, self._meta, self._files, self._rows, self._notes = key, meta, files, rows, notes
        self._videos: dict[Path, Video] = {}
        self._shares: dict[Path, dict[int, Share | str]] = {}
        self._frames: dict[str, tuple[Video, int | np.ndarray]] = {}
        # What `match_all` has found: by row of the table the first frame or -1, and the videos.
        self._firsts = np.full(len(meta.table or ()), -1, np.int64)
        self._counted: dict[int, Video] = {}

    def names(self, index: int) -> Names:
        """What its file may be called. Nothing, if the table has gaps there."""
        row, prefix = self._meta.episodes[index], f"videos/{self._key}"
        if self._meta.version == 3 and f"{prefix}/from_timestamp" not in row:
            return self._files.video_beside(self._rows.file_of(index), index, self._key)
        return self._files.of_video(index, self._key)

    def path(self, index: int) -> Path | None:
        return self._files.find(names) if (names := self.names(index)) else None

    def has_files(self, indices: Iterable[int]) -> bool:
        return any(map(self._exists, indices))

    def size(self, indices: Sequence[int], settled: tuple[int, ...]) -> tuple[int, int] | None:
        """The first file's if it is as declared or as `settled` before, and else that of most."""
        is_declared = partial(is_declared_size, self._meta, self._key)
        sizes = votes_of(indices, lambda index: self._video_of(index).size)
        if (first := next(sizes, None)) is None or first == settled or is_declared(first):
            return first
        votes = Counter([first, *sizes])
        return max(votes, key=lambda size: (votes[size], is_declared(size)))

    def is_depth(self, ids: Sequence[str], snapshot: Snapshot | None) -> bool:
        """Whether it is an undeclared depth video, by the first of these episodes that opens."""

        def pixel_format(episode_id: str) -> str:
            if snapshot and (names := self.names(int(episode_id))):
                snapshot.fetch([names])
            return self._video_of(int(episode_id)).pixel_format

        formats = votes_of(ids if self._meta.may_be_depth(self._key) else (), pixel_format)
        return bool(DEEP_GREY.fullmatch(next(formats, "")))

    def files_by_row(self, table: EpisodeTable) -> np.ndarray:
        """Equal numbers for rows of the table that name one file, and -1 where that is unsure."""
        with suppress(DatasetError):
            if f"videos/{self._key}/from_timestamp" in table.places:
                return self._files.of_all(table, self._key).of_row
        return np.full(len(table), -1)

    def match_all(self, table: EpisodeTable, rows: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        """For these rows of the table, whether the episode's frames can simply be counted."""
        unknown = rows[self._firsts[rows] < 0]
        for file in grouped(self.files_by_row(table)[unknown]):
            sharing, starts, ends = self._claims(table, file)
            with suppress(DatasetError):
                video = self._video_at(self._files.find(self._files_of(table).names[file]))
                lengths, fps = table.lengths[sharing], self._meta.fps
                if (firsts := counted_firsts(len(video), starts, ends, lengths, fps)) is not None:
                    video.check_size(size)
                    video.check_start(0)
                    self._counted[file], self._firsts[sharing] = video, firsts
        return self._firsts[rows] >= 0

    def frames(self, episode: Episode) -> tuple[Video, int | np.ndarray]:
        """The episode's video, and in it either its first frame or the frame of each row."""
        if self._counted and (table := self._meta.table):
            row = table.row_of(int(episode.id))
            if (first := self._firsts.item(row)) >= 0:
                return self._counted[self._files_of(table).of_row.item(row)], first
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
        return self._video_at(path)

    def _video_at(self, path: Path) -> Video:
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
            spans = self._spans_beside(index)
            self._shares[video.path] = shares_of(video, spans, fps)
            if (more := unplaced_frames(video, spans, fps)) and not self._meta.unfinished:
                self._remark(
                    f"frames of {self._key}",
                    f"{video.path.name} of {self._key!r} has {len(video)} frames for {len(video) - more} "
                    "rows. Unless the difference lies at its end, the episodes after it are shifted.",
                )
        return self._shares[video.path][index]

    def _share_by_rows(self, episode: Episode, video: Video) -> Share | str:
        """Without spans, a video has to hold just the frames of its data file."""
        first, rows = self._rows.first(episode), self._rows.count(episode.path)
        for *_, other in self._spans.get(self.names(int(episode.id)), ()):
            if not self._rows.holds(episode.path, other):
                return f"no span, and that of episode {other}, which is in another data file"
        if rows == episode.length and not self._meta.unfinished:
            return whole(video, self._meta.fps)
        if rows != len(video):
            return f"{len(video)} frames for the {rows} rows of {episode.path.name}, and no spans"
        if self._meta.unfinished and (absent := self._rows.first_absent) < int(episode.id):
            return f"no spans, and no data file that opens for the earlier episode {absent}"
        if self._meta.unfinished and (odd := self._first_unequal) and odd < episode.path:
            return f"no spans, and no video of the same length beside the earlier {odd.name}"
        return Share(first, first + episode.length, ())

    @cached
    def _first_unequal(self) -> Path | None:
        """A recorder starts new videos on their own schedule, so later lengths agree by chance."""
        for path, index in self._rows.all_files():
            try:
                beside = self._files.find(self._files.video_beside(path, index, self._key))
                if len(self._video_at(beside)) != self._rows.count(path):
                    return path
            except DatasetError:
                return path
        return None

    def _files_of(self, table: EpisodeTable) -> Files:
        return self._files.of_all(table, self._key)

    @cached
    def _rows_by_file(self) -> dict[int, np.ndarray]:
        table = self._meta.table
        assert table is not None
        return grouped(np.where(table.lengths > 0, self._files_of(table).of_row, -1))

    def _claims(self, table: EpisodeTable, file: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of the table that have a span in a file, with their starts and ends."""
        rows, prefix = self._rows_by_file[file], f"videos/{self._key}"
        starts, ends = (
            table.places[f"{prefix}/from_timestamp"],
            table.places.get(f"{prefix}/to_timestamp"),
        )
        return rows, starts[rows], np.full(len(rows), np.nan) if ends is None else ends[rows]

    def _spans_beside(self, index: int) -> list[Span]:
        """Those of all listed episodes in its file: one that is not chosen still owns its frames."""
        if table := self._meta.table:
            file = self._files_of(table).of_row.item(table.row_of(index))
            rows, starts, ends = self._claims(table, file)
            ends = np.where(np.isnan(ends), np.array(None), ends)
            columns = starts, ends, table.lengths[rows], table.indices[rows]
            return list(map(Span, *(column.tolist() for column in columns)))
        return self._spans[self.names(index)]

    @cached
    def _spans(self) -> dict[Names, list[Span]]:
        spans, prefix = {}, f"videos/{self._key}"
        for other, row in self._meta.episodes.items():
            if f"{prefix}/from_timestamp" in row and row["length"] and (own := self.names(other)):
                start, end = row[f"{prefix}/from_timestamp"], row.get(f"{prefix}/to_timestamp")
                spans.setdefault(own, []).append(Span(start, end, row["length"], other))
        return spans
