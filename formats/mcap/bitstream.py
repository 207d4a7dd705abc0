"""H.264 and H.265 as one frame in each message: which frames can be trusted, by their headers."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

NO_FRAME, KEYFRAME, FRAME = -1, 0, 1
_START = b"\0\0\1"
_SLICE_HEAD_BYTES, _SETTINGS_HEAD_BYTES = 16, 1024
_B_FRAMES = "B-frames, whose messages do not tell their times"


class _Slice(NamedTuple):
    """A part of a frame. The frame after it has the counter `counter + step`."""

    is_first: bool
    is_key: bool = False
    counter: int = 0
    step: int = 1


class Stream(ABC):
    """Follows a topic's headers, without decoding a picture.

    Attributes:
        settings: By keyframe, counted from 0, what a decoder needs from there on, in hex.
    """

    name: ClassVar[str]
    _SETTINGS: ClassVar[tuple[int, ...]]

    def __init__(self) -> None:
        self.settings: list[tuple[int, str]] = []
        self._units: dict[tuple[int, int], bytes] = {}
        self._keyframes = self._counter_bits = 0
        self._due: int | None = None

    @property
    def sequence(self) -> tuple[bytes, ...]:
        """The settings that the frame size follows from. Those for pictures may change often."""
        return tuple(unit for (kind, _), unit in self._units.items() if kind != self._SETTINGS[-1])

    @property
    def counter_period(self) -> int:
        return 2**self._counter_bits

    def kind_of(self, packet: bytes) -> int:
        """Frames before the first keyframe, and from a lost one up to the next, count as none."""
        before, *units = packet.split(_START)
        try:
            if before.strip(b"\0"):
                raise ValueError("no start code at the head of a message")
            if not (slices := list(filter(None, map(self._look_at, filter(None, units))))):
                return NO_FRAME
            if (count := sum(own.is_first for own in slices)) != 1 or not slices[0].is_first:
                found = f"{count} frames" if count > 1 else "a part of a frame"
                raise ValueError(f"{found} in one message, which has only one time")
        except ValueError as error:
            raise ValueError(f"{self.name} with {error}") from None
        return self._follow(slices[0])

    @abstractmethod
    def _look_at(self, unit: bytes) -> _Slice | None:
        """Settings go into `_units`, by their kind and number."""

    def _follow(self, frame: _Slice) -> int:
        has_settings = len({kind for kind, _ in self._units}) == len(self._SETTINGS)
        is_key = frame.is_key and has_settings
        # A decoder would paint over a lost frame in silence. Only this counter shows the loss.
        if not is_key and frame.counter != self._due:
            self._due = None
            return NO_FRAME
        self._due = (frame.counter + frame.step) % self.counter_period
        if not is_key:
            return FRAME
        units = (_START + unit.rstrip(b"\0") for _, unit in sorted(self._units.items()))
        settings = b"".join(units).hex()
        if not self.settings or self.settings[-1][1] != settings:
            self.settings.append((self._keyframes, settings))
        self._keyframes += 1
        return KEYFRAME


class H264(Stream):
    """Its counter is `frame_num`."""

    name = "H.264"
    _SLICE, _KEY_SLICE, _B_SLICE_TYPE = 1, 5, 1
    _SETTINGS = _SEQUENCE, _PICTURE = 7, 8
    _PROFILES_WITHOUT_CHROMA_FORMAT = (66, 77, 88)

    def _look_at(self, unit: bytes) -> _Slice | None:
        if (kind := unit[0] & 31) in (self._SLICE, self._KEY_SLICE):
            bits = _Bits(unit[1:_SLICE_HEAD_BYTES])
            is_first, slice_type, _ = bits.number() == 0, bits.number(), bits.number()
            if slice_type % 5 == self._B_SLICE_TYPE:
                raise ValueError(_B_FRAMES)
            counter, is_reference = bits.take(self._counter_bits), unit[0] >> 5 != 0
            return _Slice(is_first, kind == self._KEY_SLICE, counter, is_reference)
        if kind in self._SETTINGS:
            bits = _Bits(unit[1:_SETTINGS_HEAD_BYTES])
            number = self._note_sequence(bits) if kind == self._SEQUENCE else bits.number()
            self._units[kind, number] = unit
        return None

    def _note_sequence(self, bits: "_Bits") -> int:
        profile, number = bits.take(24) >> 16, bits.number()
        if profile not in self._PROFILES_WITHOUT_CHROMA_FORMAT:
            is_full_chroma = bits.number() == 3
            bits.take(is_full_chroma)
            _ = bits.number(), bits.number(), bits.take(1)
            for table in range((12 if is_full_chroma else 8) * bits.take(1)):
                bits.skip_scaling_table((16 if table < 6 else 64) * bits.take(1))
        self._counter_bits = min(bits.number() + 4, 16)
        return number


class H265(Stream):
    """Its counter is the picture order count. A B slice may refer only to the past here."""

    name = "H.265"
    _SLICES, _KEY_SLICES, _RESTARTS = range(22), range(16, 22), (19, 20)
    _SETTINGS = _VIDEO, _SEQUENCE, _PICTURE = 32, 33, 34
    _PROFILE_BITS, _LEVEL_BITS = 88, 8

    def __init__(self) -> None:
        super().__init__()
        self._optional_bits: dict[int, tuple[int, int]] = {}
        self._last = self._plane_bits = 0
        self._may_reorder = False

    def _look_at(self, unit: bytes) -> _Slice | None:
        if (kind := unit[0] >> 1) in self._SLICES:
            return self._slice(kind, _Bits(unit[2:_SLICE_HEAD_BYTES]))
        if kind in self._SETTINGS:
            bits = _Bits(unit[2:_SETTINGS_HEAD_BYTES])
            note = self._note_sequence if kind == self._SEQUENCE else self._note_picture
            self._units[kind, bits.take(4) if kind == self._VIDEO else note(bits)] = unit
        return None

    def _slice(self, kind: int, bits: "_Bits") -> _Slice:
        if not bits.take(1):
            return _Slice(is_first=False)
        bits.take(is_key := kind in self._KEY_SLICES)
        after_type, before_type = self._optional_bits.get(bits.number(), (0, 0))
        _ = bits.take(before_type), bits.number(), bits.take(after_type + self._plane_bits)
        counter = 0 if kind in self._RESTARTS else bits.take(self._counter_bits)
        goes_back = 2 * ((counter - self._last) % 2**self._counter_bits) > 2**self._counter_bits
        if goes_back and self._may_reorder and self._keyframes and not is_key:
            raise ValueError(_B_FRAMES)
        self._last = counter
        return _Slice(True, is_key, counter)

    def _note_picture(self, bits: "_Bits") -> int:
        number, *_ = bits.number(), bits.number(), bits.take(1)
        self._optional_bits[number] = bits.take(1), bits.take(3)
        return number

    def _note_sequence(self, bits: "_Bits") -> int:
        layers = bits.take(8) >> 1 & 7
        bits.take(self._PROFILE_BITS + self._LEVEL_BITS)
        flags = [(bits.take(1), bits.take(1)) for _ in range(8 if layers else 0)]
        for has_profile, has_level in flags[:layers]:
            bits.take(self._PROFILE_BITS * has_profile + self._LEVEL_BITS * has_level)
        number, is_full_chroma = bits.number(), bits.number() == 3
        self._plane_bits = 2 * bits.take(is_full_chroma)
        _ = bits.number(), bits.number()
        for _ in range(4 * bits.take(1) + 2):  # The crop, if any, and the two depths.
            bits.number()
        self._counter_bits = min(bits.number() + 4, 16)
        for _ in range(layers * bits.take(1) + 1):
            _, self._may_reorder, _ = bits.number(), bits.number() > 0, bits.number()
        return number


STREAMS: dict[str, type[Stream]] = {"h264": H264, "hevc": H265}
"""By FFmpeg's name of the codec."""


class _Bits:
    def __init__(self, escaped: bytes) -> None:
        content = escaped.replace(b"\0\0\3", b"\0\0")
        self._rest, self._left = int.from_bytes(content, "big"), 8 * len(content)

    def take(self, count: int) -> int:
        if count > self._left:
            raise ValueError("a header that is cut short")
        self._left -= count
        taken, self._rest = divmod(self._rest, 1 << self._left)
        return taken

    def number(self) -> int:
        """In the exponential Golomb code."""
        return self.take(2 * (self._left - self._rest.bit_length()) + 1) - 1

    def skip_scaling_table(self, size: int) -> None:
        scale = 8
        for _ in range(size):
            code = self.number()
            if not (scale := (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256):
                return
