"""The paths of a LeRobot dataset's files, by the templates of info.json."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...episodes.errors import listing, mismatch
from ...storage.files import inside, spelling_there
from .metadata import INFO, Metadata
from .table import EpisodeTable, run_starts

Names = tuple[str, ...]
"""What a file may be called: some datasets declare a template that their files do not follow."""

_TEMPLATES = {
    2: {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
    3: {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}
_FIELD = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")
_FIELDS = (
    "episode_index",
    "video_key",
    "file_index",
    "episode_file",
    "episode_chunk",
    "chunk_index",
)


class Files(NamedTuple):
    """Different files, and for each row of the episode table its place among them, or -1."""

    names: list[Names]
    of_row: np.ndarray


class Locations:
    """Only `find` looks at the disk."""

    def __init__(self, meta: Metadata) -> None:
        self._meta = meta
        self._found: dict[Names, Path] = {}
        self._templates: dict[str, list[str]] = {}
        self._of_all: dict[str | None, Files] = {}

    def of_data(self, index: int) -> Names:
        """Nothing, if the table does not say."""
        return self._listed("data_path", index, "data", ["chunk_index", "file_index"])

    def of_video(self, index: int, key: str) -> Names:
        columns = ["chunk_index", "file_index", "from_timestamp"]
        return self._listed("video_path", index, f"videos/{key}", columns, key)

    def of_all(self, table: EpisodeTable, key: str | None = None) -> Files:
        """What `of_data` gives, or with a key `of_video`, asked only where it may change."""
        if key not in self._of_all:
            kind, prefix = ("data_path", "data") if key is None else ("video_path", f"videos/{key}")
            is_new = np.full(len(table), "episode_index" in str(self._meta.info.get(kind)))
            is_new[0] = True
            for name in ("chunk_index", "file_index", "from_timestamp"):
                if (column := table.places.get(f"{prefix}/{name}")) is not None:
                    is_new[run_starts(np.isnan(column) if name == "from_timestamp" else column)] = 1
            starts, places = np.flatnonzero(is_new), dict[Names, int]()
            indices = table.indices[starts].tolist()
            names = (self.of_data(i) if key is None else self.of_video(i, key) for i in indices)
            codes = [places.setdefault(own, len(places)) if own else -1 for own in names]
            of_row = np.array(codes, np.int32).repeat(np.diff(starts, append=len(table)))
            self._of_all[key] = Files(list(places), of_row)
        return self._of_all[key]

    def video_beside(self, data: Path, index: int, key: str) -> Names:
        """Where the table says nothing, each video goes with the data file of the same number."""
        *_, chunk, number = 0, 0, *map(int, re.findall(r"\d+", f"{data.parent.name} {data.stem}"))
        return self._filled("video_path", index, chunk, number, key)

    def all_names(self) -> Iterator[str]:
        videos = [key for key, kind in self._meta.kinds.items() if kind in ("video", "depth")]
        if table := self._meta.table:
            for key in (None, *videos):
                yield from (name for names in self.of_all(table, key).names for name in names)
            return
        for index in self._meta.episodes:
            yield from self.of_data(index)
            for key in videos:
                yield from self.of_video(index, key)

    def find(self, names: Names) -> Path:
        if names in self._found:
            return self._found[names]
        paths = [inside(self._meta.root, name) for name in names]
        for path in paths:
            if found := spelling_there(path):
                return self._found.setdefault(names, found)
        return paths[0]

    def _listed(
        self, kind: str, index: int, prefix: str, columns: list[str], key: str = ""
    ) -> Names:
        if self._meta.version == 2:
            return self._filled(kind, index, index // self._meta.episodes_per_chunk, 0, key)
        row = self._meta.episodes[index]
        values = [row.get(f"{prefix}/{column}", 0) for column in columns]
        if None in values or (kind == "data_path" and "data/chunk_index" not in row):
            return ()
        return self._filled(kind, index, values[0], values[1], key)

    def _filled(self, kind: str, index: int, chunk: int, number: int, key: str) -> Names:
        if kind not in self._templates:
            declared = str(self._meta.info.get(kind) or "")
            texts = dict.fromkeys([declared, _TEMPLATES[self._meta.version][kind]])
            self._templates[kind] = [self._as_format(kind, text) for text in texts if text]
        values = index, key, number, number, chunk, chunk
        return tuple(template.format(*values) for template in self._templates[kind])

    def _as_format(self, kind: str, template: str) -> str:
        """For `str.format`, which must not get a dataset's own text: fields can name attributes."""
        texts, names, specs = (_FIELD.split(template)[place::3] for place in range(3))
        for name, spec in zip(names, specs, strict=True):
            if name not in _FIELDS or (spec and name == "video_key"):
                expected, found = f"the fields {listing(_FIELDS)}", f"{{{name}}}"
                raise mismatch(self._meta.root / INFO, kind, expected, found, "Correct it.")
        fields = [f"{{{_FIELDS.index(n)}:{s or ''}}}" for n, s in zip(names, specs, strict=True)]
        escaped = (text.replace("{", "{{").replace("}", "}}") for text in texts)
        return "".join(map(str.__add__, escaped, [*fields, ""]))
