"""Reads a whole dataset, and notes everything in it that would spoil a run."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ..episodes import ACTION, STATE, DatasetError
from ..episodes.features import CAMERA_PREFIX
from ..episodes.progress import with_progress
from ..episodes.selection import spelled_patterns
from ..storage.store import BLOCK_BYTES
from ..transforms import Normalizer
from ..transforms.scaling import Scaling
from ..transforms.statistics import compute_statistics
from .feed import Feed

_BLACK_LEVEL = 8
_FROZEN_STEPS, _FEWEST_FROZEN_STEPS = 20, 3
_EXTREME = 25
_DUPLICATE, _LEAK = "duplicate", "duplicate across splits"


@dataclass
class Finding:
    """An error stops training or spoils its result. A warning may be what the data really is."""

    severity: Literal["error", "warning"]
    kind: str
    message: str
    episode: str | None = None
    feature: str | None = None
    steps: list[int] = field(default_factory=list)


def in_options(attempt: Callable[[], object]) -> Iterator[Finding]:
    """What it raises. A user's own transform or collator may raise anything."""
    try:
        attempt()
    except Exception as error:
        kind = f"{type(error).__name__}: " * (not isinstance(error, DatasetError))
        yield Finding("error", "options", f"{kind}{error}")


class Examiner:
    """Calls `before_read` now and then, which may wait or raise, and counts the episodes `done`."""

    def __init__(self, feed: Feed, before_read: Callable[[], None] = lambda: None) -> None:
        self._feed, self._data = feed, feed.readable_episodes()
        self._before_read, self.done = before_read, 0
        self._used = feed.features_in_use(self._data)
        self._split = {
            i: name for name, part in feed.split_of(self._data).items() for i in part.tolist()
        }
        self._vectors = [name for name in (STATE, ACTION) if name in self._data.features]
        self._sound: dict[int, dict[str, np.ndarray]] = {}

    def all_findings(self) -> Iterator[Finding]:
        """Those in the data and, if none of them is an error, any in the options."""
        has_errors = False
        for finding in self.findings():
            has_errors |= finding.severity == "error"
            yield finding
        if not has_errors:
            yield from in_options(self._try_a_sample)

    def _try_a_sample(self) -> None:
        self._feed.check()
        self._feed.examples(training=True).first_samples()

    def findings(self) -> Iterator[Finding]:
        data = self._data
        for episode_id, message in data.skipped.items():
            yield Finding("error", "unreadable", message, episode_id)
        for reader, episodes in data.by_reader:
            for key in (key for key in episodes[0].arrays if not reader.has_files(key)):
                yield Finding(
                    "warning", "absent camera", "It is declared, but has no files.", feature=key
                )
        for episode in with_progress(range(len(data.ids)), "Checking"):
            yield from self._episode(episode)
            self.done += 1
        for name in self._vectors:
            yield from self._columns(name)
        yield from self._duplicates()
        outcomes = self._feed.table_of(data).get("success")
        for episode_id, success in zip(data.ids, outcomes, strict=True):
            if success is False:
                message = 'It is marked as failed. where="success" leaves such episodes out.'
                yield Finding("warning", "failed episode", message, episode_id)
        for reader in data.readers:
            yield from (Finding("warning", "remark", remark) for remark in reader.remarks.values())
        with suppress(DatasetError):  # What it trips over has been reported.
            sampled = set(self._feed.options.collate.anchors(data).episodes.tolist())
            for episode in sorted(set(range(len(data.ids))) - sampled):
                message = f"Its {data.lengths[episode]} steps give no sample."
                yield Finding("warning", "too short", message, data.ids[episode])

    def ways_round(self, findings: list[Finding]) -> tuple[dict[str, Any], list[str]]:
        """Options that get past the errors, and a value for `exclude` beside them, if one is needed.

        In place of most episodes, a camera or a part of a joined feature goes.
        """
        data, options = self._data, {}
        errors = [finding for finding in findings if finding.severity == "error"]
        is_drawn = any(
            own not in ("train", data.entries.splits[e]) for e, own in self._split.items()
        )
        if is_drawn and any(error.kind == _LEAK for error in errors):
            # Without those the split is drawn anew, and might part two others.
            errors += [finding for finding in findings if finding.kind == _DUPLICATE]
        for name, _ in Counter(error.feature or "" for error in errors).most_common():
            if 2 * len(set(_episodes_of(errors)).intersection(data.ids)) <= len(data.ids):
                break
            if option := self._doing_without(name, options):
                options |= option
                errors = [error for error in errors if error.feature != name]
        if set(data.ids) <= set(excluded := _episodes_of(errors)):
            return {}, []
        return options, spelled_patterns(self._feed.options.exclude) + excluded if excluded else []

    def _doing_without(self, name: str, so_far: dict[str, Any]) -> dict[str, Any]:
        """The option that leaves out what is wrong with a feature, if there is one."""
        if name in self._data.cameras:
            cameras = [camera.removeprefix(CAMERA_PREFIX) for camera in self._data.cameras]
            others = list(so_far.get("cameras", cameras))
            others.remove(name.removeprefix(CAMERA_PREFIX))
            return {"cameras": others}
        parts = self._sound_parts(name) if name in self._data.keys else []
        if parts and len(parts) < len(self._data.keys[name]):
            return {"keys": {**so_far.get("keys", self._feed.options.keys or {}), name: parts}}
        return {}

    def _sound_parts(self, name: str) -> list[str]:
        return [
            str(part)
            for part in self._data.parts[name]
            if len(self._data.parts[name]) > 1 and self._is_sound(name, part.key)
        ]

    def _is_sound(self, name: str, key: str) -> bool:
        for entry in self._data.entries:
            if self._data.fault_in(key, name, entry):
                return False
            stored, steps = entry.episode.arrays[key], np.arange(entry.episode.length)
            values = np.empty((len(steps), *stored.shape), stored.dtype)
            try:
                entry.read(key, steps, values)
            except DatasetError:
                return False
            if not np.isfinite(values).all():
                return False
        return True

    def _episode(self, episode: int) -> Iterator[Finding]:
        data, vectors = self._data, {}
        for name in sorted(data.features, key=lambda name: name not in self._vectors):
            feature, where = data.features[name], (data.ids[episode], name)
            severity = "error" if name in self._used else "warning"
            if fault := data.fault(name, data.entries[episode]):
                yield Finding(severity, "unreadable", str(fault), *where)
                continue
            failures: dict[int, str] = {}
            not_finite, digests, brightest, kept = [], [], 0, []
            for steps, values in self._blocks(name, episode, failures):
                if values.dtype.kind == "f":
                    not_finite += steps[
                        ~np.isfinite(values).reshape(len(steps), -1).all(axis=1)
                    ].tolist()
                if name in data.cameras:
                    digests += [hashlib.sha1(frame.data).digest() for frame in values]
                    brightest = max(
                        brightest, values.max() * (1 if feature.dtype == "uint8" else 255)
                    )
                kept += [values.reshape(len(steps), -1)] if name in self._vectors else []
            if failures:
                yield Finding(
                    severity, "unreadable", next(iter(failures.values())), *where, list(failures)
                )
            elif not_finite:
                yield Finding(
                    severity, "not finite", "It holds NaN or infinity.", *where, not_finite
                )
            elif kept:
                vectors[name] = np.concatenate(kept)
            elif digests and brightest <= _BLACK_LEVEL:
                yield Finding("warning", "black camera", "Every frame is black.", *where)
            elif frozen := _frozen_steps(digests, next(iter(vectors.values()), None)):
                yield Finding(
                    "warning",
                    "frozen camera",
                    "It repeats a frame while the robot moves.",
                    *where,
                    frozen,
                )
        if vectors and len(vectors) == len(self._vectors):
            self._sound[episode] = vectors

    def _blocks(
        self, name: str, episode: int, failures: dict[int, str]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        feature = self._data.features[name]
        steps = np.arange(feature.rows(self._data.lengths[episode]))
        rows = max(1, BLOCK_BYTES // max(1, feature.step_bytes))
        for block in np.split(steps, range(rows, len(steps), rows)):
            self._before_read()
            try:
                yield block, self._data.read(name, episode, block)
            except DatasetError as error:
                # Frames fail one by one; anything else fails as a whole.
                for step in block.tolist():
                    try:
                        if not feature.is_image:
                            raise error
                        self._data.read(name, episode, np.array([step]))
                    except DatasetError as cause:
                        failures[step] = str(cause)

    def _columns(self, name: str) -> Iterator[Finding]:
        trained = [vectors[name] for e, vectors in self._sound.items() if self._split[e] == "train"]
        if not trained:
            return
        stats, label = compute_statistics(lambda: trained), self._data.features[name].label
        if constant := np.flatnonzero(stats["min"] == stats["max"]).tolist():
            yield Finding(
                "warning",
                "constant column",
                f"Columns [{', '.join(map(label, constant))}] never change in training.",
                feature=name,
            )
        collator, modes = self._feed.options.collate, self._feed.options.normalize
        modes = collator.normalization(self._data) if modes is None else modes
        scaling = replace(Scaling.of(name, modes.get(name, "mean_std")), skip=(), per_step=False)
        normalizer = Normalizer({name: stats}, {name: scaling.plain}, collator.floors)
        for episode, vectors in self._sound.items():
            sizes = normalizer.normalize(name, vectors[name]).abs().numpy()
            if sizes.max() > _EXTREME:
                column = label(sizes.max(axis=0).argmax())
                message = f"Column {column} reaches {sizes.max():.0f} once normalized."
                steps = np.flatnonzero(sizes.max(axis=1) > _EXTREME).tolist()
                yield Finding(
                    "warning", "extreme value", message, self._data.ids[episode], name, steps
                )

    def _duplicates(self) -> Iterator[Finding]:
        first_with: dict[bytes, int] = {}
        # Training episodes come first, so that the held-out copy is the one to exclude.
        for episode in sorted(self._sound, key=lambda e: self._split[e] != "train"):
            content = hashlib.sha1(
                b"".join(values.tobytes() for values in self._sound[episode].values())
            )
            if (first := first_with.setdefault(content.digest(), episode)) != episode:
                here, there = self._split[episode], self._split[first]
                message = (
                    f"This {here} episode repeats the {there} episode {self._data.ids[first]!r}."
                )
                kind = _DUPLICATE if here == there else _LEAK
                yield Finding(
                    "warning" if here == there else "error", kind, message, self._data.ids[episode]
                )


def _episodes_of(findings: list[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.episode for finding in findings if finding.episode))


def _frozen_steps(digests: list[bytes], vectors: np.ndarray | None) -> list[int]:
    """Long runs of one frame, during which a column covers a quarter of its range in the episode."""
    changes = [i for i in range(len(digests)) if not i or digests[i] != digests[i - 1]]
    frozen = []
    for start, stop in zip(changes, [*changes[1:], len(digests)], strict=False):
        if stop - start >= max(_FEWEST_FROZEN_STEPS, min(_FROZEN_STEPS, len(digests))):
            moves = (
                vectors is None or (np.ptp(vectors[start:stop], 0) > np.ptp(vectors, 0) / 4).any()
            )
            frozen += range(start, stop) if moves else []
    return frozen
