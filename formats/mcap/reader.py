"""ROS 2 bags and MCAP files: topics, resampled to one rate."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import TASK, Feature
from ...episodes.reader import Encoded, Episode, KeyMap, Reader, Span, Split, Traits
from ...episodes.scalars import Columns, of_rows
from ...episodes.wishes import Overview
from ...storage.cache import Cache
from ...storage.notes import Notes
from ..conventions import remark_on_tasks, with_fallbacks
from ..stored_splits import splits_by_folder
from .bags import Bag, find_bags, holds_recordings
from .choice import fields_in_use, listed_columns, overview_of
from .grid import DEFAULT_FPS, DEFAULT_MAX_AGE, Clock, Grid, MaxAge
from .proposal import cameras_of, guessed, roles_in
from .recording import Recording, Survey
from .series import BadStep, Series, first_flaw, rows_needed
from .topics import Field


class _Opened(NamedTuple):
    recording: Recording
    grid: Grid
    fields: dict[str, Field]
    guess: KeyMap
    loss: str


class McapReader(Reader):
    """Reads every bag and file under a folder. `McapDataModule` explains the options."""

    landmarks = (".mcap", ".db3", "metadata.yaml")

    def __init__(
        self,
        root: Path,
        fps: float = DEFAULT_FPS,
        max_age: MaxAge = DEFAULT_MAX_AGE,
        unpack_images: bool = True,
        cache: Cache | None = None,
    ) -> None:
        super().__init__(root)
        self._clock, self._unpacks_images = Clock(fps, max_age), unpack_images
        self._cache, self._notes = cache or Cache(), Notes(root, cache, self.pins)
        self._opened: dict[str, _Opened] = {}
        self._role_votes: dict[str, Counter[tuple[str, ...]]] = {}
        self._left_to_guess: KeyMap = {}
        self._layouts: dict[tuple[object, ...], dict[str, Feature]] = {}
        self._orders: dict[object, tuple[str, ...]] = {}
        self._as_published: dict[object, list[str]] = {}
        self._column_votes: dict[str, Counter[tuple[str, ...]]] = {}
        self._checked: set[tuple[str, str]] = set()
        self._cameras: dict[tuple[str, str], Series] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cameras": {}}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        return holds_recordings(root)

    @property
    def traits(self) -> Traits:
        return Traits(fps=self._clock.fps)

    def list_episodes(self) -> Mapping[str, Split | None]:
        return splits_by_folder(self._bags)

    def describe(self, episode_id: str) -> Episode | None:
        recording = self._recording(episode_id)
        where, survey = self._bags[episode_id].path, recording.survey()
        for file in survey.cut:
            if not self.wishes.skip_broken:
                fix = "Set skip_broken to use its whole chunks, or run `mcap recover` on it."
                raise mismatch(recording.paths[file], "file", "its end", "a cut one", fix)
            self.remark(f"cut {episode_id}", f"{episode_id!r} is cut. Its whole chunks are used.")
        self._remark_on_metadata(episode_id, survey)
        if not survey.has_steps:
            return None
        self._remark_on_topics(episode_id, survey)
        used = fields_in_use(where, survey, self.wishes)
        grid, loss = self._clock.grid(where, [f for f in used.values() if not f.is_text])
        # Cameras that were not chosen are listed too, for the error about a mistyped one.
        fields = used | {key: f for key, f in survey.fields.items() if f.feature.is_image}
        opened = _Opened(recording, grid, fields, guessed(survey.fields), loss)
        if episode_id not in self._opened:
            self._count_votes(episode_id, opened)
        self._opened[episode_id] = opened
        arrays = {key: field.feature for key, field in fields.items()}
        arrays = self._layouts.setdefault(tuple(arrays.items()), arrays)
        return Episode(episode_id, where, grid.length, arrays)

    def overview(self, episode_id: str) -> Overview | None:
        survey = self._recording(episode_id).survey()
        return overview_of(survey) if survey.has_steps else None

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        usual = {role: _most_common(votes) for role, votes in self._role_votes.items()}
        usual = {role: keys for role, keys in usual.items() if all(key in stored for key in keys)}
        cameras = cameras_of(key for key, feature in stored.items() if feature.is_image)
        return with_fallbacks(self.root, chosen, usual) | cameras | chosen

    def prepare_arrays(self, episodes: Sequence[Episode], keys: KeyMap) -> None:
        roles = (role for role in self._role_votes if role in keys and role not in self.wishes.keys)
        self._left_to_guess = {role: keys[role] for role in roles}
        for role, own in self._left_to_guess.items():
            if len(own) > 1:
                guess = f"joined {listing(own)} into {role!r}, going by their names alone"
                self.remark(f"guess {role}", f"{guess}. Confirm or correct that in `keys`.")
        tasks = {e.id: key for e in episodes for key in self._opened[e.id].guess.get(TASK, ())}
        remark_on_tasks(self, self._left_to_guess.get(TASK, ()), tasks)
        if cut := sorted((e.length, e.id) for e in episodes if self._opened[e.id].loss):
            shortest, *others = (episode_id for _, episode_id in cut)
            more = f" Others that lose much, the shortest first: {listing(others)}." * bool(others)
            self.remark("overlap", f"{shortest!r} keeps only {self._opened[shortest].loss}.{more}")

    def column_names(self, key: str) -> list[str] | None:
        return _most_common(self._column_votes[key]) or None if key in self._column_votes else None

    def episode_values(self, episodes: Sequence[Episode]) -> Columns:
        stored = (self._opened[episode.id].recording.survey().metadata for episode in episodes)
        return of_rows(
            [own | self._bags[e.id].values for e, own in zip(episodes, stored, strict=True)]
        )

    def check_array(self, episode: Episode, key: str) -> None:
        recording, grid, fields, guess, _ = self._opened[episode.id]
        for role, keys in self._left_to_guess.items():
            if key in keys and (own := guess.get(role, [])) != keys:
                what, expected = f"topics that look like {role!r}", f"{listing(keys)}, as in others"
                fix = f"Name {role!r} in `keys`, or exclude {episode.id!r}."
                raise mismatch(episode.path, what, expected, listing(own), fix)
        field, usual = fields[key], self.column_names(key) or []
        if list(self._order(field)) != usual:
            expected, fix = f"{listing(usual)}, as in most episodes", f"Exclude {episode.id!r}."
            raise mismatch(episode.path, f"columns of {key!r}", expected, listing(field.names), fix)
        if field.is_text or (episode.id, key) in self._checked:
            return

        def check() -> None:
            topic = recording.topics()[field.topic]
            grid.check(episode.path, topic.table, field, max_age)
            if bad := first_flaw(field, topic, grid):
                raise _error_about(bad, episode, key)
            if field.is_picture and self._unpacks_images:
                self._series(episode, key)

        max_age = self._clock.max_age(field)
        recording.noted([key, field.names, grid, max_age, self._unpacks_images], check)
        self._checked.add((episode.id, key))

    def seekable(self, episode: Episode, key: str) -> bool:
        return self._opened[episode.id].fields[key].is_picture

    def resizes(self, episode: Episode, key: str) -> bool:
        return episode.arrays[key].is_image

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        series = self._checked_series(episode, key)
        try:
            if series.field.is_picture:
                series.read_frames(steps, out)
            else:
                series.read_values(steps, out, self._order(series.field))
        except BadStep as bad:
            raise _error_about(bad, episode, key) from None

    def read_encoded(self, episode: Episode, key: str, steps: np.ndarray) -> Encoded | None:
        files = self._checked_series(episode, key).image_files(steps)
        return None if files is None else Encoded(files)

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        own = ((self._bags[episode.id], self._opened[episode.id].grid) for episode in episodes)
        return [[self.pins.stamps(bag.files), bag.values, grid] for bag, grid in own]

    def array_fingerprint(self, episodes: Sequence[Episode], key: str) -> object:
        return [self.column_names(key), self._clock.ages]

    def files_of(self, episode: Episode, key: str) -> Sequence[Path]:
        return self._opened[episode.id].recording.paths

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        return self._checked_series(episode, key).messages.spans()

    @cached
    def _bags(self) -> dict[str, Bag]:
        bags = {}
        for bag in find_bags(self.root, self._notes):
            if bag.is_foreign:
                self.remark("foreign", f"left out a file, and perhaps others: {bag.fault}")
                continue
            is_root = bag.path == self.root
            bags[bag.path.name if is_root else bag.path.relative_to(self.root).as_posix()] = bag
        if not bags:
            fix = "Point `root` at the folder that holds the bags."
            raise mismatch(self.root, "recordings", "ROS 2 bags or .mcap files", "none", fix)
        return bags

    def _recording(self, episode_id: str) -> Recording:
        if (bag := self._bags[episode_id]).fault:
            raise DatasetError(bag.fault)
        return Recording(bag.files, self._cache, self._notes)

    def _remark_on_metadata(self, episode_id: str, survey: Survey) -> None:
        bag, count = self._bags[episode_id], sum(own.messages for own in survey.topics.values())
        if count < bag.messages and not survey.cut:
            claims = f"counts {bag.messages} messages, but its files hold {count}, which are used"
            fix = "Copy it again, or run `ros2 bag reindex`. Other bags may be short too."
            self.remark("message_count", f"the metadata.yaml of {episode_id!r} {claims}. {fix}")
        if bag.is_stray:
            claims = "is named like a part of its folder's bag, but metadata.yaml does not list it"
            fix = "It counts as an episode of its own. To join them, run `ros2 bag reindex`."
            self.remark(f"stray {bag.path.parent}", f"{episode_id!r} {claims}. {fix}")

    def _remark_on_topics(self, episode_id: str, survey: Survey) -> None:
        for name, topic in survey.topics.items():
            if topic.fault and (topic.is_picture or set(roles_in(name)) - set(self.wishes.keys)):
                self.remark(f"topic {name}", f"left out {name!r} of {episode_id!r}: {topic.fault}.")
        for name in self._clock.ages.keys() - {"", *(t.strip("/") for t in survey.topics)}:
            self.remark(f"max_age {name}", f"`max_age` names {name!r}, which {episode_id!r} lacks.")

    def _count_votes(self, episode_id: str, opened: _Opened) -> None:
        """Most episodes decide which topics and which joints there are to be."""
        for role, keys in opened.guess.items():
            self._role_votes.setdefault(role, Counter())[tuple(keys)] += 1
        for key, field in opened.fields.items():
            self._column_votes.setdefault(key, Counter())[order := self._order(field)] += 1
            first = self._as_published.setdefault((key, order), field.names)
            if first != field.names and not (
                self._as_listed(order) or f"{key}[" in str(self.wishes.keys)
            ):
                found = f"{episode_id!r} publishes the joints of {key!r} in another order"
                fix = f"put '{key}[{', '.join(order)}]' in `keys`"
                fix = f"To have this one whichever episodes are chosen, {fix}."
                self.remark(f"order {key}", f"{found}, and is lined up with the first. {fix}")

    def _order(self, field: Field) -> tuple[str, ...]:
        """The same joints have one order in all topics and episodes: that in `keys`, or the first seen."""
        names, scope = tuple(field.names), None if field.holds == "joints" else field.key
        if (key := (scope, frozenset(names))) not in self._orders:
            self._orders[key] = (scope is None and self._as_listed(names)) or names
        return self._orders[key]

    def _as_listed(self, joints: Sequence[str]) -> tuple[str, ...]:
        return next((own for own in listed_columns(self.wishes) if set(own) == set(joints)), ())

    def _checked_series(self, episode: Episode, key: str) -> Series:
        if (episode.id, key) not in self._checked:
            self.check_array(episode, key)
        return self._series(episode, key)

    def _series(self, episode: Episode, key: str) -> Series:
        if series := self._cameras.get((episode.id, key)):
            return series
        recording, grid, fields, *_ = self._opened[episode.id]
        field, topics = fields[key], recording.topics()
        topic = topics[field.topic]
        rows, numbers = rows_needed(field, topic.table, grid)
        if not field.is_picture:
            # All fields that are no pictures share one copy, so that the chunks are unpacked once.
            tables = ((f, topics[f.topic].table) for f in fields.values() if not f.is_picture)
            among = np.concatenate([table[rows_needed(f, table, grid)[0]] for f, table in tables])
            return Series(field, topic, recording.unpacked(topic.table[rows], among), numbers)
        place = recording.unpacked if self._unpacks_images else recording.in_place
        series = Series(field, topic, place(topic.table[rows]), numbers)
        return self._cameras.setdefault((episode.id, key), series)


def _error_about(bad: BadStep, episode: Episode, key: str) -> DatasetError:
    step, found = bad.args
    expected = f"{episode.arrays[key]}, as at the topic's start"
    fix = f"Repair the file, or exclude {episode.id!r}."
    return mismatch(episode.path, f"{key!r}, step {step}", expected, found, fix)


def _most_common(votes: Counter[tuple[str, ...]]) -> list[str]:
    return list(votes.most_common(1)[0][0])
