"""A checkpoint's record of very many episodes, as a few strings.

`torch.load` takes ten microseconds for each episode of the plain form. Strings, unlike tensors or
bytes, also pass through a look at a checkpoint that loads no tensor.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..episodes.entries import taken
from ..episodes.errors import mismatch
from ..episodes.splits import SIDES
from ..storage.packing import as_text, from_text, packed, unpacked

PACKED = "packed"
MOST_PLAIN_EPISODES = 20_000

Record = Mapping[str, Any]


def packed_episodes(ids: list[str], lengths: np.ndarray, checksums: np.ndarray) -> dict[str, Any]:
    return {"ids": _packed_json(ids), "lengths": packed(lengths), "checksums": packed(checksums)}


def packed_split(split: Mapping[Any, np.ndarray], choices: Record) -> dict[str, Any]:
    """`choices` are those that have a value for each episode."""
    sides = np.zeros(sum(map(len, split.values())), np.uint8)
    for side, episodes in split.items():
        sides[episodes] = SIDES.index(side)
    return {"sides": as_text(sides.tobytes()), "choices": _packed_json(choices)}


def split_in(record: Record) -> Mapping[str, list[str]]:
    if PACKED not in record:
        return record["split"]
    with _unpacking():
        return _split(record[PACKED], json.loads(from_text(record[PACKED]["ids"])))


def episodes_in(record: Record) -> Mapping[str, list[int]]:
    """Each one's length and checksum."""
    if "episodes" in record:
        return record["episodes"]
    own = record[PACKED]
    with _unpacking():
        pairs = np.stack([unpacked(own["lengths"]), unpacked(own["checksums"])], 1).tolist()
        return dict(zip(json.loads(from_text(own["ids"])), pairs, strict=True))


def comparable(then: Record, now: Record) -> tuple[Record, Record]:
    """Both in the plain form, but without their episodes if those are packed and the same."""
    if PACKED in then and then[PACKED] == now.get(PACKED):
        nothing = {"episodes": {}, "split": {side: [] for side in SIDES}}
        return {**then, **nothing}, {**now, **nothing}
    return plain(then), plain(now)


def plain(record: Record) -> Record:
    if PACKED not in record:
        return record
    own, rest = record[PACKED], {key: value for key, value in record.items() if key != PACKED}
    with _unpacking():
        rest["episodes"] = episodes_in(record)
        rest["split"] = _split(own, list(rest["episodes"]))
        if "choices" in rest:
            rest["choices"] = json.loads(from_text(own["choices"])) | rest["choices"]
    return rest


def _split(own: Record, ids: list[str]) -> dict[str, list[str]]:
    sides = np.frombuffer(from_text(own["sides"]), np.uint8).reshape(len(ids))
    return {side: taken(ids, np.flatnonzero(sides == n)) for n, side in enumerate(SIDES)}


def _packed_json(content: object) -> str:
    return as_text(json.dumps(content, separators=(",", ":")).encode())


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        found, fix = f"a damaged one ({error!r})", "Take another checkpoint."
        raise mismatch("checkpoint", "data", "a record of its episodes", found, fix) from error
