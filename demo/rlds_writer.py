"""Writes small RLDS datasets."""

import json
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..formats.rlds.tfrecord import BYTES, FLOATS, INTEGERS, checksum

Steps = Mapping[str, Any]
"""By key under `steps/`: an array of numbers, or a list of strings or of encoded images."""


def _varint(value: int) -> bytes:
    value &= 2**64 - 1
    digits = [value >> shift & 0x7F for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([digit | 0x80 for digit in digits[:-1]] + digits[-1:])


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _value(values: Any) -> bytes:
    if isinstance(values, list):
        items = [item.encode() if isinstance(item, str) else item for item in values]
        return _field(BYTES, b"".join(_field(1, item) for item in items))
    if values.dtype.kind == "f":
        return _field(FLOATS, _field(1, values.astype("<f4").tobytes()))
    return _field(INTEGERS, _field(1, b"".join(map(_varint, values.astype(int).ravel().tolist()))))


def record(steps: Steps) -> bytes:
    entries = (
        _field(1, _field(1, f"steps/{k}".encode()) + _field(2, _value(v))) for k, v in steps.items()
    )
    payload = _field(1, b"".join(entries))
    length = struct.pack("<Q", len(payload))
    return (
        length
        + struct.pack("<I", checksum(length))
        + payload
        + struct.pack("<I", checksum(payload))
    )


def _declaration(values: Any) -> dict[str, Any]:
    if not isinstance(values, list):
        return {
            "tensor": {
                "shape": {"dimensions": list(map(str, values.shape[1:]))},
                "dtype": values.dtype.name,
            }
        }
    image = {"image": {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8"}}
    return {"text": {}} if isinstance(values[0], str) else image


def write_shards(folder: Path, splits: Mapping[str, Sequence[Steps]], per_shard: int = 100) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    declared = []
    for split, episodes in splits.items():
        shards = [
            episodes[start : start + per_shard] for start in range(0, len(episodes), per_shard)
        ]
        for number, shard in enumerate(shards):
            name = f"demo-{split}.tfrecord-{number:05d}-of-{len(shards):05d}"
            (folder / name).write_bytes(b"".join(map(record, shard)))
        declared.append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
    (folder / "dataset_info.json").write_text(json.dumps({"name": "demo", "splits": declared}))

    step: dict[str, Any] = {}
    for key, values in next(iter(splits.values()))[0].items():
        node = step
        for name in key.split("/"):
            node = node.setdefault("featuresDict", {"features": {}})["features"].setdefault(
                name, {}
            )
        node |= _declaration(values)
    features = {"featuresDict": {"features": {"steps": {"sequence": {"feature": step}}}}}
    (folder / "features.json").write_text(json.dumps(features))
