"""What a LeRobot dataset's `meta/` folder declares."""

import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate, combinations, pairwise, starmap
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, mismatch
from ...episodes.features import ACTION, STATE
from ...episodes.reader import Split
from ...episodes.scalars import Columns, of_rows
from ...storage.files import as_spelled, files_in, is_there, read_json
from ...storage.notes import Notes
from ...storage.packing import packed, unpacked
from ...storage.parquet import opened, plain_values, read_table
from ..stored_splits import SPLIT_NAMES, sounds_held_out
from .table import EpisodeTable, is_a_place, kind_of_place

INFO = "meta/info.json"

_RANGE, _NO_END = re.compile(r"\s*(\d*)\s*:\s*(\d*)\s*"), 2**62
_CAMERA_KINDS = re.compile(r"video|image|depth\w*|string|bool|(u?int|float)\d+")
DEEP_GREY = re.compile(r"grayf?\d+[lb]e|gray1\d")
"""Pixel formats of one channel with more than 8 bits, which RGB bytes would flatten."""
LAYOUT_COLUMNS = re.compile(
    r"(data|videos|meta|stats)/.*|dataset_(from|to)_index|episode_index|length"
)


class Metadata:
    """A dataset's declarations.

    Attributes:
        version: The major version, 2 or 3.
        kinds: Each declared feature's dtype, such as `video`.
        totals: The `episodes` and `frames` that info.json counts, if it does.
        episodes: Each episode's row of the episode table, by its index.
        table: The same in arrays, if it is a tidy one of v3.
        faults: By index, errors about rows that cannot be believed.
        unfinished: By a made-up id, errors about the end of a table whose writer was killed.
        repeats: Episodes whose row stands twice, word for word.
    """

    def __init__(self, root: Path, notes: Notes) -> None:
        self.root, self._notes = root, notes
        if not as_spelled(root / INFO).exists():
            fix = "Point `root` at the folder above meta/."
            raise mismatch(root, "LeRobot dataset", INFO, "none", fix)
        self.info = info = read_json(as_spelled(root / INFO))
        self._rows: dict[int, dict[str, Any]] = {}
        self.faults: dict[int, str] = {}
        self.unfinished: dict[str, str] = {}
        self.repeats: list[int] = []
        try:
            self.version = int(str(info["codebase_version"]).lstrip("v").partition(".")[0])
            self.fps, storage = float(info["fps"]), info.get("storage_format", "parquet")
            self.kinds = {key: _kind(key, feature) for key, feature in info["features"].items()}
            self.episodes_per_chunk = int(info.get("chunks_size") or 1000)
            totals = {kind: str(info.get(f"total_{kind}")) for kind in ("episodes", "frames")}
            self.totals = {kind: int(count) for kind, count in totals.items() if count.isdecimal()}
            if self.version not in (2, 3) or storage == "lance" or not self.fps > 0:
                found, fix = (
                    f"v{self.version} at {self.fps} fps, in {storage}",
                    "Convert it with lerobot.",
                )
                raise mismatch(root / INFO, "version", "v2 or v3, in parquet", found, fix)
            self._paths = files_in(root, "meta/episodes/*/*.parquet") if self.version == 3 else []
            self.table = EpisodeTable.read(self._paths, notes)
            self.episodes: Mapping[int, dict[str, Any]] = self.table or self._rows
            for row in () if self.table else self._episode_rows():
                self._add(row)
        except DatasetError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
            expected = "codebase_version, fps and features, and each episode's index and length"
            raise mismatch(
                root / "meta", "metadata", expected, repr(error), "Correct it."
            ) from error

    @property
    def table_paths(self) -> list[Path]:
        """The files of a v3 episode table, without those that were never finished."""
        root = self.root
        return [p for p in self._paths if p.relative_to(root).as_posix() not in self.unfinished]

    def add_found(self, index: int, length: int) -> None:
        """An episode that the data holds, and an unfinished table lacks."""
        self._rows[index] = {"length": length}

    def length(self, index: int) -> int:
        if self.table:
            return self.table.lengths.item(self.table.row_of(index))
        return self._rows[index]["length"]

    def tasks(self, index: int) -> Any:
        """What the table lists: a text, several, or None."""
        if self.table:
            listed = self._listed_tasks[self.table.row_of(index)]
        else:
            listed = self._rows[index].get("tasks")
        listed = [listed] if type(listed) is int else listed
        if type(listed) is list and listed and type(listed[0]) is int:
            return [self.task_table.get(number, str(number)) for number in listed]
        return listed

    def is_depth(self, key: str) -> bool:
        return "depth" in key.lower() or _is_flagged_as_depth(self.info["features"].get(key, {}))

    def may_be_depth(self, key: str) -> bool:
        """Whether its name or shape suggests so, and no pixel format is declared."""
        is_declared = "pix_fmt" in _video_info(self.info["features"][key])
        return not is_declared and (self.is_depth(key) or 1 in self.shape(key))

    def shape(self, key: str) -> tuple[int, ...]:
        """As declared, which is often wrong."""
        shape = self.info["features"].get(key, {}).get("shape")
        return (
            tuple(shape) if isinstance(shape, list) and all(type(n) is int for n in shape) else ()
        )

    def column_names(self, key: str) -> list[str] | None:
        """They may be a list, lists in a list, or lists or places by name."""
        names = self.info["features"].get(key, {}).get("names")
        if isinstance(names, dict):
            has_places = all(type(value) is int for value in names.values())
            names = sorted(names, key=names.__getitem__) if has_places else list(names.values())
        if not isinstance(names, list):
            return None
        return [str(n) for part in names for n in (part if isinstance(part, list) else [part])]

    def column_groups(self, key: str) -> dict[str, range]:
        """Those of GR00T's modality.json, or else those without which the names would repeat."""
        return self._modality_groups(key) or self._name_groups(key)

    def _name_groups(self, key: str) -> dict[str, range]:
        lists, names = self.info["features"].get(key, {}).get("names"), self.column_names(key) or []
        if not isinstance(lists, dict) or len(set(names)) == len(names):
            return {}
        stops = accumulate(len(own) if isinstance(own, list) else 1 for own in lists.values())
        return dict(zip(lists, starmap(range, pairwise([0, *stops])), strict=True))

    def _modality_groups(self, key: str) -> dict[str, range]:
        if not is_there(path := as_spelled(self.root / "meta/modality.json")):
            return {}
        modalities = read_json(path)
        try:
            return {
                name: range(group["start"], group["end"])
                for kind, usual_key in (("state", STATE), ("action", ACTION))
                for name, group in modalities.get(kind, {}).items()
                if (group.get("original_key") or usual_key) == key
            }
        except (KeyError, TypeError, AttributeError) as error:
            expected = "a start and an end for each"
            raise mismatch(path, "groups", expected, repr(error), "Correct it.") from error

    def episode_values(self, indices: list[int]) -> Columns:
        """The episode table's own columns. `task` is None where only the steps can tell it."""
        if self.version == 2:
            columns = of_rows([self.episodes[index] for index in indices])
        else:
            columns = self._other_columns(indices)
        columns = {name: own for name, own in columns.items() if not LAYOUT_COLUMNS.fullmatch(name)}
        tasks = map(self.tasks, indices)
        only = [
            own if type(own) is str else own[0] if own and len(own) == 1 else None for own in tasks
        ]
        return {"task": only} | columns

    def splits(self) -> dict[int, Split | None]:
        found: dict[int, Split | None] = dict.fromkeys(self.episodes)
        for chosen, split in self.split_ranges():
            found |= {index: split for index in found if index in chosen}
        return found

    def split_ranges(self) -> Iterator[tuple[range, Split | None]]:
        """They may outrun the episodes that are there. Where they overlap, the last counts."""
        return ((chosen, SPLIT_NAMES.get(name)) for name, chosen in self._named_ranges())

    def split_faults(self) -> Iterator[str]:
        for name, text in self._stored_splits().items():
            if text and SPLIT_NAMES.get(name) in ("val", "test") and not _RANGE.fullmatch(text):
                yield (
                    f"the split {name!r} of {INFO} is {text!r} and no range such as '10:12', so it "
                    "holds nothing out."
                )
            elif text and sounds_held_out(name):
                yield (
                    f"the split {name!r} ({text}) of {INFO} holds nothing out, as only val and test "
                    "do. Use `val_where`, `test_where` or `exclude` for that."
                )
        for (name, one), (later, other) in combinations(self._named_ranges(), 2):
            is_shared = max(one.start, other.start) < min(one.stop, other.stop)
            if is_shared and SPLIT_NAMES.get(name) != SPLIT_NAMES.get(later):
                first, second = (self._stored_splits()[own] for own in (name, later))
                yield (
                    f"the splits {name!r} ({first}) and {later!r} ({second}) of {INFO} overlap. "
                    f"There, {later!r} counts."
                )

    @cached
    def task_table(self) -> dict[int, str]:
        path = as_spelled(
            self.root / ("meta/tasks.jsonl" if self.version == 2 else "meta/tasks.parquet")
        )
        if not is_there(path):
            return {}
        cut: dict[str, str] = {}
        with self._notes.pins.unchanged(path):
            rows = _json_lines(path, cut) if self.version == 2 else read_table(path).to_pylist()
        for fault in cut.values():
            warnings.warn(f"{fault} That task is left out.", stacklevel=2)
        try:
            tasks: dict[int, str] = {}
            for index, task in ((int(row["task_index"]), _task(row)) for row in rows):
                if tasks.setdefault(index, task) != task:
                    raise ValueError(f"both {tasks[index]!r} and {task!r} for {index}")
            return tasks
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise mismatch(
                path, "tasks", "task_index and task", repr(error), "Correct it."
            ) from error

    def _stored_splits(self) -> dict[str, str]:
        if not isinstance(splits := self.info.get("splits") or {}, dict):
            raise mismatch(self.root / INFO, "splits", "ranges by name", splits, "Correct it.")
        return {name.strip().lower(): str(text or "") for name, text in splits.items()}

    def _named_ranges(self) -> list[tuple[str, range]]:
        """One without an end comes first, so that it takes only what the others leave."""
        found = {name: _RANGE.fullmatch(text) for name, text in self._stored_splits().items()}
        ranges = {n: range(int(m[1] or 0), int(m[2] or _NO_END)) for n, m in found.items() if m}
        return sorted(ranges.items(), key=lambda item: item[1].stop != _NO_END)

    @cached
    def _listed_tasks(self) -> list[Any]:
        tasks = []
        for path in self._paths:
            distinct, codes = self._notes.about(path, "tasks", partial(_tasks_in, path))
            tasks += map(distinct.__getitem__, unpacked(codes).tolist())
        return tasks

    def _other_columns(self, indices: list[int]) -> Columns:
        owners: list[int] = []
        columns: Columns = {}
        for path in self.table_paths:
            with self._notes.pins.unchanged(path), opened(path) as file:
                names = [f.name for f in file.schema_arrow if not f.type.num_fields]
                names = [name for name in names if not LAYOUT_COLUMNS.fullmatch(name)]
                table = file.read(["episode_index", *names], use_threads=False)
            for name in names:
                own = columns.setdefault(name, [])
                own += [None] * (len(owners) - len(own)) + plain_values(table.column(name))
            owners += table.column(0).to_pylist()
        columns = {name: own + [None] * (len(owners) - len(own)) for name, own in columns.items()}
        if owners == indices or not columns:
            return columns
        rows = list(map({index: row for row, index in enumerate(owners)}.get, indices))
        return {
            n: [None if row is None else own[row] for row in rows] for n, own in columns.items()
        }

    def _add(self, row: dict[str, Any]) -> None:
        if row["episode_index"] is None:
            fault = mismatch(
                self.root / "meta", "episode table", "an episode_index", "null", "Correct it."
            )
            self.unfinished["meta/null"] = str(fault)
            return
        index, length = int(row["episode_index"]), row["length"]
        row["length"] = int(length or 0)
        for key in filter(is_a_place, row) if self.version == 3 else ():
            row[key] = _number(row[key], kind_of_place(key))
        known = self._rows.setdefault(index, row)
        if known is row and length is not None:
            return
        if known is not row and known == row:
            self.repeats.append(index)
            return
        other = {
            key: (known.get(key), value) for key, value in row.items() if known.get(key) != value
        }
        expected, found = ("one row", f"two, with {other}") if other else ("a length", "null")
        fix = f"Correct the table, or exclude '{index}'."
        self.faults[index] = str(
            mismatch(self.root / "meta", f"episode {index}", expected, found, fix)
        )

    def _episode_rows(self) -> Iterator[dict[str, Any]]:
        if self.version == 2:
            yield from _json_lines(as_spelled(self.root / "meta/episodes.jsonl"), self.unfinished)
            return
        if not self._paths:
            folder = self.root / "meta/episodes"
            fault = mismatch(folder, "episode table", "parquet files", "none", "Copy them.")
            if not self.totals.get("episodes"):
                raise fault
            self.unfinished["meta/episodes"] = str(fault)
        for path in self._paths:
            try:
                columns = self._notes.about(path, "table", partial(_needed_columns, path))
                yield from (
                    dict(zip(columns, row, strict=True))
                    for row in zip(*columns.values(), strict=True)
                )
            except DatasetError as error:
                self.unfinished[path.relative_to(self.root).as_posix()] = str(error)


