"""One HMA or 1X folder: `metadata.json` beside headerless arrays."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import listing, mismatch
from ...storage.files import as_spelled, files_in, read_json, refuse_lfs_pointer, unreadable
from ...storage.rows import mapped

METADATA, VIDEO, SEGMENTS = "metadata.json", "video.bin", "segment_ids.bin"
_DEFAULT_CHANNELS = 4


class _Stored(NamedTuple):
    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]


class MemmapFolder:
    """The arrays `video` and `actions/<file>`, each checked against its file's size.

    `video` is (frames, channels, h, w) floats, (frames, h, w) tokens or (frames, h, w, 3) pixels.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (metadata := as_spelled(path / METADATA)).exists():
            raise mismatch(path, "HMA data", METADATA, "none", "Copy it, or encode the data again.")
        self.metadata = read_json(metadata)
        if not isinstance(self.metadata, dict):
            raise mismatch(
                path / METADATA, "metadata", "a JSON object", self.metadata, "Correct it."
            )
        if not as_spelled(path / VIDEO).exists() and "num_shards" in self.metadata:
            found = "1X v2.0, whose sharded Cosmos tokens are another format"
            raise mismatch(path, "release", "HMA's or 1X's up to v1.1", found, "Use 1X's v1.1.")
        self.frames = self._required("num_images")
        self.stored = {"video": self._describe_video(), **self._describe_actions()}
        self._mapped: dict[str, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped": {}}

    def number(self, key: str) -> float | None:
        """A number of the metadata, if it is there."""
        value = self.metadata.get(key)
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError):
            raise mismatch(
                self.path / METADATA, repr(key), "a number", repr(value), "Correct it."
            ) from None

    def array(self, key: str) -> Any:
        if key not in self._mapped:
            path, dtype, shape = self.stored[key]
            self._mapped[key] = mapped(path, dtype, (self.frames, *shape))
        return self._mapped[key]

    def episode_bounds(self) -> list[int]:
        """The first frame, each one at which the segment id changes, and the end."""
        path = as_spelled(self.path / SEGMENTS)
        if not path.exists():
            fix = "Set filter_interrupts=False to read the whole file as one episode."
            raise mismatch(path, "episode ends", "this file", "none", fix)
        # A frame that failed to encode leaves a spare id behind.
        if (count := _size(path) // (dtype := self._dtype_of_ids).itemsize) < self.frames:
            raise mismatch(path, "ids", f"{self.frames} {dtype} values", count, "Copy it again.")
        ids = mapped(path, dtype, (self.frames,))[:]
        return [0, *(np.flatnonzero(ids[1:] != ids[:-1]) + 1).tolist(), self.frames]

    @cached
    def _dtype_of_ids(self) -> np.dtype:
        """NumPy's default is int64. Ids never fall, so zeros in every second place give it away."""
        path = as_spelled(self.path / SEGMENTS)
        pairs = min(path.stat().st_size // 8, self.frames)
        halves = mapped(path, np.int32, (2 * pairs,))[:] if pairs else np.zeros(0)
        return np.dtype(np.int64 if not halves[1::2].any() and halves[::2].any() else np.int32)

    def _required(self, *keys: str) -> int:
        value = next((value for key in keys if (value := self.number(key)) is not None), None)
        if value is None or not 1 <= value < 2**62:
            expected, found = "a number from 1", f"{value} among {listing(self.metadata)}"
            raise mismatch(self.path / METADATA, repr(keys[0]), expected, found, "Correct it.")
        return int(value)

    def _check_inferred(self, path: Path, width: int) -> None:
        """Where only a file's size tells its width or dtype, a longer file passes for a wider one."""
        segments = as_spelled(self.path / SEGMENTS)
        if not segments.exists():
            return
        ids = segments.stat().st_size // self._dtype_of_ids.itemsize
        # A few spare ids are usual, but then the file does not divide into as many rows.
        if ids >= 2 * self.frames or (ids > self.frames and width * self.frames % ids == 0):
            expected = f"{self.frames}, the 'num_images' of {METADATA}"
            found = f"{ids} ids in {SEGMENTS}, so the width of its rows is in doubt"
            fix = "Correct 'num_images', or copy the folder again."
            raise mismatch(path, "frames", expected, found, fix)

    def _describe_video(self) -> _Stored:
        path, grid = (
            as_spelled(self.path / VIDEO),
            (self._required("h", "s"), self._required("w", "s")),
        )
        cell_bytes = _size(path) / (self.frames * grid[0] * grid[1])
        declared, channels = (
            self.metadata.get("token_dtype"),
            int(self.number("latent_channels") or 0),
        )
        try:
            dtypes = [np.dtype(name) for name in ([declared] if declared else _guesses(channels))]
        except TypeError:
            fix = "Correct it."
            raise mismatch(
                self.path / METADATA, "'token_dtype'", "a dtype", repr(declared), fix
            ) from None
        if not declared:
            self._check_inferred(path, 1)
        for dtype in dtypes:
            values = cell_bytes / dtype.itemsize
            if dtype.kind == "f":
                is_free = declared and not channels and values % 1 == 0 and values > 0
                if is_free or values == (channels or _DEFAULT_CHANNELS):
                    if not channels:
                        self._check_inferred(path, int(values))
                    return _Stored(path, dtype, (int(values), *grid))
            elif dtype == np.uint8 and values == 3:
                return _Stored(path, dtype, (*grid, 3))
            elif dtype.kind in "iu" and values == 1:
                if (
                    not declared
                    and (tokens := self.number("vocab_size") or 0) > 256**dtype.itemsize
                ):
                    expected, found = (
                        f"room for {tokens:.0f} tokens",
                        f"{values:g} {dtype} in a cell",
                    )
                    raise mismatch(path, "size", expected, found, "Copy it again.")
                return _Stored(path, dtype, grid)
        expected = f"{self.frames} x {grid} cells, dtype {declared}, channels {channels or None}"
        found = f"{_size(path)} bytes, {cell_bytes:g} for each cell"
        raise mismatch(path, "size", expected, found, f"Copy it again, or correct {METADATA}.")

    def _describe_actions(self) -> dict[str, _Stored]:
        paths = files_in(self.path, "actions/*.bin")
        stored = {}
        for path in paths:
            width, rest = divmod(_size(path), 4 * self.frames)
            declared = self.number("action_dim") if len(paths) == 1 else None
            if rest or not width or declared not in (None, width):
                expected = f"{self.frames} float32 rows" + (f" of {declared:g}" if declared else "")
                raise mismatch(path, "size", expected, f"{_size(path)} bytes", "Copy it again.")
            if declared is None:
                self._check_inferred(path, width)
            stored[f"actions/{path.stem}"] = _Stored(path, np.dtype(np.float32), (width,))
        widths = [own.shape[0] for own in stored.values()]
        if len(widths) > 1 and (total := self.number("action_dim")) not in (
            None,
            sum(widths),
            *widths,
        ):
            expected, fix = (
                f"{total:g} columns, as in {METADATA}",
                "Copy them again, or correct it.",
            )
            raise mismatch(self.path / "actions", "size", expected, f"files of {widths}", fix)
        return stored


def _guesses(channels: int) -> list[str]:
    """Dtypes that the writers use, of which at most one fits a file's size."""
    return ["float16", "float32"] + ([] if channels else ["uint32", "uint16", "uint8"])


def _size(path: Path) -> int:
    refuse_lfs_pointer(path, "a headerless array")
    try:
        return path.stat().st_size
    except OSError as error:
        raise unreadable(path, "a headerless array", error) from error
