"""Compute the training episodes' statistics, print them, and save them for `stats_file`."""

import logging
from functools import partial

import numpy as np

from ..transforms.scaling import OWNERS
from ..transforms.statistics import to_plain
from ..transforms.stats_files import is_saved_stats
from .outputs import checked_out
from .printing import print_json, print_table, printable
from .tools import datasets_of, parse, tool_parser

log = logging.getLogger(__name__)

_KINDS = ("mean", "std", "min", "q01", "q99", "max")


def run(command: str, arguments: list[str]) -> None:
    parser = tool_parser(command, __doc__)
    parser.add_argument(
        "--out",
        metavar="FILE",
        default="stats.json",
        help="default: stats.json; a name in .pkl writes ACT's format",
    )
    parser.add_argument("--style", choices=OWNERS, help="write that project's file")
    options, module = parse(parser, arguments)
    checked = partial(checked_out, module=module, is_own=lambda path, _: is_saved_stats(path))
    reports, out = {}, checked(options.out)
    for name, dataset in datasets_of(module).items():
        path = checked(out.with_stem(f"{out.stem}_{name}")) if name else out
        dataset.save_stats(path, *[options.style] * bool(options.style))
        reports[name] = to_plain(dataset.stats)
        if source := dataset.stats_file:
            log.warning("These are the statistics in %s, not the data's own.", source)
        if options.json:
            continue
        for feature, stats in dataset.stats.items():
            kinds = [kind for kind in _KINDS if kind in stats]
            columns = np.stack([stats[kind].ravel() for kind in kinds], axis=1)
            names = getattr(dataset.features.get(feature), "names", None) or ()
            label = (names if len(names) == len(columns) else range(len(columns))).__getitem__
            print(printable(f"{name} {feature}".strip()))
            print_table(
                [
                    ("column", *kinds),
                    *((label(i), *(f"{v:.5g}" for v in row)) for i, row in enumerate(columns)),
                ]
            )
        print(f"Saved to {path}")
    if options.json:
        print_json(reports)
