"""One field of one episode, step by step."""

from collections.abc import Iterator, Sequence
from itertools import count

import cv2
import numpy as np

from ...episodes.errors import DatasetError
from ...storage.images import resize
from .bitstream import KEYFRAME, NO_FRAME
from .grid import Grid
from .pictures import Picture, picture_of
from .recording import Indexed, Messages
from .schemas import decoder_for
from .topics import KIND, TIME, Field
from .values import values_of
from .video import decoder_of

_PACKETS_AT_ONCE = 8


class BadStep(Exception):
    """A step, and what was found there."""


def rows_needed(field: Field, table: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the topic's table, and for each lane and step the place of its own among them."""
    latest = np.array([grid.latest(table, lane) for lane in field.lanes])
    if field.holds == "video":
        rows = np.flatnonzero(table[:, KIND] != NO_FRAME)
    else:
        # Only a text may begin late, as an instruction does that is typed after the start.
        latest[latest < 0] = table[:, TIME].argmin()
        rows = np.unique(latest)
    return rows, rows.searchsorted(latest).astype(np.int32)


def first_flaw(field: Field, topic: Indexed, grid: Grid) -> BadStep | None:
    """What the index has seen in an image that a step takes."""
    starts, flaws = zip(*topic.flaws, strict=True)
    if any(flaws):
        runs = np.searchsorted(starts, grid.latest(topic.table, field.lanes[0]), "right") - 1
        for step in np.flatnonzero(np.array(list(map(bool, flaws)))[runs])[:1]:
            return BadStep(step, flaws[runs[step]])
    return None


class Series:
    """`messages` and `numbers` are of `rows_needed`."""

    def __init__(
        self, field: Field, topic: Indexed, messages: Messages, numbers: np.ndarray
    ) -> None:
        self.field, self.messages, self._numbers = field, messages, numbers
        self._decode, self._shape = decoder_for(topic.schema), tuple(field.shape)
        kind = Picture(b"", topic.format or "")
        self._format, self._codec = topic.format, kind.codec
        self._holds_usual_files = field.feature.is_image and kind.is_usual_file
        if field.holds == "video":
            kinds = topic.table[:, KIND]
            is_key = kinds[kinds != NO_FRAME] == KEYFRAME
            self._keyframes = np.append(np.flatnonzero(is_key), len(is_key))
            self._settings = [(first, bytes.fromhex(text)) for first, text in topic.settings]

    def read_values(self, steps: np.ndarray, out: np.ndarray, order: Sequence[str]) -> None:
        """Named columns come in this `order`."""
        for lane, numbers in zip(self.field.lanes, self._numbers[:, steps], strict=True):
            distinct, first, again = np.unique(numbers, return_index=True, return_inverse=True)
            shape = (len(lane.names),) if lane.names else self._shape
            found = np.empty((len(distinct), *shape), out.dtype)
            for row, content in enumerate(self.messages.read(distinct)):
                try:
                    found[row, ...] = self._value(content, lane.names)
                except ValueError as error:
                    raise BadStep(steps[first[row]], error) from error
            out[:, [order.index(name) for name in lane.names] or ...] = found[again]

    def read_frames(self, steps: np.ndarray, out: np.ndarray) -> None:
        """Each is decoded once, and in order."""
        last = None
        for number, place in sorted(zip(self._numbers[0, steps].tolist(), count())):
            if last and last[0] == number:
                out[place] = out[last[1]]
                continue
            last = number, place
            try:
                if self.field.holds == "video":
                    self._read_video(number, out[place])
                else:
                    (content,) = self.messages.read(slice(number, number + 1))
                    self._picture(content).decode_into(out[place], self._shape)
            except DatasetError:
                raise
            except (ValueError, cv2.error) as error:
                raise BadStep(steps[place], error) from error

    def image_files(self, steps: np.ndarray) -> list[bytes] | None:
        if not self._holds_usual_files:
            return None
        return list(self.messages.read(self._numbers[0, steps]))

    def _value(self, content: bytes, names: list[str]) -> np.ndarray:
        if (value := values_of(self._decode(content)).get(self.field.path)) is None:
            raise ValueError("a message in which it is empty or unset")
        if not set(names) <= set(value.names) or (not names and value.array.shape != self._shape):
            columns = list(value.names) or "no name for each"
            raise ValueError(f"{value.array.size} values, with {columns}")
        return value.array[[value.names.index(name) for name in names]] if names else value.array

    def _picture(self, content: bytes) -> Picture:
        if self._format is not None:
            return Picture(content, self._format)
        if (picture := picture_of(self._decode(content))) is None:
            raise ValueError("a message without an image")
        return picture

    def _read_video(self, number: int, out: np.ndarray) -> None:
        keyframe = self._keyframes.item(self._keyframes.searchsorted(number, "right") - 1)
        decoder = decoder_of(self.field.topic, self._codec)
        frame = decoder.frame(self, number, keyframe, self._packets)
        if frame.shape != self._shape:
            raise ValueError(f"an image of shape {frame.shape}")
        out[...] = resize(frame, out.shape[:2])

    def _packets(self, keyframe: int) -> Iterator[bytes]:
        group = int(self._keyframes.searchsorted(keyframe))
        settings = next(own for first, own in reversed(self._settings) if first <= group)
        stop = self._keyframes.item(group + 1)
        for start in range(keyframe, stop, _PACKETS_AT_ONCE):
            for content in self.messages.read(slice(start, min(start + _PACKETS_AT_ONCE, stop))):
                yield settings + content
                settings = b""
