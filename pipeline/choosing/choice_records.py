"""What a checkpoint keeps about labels, filters, splits and draws, and how others differ from it."""

import warnings
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from ...episodes.errors import listing
from ...episodes.reader import Split
from ...storage.cache import digest
from ...storage.identity import identity
from ..options import Options
from ..packed_records import split_in
from .choices import SPLITTING

SPLIT_OPTIONS = ("val_fraction", "test_fraction", "split_seed", *SPLITTING)
_MOST_SHOWN = 6


def spelled_options(own: Options) -> dict[str, Any]:
    """As plain data. A file of labels counts by its content, and a function by its code."""
    options = own.in_force
    given = options.given | {name: getattr(options, name) for name in SPLIT_OPTIONS}
    given["the mixture's where"] = own.lent and own.lent.choices.where
    return {n: _plain(value) for n, value in given.items() if value is not None and n != "labels"}


def sides_in(record: Mapping[str, Any]) -> dict[str, Split]:
    """Each episode's split, with those that were known before a refresh left them out."""
    left = record.get("choices", {}).get("left", {})
    return left | {episode: side for side, ids in split_in(record).items() for episode in ids}


def was_refreshed(record: Mapping[str, Any], options: Options) -> bool:
    """Whether its split came about step by step under these options, which alone give another."""
    if "left" not in (choices := record.get("choices", {})):
        return False
    now = spelled_options(options)
    return all(choices["options"].get(name) == now.get(name) for name in SPLIT_OPTIONS)


def warn_of_idle_split(record: Mapping[str, Any], options: Options) -> None:
    """For a run that keeps the record's sides. One without choices has not stored its fractions."""
    was, now = record.get("choices", {}).get("options", {}), spelled_options(options)
    if idle := [n for n in (SPLIT_OPTIONS if was else SPLITTING) if was.get(n) != now.get(n)]:
        warnings.warn(
            f"The checkpoint's episodes keep their split, although {idle} changed. For another "
            "split, load only the model and the statistics.",
            stacklevel=2,
        )


def of_choices(then: Mapping[str, Any], now: Mapping[str, Any], data_differs: bool) -> list[str]:
    """An option counts only by its effect, so that it may be worded in another way."""
    found = [
        f"{title}: {changes}"
        for kind, title in (("labels", "labels changed"), ("drawn_by", "the draw changed"))
        if (changes := _changed_cells(then.get(kind, {}), now.get(kind, {})))
    ]
    was, is_now = then.get("options", {}), now.get("options", {})
    shared = was.keys() & is_now.keys() | (was | is_now).keys() - set(SPLIT_OPTIONS[:3])
    return found + [
        f"{name} was {was.get(name)!r} and is {is_now.get(name)!r}"
        for name in sorted(shared if found or data_differs else ())
        if was.get(name) != is_now.get(name)
    ]


def _changed_cells(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    found = []
    if added := [name for name in now if name not in then]:
        found.append(f"added {listing(added)}")
    if removed := [name for name in then if name not in now]:
        found.append(f"removed {listing(removed)}")
    for name in (name for name in then if name in now and then[name] != now[name]):
        was, is_now = then[name], now[name]
        found += [
            f"{name!r} of {episode!r} was {was.get(episode)!r} and is {is_now.get(episode)!r}"
            for episode in was | is_now
            if was.get(episode) != is_now.get(episode)
        ]
    hidden = len(found) - _MOST_SHOWN
    return ", ".join(found[:_MOST_SHOWN]) + f" and {hidden} more" * (hidden > 0)


def _plain(value: Any) -> Any:
    if callable(value):
        return "a function" + (f" {digest(own)[:8]}" if (own := identity(value)) else "")
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, str | PurePath) else value
