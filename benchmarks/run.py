"""Every workload: robofeed, the original or a peer where it is at hand, and the floor."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from clocks import (
    CORES,
    ONE_THREAD,
    cpu_rate,
    floor_batches,
    interleaved,
    ratio,
    threaded_floor_rate,
    use_cores,
    verdict,
    wall_rate,
)
from harness import SUITES, Workload, quietly, warm_page_cache, workloads_of
from probes import probe

HEADER = """\
| Workload | Peer | Samples per CPU s | To peer | To floor | Samples per s, all cores | To peer \
| To floor | First batch, s: first start / later / peer | Peak MB: robofeed / peer |
|---|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"of {', '.join(SUITES)}")
    parser.add_argument("--only", default="", help="run the workloads with this in their name")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--data", type=Path, help="keep the generated data here, for the next run")
    return parser


def chosen(options: argparse.Namespace) -> Iterator[tuple[str, Path, Workload]]:
    for suite in options.suites:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ROBOFEED_CACHE"] = str(Path(scratch, "cache"))
            (folder := (options.data or Path(scratch)) / suite).mkdir(parents=True, exist_ok=True)
            for workload in workloads_of(suite, folder):
                if options.only in workload.name:
                    yield suite, folder, workload


def loader_builder(suite: str, folder: Path, name: str, workers: int | None) -> Callable[[], Any]:
    """For a probe: the peer's loader with so many workers, or ours with its defaults."""
    (workload,) = [found for found in workloads_of(suite, folder) if found.name == name]
    if workers is None:
        return lambda: workload.ours().train_dataloader()
    peer = workload.peer
    return lambda: peer.loader(quietly(peer.dataset), workload.batch_size, workers)


def measure(
    suite: str, folder: Path, workload: Workload, rounds: int, is_quick: bool
) -> tuple[list[str], dict[str, float]]:
    """The cells of a row, and the ratios on one thread."""
    size, peer, floor = workload.batch_size, workload.peer, workload.floor()
    dataset = peer and quietly(peer.dataset)
    use_cores(1)
    workload.check(floor, dataset)
    warm_page_cache(folder, Path(os.environ["ROBOFEED_CACHE"]))

    contenders = {"ours": workload.ours(**ONE_THREAD).train_dataloader()}
    contenders["floor"] = floor_batches(floor, size)
    contenders |= {"peer": peer.loader(dataset, size, 0)} if peer else {}
    for name, options in workload.variants.items():
        contenders[name] = workload.ours(**ONE_THREAD, **options).train_dataloader()
    rates = interleaved({name: cpu_rate(batches) for name, batches in contenders.items()}, rounds)
    ours = rates.pop("ours")
    ratios = {name: ratio(ours, others) for name, others in rates.items()}
    shown = {name: verdict(found, workload.targets.get(name)) for name, found in ratios.items()}
    to_peer = [shown["peer"]] if peer else []
    to_peer += [f"{shown[name]} to {name}" for name in workload.variants]
    cells = [workload.name, peer.name if peer else "", f"{size * np.median(ours):,.0f}"]
    cells += ["; ".join(to_peer), shown["floor"]]
    if is_quick:
        return cells, ratios

    use_cores(len(CORES))
    walls = {("ours", 0): wall_rate(workload.ours().train_dataloader())}
    for count in (1, len(CORES)):
        walls["floor", count] = threaded_floor_rate(floor, size, count)
    for count in {0, len(CORES) * peer.can_use_workers(dataset)} if peer else ():
        walls["peer", count] = wall_rate(peer.loader(dataset, size, count))
    rates = interleaved(walls, min(3, rounds))
    best = {key[0]: key for key in sorted(rates, key=lambda key: np.median(rates[key]))}
    shown = {name: verdict(ratio(rates["ours", 0], rates[key]), None) for name, key in best.items()}
    cells += [f"{size * np.median(rates['ours', 0]):,.0f}", shown.get("peer", ""), shown["floor"]]

    warm_page_cache(folder)
    with tempfile.TemporaryDirectory() as cache:
        starts = [None, None, best["peer"][1]] if peer else [None, None]
        builders = [partial(loader_builder, suite, folder, workload.name, n) for n in starts]
        seconds, memory = zip(*(probe(builder, Path(cache)) for builder in builders), strict=True)
    cells.append(" / ".join(f"{value:.2f}" for value in seconds))
    cells.append(" / ".join(f"{value:,.0f}" for value in (max(memory[:2]), *memory[2:])))
    return cells, ratios


def main() -> None:
    arguments = parser(__doc__, rounds=7)
    arguments.add_argument("--quick", action="store_true", help="only the rates on one thread")
    arguments.add_argument("--chart", type=Path, help="draw the ratios here (needs matplotlib)")
    options, ratios = arguments.parse_args(), {}
    print(HEADER)
    for suite, folder, workload in chosen(options):
        cells, ratios[workload.name] = measure(
            suite, folder, workload, options.rounds, options.quick
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    if options.chart:
        from chart import draw

        draw(ratios, options.chart)


if __name__ == "__main__":
    main()
