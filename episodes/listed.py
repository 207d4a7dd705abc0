"""All episodes that some readers list, in natural order and under ids that tell the roots apart."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import get_args

import numpy as np

from .entries import Entries, Origin
from .errors import DatasetError, listing
from .reader import Reader, Split

_NUMBER = re.compile(r"[0-9]+")


def natural_key(name: str) -> str:
    """Sort key that puts `episode_2` before `episode_10`."""
    return f"{_padded(name)}\0{name}"


def listed_by(readers: Sequence[Reader]) -> Entries:
    """Nothing is described yet, so only their ids and splits may be looked at."""
    prefixes = prefixes_of([reader.root for reader in readers])
    origins = [Origin(r, prefix, r.in_bulk()) for r, prefix in zip(readers, prefixes, strict=True)]
    in_order = sorted(range(len(origins)), key=lambda owner: _padded(prefixes[owner]))
    ids: list[str] = []
    splits = []
    for reader, prefix, bulk in map(origins.__getitem__, in_order):
        if bulk:
            own = bulk.ids
            splits.append(bulk.splits)
        else:
            own = reader.list_episodes()
            splits.append(np.array(list(own.values()), object))
            if odd := set(own.values()) - {None, *get_args(Split)}:
                found = f"the splits {listing(odd)} are none of {listing(get_args(Split))}"
                reader.remark("split names", f"{found}, and count as none.")
        ids += [prefix + local_id for local_id in own] if prefix else own
    counts = list(map(len, splits))
    listed = Entries(
        origins,
        ids,
        np.array(in_order, np.int32).repeat(counts),
        np.concatenate(list(map(np.arange, counts))),
        np.concatenate(splits),
        np.zeros(len(ids), np.int64),
        [None] * len(ids),
    )
    starts = [_padded(prefixes[owner]) for owner in in_order]
    if all(o.bulk for o in origins) and not any(b.startswith(a) for a, b in pairwise(starts)):
        return listed
    places = dict(zip(ids, range(len(ids)), strict=True))
    return listed.take(np.array([places[i] for i in sorted(places, key=natural_key)], np.int64))


def prefixes_of(roots: list[Path]) -> list[str]:
    """The shortest ends of the roots' paths that tell them apart."""
    if len(roots) == 1:
        return [""]
    resolved = [root.resolve() for root in roots]
    for position, root in enumerate(resolved):
        for other in resolved[:position] + resolved[position + 1 :]:
            if root.is_relative_to(other):
                raise DatasetError(
                    f"root: expected separate datasets, found that {other} already holds {root}. "
                    "Its episodes would count twice and could leak across splits: list it once."
                )
    depth = 1
    while len({root.parts[-depth:] for root in roots}) < len(roots):
        depth += 1
    ends = ["/".join(root.parts[1:][-depth:]) + "/" for root in roots]
    if len(set(ends)) == len(ends):
        return ends
    stores = (root.parts[0].strip(":/\\") or "file" for root in roots)
    return [f"{store}/{end}" for store, end in zip(stores, ends, strict=True)]


def _padded(name: str) -> str:
    return name.zfill(20) if name.isdigit() else _NUMBER.sub(lambda n: n[0].zfill(20), name)
