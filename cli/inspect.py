"""Describe a dataset: its episodes, features and split, and a config to start from."""

from contextlib import suppress
from inspect import signature
from typing import Any

import numpy as np
import yaml

from ..episodes import DatasetError
from ..episodes.features import CAMERA_PREFIX
from ..episodes.listed import natural_key
from ..episodes.wishes import Overview
from . import episode_table
from .names import class_path
from .printing import counted, print_json, print_table, printable
from .tools import datasets_of, format_name, parse, tool_parser

_BINS, _BAR_WIDTH = 8, 30
_MOST_TRIED = 10


def run(command: str, arguments: list[str]) -> None:
    parser = tool_parser(command, __doc__)
    parser.add_argument("--episodes", action="store_true", help="print the episode table instead")
    parser.add_argument("--out", metavar="FILE", help="save that table, as .csv or .parquet")
    options, module = parse(parser, arguments)
    if options.episodes or options.out is not None:
        episode_table.show(module, options.out, options.json)
        return
    given = options.config.get("init_args", {})
    reports = {}
    for name, dataset in datasets_of(module).items():
        own = given["datasets"][name].get("init_args", {}) if name else given
        try:
            reports[name] = _report(dataset, own)
        except DatasetError:
            if not options.json:
                _print_what_is_there(dataset)
            raise
    if options.json:
        print_json(reports)
        return
    for name, report in reports.items():
        _print(name, report)


def _report(module: Any, given: dict[str, Any]) -> dict[str, Any]:
    data = module.data
    used = {name for window in module.collate.windows(data).values() for name in window.features}
    width = -(-(int(np.ptp(data.lengths)) + 1) // _BINS)
    shortest = int(data.lengths.min())
    counts = np.bincount((data.lengths - shortest) // width).tolist()
    roots = [str(reader.root) for reader in data.readers]
    cameras = [camera.removeprefix(CAMERA_PREFIX) for camera in data.recorded.cameras]
    root = {"root": roots if len(roots) > 1 else roots[0]} if module.root else {}
    chosen = _unusual(type(module), given)
    first = data.recorded.entries[0]
    overview = first.reader.overview(first.episode.id)
    proposed = dict(overview.options) if overview else {}
    init_args = root | proposed | chosen | root | {"cameras": cameras}
    if "keys" in proposed:
        init_args["keys"] = proposed["keys"] | chosen.get("keys", {})
    return ({"overview": _facts_of(overview, first.id)} if overview else {}) | {
        "format": format_name(module),
        "episodes": len(data.ids),
        "steps": int(data.lengths.sum()),
        "fps": data.traits.fps,
        "lengths": [
            {"from": shortest + i * width, "to": shortest + (i + 1) * width - 1, "episodes": count}
            for i, count in enumerate(counts)
        ],
        "features": {
            name: {
                "shape": list(feature.shape),
                "dtype": feature.dtype.replace("object", "text"),
                "used": name in used,
                "stored_as": list(map(str, data.parts.get(name, []))),
            }
            | ({"names": feature.names} if feature.names else {})
            for name, feature in data.features.items()
        },
        "split": {
            split: getattr(module, f"{split}_episodes") for split in ("train", "val", "test")
        },
        "config": {
            "data": {
                "class_path": class_path(type(module)),
                "init_args": init_args,
            }
        },
    }


def _facts_of(overview: Overview, episode_id: str) -> dict[str, Any]:
    return {"title": overview.title, "episode": episode_id, "rows": overview.rows}


def _print_what_is_there(module: Any) -> None:
    """For a dataset that does not open: it helps to find the options with which it will."""
    with suppress(DatasetError):
        reader = module.feed.parts[0].opened.readers()[0]
        for episode_id in sorted(reader.list_episodes(), key=natural_key)[:_MOST_TRIED]:
            if overview := reader.overview(episode_id):
                _print_overview(_facts_of(overview, episode_id))
                return


def _print_overview(facts: dict[str, Any]) -> None:
    print("\n" + printable(f"{facts['title']} of {facts['episode']}"))
    rows = [["-" if cell is None else cell for cell in row.values()] for row in facts["rows"]]
    print_table([*map(list, facts["rows"][:1]), *rows])


def _unusual(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    defaults = {}
    for base in reversed(kind.__mro__):
        defaults |= {name: p.default for name, p in signature(base.__init__).parameters.items()}
    return {n: value for n, value in given.items() if value not in (None, defaults.get(n))}


def _print(name: str, report: dict[str, Any]) -> None:
    rate = f"{report['fps']:g} Hz" if report["fps"] else "no stored rate"
    title = printable(f"{name}: " * bool(name))
    size = f"{counted(report['episodes'], 'episode')}, {counted(report['steps'], 'step')}"
    print(f"{title}{report['format']}, {size}, {rate}")
    print("Split: " + ", ".join(f"{len(ids)} {split}" for split, ids in report["split"].items()))
    print("\nSteps in an episode")
    most = max(row["episodes"] for row in report["lengths"])
    print_table(
        (
            f"{row['from']}-{row['to']}",
            row["episodes"],
            "#" * -(-_BAR_WIDTH * row["episodes"] // most),
        )
        for row in report["lengths"]
    )
    if "overview" in report:
        _print_overview(report["overview"])
    print("\nFeatures")
    rows = [
        (
            key,
            tuple(f["shape"]),
            f["dtype"],
            "used" if f["used"] else "-",
            " + ".join(f["stored_as"]),
        )
        for key, f in report["features"].items()
    ]
    print_table([("name", "shape", "dtype", "", "stored as"), *rows])
    if named := {key: f["names"] for key, f in report["features"].items() if "names" in f}:
        print("\nColumns")
        print_table((key, ", ".join(names)) for key, names in named.items())
    print("\nA config to start from\n" + yaml.safe_dump(report["config"], sort_keys=False))
