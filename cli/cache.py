"""List what the cache holds, or remove what no running process is using."""

import argparse
import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..storage.cache import Cache
from ..storage.eviction import Item, bytes_in, spelled, survey
from ..storage.remote.pieces import LABEL
from .errors import UsageError
from .printing import print_table

_TITLES = {
    "derived": "frames, embeddings and unpacked arrays",
    "index": "indexes and statistics",
    "parts": "parts of a preparation",
    "other": "files that are being written, or are not ours",
}
_DAY = 86_400


def run(command: str, arguments: list[str]) -> None:
    options = _parser(command).parse_args(arguments)
    cache = Cache(options.dir)
    if options.action == "list" and (options.keep, options.older_than) != (None, None):
        raise UsageError("Expected `robofeed cache prune` for --keep and --older-than.")
    if not (days := options.older_than or 0) >= 0:
        raise UsageError(f"--older-than: expected days from 0, found {days}.")
    keep = 0 if options.keep is None else bytes_in(options.keep, "--keep")
    items = survey(cache.folder)
    report: dict[str, Any] = {"folder": str(cache.folder), "bytes": _size(items)}
    if options.action == "prune":
        if items:
            cache.room.prune(keep, time.time() - _DAY * days)
        items = survey(cache.folder)
        report |= {"bytes": _size(items), "freed": max(0, report["bytes"] - _size(items))}
    report["contents"] = _contents(items)
    if options.json:
        print(json.dumps(report, indent=1))
        return
    freed = f"Freed {spelled(report['freed'])}. " if "freed" in report else ""
    print(f"{freed}{cache.folder.parent} holds {spelled(report['bytes'])}.")
    rows = [
        [spelled(own["bytes"]), spelled(own["in_use"]), own["last_used"], own["what"]]
        for own in report["contents"]
    ]
    print_table([["size", "in use", "last used", "what"], *rows] if rows else [])


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"robofeed {command}", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "action", nargs="?", choices=["list", "prune"], default="list", help="default: list"
    )
    parser.add_argument(
        "--dir", help="the cache's folder; default: $ROBOFEED_CACHE, else the user's"
    )
    parser.add_argument("--keep", metavar="SIZE", help="prune the oldest until so much is left")
    parser.add_argument(
        "--older-than",
        metavar="DAYS",
        type=float,
        help="prune only what has not been used for so long",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _contents(items: list[Item]) -> list[dict[str, Any]]:
    """For each dataset that was fetched and each other kind, the largest first."""
    groups: dict[Path | str, list[Item]] = defaultdict(list)
    for item in items:
        if item.kind != "other" or item.path.name not in (LABEL, "used"):
            groups[item.path.parents[1] if item.kind == "fetched" else item.kind].append(item)
    return [
        {
            "what": _TITLES[group] if isinstance(group, str) else _url_of(group),
            "bytes": _size(own),
            "in_use": _size([item for item in own if item.is_in_use]),
            "last_used": time.strftime(
                "%Y-%m-%d %H:%M", time.localtime(max(i.last_used for i in own))
            ),
        }
        for group, own in sorted(groups.items(), key=lambda pair: -_size(pair[1]))
        if _size(own)
    ]


def _url_of(folder: Path) -> str:
    label = folder / LABEL
    return label.read_bytes().decode() if label.exists() else "a dataset from a store"


def _size(items: list[Item]) -> int:
    return sum(item.size for item in items)
