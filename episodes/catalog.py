"""A dataset as every layer above the readers sees it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from .bulk import Bulk
from .cached import cached
from .column_order import ColumnOrder
from .entries import Entries, Entry, taken
from .errors import DatasetError, listing, mismatch, suggestion
from .features import ACTION, CAMERA_PREFIX, DONE, REWARD, STATE, TEXT, TRUNCATED, Feature
from .naming import (
    Cameras,
    Keys,
    chosen_parts,
    joined_feature,
    name_features,
    without_absent_cameras,
)
from .pictures import to_rgb
from .progress import with_progress
from .reader import Episode, Reader, Traits
from .selection import Opened, Selection
from .selectors import Part, names_of

MOST_STEP_BYTES = 2**28
_ROLES = (STATE, ACTION, REWARD, DONE, TRUNCATED)


class Catalog:
    """The chosen episodes of one or more readers, under our feature names.

    Attributes:
        ids: Episode ids in natural order. An episode's index is its place here.
        lengths: Steps in each episode, int64.
        features: Everything that can be read, by name.
        cameras: The feature names of the chosen cameras, in order.
        skipped: Broken episodes that were left out on request, each with the reason.
        keys: Each feature's stored keys.
        parts: The same, each with the columns that are taken from it.
        chosen: The features whose keys the user named.
        column_order: How the columns of several roots line up.
        traits: What the format stores about the dataset, such as its rate.
        name: The dataset's own name, else its root's.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        selection: Selection | Opened | None = None,
        keys: Keys | None = None,
        cameras: Cameras | None = None,
        column_names: Mapping[str, list[str]] | None = None,
    ) -> None:
        self.readers = list(readers)
        self.where = ", ".join(str(reader.root) for reader in readers)
        self.entries, self.skipped = (selection or Selection()).choose(readers)
        self.ids, self.lengths = self.entries.ids, self.entries.lengths
        used = list({id(e.reader): e.reader for _, e, _ in self.entries.kinds}.values())
        self.traits = _shared_traits(used)
        self.name = self.traits.name or used[0].root.stem

        layouts = _layouts(self.entries)
        stored = _usual_arrays(layouts)
        given = chosen_parts(used, stored, keys or {}, column_names)
        self.keys = name_features(used[0], stored, given, cameras)
        for reader, episodes in self.by_reader:
            reader.prepare_arrays(episodes, self.keys)
        if cameras is None:
            self.keys = without_absent_cameras(used, self.keys, keys or ())
        stored = _usual_arrays(layouts)
        self.column_order = ColumnOrder(self.readers, stored, column_names)
        # A format may add a key of its own after the user's.
        self.parts = {
            name: (first := given.get(name, [])) + list(map(Part, own[len(first) :]))
            for name, own in self.keys.items()
        }
        self.features = {
            name: replace(
                joined_feature(self.where, name, parts, stored, name in given),
                names=names_of(parts, stored, self.column_order),
                has_final=all(_serves_final(stored[part.key]) for part in parts),
            )
            for name, parts in self.parts.items()
        }
        self.cameras = [name for name in self.features if name.startswith(CAMERA_PREFIX)]
        self.chosen = set(keys or ())
        self._stored = stored

    @cached
    def real_robot(self) -> np.ndarray:
        """For each episode, whether its format marks it as a real robot's."""
        return self.entries.holds(lambda entry: entry.episode.real_robot)

    @cached
    def by_reader(self) -> list[tuple[Reader, Sequence[Episode]]]:
        """Each reader that has chosen episodes, with them."""
        return [(r, own) for r in self.readers if (own := self.entries.episodes_of(r))]

    @cached
    def stored_ranges(self) -> dict[str, tuple[list[float], list[float]]]:
        """Those of `traits`, which follow their columns into the features that `keys` makes."""
        ranges = dict(self.traits.stored_ranges)
        usual = self.readers[0].name_features(self._stored, {}) if ranges and self.chosen else {}
        by_key = {usual[name][0]: own for name, own in ranges.items() if name in usual}
        for name in self.chosen.intersection(self.parts):
            if any(part.key in by_key for part in self.parts[name]):
                bounds = [
                    (by_key[key][0][place], by_key[key][1][place]) if key in by_key else (-1.0, 1.0)
                    for key, place, _ in self.columns(name)
                ]
                ranges[name] = [low for low, _ in bounds], [high for _, high in bounds]
        return ranges

    @cached
    def _representatives(self) -> list[Entry]:
        """The first episode of each kind: the others hold the same arrays."""
        kinds: dict[int, Entry] = {}
        for _, entry, _ in self.entries.kinds:
            episode = entry.episode
            kinds.setdefault(id(episode if episode.unreadable else episode.arrays), entry)
        return list(kinds.values())

    @cached
    def _rare(self) -> dict[str, str]:
        """The stored keys that fewer than half of the episodes have, each with a listing of those."""
        rare = {}
        for key in {key for own in self.keys.values() for key in own}:
            has_it = self.entries.holds(lambda entry, key=key: key in entry.episode.arrays)
            if 2 * has_it.sum() < len(has_it):
                rare[key] = listing(taken(self.ids, np.flatnonzero(has_it)))
        return rare

    def feature(self, name: str, needed_by: str = "This", other_fix: str = "") -> Feature:
        """Look a feature up, with an error that lists the others if it is absent."""
        if name not in self.features:
            # One of our own names is no misspelling of another: a timeout is no reward.
            alike = [own for own in self.features if not (name in _ROLES and _has_role(own))]
            raise DatasetError(
                f"{self.where}: {needed_by} needs the feature {name!r}, but the data has "
                f"{listing(self.features)}.{suggestion(name, alike)} "
                f"If it is stored under another key, name that in `keys`. {other_fix}".rstrip()
            )
        return self.features[name]

    def rows_of(self, name: str) -> np.ndarray:
        """How many rows each episode has in a table of all of a feature's values."""
        return self.features[name].rows(self.lengths)

    def have_final(self, names: Iterable[str]) -> bool:
        """Whether these features can all be read one step past each episode's last."""
        return all(name in self.features and self.features[name].has_final for name in names)

    def columns(self, name: str) -> list[tuple[str, int, int]]:
        """For each column of a feature: its stored key, its place there, and that array's width."""
        return [
            (part.key, place, self._stored[part.key].size)
            for part in self.parts[name]
            for place in part.places(self._stored)
        ]

    def check(self, name: str) -> None:
        """Make sure that every episode can serve a feature. Frames may differ in size."""
        self.feature(name)
        for entry in self._representatives:
            if fault := self.fault(name, entry):
                raise fault
        for key in self.keys[name]:
            for place in with_progress(self.entries.unchecked(key).tolist(), f"Checking {name}"):
                _, _, reader, episode = self.entries[place]
                reader.check_array(episode, key)

    def fault(self, name: str, entry: Entry) -> DatasetError | None:
        """Why an episode cannot serve a feature, as far as is known without reading it."""
        faults = (self.fault_in(key, name, entry) for key in self.keys[name])
        return next(filter(None, faults), None)

    @cached
    def _faults_of_all(self) -> set[tuple[str, str]]:
        """The keys that are unreadable in each of several episodes, with their one reason."""
        faults = [set(entry.episode.unreadable.items()) for _, entry, _ in self.entries.kinds]
        return set.intersection(*faults) if len(faults) > 1 else set()

    def fault_in(self, key: str, name: str, entry: Entry) -> DatasetError | None:
        """The same for one of the feature's stored keys."""
        episode, is_joined = entry.episode, len(self.keys[name]) > 1
        without = (
            f"Name the other parts of {name!r} in `keys`" if is_joined else f"Do without {name!r}"
        )
        fix = f"{without}, or exclude {entry.id!r}."
        if (feature := episode.arrays.get(key)) and feature.step_bytes > MOST_STEP_BYTES:
            expected = f"a step of up to {MOST_STEP_BYTES:,} bytes"
            return mismatch(episode.path, repr(key), expected, feature, fix)
        if key in episode.unreadable:
            if (key, why := episode.unreadable[key]) in self._faults_of_all:
                return DatasetError(why)  # Excluding episodes would not help.
            return DatasetError(f"{why} {fix if is_joined else f'Or exclude {entry.id!r}.'}")
        if feature is None:
            expected, found = "an array, as in other episodes", listing(episode.arrays)
            if few := self._rare.get(key):
                fix = f"{without}, or exclude the few that have it: {few}."
            return mismatch(episode.path, repr(key), expected, f"only {found}", fix)
        if (usual := self._stored[key]).has_final and not feature.has_final:
            expected = "the observation after the last action, as in most episodes"
            return mismatch(episode.path, repr(key), expected, "none", fix)
        if not _alike(usual, feature):
            return mismatch(episode.path, repr(key), f"{usual}, as in most episodes", feature, fix)
        try:
            entry.reader.check_array(episode, key)
        except DatasetError as error:
            return error
        return None

    def is_as_stored(self, name: str) -> bool:
        """Whether a feature's steps are those of one stored array, apart from their dtype."""
        ((key, columns), *others), feature = self.parts[name], self.features[name]
        is_converted = feature.is_image and feature.shape != self._stored[key].shape
        return not (others or columns or is_converted or any(self.column_order.of(key)))

    def frame_sizes(self, name: str) -> dict[tuple[int, ...], str]:
        """Each (height, width) that an image feature has, with an episode that has it."""
        (key,) = self.keys[name]
        if not self._stored[key].is_image:
            return {self.features[name].shape[-3:-1]: self.ids[0]}
        return {e.episode.arrays[key].shape[-3:-1]: e.id for e in reversed(self._representatives)}

    def read(self, name: str, episode: int, steps: np.ndarray | None = None) -> np.ndarray:
        """Steps of one episode (by default all), straight from its reader."""
        entry = self.entries[episode]
        if steps is None:
            steps = np.arange(entry.episode.length)
        parts = []
        for key, _ in self.parts[name]:
            part = entry.episode.arrays[key]
            parts.append(np.empty((len(steps), *part.shape), part.dtype))
            entry.read(key, steps, parts[-1])
        return self._joined(name, entry.reader, parts)

    def read_in_bulk(self, name: str, bulk: Bulk, episodes: range) -> np.ndarray | None:
        """What `read` gives for one of `entries.runs`, end to end. None if `bulk` has a doubt."""
        rows, parts = self.entries.rows[episodes.start : episodes.stop], []
        for key, _ in self.parts[name]:
            if (part := bulk.read(rows, key)) is None:
                return None
            parts.append(part)
        return self._joined(name, self.entries[episodes.start].reader, parts)

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def _joined(self, name: str, reader: Reader, parts: list[np.ndarray]) -> np.ndarray:
        """A feature's steps, from those of each of its stored keys."""
        count = len(parts[0])
        for place, (key, columns) in enumerate(self.parts[name]):
            if order := self.column_order.of(key)[self.readers.index(reader)]:
                parts[place] = parts[place][:, order]
            if columns:
                parts[place] = parts[place].reshape(count, -1)[:, columns]
        feature = self.features[name]
        if not feature.is_numeric:
            return (
                to_rgb(parts[0]) if feature.is_image and not self.is_as_stored(name) else parts[0]
            )
        # A value too large for float32 becomes infinite, and is reported as such.
        with np.errstate(over="ignore"):
            flat = [part.reshape(count, -1).astype(feature.dtype, copy=False) for part in parts]
        return (np.hstack(flat) if len(flat) > 1 else flat[0]).reshape(count, *feature.shape)


