"""Measure a config's training loader: its rate, where its time goes, and whether its model waits."""

import cProfile
import pstats
import time
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import psutil

from ..episodes import DatasetError
from ..episodes.progress import with_progress
from ..pipeline.loading.host import usable_cores
from .pace import changed, pace
from .printing import print_json, print_table, printable
from .tools import datasets_of, parse, tool_parser

# The functions whose time, with that of their callees, makes up each stage.
_STAGES = {
    "read": {("store.py", "gather")},
    "decode": {("images.py", "decode"), ("decoders.py", "frame"), ("arrays.py", "decode")},
    "resize": {("images.py", "resize")},
    "augment": {("image_steps.py", "_apply"), ("image_steps.py", "forward")},
    "convert": {("frames.py", "convert_into")},
}
_WORTH_SAYING = 1.15
_LARGE_SHARE = 0.3


def run(command: str, arguments: list[str]) -> None:
    parser = tool_parser(command, __doc__)
    parser.add_argument(
        "--seconds", type=float, default=2, help="the length of each measurement; default: 2"
    )
    options, module = parse(parser, arguments)
    module.setup("fit")
    rate, memory = _measure(module, options.seconds)
    shares = _shares(module, options.seconds)
    report = {"samples_per_second": rate, "memory_mb": memory, "time_shares": shares}
    report["advice"] = list(_advice(module, rate, shares, options.seconds))
    report["pace"] = _pace_if_possible(module, options.sections, options.seconds)
    if options.json:
        print_json({"": report})
        return
    print(
        f"{rate:,.0f} samples a second, in {memory:,.0f} MB over all processes\n\nTime on one thread"
    )
    print_table((stage, f"{share:.0%}") for stage, share in shares.items())
    print("\n" + ("\n".join(report["advice"]) or "No setting that was tried is clearly faster."))
    _print_pace(report["pace"])


def _pace_if_possible(module: Any, sections: dict[str, Any], seconds: float) -> dict[str, Any]:
    """A model may need its own script, and the loader's figures still hold."""
    try:
        return pace(module, sections, seconds)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _print_pace(found: dict[str, Any]) -> None:
    if "error" in found:
        print(printable(f"\nThe model's step could not be timed. {found['error']}"))
        return
    print(
        f"\nThe {found['set_by']} sets the pace: a step of {found['model']} takes {found['step_ms']:.1f} ms, "
        f"and {found['floor_ms']:.1f} ms with a batch that is there already."
    )
    for option, gain in found["gains"].items():
        print(f"{option} trained {gain:.1f} times as fast.")


def _drain(batches: Iterator[Any], seconds: float) -> float:
    """Batches a second."""
    count, start = 0, time.perf_counter()
    while not count or time.perf_counter() - start < seconds:
        _held, count = next(batches), count + 1
    return count / (time.perf_counter() - start)


def _measure(module: Any, seconds: float) -> tuple[float, float]:
    loader = module.train_dataloader()
    batches = chain.from_iterable(repeat(loader))
    _drain(batches, seconds / 4)
    rate = _drain(batches, seconds) * loader.sampler.pace.batch_size
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    # The proportional size counts shared pages once, where the system reports it.
    sizes = [getattr(info := process.memory_full_info(), "pss", info.rss) for process in processes]
    return rate, sum(sizes) / 1e6


def _shares(module: Any, seconds: float) -> dict[str, float]:
    with (
        changed([module], num_workers=0, num_threads=1, prefetch_factor=0),
        cProfile.Profile() as profile,
    ):
        batches = chain.from_iterable(repeat(module.train_dataloader()))
        next(batches)
        profile.clear()
        start = time.perf_counter()
        _drain(batches, seconds)
        total = time.perf_counter() - start
    spent = dict.fromkeys(_STAGES, 0.0)
    for function, (*_, cumulative, callers) in vars(pstats.Stats(profile))["stats"].items():
        if stage := _stage_of(*function):
            spent[stage] += cumulative
        if stage == "resize":  # A decoder may resize its frame itself.
            spent["decode"] -= sum(t[-1] for c, t in callers.items() if _stage_of(*c) == "decode")
    spent["read"] = max(0, spent["read"] - spent["decode"] - spent["resize"])
    spent["other"] = max(0, total - sum(spent.values()))
    return {stage: value / sum(spent.values()) for stage, value in spent.items()}


def _stage_of(file: str, line: int, function: str) -> str | None:
    return next((s for s, names in _STAGES.items() if (Path(file).name, function) in names), None)


def _advice(module: Any, rate: float, shares: dict[str, float], seconds: float) -> Iterator[str]:
    trials = [
        ([module], {"num_workers": 0, "num_threads": usable_cores()}),
        ([module], {"num_workers": usable_cores(), "num_threads": 1}),
    ]
    trials += [(list(datasets_of(module).values()), {"image_dtype": "uint8"})] * (
        shares["convert"] > 0.1
    )
    for owners, options in with_progress(trials, "Trying settings", "trial"):
        try:
            with changed(owners, **options):
                gain = _measure(module, seconds)[0] / rate
        except (TypeError, DatasetError):  # A transform needs floats, or an option rules it out.
            continue
        if gain > _WORTH_SAYING:
            yield f"{', '.join(f'{k}={v}' for k, v in options.items())} measured {gain:.1f} times as fast."
    if shares["decode"] + shares["resize"] > _LARGE_SHARE:
        yield "cache_frames=True, or jpeg for a tenth of the space, would decode and resize only once."
    if shares["augment"] > _LARGE_SHARE:
        yield "device=auto would move augmentation to the accelerator."