def _needed_columns(path: Path) -> dict[str, list[Any]]:
    """As a note, which spares a later start the import of pyarrow."""
    table = read_table(path, skip="stats/")
    names = (
        n for n in table.column_names if n in ("episode_index", "length", "tasks") or is_a_place(n)
    )
    columns = {name: table.column(name).to_pylist() for name in names}
    if "episode_index" not in columns:
        raise KeyError("episode_index")
    return json.loads(json.dumps(columns, default=str))


def _tasks_in(path: Path) -> list[Any]:
    """The different values of the column, and each row's place among them."""
    with opened(path) as file:
        values = [None] * file.metadata.num_rows
        if "tasks" in file.schema_arrow.names:
            values = file.read(["tasks"], use_threads=False).column(0).to_pylist()
    distinct: dict[str, tuple[int, Any]] = {}
    codes = [distinct.setdefault(repr(own), (len(distinct), own))[0] for own in values]
    plain = json.loads(json.dumps([own for _, own in distinct.values()], default=str))
    return [plain, packed(np.array(codes, np.int64))]


def _number(value: Any, kind: type) -> Any:
    """pandas turns a column with a null into floats, and the null into NaN."""
    return None if value is None or not math.isfinite(float(value)) else kind(value)


def _video_info(feature: dict[str, Any]) -> dict[str, Any]:
    info = feature.get("info") or feature.get("video_info") or {}
    return {name.removeprefix("video."): value for name, value in info.items() if value}


