"""One episode's file, as the options have it."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...episodes.errors import DatasetError, check_at_least, listing, mismatch, suggestion
from ...episodes.features import ACTION, STATE, TEXT, UNKNOWN_CAMERA, Feature
from ...episodes.naming import Keys
from ...storage.cache import Cache
from ...storage.hdf5 import Hdf5Rows
from ...storage.notes import Notes
from ...storage.runs import from_runs, to_runs
from ...storage.video import Video
from ..texts import not_utf8
from . import beside, contents, layout, names
from .names import ATTRIBUTES, ENDED, METADATA, TASK_KEYS, VIDEOS
from .videos import SideVideo


@dataclass(frozen=True)
class Settings:
    """Those of the reader's options that say what a file holds."""

    videos: dict[str, str] = field(default_factory=dict)
    metadata: str | None = None
    keep_rows: str | None = None
    drop_last: int = 0
    raw_sizes: layout.Sizes = ()

    def __post_init__(self) -> None:
        check_at_least(0, drop_last=self.drop_last)
        if not isinstance(self.videos, dict):
            raise DatasetError(f"videos: expected a dict of camera to path, found {self.videos!r}.")
        paths = [("videos", path) for path in self.videos.values()]
        for option, path in paths + [("metadata", self.metadata)] * (self.metadata is not None):
            if not isinstance(path, str) or not path or path.startswith("/") or "://" in path:
                expected = "a path from the episode's folder"
                fix = 'In YAML, quote it: "{stem}.json".'
                raise DatasetError(f"{option}: expected {expected}, found {path!r}. {fix}")
        for size in self.raw_sizes:
            if np.shape(size) != (2,):
                expected = "a list of (height, width)"
                raise DatasetError(f"raw_sizes: expected {expected}, found {self.raw_sizes!r}.")
            check_at_least(1, raw_sizes=min(size))


