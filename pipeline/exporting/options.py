"""The options of an export, and the kind of dataset that they make of a source."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

from ...episodes import DatasetError, Feature
from ...episodes.errors import check_at_least, check_choice, mismatch
from ...formats.lerobot.writer import PATHS, Design
from ...storage import EpisodeStore
from ...storage.video_writer import CODECS, VideoSettings, pixel_format

log = logging.getLogger(__name__)

_LOSSLESS = "png"
CODEC_NAMES = [*CODECS, _LOSSLESS]
_LEAST_FPS, _MOST_FPS = 0.001, 1000


@dataclass(frozen=True)
class ExportOptions:
    """The arguments of `BaseFeed.export`, checked before any file is touched."""

    version: str
    fps: float | None
    features: Sequence[str] | None
    split: str | None
    codec: str
    crf: int | None

    def __post_init__(self) -> None:
        check_choice("version", self.version, PATHS)
        check_choice("codec", self.codec, CODEC_NAMES)
        check_at_least(0, crf=self.crf)
        if self.split is not None:
            check_choice("split", self.split, ["train", "val", "test"])
        if self.crf is not None and self.codec == _LOSSLESS:
            raise DatasetError("crf: expected a video codec, found 'png', which loses nothing.")
        if self.crf is not None and self.crf > (worst := CODECS[self.codec].worst_crf):
            raise DatasetError(f"crf: expected 0 to {worst} for {self.codec}, found {self.crf}.")

    def rate(self, datasets: Sequence[EpisodeStore]) -> Fraction:
        stored = {data.where: data.traits.fps for data in datasets}
        if self.fps is None and (not all(rates := set(stored.values())) or len(rates) > 1):
            found = ", ".join(f"{rate or 'none'} in {where}" for where, rate in stored.items())
            fix = "Give the steps per second as `fps` (--fps)."
            raise mismatch("export", "fps", "one stored rate", found, fix)
        fps = datasets[0].traits.fps if self.fps is None else self.fps
        if not (isinstance(fps, Real) and _LEAST_FPS <= float(fps) <= _MOST_FPS):
            raise DatasetError(f"fps: expected {_LEAST_FPS} to {_MOST_FPS}, found {fps!r}.")
        for where, rate in stored.items():
            if rate and rate != fps:
                log.warning(
                    "%s: its %g fps are labelled as %g. Every step stays.", where, rate, fps
                )
        return Fraction(float(fps)).limit_denominator(1001)

    def design(self, features: Mapping[str, Feature], fps: Fraction) -> Design:
        if not (codec := CODECS.get(self.codec)):
            return Design(self.version, fps, None, features)
        crf = codec.usual_crf if self.crf is None else int(self.crf)
        design = Design(self.version, fps, VideoSettings(self.codec, crf, fps), features)
        for camera in () if codec.takes_odd_sizes else design.videos:
            if pixel_format(size := features[camera].shape[:2]) != "yuv420p":
                fix = "Set `image_size`, or use another `codec`."
                raise mismatch("export", repr(camera), f"even sides for {self.codec}", size, fix)
        return design
