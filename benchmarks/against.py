"""This checkout beside another commit. Two processes take turns, one for each. Linux only."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from clocks import CORES, ONE_THREAD, Rate, cpu_rate, interleaved, ratio, use_cores, wall_rate
from harness import workloads_of
from probes import seconds_to_start
from run import chosen, parser

from robofeed.datamodules import create, detect

HEADER = """\
| Data | Time for a batch: one thread | All cores | First start | Later start |
|---|--:|--:|--:|--:|"""

Subject = tuple[str, ...]
"""A suite, its folder and a workload's name; or a dataset's path, and options as JSON."""


def loader_builder(subject: Subject, **options: Any) -> Callable[[], Any]:
    if len(subject) == 2:
        root, options = subject[0], options | json.loads(subject[1])
        return lambda: create(detect(root), root=root, batch_size=8, **options).train_dataloader()
    suite, folder, name = subject
    (workload,) = [found for found in workloads_of(suite, Path(folder)) if found.name == name]
    return lambda: workload.ours(**options).train_dataloader()


@lru_cache(maxsize=1)
def rate_of(subject: Subject, cores: int) -> Rate:
    use_cores(cores)
    if cores == 1:
        return cpu_rate(loader_builder(subject, **ONE_THREAD)())
    return wall_rate(loader_builder(subject)())


def starts_per_second(subject: Subject, is_first: bool, is_spawned: bool) -> float:
    cache = Path(os.environ["ROBOFEED_CACHE"], "starts")
    if is_first:
        shutil.rmtree(cache, ignore_errors=True)
    use_cores(len(CORES))
    return 1 / seconds_to_start(partial(loader_builder, subject), cache, is_spawned)


def digest_of(subject: Subject) -> int:
    """Of the first training batches, in few enough bits for a float."""
    found = hashlib.sha256()
    for batch in islice(loader_builder(subject)(), 5):
        for name, own in sorted(batch.items()):
            found.update(name.encode())
            found.update(own.numpy().tobytes() if torch.is_tensor(own) else repr(own).encode())
    return int(found.hexdigest()[:12], 16)


def serve() -> None:
    for line in sys.stdin:
        subject, measure, *how = json.loads(line)
        subject = tuple(subject)
        if measure == "rate":
            print(rate_of(subject, *how)(), flush=True)
        else:
            print(
                {"start": starts_per_second, "digest": digest_of}[measure](subject, *how),
                flush=True,
            )


class Side:
    """A process that imports robofeed from `folder`, if it holds one."""

    def __init__(self, folder: Path) -> None:
        settings = {"PYTHONPATH": str(folder), "ROBOFEED_CACHE": str(folder / "cache")}
        command = [sys.executable, "-W", "ignore", __file__, "--serve"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=os.environ | settings, text=True, **pipes)

    def ask(self, *request: Any) -> float:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


def compare(title: str, subject: Subject, sides: list[Side], options: Any) -> np.ndarray:
    """Prints the checkout's time as a multiple of the other commit's. Gives the starts' seconds."""
    if options.roots and len({side.ask(subject, "digest") for side in sides}) > 1:
        title += " (other batches)"
    cells, rounds, starts = [title], options.rounds, []
    first, later = (("start", is_first, options.spawn) for is_first in (True, False))
    for request in (("rate", 1), ("rate", len(CORES)), first, later):
        if options.starts and request[0] == "rate":
            cells.append("")
            continue
        count = max(1, rounds // 3) if request[0] == "rate" and request[1] > 1 else rounds
        then, now = interleaved(
            {s: partial(s.ask, subject, *request) for s in sides}, count
        ).values()
        seconds = f" ({1 / np.median(now):.2f} s)" * (request[0] == "start")
        cells.append(f"{ratio(then, now):.2f}{seconds}")
        starts += [1 / np.median([then, now], axis=1)] * (request[0] == "start")
    print(f"| {' | '.join(cells)} |", flush=True)
    return np.array(starts)


def main() -> None:
    arguments = parser(__doc__, rounds=15)
    arguments.add_argument("--commit", required=True)
    arguments.add_argument("--roots", nargs="+", default=[], help="datasets in place of the suites")
    arguments.add_argument("--options", nargs="+", default=["{}"], help="JSON, for all or each")
    arguments.add_argument("--starts", action="store_true", help="time no batches")
    arguments.add_argument("--spawn", action="store_true", help="start in new interpreters (slow)")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (old := Path(scratch, "then", "robofeed")).mkdir(parents=True)
        project = Path(__file__).resolve().parents[1]
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=project)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        sides = [Side(old.parent), Side(Path(scratch, "now"))]
        print(HEADER)
        roots = zip(options.roots, cycle(options.options))
        if len(starts := [compare(Path(own[0]).name, own, sides, options) for own in roots]) > 1:
            first, later = (f"{now / then:.2f} ({now:.2f} s)" for then, now in sum(starts))
            print(f"| All together | | | {first} | {later} |")
        for suite, folder, workload in () if options.roots else chosen(options):
            compare(workload.name, (suite, str(folder), workload.name), sides, options)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
