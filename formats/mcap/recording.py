"""One episode's files: their index in the cache, and their messages by row."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ...episodes.reader import Span
from ...storage.cache import Cache, digest
from ...storage.notes import Notes
from .container import Container, Schema, read_places
from .topics import COLUMNS, FILE, PLACE, TIME, Field, Topic

_INDEX = "mcap index 12"


class Summary(NamedTuple):
    """A topic's type, its number of messages, their gaps in seconds, and its fault."""

    type: str
    messages: int
    mean_gap: float
    longest_gap: float
    is_picture: bool
    fault: str


class Survey(NamedTuple):
    """What a start needs to know. `cut` has the numbers of the files that lack their end."""

    topics: dict[str, Summary]
    fields: dict[str, Field]
    metadata: dict[str, str]
    cut: list[int]

    @property
    def has_steps(self) -> bool:
        """False if it is empty or holds only text, as a file of annotations does."""
        is_all_text = all(field.is_text for field in self.fields.values())
        return not is_all_text or any(topic.fault for topic in self.topics.values())


class Indexed(NamedTuple):
    """A topic's schema, its table of messages in the order stored, and what its images need."""

    schema: Schema
    table: np.ndarray
    format: str | None
    settings: list[tuple[int, str]]
    flaws: list[tuple[int, str]]


class Messages(NamedTuple):
    """Rows of a file's number and a place in that file."""

    paths: Sequence[Path]
    places: np.ndarray

    def read(self, rows: Any) -> Iterator[bytes]:
        for file, own in groupby(self.places[rows].tolist(), itemgetter(0)):
            yield from read_places(self.paths[file], [place[1:] for place in own])

    def spans(self) -> list[Span]:
        file, chunk, inside = self.places[:, 0], self.places[:, 1:3], self.places[:, 3:]
        spans = np.where(chunk[:, 1:] > 0, chunk, inside)
        own = ((self.paths[number], spans[file == number]) for number in np.unique(file))
        return [Span(path, int(part.min()), int(part.max())) for path, part in own]


class Recording:
    """It keeps nothing in memory, since there may be many."""

    def __init__(self, paths: Sequence[Path], cache: Cache, notes: Notes) -> None:
        self.paths, self._cache, self._notes = paths, cache, notes

    def noted(self, topic: object, find: Callable[[], Any]) -> Any:
        """What `find` gives, until one of the files changes."""
        stamps = self._notes.pins.stamps(self.paths)
        return self._notes.about(self.paths[0], [_INDEX, stamps, topic], find)

    def survey(self) -> Survey:
        topics, fields, *others = self.noted("survey", lambda: self._index()[0])
        summaries = {name: Summary(*summary) for name, summary in topics.items()}
        return Survey(summaries, {f.key: f for f in map(Field.from_json, fields)}, *others)

    def topics(self) -> dict[str, Indexed]:
        _, details, tables = self._index()
        return {
            name: Indexed(Schema(a, b, base64.b64decode(text), c), tables[slice(*rows)], *others)
            for name, ((a, b, text, c), rows, *others) in details.items()
        }

    def in_place(self, table: np.ndarray) -> Messages:
        return Messages(self.paths, table[:, FILE : PLACE.stop].copy())

    def unpacked(self, table: np.ndarray, among: np.ndarray | None = None) -> Messages:
        """The same from a copy in the cache, if they are compressed.

        A message in a compressed chunk would cost the whole chunk each time. With `among`, the
        copy holds those too, and is for reading at once.
        """
        if not table[:, PLACE.start + 1].any():
            return self.in_place(table)
        both = table if among is None else np.concatenate([table, among])
        places, rows = np.unique(self.in_place(both).places, axis=0, return_inverse=True)
        stops = np.cumsum(sizes := places[:, -1] - places[:, -2])

        def write(out: BinaryIO) -> None:
            self._cache.require_space(int(stops[-1]))
            out.writelines(Messages(self.paths, places).read(slice(None)))

        path = self._entry(["messages", digest(places.tolist())], write, among is not None)
        copied = np.zeros_like(places)
        copied[:, -2], copied[:, -1] = stops - sizes, stops
        return Messages([path], copied[rows.ravel()[: len(table)]])

    def _entry(self, facts: object, write: Callable[[BinaryIO], None], is_read_once: bool) -> Path:
        pins = self._notes.pins
        facts = [_INDEX, pins.stamps(self.paths), facts]
        return self._cache.file(facts, pins.unchanged(*self.paths)(write), is_read_once)

    def _index(self) -> tuple[Any, dict[str, Any], np.ndarray]:
        with self._entry("index", self._write_index, is_read_once=True).open("rb") as file:
            survey, details = json.loads(file.readline())
            return survey, details, np.frombuffer(file.read(), "<i8").reshape(-1, COLUMNS)

    def _write_index(self, out: BinaryIO) -> None:
        topics: dict[str, Topic] = {}
        containers = list(map(Container, self.paths))
        for file, container in enumerate(containers):
            for name, schema, time, place, content in container.messages():
                if name not in topics:
                    topics[name] = Topic(name, schema)
                topics[name].add(schema, time, file, place, content)
        topics = dict(sorted(topics.items()))
        for topic in topics.values():
            topic.finish()
        fields = [field for topic in topics.values() for field in topic.fields()]
        summaries, details, stop = {}, {}, 0
        for name, topic in topics.items():
            summaries[name], schema = _summary(topic), list(topic.schema)
            schema[2] = base64.b64encode(topic.schema.text).decode()
            rows = stop, (stop := stop + len(topic.table()))
            settings = topic.video.settings if topic.video else []
            details[name] = schema, rows, topic.format, settings, topic.flaws
        metadata = {name: text for each in containers for name, text in each.metadata.items()}
        cut = [file for file, container in enumerate(containers) if container.is_cut]
        out.write(json.dumps([[summaries, fields, metadata, cut], details]).encode() + b"\n")
        out.writelines(topic.table().astype("<i8").tobytes() for topic in topics.values())


def _summary(topic: Topic) -> Summary:
    times = np.sort(topic.table()[:, TIME])
    gaps = np.diff(times) / 1e9 if len(times) > 1 else np.zeros(1)
    mean, longest = float(gaps.mean()), float(gaps.max())
    return Summary(topic.schema.name, len(times), mean, longest, topic.is_picture, topic.fault)
