"""What a checkpoint records about its data, and how other data differs from that."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..episodes import ACTION, STATE
from ..episodes.errors import listing
from ..storage import EpisodeStore


def record(data: EpisodeStore, used: list[str]) -> dict[str, Any]:
    """Facts of content alone, so that a copy on another machine is the same data."""
    names = [name for name in (STATE, ACTION) if name in data.features and name in used]
    sums = data.cache.json(
        ["checksums", data.fingerprint, list(map(data.facts, names))],
        lambda: _checksums(data, names),
    )
    features = data.features | data.recorded.features
    return {
        "episodes": {
            i: [n, c] for i, n, c in zip(data.ids, data.lengths.tolist(), sums, strict=True)
        },
        "features": [f"{name}: {features[name]}" for name in used if name in features],
    }


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    old, new = then["episodes"], now["episodes"]
    kinds = {
        "episodes added": [i for i in new if i not in old],
        "episodes removed": [i for i in old if i not in new],
        "episodes edited": [i for i in new if i in old and list(old[i]) != list(new[i])],
    }
    if not any(kinds.values()):
        was = {i: name for name, ids in then["split"].items() for i in ids}
        kinds["episodes moved to another split"] = [
            i for name, ids in now["split"].items() for i in ids if was[i] != name
        ]
    found = [f"{kind}: {listing(ids)}" for kind, ids in kinds.items() if ids]
    if list(then["features"]) != now["features"]:
        found.append(
            f"features were {listing(then['features'])} and are {listing(now['features'])}"
        )
    return found


def _checksums(data: EpisodeStore, names: list[str]) -> list[int]:
    sums = [0] * len(data.ids)
    for name in names:
        for owners, _, values in data.blocks(name):
            starts = np.flatnonzero(np.diff(owners, prepend=-1))
            for episode, rows in zip(
                owners[starts].tolist(), np.split(values, starts[1:]), strict=True
            ):
                sums[episode] = zlib.crc32(rows.data, sums[episode])
    return sums
