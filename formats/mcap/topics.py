"""What one pass learns about a topic: its fields, and which of its messages hold each."""

from array import array
from typing import Any, Literal, NamedTuple

import numpy as np

from ...episodes.errors import DatasetError
from ...episodes.features import TEXT, Feature
from .bitstream import FRAME, KEYFRAME, NO_FRAME, STREAMS, Stream
from .container import Place, Schema
from .losses import after_hidden_losses
from .pictures import Picture, picture_of
from .schemas import Members, decoder_for
from .values import Value, has_empty_list, has_joint_list, joints_of, values_of
from .video import Decoder

TIME, KIND, FILE, PLACE, COLUMNS = 0, 1, 2, slice(3, 7), 7
"""The columns of a topic's table, which has a row for each message."""
MOST_JOINT_SETS = 256
_HEADER_BYTES = 1024


class Lane(NamedTuple):
    """The kinds of messages that hold some columns of a field, and their first and last time."""

    kinds: list[int]
    names: list[str]
    first: int
    last: int


class Field(NamedTuple):
    """JSON data. Several nodes may each publish their own joints, which makes several lanes."""

    topic: str
    path: str
    holds: Literal["values", "joints", "pictures", "video"]
    shape: list[int]
    dtype: str
    lanes: list[Lane]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Field":
        return cls._make([*stored[:-1], [Lane(*lane) for lane in stored[-1]]])

    @property
    def key(self) -> str:
        return self.topic.strip("/") + self.path

    @property
    def is_picture(self) -> bool:
        return self.holds in ("pictures", "video")

    @property
    def is_text(self) -> bool:
        return self.dtype == TEXT

    @property
    def names(self) -> list[str]:
        return [name for lane in self.lanes for name in lane.names]

    @property
    def feature(self) -> Feature:
        return Feature(tuple(self.shape), self.dtype, self.is_picture and len(self.shape) == 3)


