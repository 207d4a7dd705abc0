"""RLDS and Open X-Embodiment shards, with random access and without TensorFlow."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import DatasetError, listing, mismatch
from ...episodes.features import ACTION, DONE, REWARD, STATE, TASK, TEXT, Feature, camera_feature
from ...episodes.reader import Encoded, Episode, KeyMap, Reader, Span, Split, Traits
from ...storage.cache import Cache, digest
from ...storage.files import as_spelled, read_spans
from ...storage.images import decode_steps, peek
from ...storage.notes import Notes
from ...storage.store import SCANNED_STEP_BYTES
from ..conventions import first_stored, remark_on_unused, robots_own, with_fallbacks
from ..stored_splits import SPLIT_NAMES
from .last_step import END_FLAGS, LastStep, ends_in_filler
from .schema import FEATURES, INFO, Leaf, find_folder, read_leaves, read_shards, undeclared_shards
from .tfrecord import BYTES, Shard

_OBSERVED = "steps/observation/"
_CUSTOMARY_KEYS = {
    STATE: (
        f"{_OBSERVED}state",
        f"{_OBSERVED}proprio",
        f"{_OBSERVED}robot_state",
        "steps/observation",
    ),
    ACTION: ("steps/action",),
    REWARD: ("steps/reward",),
    DONE: ("steps/is_terminal",),
    TASK: ("steps/language_instruction", f"{_OBSERVED}natural_language_instruction"),
}
_ARM_ACTION = ("world_vector", "rotation_delta", "gripper_closedness_action", "open_gripper")


class RldsReader(Reader):
    """Reads one dataset. An episode's id is its split and its number there, such as `train/7`."""

    key_prefixes = ("steps/", "observation/")
    landmarks = ("dataset_info.json", "features.json", ".tfrecord")

    def __init__(
        self, root: Path, cache: Cache | None = None, last_step: LastStep = "auto"
    ) -> None:
        super().__init__(root)
        self._last_step = last_step
        self._shortened: set[str] = set()
        self._odd: set[tuple[str, str]] = set()
        self._cache, self._notes = cache or Cache(), Notes(root, cache, self.pins)
        self._shards: dict[Path, Shard] = {}
        self._layouts: dict[tuple[object, ...], dict[str, Feature]] = {}

    @classmethod
    def recognizes(cls, root: Path) -> bool:
        return root.is_dir() and find_folder(root) is not None

    @property
    def traits(self) -> Traits:
        return Traits(name=self._declared[0])

    def list_episodes(self) -> Mapping[str, Split | None]:
        return {
            i: SPLIT_NAMES.get(i.partition("/")[0].replace("eval", "val")) for i in self._records
        }

    def unlisted_episodes(self) -> Mapping[str, str]:
        splits = self._declared[1]
        declared = {path: count for own in splits.values() for path, count in own if path}
        further, of_other_splits = undeclared_shards(self._folder, declared, splits)
        if names := [path.name for path in of_other_splits]:
            self.remark("other splits", f"left out {listing(names)}, whose split {INFO} lacks.")
        expected = f"one of the {len(declared)} that {INFO} lists"
        found, fix = f"that their build has {len(further)} more", "Take the build's own file."
        return {p.name: str(mismatch(p, "shard", expected, found, fix)) for p in further} | {
            path.name: str(
                mismatch(path, "records", f"{count}, as {INFO} says", len(shard), "Correct it.")
            )
            for path, shard in self._shards.items()
            if len(shard) > (count := declared[path])
        }

    def describe(self, episode_id: str) -> Episode | None:
        shard, record = self._record(episode_id)
        shard.check(record)
        topic = [record, self._schema, "survey", 3]
        length, is_filler, sizes, odd = self._notes.about(
            shard.path, topic, lambda: self._survey(shard, record)
        )
        if not length:
            return None
        self._odd.update((episode_id, key) for key in odd)
        if self._last_step == "drop" or (self._last_step == "auto" and is_filler):
            self._shortened.add(episode_id)
        if (features := self._layouts.get(layout := tuple(sizes.items()))) is None:
            features = self._layouts[layout] = self._features | sizes | self._spelled
        length -= episode_id in self._shortened
        return Episode(episode_id, shard.path, length, features, record)

    def prepare_arrays(self, episodes: Sequence[Episode], keys: KeyMap) -> None:
        texts = [key for key in self._leaves if key.endswith("instruction")]
        remark_on_unused(self, keys, TASK, texts)
        if self._last_step == "auto" and (count := sum(e.id in self._shortened for e in episodes)):
            message = f"dropped the last step of {count} episodes, whose action is filler."
            self.remark("last step", f"{message} last_step='keep' keeps it.")

    def check_array(self, episode: Episode, key: str) -> None:
        feature, shard, record = episode.arrays[key], self._shards[episode.path], episode.start
        if self._leaves[key].encoding == "none":
            if feature.is_image or feature.step_bytes > SCANNED_STEP_BYTES:
                topic = [record, self._schema, "values", key]
                count = self._notes.about(shard.path, topic, lambda: shard.count(record, key))
                self._check_count(episode, key, count)
        elif (episode.id, key) in self._odd and self.seekable(episode, key):
            spans = self._spans(episode, key)[: episode.length]
            if (is_empty := spans[:, 0] == spans[:, 1]).any():
                raise shard.error(
                    record, f"a frame of {key!r} at step {is_empty.argmax()}", "no bytes"
                )
            try:
                if self.resizes(episode, key) and len(spans):
                    peek(*read_spans(shard.path, spans[:1].tolist()))
            except ValueError as found:
                raise shard.error(record, f"a frame of {key!r} at step 0", found) from found

    def name_features(self, stored: Mapping[str, Feature], chosen: KeyMap) -> KeyMap:
        observed = [key for key in stored if key.startswith(_OBSERVED)]
        named = first_stored(stored, _CUSTOMARY_KEYS)
        for key in (key for key in observed if stored[key].is_image and "depth" not in key):
            named[camera_feature(key.removeprefix(_OBSERVED).replace("/", "."))] = [key]
        parts = [
            key for key in stored if key.startswith("steps/action/") and stored[key].is_numeric
        ]
        arm = [key for name in _ARM_ACTION if (key := f"steps/action/{name}") in parts]
        action = arm if "steps/action/world_vector" in arm else parts
        grippers = [key for key in parts if "gripper" in key]
        if grippers and set(action).isdisjoint(grippers) and ACTION not in chosen:
            self.remark("gripper", f"the action lacks {listing(grippers)}. `keys` can add it.")
        return with_fallbacks(
            self.root, named | chosen, {STATE: robots_own(stored, observed), ACTION: action}
        )

    def seekable(self, episode: Episode, key: str) -> bool:
        return self._leaves[key].encoding != "none" and len(episode.arrays[key].shape) > 1

    def resizes(self, episode: Episode, key: str) -> bool:
        return self._leaves[key].encoding == "image"

    def read(self, episode: Episode, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        shard, record = self._shards[episode.path], episode.start
        feature, encoding = episode.arrays[key], self._leaves[key].encoding
        rows, steps = self._rows(episode, key), steps if feature.per_step else 0 * steps
        if feature.dtype == TEXT and key in self._spelled:
            out[:] = self._texts_of_codes(episode, key, steps)
            return
        if encoding == "none":
            values = shard.numbers(record, key)
            self._check_count(episode, key, values.size)
            values = values.reshape(rows, *feature.shape)
            if key in END_FLAGS and episode.id in self._shortened:
                values = np.concatenate([values[:-2], values[-2:].max(axis=0, keepdims=True)])
            out[...] = values[steps]
            return
        items = read_spans(shard.path, self._spans(episode, key)[steps].tolist())
        if encoding == "image":
            decode_steps(items, out, True, episode, key, steps)
        elif encoding == "text":
            try:
                out[:] = [item.decode() for item in items]
            except UnicodeDecodeError as error:
                raise shard.error(record, f"UTF-8 text in {key!r}", error.object) from error
        else:
            try:
                if encoding == "zlib":
                    items = [
                        zlib.decompressobj().decompress(item, feature.step_bytes + 1)
                        for item in items
                    ]
                out[...] = [
                    np.frombuffer(item, feature.dtype).reshape(feature.shape) for item in items
                ]
            except (ValueError, zlib.error) as error:
                raise shard.error(record, f"{feature} in {key!r}", error) from error

    def read_encoded(self, episode: Episode, key: str, steps: np.ndarray) -> Encoded | None:
        if not (self.resizes(episode, key) and episode.arrays[key].per_step):
            return None
        return Encoded(read_spans(episode.path, self._spans(episode, key)[steps].tolist()))

    def spans_of(self, episode: Episode, key: str) -> Sequence[Span]:
        spans = self._spans(episode, key)
        return [Span(episode.path, int(spans.min()), int(spans.max()))]

    def fingerprint(self, episodes: Sequence[Episode]) -> object:
        declarations = [as_spelled(self._folder / name) for name in (INFO, FEATURES)]
        files = [*declarations, *sorted({episode.path for episode in episodes})]
        return [self._last_step, self.pins.stamps(files)]

    @cached
    def _folder(self) -> Path:
        if not self.root.is_dir() or not (folder := find_folder(self.root)):
            fix = "Point `root` at one dataset's version folder, such as bridge/1.0.0."
            raise mismatch(
                self.root, "RLDS dataset", f"one {INFO} with {FEATURES}", "none, or several", fix
            )
        return folder

    @cached
    def _declared(self) -> tuple[str, dict[str, list[tuple[Path | None, int]]]]:
        name, splits = read_shards(self._folder)
        if (paths := [path for own in splits.values() for path, _ in own]) and not any(paths):
            expected, fix = f"the {len(paths)} that {INFO} lists", "Copy the dataset in full."
            raise mismatch(self._folder, "shards", expected, "none", fix)
        for split, shards in splits.items():
            if absent := [place for place, (path, _) in enumerate(shards) if path is None]:
                message = f"skipped {len(absent)} absent shards of {split!r}: {listing(absent)}"
                self.remark(f"shards of {split}", message)
        return name, splits

    @cached
    def _leaves(self) -> dict[str, Leaf]:
        leaves, unread = read_leaves(self._folder)
        if unread := [key for key in unread if key.startswith("steps/")]:
            self.remark("unread", f"left out {listing(unread)}, which have no fixed shape.")
        return leaves

    @cached
    def _features(self) -> dict[str, Feature]:
        """As they are declared."""
        return {key: leaf.feature for key, leaf in self._leaves.items()}

    @cached
    def _spelled(self) -> dict[str, Feature]:
        """The task, if `keys` takes it from rows of UTF-8 bytes, as Language Table has them."""
        wanted = self.wishes.only_key(TASK)
        return {
            key: Feature((), TEXT, per_step=own.per_step)
            for key, own in self._features.items()
            if wanted.endswith("instruction") and f"/{key}".endswith(f"/{wanted}")
            if len(own.shape) == 1 and "int" in own.dtype and self._leaves[key].encoding == "none"
        }

    @cached
    def _schema(self) -> str:
        return digest(repr(self._leaves))

    @cached
    def _records(self) -> dict[str, tuple[Path, int]]:
        records = {}
        for split, shards in self._declared[1].items():
            first = 0
            for path, count in shards:
                if path is not None:
                    # A record takes at least 16 bytes, which bounds what a wrong count can cost.
                    listed = range(min(count, path.stat().st_size // 16 + 1))
                    records |= {f"{split}/{first + record}": (path, record) for record in listed}
                first += count
        return records

    def _record(self, episode_id: str) -> tuple[Shard, int]:
        path, record = self._records[episode_id]
        if path not in self._shards:
            self._shards[path] = Shard(path, list(self._leaves), self._cache, self.pins)
        return self._shards[path], record

    def _rows(self, episode: Episode, key: str) -> int:
        """As stored."""
        return (
            episode.length + (episode.id in self._shortened) if episode.arrays[key].per_step else 1
        )

    def _texts_of_codes(self, episode: Episode, key: str, steps: np.ndarray) -> list[str]:
        shard, record = self._shards[episode.path], episode.start
        values = shard.numbers(record, key)
        try:
            rows = values.reshape(self._rows(episode, key), -1)[steps]
            return [bytes(row[row != 0].tolist()).decode() for row in rows]
        except ValueError as error:
            raise shard.error(record, f"rows of UTF-8 bytes in {key!r}", error) from error

    def _check_count(self, episode: Episode, key: str, count: int) -> None:
        if count != (expected := self._rows(episode, key) * episode.arrays[key].size):
            raise self._shards[episode.path].error(
                episode.start, f"{expected} values of {key!r}", count
            )

    def _spans(self, episode: Episode, key: str) -> np.ndarray:
        shard, rows = self._shards[episode.path], self._rows(episode, key)
        kind, spans = shard.spans(episode.start, key)
        if kind != BYTES or len(spans) != rows:
            raise shard.error(
                episode.start, f"{rows} strings of {key!r}", len(spans) * (kind == BYTES)
            )
        return spans

    def _survey(self, shard: Shard, record: int) -> list[Any]:
        """An episode's length, whether it ends in filler, arrays not as declared, and odd keys."""
        if not (length := self._length(shard, record)):
            return [0, False, {}, []]
        strings = {
            k: shard.spans(record, k)[1]
            for k, leaf in self._leaves.items()
            if leaf.encoding != "none"
        }
        odd = [
            key
            for key, own in strings.items()
            if len(own) != length or (own[:, 0] == own[:, 1]).any()
        ]
        found = dict(self._features)
        for key, declared in self._features.items():
            try:
                found[key] = self._as_found(shard, record, key)
            except DatasetError:
                raise
            except ValueError:  # `check_array` says what is wrong.
                found[key] = _without_open_sizes(declared)
                odd.append(key)
        sizes = {key: own for key, own in found.items() if own != self._features[key]}
        stored = Episode("", shard.path, length, self._features, record)
        numbers = [key for key, feature in stored.arrays.items() if feature.is_numeric]

        def rows_of(key: str) -> np.ndarray:
            out = np.empty((length, *stored.arrays[key].shape), stored.arrays[key].dtype)
            self.read(stored, key, np.arange(length), out)
            return out.reshape(length, -1)

        try:
            return [length, ends_in_filler(numbers, rows_of), sizes, odd]
        except DatasetError as error:
            if isinstance(error.__cause__, OSError):
                raise
            return [length, False, sizes, odd]  # Whoever reads the action learns what is wrong.

    def _length(self, shard: Shard, record: int) -> int:
        per_step = (key for key, leaf in self._leaves.items() if leaf.feature.per_step)
        key = "steps/is_first" if "steps/is_first" in self._leaves else next(per_step)
        kind, spans = shard.spans(record, key)
        if not kind:
            raise shard.error(record, f"{key!r}, as {FEATURES} says", "none")
        if kind == BYTES:
            return len(spans)
        return len(shard.numbers(record, key)) // max(1, self._leaves[key].feature.size)

    def _as_found(self, shard: Shard, record: int, key: str) -> Feature:
        feature, encoding = self._leaves[key]
        if encoding != "image" and min(feature.shape, default=0) >= 0:
            return feature
        kind, spans = shard.spans(record, key)
        if encoding == "image" and kind == BYTES and len(spans):
            (first,) = read_spans(shard.path, spans[:1].tolist())
            shape, dtype = peek(first)
            if feature.is_image:
                return replace(feature, shape=(*shape[:2], 3))
            if feature.dtype == "float32":
                return replace(feature, shape=shape[:2])
            return replace(feature, shape=shape, dtype=dtype)
        return _without_open_sizes(feature)


def _without_open_sizes(feature: Feature) -> Feature:
    return replace(feature, shape=tuple(max(0, size) for size in feature.shape))