class EpisodeFile:
    """All that is known without reading a step. Steps are the rows that are kept.

    Attributes:
        features: Its arrays, its videos, and those of its texts that are asked for.
        texts: Texts from its attributes or its JSON.
        rows: The arrays of which single rows can be read.
        encoded: For each array of image files, whether they say that their colours are standard.
        flat: The arrays whose rows are the bytes of raw frames.
        links: Errors about the links that are not followed.
    """

    def __init__(
        self,
        path: Path,
        settings: Settings,
        keys: Keys,
        notes: Notes,
        cache: Cache,
        listings: beside.Listings,
    ) -> None:
        self.path, self._notes, self._cache, self._listings = path, notes, cache, listings
        found: contents.Survey = notes.about(
            path, ["arrays episode", 9], lambda: contents.survey(path, cache, notes.pins)
        )
        self.links = {key: found["arrays"][key].get("fault") for key in found["links"]}
        template = settings.metadata
        self.metadata = beside.find(path, "metadata", template, {}, listings) if template else None
        fields = self.fields()
        serials = beside.serials_of(settings.videos, fields)
        roles = {key: beside.with_roles(key, serials) for key in found["arrays"] if serials}
        roles = {key: role for key, role in roles.items() if role not in found["arrays"]}
        self._stored_as = {role: key for key, role in roles.items()}
        arrays = {roles.get(key, key): own for key, own in found["arrays"].items()}

        sources = names.sources_of(keys, arrays)
        named = {key for name in keys for key in names.named_in(keys, name)}
        wanted = named.union(TASK_KEYS, *sources.values())
        # Recorders leave an empty array for each sensor that they do not have.
        arrays = {k: v for k, v in arrays.items() if all(v["shape"]) or k in wanted or "fault" in v}
        count = layout.count_rows(arrays, sources[ACTION])
        self.features, self.faults = layout.describe(
            path, arrays, count, sources, named, settings.raw_sizes
        )
        wide = {k: arrays[k] for k, f in self.features.items() if f.per_step and len(f.shape) > 1}
        self.rows = {
            key: Hdf5Rows(path, self._stored_as.get(key, key), own["rows"])
            for key, own in wide.items()
            if "rows" in own
        }
        self.encoded = {k: own.get("is_standard") for k, own in wide.items() if "image" in own}
        self.flat = {k for k, own in wide.items() if "row_bytes" in own and "image" not in own}
        self.filters = {key: own["filters"] for key, own in arrays.items() if "filters" in own}

        for key in names.RESETS.intersection(arrays) - self.faults.keys() - named:
            if self.features[key].per_step:
                self._check_one_episode(key)

        self.length, self._kept = max(0, count - settings.drop_last), None
        if settings.keep_rows is not None and self.length:
            kept = self._marked_rows(settings.keep_rows.strip("/"))
            kept = kept[kept < self.length]
            self.length, self._kept = len(kept), np.append(kept, kept[-1:] + 1)

        texts = {ATTRIBUTES + name: text for name, text in found["texts"].items()}
        texts |= {METADATA + name: text for name, text in fields.items() if isinstance(text, str)}
        self._add_texts({key: texts[key] for key in texts if key in wanted and key not in arrays})
        self._add_ended(names.flags_to_part(sources))
        has_final = any(self.features[key].has_final for key in sources[STATE])
        self._add_videos(settings, fields, count, has_final)

    def fields(self) -> dict[str, object]:
        """Those of its JSON file, if it has one."""
        if (path := self.metadata) and path.is_file():
            return self._notes.about(path, "fields", lambda: beside.read_fields(path))
        return {}

    def rows_at(self, steps: np.ndarray) -> np.ndarray:
        return steps if self._kept is None else self._kept[steps]

    def load(self, key: str) -> np.ndarray:
        if key == ENDED:
            done, truncated = (self.load(flag).ravel() != 0 for flag in self._flags)
            return done & ~truncated
        return contents.load(
            self.path, self._stored_as.get(key, key), self._cache, self._notes.pins
        )

    def close(self) -> None:
        for own in (*self.rows.values(), *(side.video for side in self.videos.values())):
            own.close()

    def _add_texts(self, texts: dict[str, str]) -> None:
        self.texts = texts
        for key, text in texts.items():
            self.features[key] = Feature((), TEXT, per_step=False)
            if fault := not_utf8(self.path, repr(key), text):
                self.faults[key] = str(fault)

    def _add_ended(self, flags: list[str]) -> None:
        self._flags = flags
        if flags and all(self.features[key].size <= 1 for key in flags):
            self.features[ENDED] = Feature((), "bool")
            for key in filter(self.faults.__contains__, flags):
                self.faults[ENDED] = self.faults[key]

    def _add_videos(
        self, settings: Settings, fields: dict[str, object], rows: int, has_final: bool
    ) -> None:
        self.videos: dict[str, SideVideo] = {}
        for camera, template in settings.videos.items():
            self.features[key := f"{VIDEOS}{camera}"] = UNKNOWN_CAMERA
            try:
                path = beside.find(self.path, "videos", template, fields, self._listings)
                video = Video(path, self._notes)
                self.videos[key] = SideVideo(video, rows, settings.drop_last, has_final)
            except DatasetError as error:
                self.faults[key] = str(error)

    def _check_one_episode(self, key: str) -> None:
        def find() -> list[int]:
            flags = self.load(key).ravel() != 0
            return np.flatnonzero(flags[:-1] & ~flags[1:])[:1].tolist()

        for row in self._notes.about(self.path, ["first end", key], find):
            fix = "For such a file, use the format 'd4rl'. If it is no end, name it in `keys`."
            raise mismatch(self.path, repr(key), "one episode", f"another after row {row}", fix)

    def _marked_rows(self, key: str) -> np.ndarray:
        if key in self.faults:
            raise DatasetError(self.faults[key])
        flag = self.features.get(key)
        if flag is None or not (flag.per_step and flag.is_numeric and flag.size == 1):
            expected = f"{key!r} with one truth value for each row"
            fix = "Correct it." + suggestion(key, self.features)
            raise mismatch(self.path, "keep_rows", expected, flag or listing(self.features), fix)

        def find() -> list[list[int]]:
            flags = self.load(key).ravel()
            if len(others := flags[(flags != 0) & (flags != 1)]):
                raise mismatch(self.path, repr(key), "0 or 1", others[0], "Correct `keep_rows`.")
            return to_runs(np.flatnonzero(flags))

        return from_runs(self._notes.about(self.path, ["marked rows", key], find))
