"""Which frames of a shared video are whose, by the spans that the episode table claims."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat
from typing import NamedTuple

import numpy as np

from ...storage.video import Video


class Span(NamedTuple):
    """An episode's claim, in seconds."""

    start: float
    end: float | None
    length: int
    episode: int


class Share(NamedTuple):
    """An episode's frames, and the times in the video that its rows' timestamps may count from."""

    first: int
    stop: int
    origins: tuple[float, ...]


def tolerance(video: Video, fps: float) -> float:
    """Half a step, or half a frame if that is less. The rest allows for rounded times."""
    return min(0.49 / fps, 0.51 * video.period)


def whole(video: Video, fps: float) -> Share:
    """Where a video starts late, nothing says whether timestamps count from then or from 0."""
    start = float(video.seconds[0]) if len(video) else 0.0
    return Share(0, len(video), (0.0, start) if abs(start) > tolerance(video, fps) / 2 else (0.0,))


def shares_of(video: Video, spans: Sequence[Span], fps: float) -> dict[int, Share | str]:
    """For each episode its share, or what was found in its place."""
    spans = sorted(spans, key=lambda span: span.start)
    *firsts, total = accumulate((span.length for span in spans), initial=0)
    counted = list(zip(spans, firsts, strict=True))
    if total == len(video) and all(_is_counted(span, first, fps) for span, first in counted):
        return {span.episode: Share(first, first + span.length, ()) for span, first in counted}
    if not len(video):
        return {span.episode: "no frames" for span in spans}
    half = min(1 / fps, video.period) / 2
    if (origin := _origin(video, spans, fps, half)) is None:
        found = f"frames from {video.seconds[0]:.3f} to {video.seconds[-1]:.3f} s, which its spans do not fit"
        return dict.fromkeys((span.episode for span in spans), found)

    def frame(seconds: Sequence[float]) -> list[int]:
        return video.seconds.searchsorted(origin + np.array(seconds) - half).tolist()

    firsts, claimed = frame([span.start for span in spans]), frame(_ends(spans, fps, half))
    limits = [*firsts[1:], len(video)]
    shares: dict[int, Share | str] = {}
    doubt, is_long = None, False
    # From the back: a span after an overlap is right if it and all later ones fill the file.
    fills = list(accumulate(map(int.__ge__, claimed[::-1], limits[::-1]), min))[::-1]
    is_whole = [b - a == span.length for a, b, span in zip(firsts, limits, spans, strict=True)]
    # Counting the rows back from the file's end proves a start, whatever the ends say.
    proven = list(accumulate(is_whole[::-1], min))[::-1]
    # Ends are all too late if even the last lies as far beyond the file.
    late = (spans[-1].end or 0) + origin - float(video.seconds[-1]) - video.period
    for place, span in enumerate(spans):
        first, stop = firsts[place], min(claimed[place], limits[place])
        shares[span.episode] = Share(first, stop, (origin + span.start,))
        if place and span.start - spans[place - 1].start < half:
            other = spans[place - 1].episode
            found = f"that episodes {other} and {span.episode} both start at {span.start:.3f} s"
            shares[other] = shares[span.episode] = found
        elif doubt and not (proven if is_long else fills)[place]:
            shares[span.episode] = doubt
        if span.end is None or claimed[place] == stop:
            continue
        after, has_enough = spans[place + 1], stop - first >= span.length
        is_as_late = abs(span.end - after.start - late) < half
        # An end may count the next frame in. Starts that drift would leave the file's end unclaimed.
        is_inclusive = claimed[place] == stop + 1 and late > -half
        if not (has_enough and (proven[place + 1] or is_as_late or is_inclusive)):
            is_long |= has_enough
            shares[span.episode] = doubt = (
                f"that episode {span.episode} lasts until {span.end:.3f} s, but episode "
                f"{after.episode} starts at {after.start:.3f} s"
            )
    # The frames add up, and yet the last span lacks some: a start is stale, or counts from elsewhere.
    if total == len(video) and firsts[-1] + spans[-1].length > total:
        for (span, first), found in zip(counted, firsts, strict=True):
            if found != first:
                shares[span.episode] = (
                    f"a span from frame {found}, where the rows before it count {first}, in a video "
                    f"that has just the {total} frames of all rows"
                )
    return shares


def counted_firsts(
    frames: int, starts: np.ndarray, ends: np.ndarray, lengths: np.ndarray, fps: float
) -> np.ndarray | None:
    """Each span's first frame, if `shares_of` would simply count them. An end may be NaN."""
    order, firsts = starts.argsort(kind="stable"), np.empty_like(lengths)
    firsts[order] = lengths[order].cumsum() - lengths[order]
    beyond = ends * fps - firsts - lengths
    ends_so = np.isnan(ends) | ((beyond > -1.5) & (beyond < 0.5))
    is_counted = ends_so & (np.abs(starts * fps - firsts) < 0.5)
    return firsts if lengths.sum() == frames and is_counted.all() else None


def unplaced_frames(video: Video, spans: Sequence[Span], fps: float) -> int:
    """How many more frames than rows there are, if the spans only add the rows up."""
    spans = sorted(spans, key=lambda span: span.start)
    *firsts, total = accumulate((span.length for span in spans), initial=0)
    are_counted = all(map(_is_counted, spans, firsts, repeat(fps)))
    return len(video) - total if are_counted and len(spans) > 1 else 0


def _is_counted(span: Span, first: int, fps: float) -> bool:
    """Whether it is just its frames' numbers over the rate."""
    ends_so = span.end is None or -1.5 < span.end * fps - first - span.length < 0.5
    return ends_so and abs(span.start * fps - first) < 0.5


def _origin(video: Video, spans: Sequence[Span], fps: float, half: float) -> float | None:
    """Spans count from the video's 0 or from its first frame. Their ends tell which."""
    start, last = video.seconds[[0, -1]].tolist()
    if abs(start) < half:
        return 0.0
    last_row = spans[-1].start + (spans[-1].length - 1) / fps
    for claimed, found in ((last_row, last), (spans[0].start, start)):
        for origin in (0.0, start):
            if abs(origin + claimed - found) < half:
                return origin
    return None


def _ends(spans: Sequence[Span], fps: float, half: float) -> list[float]:
    """Some writers give the last frame's time. No span of theirs ends where the next begins."""
    is_one_short = [
        s.end is not None and round((s.end - s.start) * fps) == s.length - 1 for s in spans
    ]
    touches = any(a.end is not None and b.start - a.end < half for a, b in pairwise(spans))
    spare = 2 * half * (2 * sum(is_one_short) > len(spans) and not touches)
    return [np.inf if span.end is None else span.end + spare for span in spans]
