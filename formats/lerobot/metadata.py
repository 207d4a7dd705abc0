"""Where a LeRobot dataset's episodes are, by its `meta/` folder and despite that folder's errors."""

import json
import re
from pathlib import Path
from typing import Any

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.reader import Split
from ...storage.files import as_spelled, files_in, inside, read_json
from ..stored_splits import SPLIT_NAMES
from .parquet import ParquetColumns, read_table

INFO = "meta/info.json"

_TEMPLATES = {
    (2, "data_path"): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    (
        2,
        "video_path",
    ): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    (3, "data_path"): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    (3, "video_path"): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_CAMERA_KINDS = re.compile(r"video|image|depth\w*|string|bool|(u?int|float)\d+")
_FIELD = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")


class Metadata:
    """A dataset's declarations.

    Attributes:
        version: The major version, 2 or 3.
        kinds: Each declared feature's dtype, such as `video`.
        episodes: Each episode's row of the episode table, by its index.
    """

    def __init__(self, root: Path, columns: ParquetColumns) -> None:
        self.root, self._columns = root, columns
        if not as_spelled(root / INFO).exists():
            raise mismatch(
                root, "LeRobot dataset", INFO, "none", "Point `root` at the folder above meta/."
            )
        self._info = info = read_json(as_spelled(root / INFO))
        try:
            self.version = int(str(info["codebase_version"]).lstrip("v").partition(".")[0])
            self.fps = float(info["fps"])
            self.kinds = {key: _kind(key, feature) for key, feature in info["features"].items()}
            self._episodes_per_chunk = int(info.get("chunks_size") or 1000)
            if (
                self.version not in (2, 3)
                or info.get("storage_format") == "lance"
                or not self.fps > 0
            ):
                found = (
                    f"v{self.version} at {self.fps} fps, in {info.get('storage_format', 'parquet')}"
                )
                raise mismatch(
                    root / INFO,
                    "version",
                    "v2 or v3, in parquet",
                    found,
                    "Convert it with lerobot.",
                )
            self.episodes = {int(row["episode_index"]): row for row in self._episode_rows()}
            for row in self.episodes.values():
                row["length"] = int(row["length"])
        except DatasetError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
            expected = "codebase_version, fps and features, and each episode's index and length"
            raise mismatch(
                root / "meta", "metadata", expected, repr(error), "Correct it."
            ) from error

    def splits(self) -> dict[int, Split | None]:
        """Ranges in `splits` may outrun the episodes that are there."""
        found: dict[int, Split | None] = dict.fromkeys(self.episodes)
        for name, text in (self._info.get("splits") or {}).items():
            if bounds := re.fullmatch(r"(\d+):(\d+)", str(text)):
                chosen = range(int(bounds[1]), int(bounds[2]))
                found |= {index: SPLIT_NAMES.get(name) for index in found if index in chosen}
        return found

    @cached
    def tasks(self) -> dict[int, str]:
        path = as_spelled(
            self.root / ("meta/tasks.jsonl" if self.version == 2 else "meta/tasks.parquet")
        )
        if not path.exists():
            return {}
        rows = _json_lines(path) if self.version == 2 else read_table(path).to_pylist()
        try:
            return {int(r["task_index"]): _task(r) for r in rows}
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise mismatch(
                path, "tasks", "task_index and task", repr(error), "Correct it."
            ) from error

    def data_file(self, index: int) -> Path:
        if self.version == 3 and "data/chunk_index" not in self.episodes[index]:
            return self._files_by_search.get(index) or self._path("data_path", index, "data")
        return self._path("data_path", index, "data")

    def video_file(self, index: int, key: str) -> tuple[Path, int]:
        """The file, and the number of the episode's first frame in it."""
        row, prefix = self.episodes[index], f"videos/{key}"
        if self.version == 2:
            return self._path("video_path", index, prefix, key), 0
        if f"{prefix}/from_timestamp" in row:
            first = round(float(row[f"{prefix}/from_timestamp"]) * self.fps)
            return self._path("video_path", index, prefix, key), first
        # Without such columns, each video goes with the data file of the same number.
        data = self.data_file(index)
        chunk, number = ([0, 0, *map(int, re.findall(r"\d+", f"{data.parent.name} {data.stem}"))])[
            -2:
        ]
        row |= {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": number}
        first = self._columns.episode_rows(data).get(index, (0, 0))[0] if data.exists() else 0
        return self._path("video_path", index, prefix, key), first

    def _episode_rows(self) -> list[dict[str, Any]]:
        if self.version == 2:
            return _json_lines(as_spelled(self.root / "meta/episodes.jsonl"))
        paths = files_in(self.root, "meta/episodes/*/*.parquet")
        if not paths:
            raise mismatch(
                self.root / "meta/episodes", "episode table", "parquet files", "none", "Copy them."
            )
        return [row for path in paths for row in read_table(path, skip="stats/").to_pylist()]

    @cached
    def _files_by_search(self) -> dict[int, Path]:
        paths = files_in(self.root, "data/*/*.parquet")
        return {index: path for path in paths for index in self._columns.episode_rows(path)}

    def _path(self, kind: str, index: int, prefix: str, video_key: str = "") -> Path:
        row = self.episodes[index]
        chunk = int(
            row.get(
                f"{prefix}/chunk_index", index // self._episodes_per_chunk * (self.version == 2)
            )
        )
        number = int(row.get(f"{prefix}/file_index", 0))
        fields = {
            "episode_index": index,
            "video_key": video_key,
            "file_index": number,
            "episode_file": number,
        }
        fields |= {"episode_chunk": chunk, "chunk_index": chunk}

        def fill(field: re.Match[str]) -> str:
            if field[1] not in fields or (field[2] and field[1] == "video_key"):
                raise mismatch(
                    self.root / INFO, kind, f"the fields {listing(fields)}", field[0], "Correct it."
                )
            return format(fields[field[1]], field[2] or "")

        # Some datasets declare a template that their files do not follow.
        templates = [self._info.get(kind), _TEMPLATES[self.version, kind]]
        names = (_FIELD.sub(fill, str(text)) for text in templates if text)
        paths = (as_spelled(inside(self.root, name)) for name in names)
        first = next(paths)
        return first if first.exists() else next(filter(Path.exists, paths), first)


def _kind(key: str, feature: dict[str, Any]) -> str:
    info = feature.get("info") or feature.get("video_info") or {}
    is_depth = info.get("is_depth_map") or info.get("video.is_depth_map")
    kind = feature["dtype"].strip().lower()
    # A camera of an unknown kind would be left out without a word.
    if key.startswith("observation.images.") and not _CAMERA_KINDS.fullmatch(kind):
        raise ValueError(f"the dtype {kind!r} for {key!r}, which is neither video nor image")
    return "depth" if is_depth and kind == "video" else kind


def _task(row: dict[str, Any]) -> str:
    # pandas stores the column under this name where it was the index.
    if (task := row.get("task", row.get("__index_level_0__"))) is None:
        raise ValueError(f"no task in {row}")
    return str(task)


def _json_lines(path: Path) -> list[Any]:
    rows = []
    for number, line in enumerate(read_json(path, _Lines), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise mismatch(path, f"line {number}", "JSON", error, "Correct it.") from error
    return rows


class _Lines(json.JSONDecoder):
    """Gives the lines of the text that `json.loads` makes of a file's bytes."""

    def decode(self, s: str, *_: Any) -> list[str]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return s.split("\n")
