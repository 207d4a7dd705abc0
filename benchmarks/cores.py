"""Rates on two cores against one and against other settings, and the CPU time of many threads."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from clocks import CORES, Rate, cpu_rate, interleaved, ratio, use_cores, verdict, wall_rate
from harness import Workload, warm_page_cache
from run import chosen, parser

DECODE_BOUND = ("ALOHA JPEG, uint8", "ALOHA JPEG augmented, uint8", "LeRobot AV1, uint8")
CROWDED, CROWD, CROWDS_BATCH = "ALOHA JPEG, uint8", 16, 64


def python_loop(seconds: float) -> Callable[[], None]:
    """A training step that uses so much CPU time, and never lets go of the GIL."""

    def step() -> None:
        stop = time.thread_time() + seconds
        while time.thread_time() < stop:
            for _ in range(1000):
                pass

    return step


def on_cores(count: int, workload: Workload, step: Callable[[], None] | None) -> Rate:
    use_cores(count)
    measure = wall_rate(workload.ours().train_dataloader(), 1, step)

    def pinned() -> float:
        use_cores(count)
        return measure()

    return pinned


def scaling(workload: Workload, rounds: int) -> str:
    """A Python step takes half as long, and as long, as one core takes for a batch."""
    alone = interleaved({n: on_cores(n, workload, None) for n in (1, 2)}, rounds)
    steps = [python_loop(share / np.median(alone[1])) for share in (0.5, 1)]
    busy = [interleaved({n: on_cores(n, workload, step) for n in (1, 2)}, rounds) for step in steps]
    two, *with_steps = (verdict(ratio(rates[2], rates[1]), 1.7) for rates in (alone, *busy))
    return f"two cores to one: {two}; with Python steps: {', '.join(with_steps)}"


def crowding(workload: Workload, rounds: int) -> str:
    """As many threads as a GPU's machine has cores, beside a bare pool of them that only decodes."""
    use_cores(len(CORES))
    floor, pool, random = workload.floor(), ThreadPoolExecutor(CROWD), np.random.default_rng(0)

    def decoding() -> Iterator[object]:
        while True:
            samples = random.integers(floor.samples, size=(CROWDS_BATCH, 1))
            yield list(pool.map(lambda sample: deque(floor(sample), maxlen=0), samples))

    # Nothing is read ahead, which would count towards the other's time.
    ours = workload.ours(batch_size=CROWDS_BATCH, num_threads=CROWD, prefetch_factor=0)
    contenders = {"bare": cpu_rate(decoding(), 3), "ours": cpu_rate(ours.train_dataloader(), 3)}
    cost = ratio(*interleaved(contenders, rounds).values())
    return f"CPU time on {CROWD} threads, over a bare pool's: {cost:.2f}"


def tuning(workload: Workload, rounds: int) -> str:
    use_cores(cores := len(CORES))
    settings = [
        {},
        {"num_threads": 1, "prefetch_factor": 0},
        {"num_threads": 1},
        {"num_threads": 2 * cores},
        {"prefetch_factor": 3},
        {"num_workers": cores, "persistent_workers": False},
    ]
    loaders = {str(options): workload.ours(**options).train_dataloader() for options in settings}
    contenders = {name: wall_rate(loader, 0.1) for name, loader in loaders.items()}
    default = contenders.pop("{}")
    rates = interleaved(contenders, rounds=2)
    best = max(rates, key=lambda name: np.median(rates[name]))
    # Measured afresh, since the best of several noisy rates is too high.
    share = ratio(*interleaved({"default": default, best: contenders[best]}, 3 * rounds).values())
    return f"defaults to the best other settings: {verdict(share, 0.85)}, {best}"


def main() -> None:
    arguments = parser(__doc__, rounds=5)
    arguments.add_argument(
        "--skip", choices=["scaling", "tuning", "crowding"], nargs="+", default=[]
    )
    options = arguments.parse_args()
    for _, folder, workload in chosen(options):
        parts = [scaling] * (workload.name in DECODE_BOUND and len(CORES) > 1) + [tuning]
        parts += [crowding] * (workload.name == CROWDED)
        for part in (part for part in parts if part.__name__ not in options.skip):
            workload.ours().prepare_data()
            warm_page_cache(folder, Path(os.environ["ROBOFEED_CACHE"]))
            print(f"{workload.name}: {part(workload, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
