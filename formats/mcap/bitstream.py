"""H.264 as one frame in each message: which frames can be trusted."""

NO_FRAME, KEYFRAME, FRAME = -1, 0, 1
_START = b"\0\0\1"
_SLICE, _KEY_SLICE, _SEQUENCE_SETTINGS, _PICTURE_SETTINGS = 1, 5, 7, 8
_B_SLICE = 1
_SLICE_HEAD_BYTES, _SETTINGS_HEAD_BYTES = 16, 1024
_PROFILES_WITHOUT_CHROMA_FORMAT = (66, 77, 88)


class Stream:
    """Follows a topic's headers, without decoding a picture.

    Attributes:
        settings: By keyframe, counted from 0, what a decoder needs from there on, in hex.
    """

    def __init__(self) -> None:
        self.settings: list[tuple[int, str]] = []
        self._units: dict[tuple[int, int], bytes] = {}
        self._keyframes = self._counter_bits = 0
        self._due: int | None = None

    def kind_of(self, packet: bytes) -> int:
        """Frames before the first keyframe, and from a lost one up to the next, count as none."""
        before, *units = packet.split(_START)
        if before.strip(b"\0"):
            raise ValueError("H.264 with no start code at the head of a message")
        slices = []
        for unit in filter(None, units):
            if (kind := unit[0] & 31) in (_SEQUENCE_SETTINGS, _PICTURE_SETTINGS):
                self._note_settings(kind, unit)
            elif kind in (_SLICE, _KEY_SLICE):
                bits = _Bits(unit[1:_SLICE_HEAD_BYTES])
                is_first, slice_type, _ = bits.number() == 0, bits.number(), bits.number()
                if slice_type % 5 == _B_SLICE:
                    raise ValueError("H.264 with B-frames, whose messages do not tell their times")
                slices.append((is_first, unit[0], bits.take(self._counter_bits)))
        if not slices:
            return NO_FRAME
        if (count := sum(is_first for is_first, *_ in slices)) != 1 or not slices[0][0]:
            found = f"{count} frames" if count > 1 else "a part of a frame"
            raise ValueError(f"H.264 with {found} in one message, which has only one time")
        return self._follow(*slices[0][1:])

    def _follow(self, head: int, counter: int) -> int:
        has_settings = len({kind for kind, _ in self._units}) == 2
        is_key = head & 31 == _KEY_SLICE and has_settings
        # A decoder would paint over a lost frame in silence. Only this counter shows the loss.
        if not is_key and counter != self._due:
            self._due = None
            return NO_FRAME
        is_reference = head >> 5 != 0
        self._due = (counter + is_reference) % 2**self._counter_bits
        if not is_key:
            return FRAME
        settings = b"".join(_START + unit for _, unit in sorted(self._units.items())).hex()
        if not self.settings or self.settings[-1][1] != settings:
            self.settings.append((self._keyframes, settings))
        self._keyframes += 1
        return KEYFRAME

    def _note_settings(self, kind: int, unit: bytes) -> None:
        bits = _Bits(unit[1:_SETTINGS_HEAD_BYTES])
        profile = bits.take(24) >> 16 if kind == _SEQUENCE_SETTINGS else None
        self._units[kind, bits.number()] = unit.rstrip(b"\0")
        if profile is None:
            return
        if profile not in _PROFILES_WITHOUT_CHROMA_FORMAT:
            is_full_chroma = bits.number() == 3
            bits.take(is_full_chroma)
            _ = bits.number(), bits.number(), bits.take(1)
            for table in range((12 if is_full_chroma else 8) * bits.take(1)):
                bits.skip_scaling_table((16 if table < 6 else 64) * bits.take(1))
        self._counter_bits = min(bits.number() + 4, 16)


class _Bits:
    def __init__(self, escaped: bytes) -> None:
        content = escaped.replace(b"\0\0\3", b"\0\0")
        self._rest, self._left = int.from_bytes(content, "big"), 8 * len(content)

    def take(self, count: int) -> int:
        if count > self._left:
            raise ValueError("H.264 with a header that is cut short")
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