class Topic:
    """Decodes as few messages as it can. What is wrong matters only if the topic is used.

    Attributes:
        fault: What was found that cannot be read.
        format: That of compressed images. Their places are those of the image alone, so that
            reading one decodes no message.
        flaws: From which row on the images have which flaw, or again none.
    """

    def __init__(self, name: str, schema: Schema) -> None:
        self.name, self.schema, self.fault = name, schema, ""
        self.is_picture = False
        self.video: Stream | None = None
        self.format: str | None = None
        self.flaws: list[tuple[int, str]] = [(0, "")]
        self._rows = array("q")
        self._is_raw = False
        self._size_mark: tuple[bytes, int] | None = None
        self._shapes: dict[tuple[bytes, ...], tuple[int, ...]] = {}
        self._picture: Feature | None = None
        self._kinds: dict[object, tuple[int, dict[str, Value]]] = {}
        self._known: dict[tuple[int, bytes], int] = {}
        self._uniform_kind: int | None = None

    def add(self, schema: Schema, time: int, file: int, place: Place, content: bytes) -> None:
        kind = self._uniform_kind or 0
        if schema != self.schema:
            self.fault = f"two schemas, of {self.schema.name!r} and {schema.name!r}"
        if not self.fault and self._uniform_kind is None:
            try:
                kind, place = self._look_at(content, place)
            except DatasetError:
                raise
            except ValueError as error:
                if self._is_raw:
                    self._note_flaw(str(error))
                else:
                    self.fault = str(error)
        self._rows.extend((time, kind, file, *place))

    def table(self) -> np.ndarray:
        return np.frombuffer(self._rows, np.int64).reshape(-1, COLUMNS)

    def finish(self) -> None:
        """Draw the conclusions that take all messages."""
        if self.is_picture and not (self._picture or self.fault):
            self.fault = f"{self.video.name} without a keyframe" if self.video else "empty images"
        if self.video and not self.fault:
            kinds, times = self.table()[:, KIND], self.table()[:, TIME]
            kinds[after_hidden_losses(kinds, times, self.video.counter_period)] = NO_FRAME
            start = np.argmax(kinds == KEYFRAME)
            if ((np.diff(times) < 0) & (kinds[1:] == NO_FRAME))[start:].any():
                self.fault = (
                    f"{self.video.name} that is stored out of order (`mcap sort` mends that)"
                )

    def fields(self) -> list[Field]:
        if self.fault:
            return []
        if picture := self._picture:
            lane = self._lane([KEYFRAME, FRAME], [])
            holds = "video" if self.video else "pictures"
            return [Field(self.name, "", holds, list(picture.shape), picture.dtype, [lane])]
        paths: dict[str, dict[int, Value]] = {}
        for kind, values in self._kinds.values():
            for path, value in values.items():
                paths.setdefault(path, {})[kind] = value
        return [self._field(path, own) for path, own in paths.items()]

    def _field(self, path: str, values: dict[int, Value]) -> Field:
        first, *_ = values.values()
        dtype = first.array.dtype.name
        if not any(value.of_joints for value in values.values()):
            lane = self._lane(list(values), list(first.names))
            return Field(self.name, path, "values", list(first.array.shape), dtype, [lane])
        names = dict.fromkeys(name for value in values.values() for name in value.names)
        lanes: list[tuple[list[int], list[str]]] = []
        for name in names:
            # A vector that does not fit its names could hold any joint. Reading it is an error.
            kinds = [k for k, value in values.items() if name in value.names or not value.names]
            if not lanes or lanes[-1][0] != kinds:
                lanes.append((kinds, []))
            lanes[-1][1].append(name)
        return Field(
            self.name, path, "joints", [len(names)], dtype, [self._lane(*a) for a in lanes]
        )

    def _lane(self, kinds: list[int], names: list[str]) -> Lane:
        table = self.table()
        times = table[np.isin(table[:, KIND], kinds), TIME]
        return Lane(kinds, names, int(times.min()), int(times.max()))

    def _look_at(self, content: bytes, place: Place) -> tuple[int, Place]:
        for (size, spelling), kind in self._known.items():
            if size == len(content) and spelling in content:
                return kind, place
        members = decoder_for(self.schema)(content)
        if (picture := picture_of(members)) is None:
            if self._is_raw:
                raise ValueError("a message without an image")
            return self._kind_of_values(members, content), place
        self.is_picture = True
        if not (picture.content or picture.codec or self.video):
            self._note_flaw("an empty image")
            return KEYFRAME if self._picture else NO_FRAME, place
        if picture.rows:
            feature = picture.feature()
            self._picture, self._is_raw = self._picture or feature, True
            self._note_flaw("" if feature == self._picture else f"an image of {feature}")
            # Further messages of this length and, in ROS's layout, size need no decoding.
            size = np.array(picture.rows[:2], "<u4").tobytes()
            self._known[len(content), size * (size in content[:_HEADER_BYTES])] = KEYFRAME
            return KEYFRAME, place
        start = place[2] + content.index(picture.content)
        return self._kind_of_compressed(picture), (*place[:2], start, start + len(picture.content))

    def _kind_of_compressed(self, picture: Picture) -> int:
        if self.format not in (None, picture.format):
            raise ValueError(f"two formats, {self.format!r} and {picture.format!r}")
        self.format = picture.format
        if not (codec := picture.codec):
            self._picture = self._picture or picture.feature()
            self._note_flaw(self._flaw_of_file(picture, self._picture.shape[:2]))
            return KEYFRAME
        self.video = self.video or STREAMS[codec]()
        kind = self.video.kind_of(picture.content)
        if kind == KEYFRAME:
            shape = self._shape_from(picture, self.video)
            self._picture = self._picture or Feature(shape, "uint8", True)
            self._note_flaw("" if shape == self._picture.shape else f"an image of shape {shape}")
        return kind

    def _shape_from(self, keyframe: Picture, video: Stream) -> tuple[int, ...]:
        if video.sequence not in self._shapes:
            packet = bytes.fromhex(video.settings[-1][1]) + keyframe.content
            try:
                frame = Decoder(keyframe.codec).frame(self, 0, 0, lambda _: [packet])
            except ValueError:
                if not self._picture:
                    raise
                return self._picture.shape  # Reading it says what is wrong.
            self._shapes[video.sequence] = frame.shape
        return self._shapes[video.sequence]

    def _flaw_of_file(self, picture: Picture, size: tuple[int, ...]) -> str:
        """A header is parsed only if the size does not stand where it stood before."""
        if self._size_mark and picture.content.startswith(*self._size_mark):
            return ""
        try:
            if (feature := picture.feature()).shape[:2] != size:
                return f"an image of {feature}"
        except ValueError as error:
            return str(error)
        self._size_mark = picture.size_mark(size)
        return ""

    def _note_flaw(self, flaw: str) -> None:
        if flaw != self.flaws[-1][1]:
            self.flaws.append((len(self._rows) // COLUMNS, flaw))
            self._known.clear()

    def _kind_of_values(self, members: Members, content: bytes) -> int:
        values, joints = values_of(members), joints_of(members)
        if not has_joint_list(members):
            return self._kind_without_joints(members, values, len(content))
        layout = tuple((path, v.array.shape, frozenset(v.names)) for path, v in values.items())
        kind, _ = self._kinds.setdefault(layout, (len(self._kinds), values))
        if kind >= MOST_JOINT_SETS:
            raise ValueError(f"more than {MOST_JOINT_SETS} different sets of joints")
        if len(self._known) >= MOST_JOINT_SETS:
            self._known.clear()
        # Messages of one size that spell the same names are alike, and need no decoding.
        if joints:
            first, last = joints[0].encode(), joints[-1].encode()
            spelling = content[
                max(0, content.find(first) - 4) : content.rfind(last) + len(last) + 1
            ]
            self._known[len(content), spelling] = kind
        return kind

    def _kind_without_joints(self, members: Members, values: dict[str, Value], size: int) -> int:
        """A list may be empty at first. From its first values on, every message has to hold it."""
        _, earlier = next(reversed(self._kinds.values()), (0, {}))
        values = earlier | {path: own for path, own in values.items() if path not in earlier}
        kind, _ = self._kinds.setdefault(tuple(values), (len(self._kinds), values))
        if len(values) > len(earlier) or len(self._known) >= MOST_JOINT_SETS:
            self._known.clear()
        self._known[size, b""] = kind
        self._uniform_kind = None if has_empty_list(members) else kind
        return kind