def _layouts(entries: Entries) -> list[tuple[Mapping[str, Feature], int]]:
    """Each mapping of arrays that episodes share, with their number."""
    by_identity, counts = {}, Counter[int]()
    for _, entry, count in entries.kinds:
        arrays = entry.episode.arrays
        by_identity[id(arrays)] = arrays
        counts[id(arrays)] += count
    return [(by_identity[own], count) for own, count in counts.items()]


def _usual_arrays(layouts: Sequence[tuple[Mapping[str, Feature], int]]) -> dict[str, Feature]:
    """Each stored key as most episodes have it, so that an odd first one is the one to blame."""
    votes: dict[str, Counter[Feature]] = {}
    for arrays, count in layouts:
        for key, feature in arrays.items():
            votes.setdefault(key, Counter())[feature] += count
    return {key: _usual(kinds) for key, kinds in votes.items()}


def _usual(kinds: Counter[Feature]) -> Feature:
    usual = max(kinds, key=lambda kind: (kind.size > 0, kinds[kind]))
    if usual.dtype == TEXT:  # It may change within a few episodes only.
        return replace(usual, per_step=any(kind.per_step for kind in kinds))
    # Rewards are saved as they came, so most episodes' may be whole numbers and a few not.
    is_whole = usual.shape == () and np.dtype(usual.dtype).kind in "iu"
    has_floats = any(kind.shape == () and kind.dtype.startswith("float") for kind in kinds)
    return replace(usual, dtype="float64") if is_whole and has_floats else usual


def _shared_traits(readers: Sequence[Reader]) -> Traits:
    first = readers[0].traits
    for reader in readers[1:]:
        for name, value in vars(reader.traits).items():
            if value != (expected := getattr(first, name)):
                fix = "Datasets that differ belong in a MixtureDataModule."
                raise mismatch(
                    reader.root, name, f"{expected}, as in {readers[0].root}", value, fix
                )
    return first


def _has_role(name: str) -> bool:
    return name in _ROLES or name.startswith(CAMERA_PREFIX)


def _serves_final(stored: Feature) -> bool:
    return stored.has_final and stored.per_step and stored.dtype != TEXT


def _alike(first: Feature, other: Feature) -> bool:
    if first is other or first == other:
        return True
    if first.is_image or other.is_image:
        first, other = (replace(f, shape=f.shape[:-3], has_final=False) for f in (first, other))
        return first == other
    both_floats = np.dtype(first.dtype).kind == np.dtype(other.dtype).kind == "f"
    return first.shape == other.shape and (both_floats or np.can_cast(other.dtype, first.dtype))
