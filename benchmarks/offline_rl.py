"""Shuffled transitions from a Minari dataset, by robofeed and by Minari's own sampling.

Minari samples whole episodes. The fair peer draws as many episodes as a batch has transitions, and
takes one from each, which is as well mixed as our batch. The most favourable one takes a whole batch
from a single episode. Times are this process's CPU seconds, on one thread.

    python benchmarks/offline_rl.py [--episodes 300] [--steps 1000] [--seconds 1]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import chain, repeat
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from minari import MinariDataset, __version__
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from robofeed.collate import TransitionCollator
from robofeed.datamodules import MinariDataModule

STATES, ACTIONS = 17, 6  # HalfCheetah's


def write(folder: Path, storage: str, episodes: int, steps: int) -> None:
    random, never = np.random.default_rng(0), np.zeros(steps, bool)
    spaces = Box(-np.inf, np.inf, (STATES,), np.float64), Box(-1, 1, (ACTIONS,))
    store = MinariStorage.new(folder, *spaces, data_format=storage)
    store.update_episodes(
        EpisodeBuffer(
            observations=random.standard_normal((steps + 1, STATES)),
            actions=random.random((steps, ACTIONS), np.float32),
            rewards=random.random(steps),
            terminations=never,
            truncations=np.arange(steps) == steps - 1,
        )
        for _ in range(episodes)
    )
    store.update_metadata({"dataset_id": "walk-v0", "minari_version": __version__})


def batch_of(episodes: list[Any], steps: np.ndarray) -> list[torch.Tensor]:
    """Row i of `steps` is taken from episode i."""
    parts = [
        (e.observations[t], e.actions[t], e.rewards[t], e.observations[t + 1], e.terminations[t])
        for e, t in zip(episodes, steps, strict=True)
    ]
    return [torch.from_numpy(np.concatenate(own)).float() for own in zip(*parts, strict=True)]


def rate(draw: Callable[[], Any], seconds: float) -> float:
    start, count = time.process_time(), 0
    while (spent := time.process_time() - start) < seconds:
        draw()
        count += 1
    return count / spent


def compare(folder: Path, storage: str, given: argparse.Namespace) -> str:
    write(folder, storage, given.episodes, given.steps)
    theirs, random, size = MinariDataset(folder), np.random.default_rng(0), given.batch_size
    options = {"batch_size": size, "val_fraction": 0, "normalize": {}, "num_threads": 1}
    start = time.process_time()
    ours = MinariDataModule(
        folder, collate=TransitionCollator(1), cache_dir=folder.with_suffix(".cache"), **options
    )
    batches = chain.from_iterable(repeat(ours.train_dataloader()))
    next(batches)
    first_start = time.process_time() - start

    actions, seen, rewards, dones = next(iter(ours.predict_dataloader()))
    found = seen["state"], actions, rewards, seen["next_state"], dones
    expected = batch_of([theirs[0]], np.arange(min(size, given.steps))[None])
    for own, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(own[: len(wanted), 0], wanted, rtol=0, atol=0)

    def sampled(episodes: int) -> list[torch.Tensor]:
        steps = random.integers(given.steps, size=(episodes, size // episodes))
        return batch_of(theirs.sample_episodes(episodes), steps)

    draws = lambda: next(batches), lambda: sampled(size), lambda: sampled(1)
    rounds = [[size * rate(draw, given.seconds) for draw in draws] for _ in range(3)]
    own, *peers = map(median, zip(*rounds, strict=True))
    cells = (f"{peer:,.0f} ({own / peer:,.1f}x)" for peer in peers)
    return f"| {storage} | {own:,.0f} | {' | '.join(cells)} | {first_start:.1f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch_size", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=1)
    given = parser.parse_args()
    torch.set_num_threads(1)
    peers = "Minari, an episode for each | Minari, one episode a batch"
    print(f"| Transitions a CPU second | robofeed | {peers} | Our first start |\n|---{'|--:' * 4}|")
    with tempfile.TemporaryDirectory() as folder:
        for storage in ("hdf5", "arrow", "parquet"):
            print(compare(Path(folder, storage), storage, given), flush=True)


if __name__ == "__main__":
    main()