def _is_flagged_as_depth(feature: dict[str, Any]) -> bool:
    info = _video_info(feature)
    return "is_depth_map" in info or bool(DEEP_GREY.fullmatch(str(info.get("pix_fmt"))))


def _kind(key: str, feature: dict[str, Any]) -> str:
    kind = feature["dtype"].strip().lower()
    # A camera of an unknown kind would be left out without a word.
    if key.startswith("observation.images.") and not _CAMERA_KINDS.fullmatch(kind):
        raise ValueError(f"the dtype {kind!r} for {key!r}, which is neither video nor image")
    return "depth" if _is_flagged_as_depth(feature) and kind == "video" else kind


def _task(row: dict[str, Any]) -> str:
    # pandas stores the column under this name where it was the index.
    if (task := row.get("task", row.get("__index_level_0__"))) is None:
        raise ValueError(f"no task in {row}")
    return str(task)


def _json_lines(path: Path, unfinished: dict[str, str]) -> list[Any]:
    rows, lines = [], read_json(path, _Lines)
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            fault = mismatch(path, f"line {number}", "JSON", error, "Correct it.")
            if number < len(lines):
                raise fault from error
            unfinished[f"meta/{path.name}:{number}"] = str(fault)
    return rows


class _Lines(json.JSONDecoder):
    """Gives the lines of the text that `json.loads` makes of a file's bytes."""

    def decode(self, s: str, *_: Any) -> list[str]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return s.split("\n")
