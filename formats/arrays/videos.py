"""Cameras that are videos beside the episode files, with a frame for each row."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from ...episodes.errors import DatasetError, mismatch
from ...episodes.features import UNKNOWN_CAMERA, Feature
from ...storage.video import Video
from ..gaps import skipped_periods

_ENOUGH_VOTES = 5
_CATCHES_UP_WITHIN = 4


@dataclass(slots=True)
class SideVideo:
    """One episode's. Frame `n` belongs to row `n`.

    Attributes:
        rows: How many rows the episode's file has.
        spare_rows: How many of the last of those are not served, and so need no frame.
        may_have_final: Whether the file stores the observation after the last action.
    """

    video: Video
    rows: int
    spare_rows: int
    may_have_final: bool

    def feature(self) -> Feature:
        has_final = self.may_have_final and len(self.video) == self.rows + 1
        return Feature((*self.video.size, 3), "uint8", is_image=True, has_final=has_final)

    def check(self, usual: Feature, first_row: int) -> None:
        least = self.rows + 1 if usual.has_final else self.rows - self.spare_rows
        most = self.rows + (usual.has_final or self.may_have_final)
        count, expected = len(self.video), f"{self.rows + usual.has_final} frames, one for each row"
        fix = "Leave the camera out of `cameras`, or set skip_broken."
        if count < self.rows and (gap := self._first_gap()) < least:
            raise mismatch(
                self.video.path, "video", expected, f"{count}, with a gap before frame {gap}", fix
            )
        if not least <= count <= most:
            if count < least and not usual.has_final:
                fix += f" If only the last ones are missing, set drop_last={self.rows - count}."
            raise mismatch(self.video.path, "video", expected, count, fix)
        self.video.check_size(usual.shape[:2])
        self.video.check_start(first_row)

    def _first_gap(self) -> int:
        """The first frame after a dropped one, or else one past all rows."""
        if len(self.video) > 1:
            skipped = skipped_periods(self.video.seconds, self.video.period, _CATCHES_UP_WITHIN)
            if (is_gap := skipped > 0.5).any():
                return int(is_gap.argmax()) + 1
        return self.rows + 1


def usual_feature(videos: Iterable[SideVideo]) -> Feature:
    """As most of the first few that open have it, so that an odd first one is the one to blame."""
    votes = Counter[Feature]()
    for video in videos:
        with suppress(DatasetError):
            votes[video.feature()] += 1
        if max(votes.values(), default=0) == _ENOUGH_VOTES:
            break
    return max(votes, key=votes.__getitem__, default=UNKNOWN_CAMERA)
