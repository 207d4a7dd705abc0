"""Record a simulated task, train on it, and run the policy in closed loop, with no download."""

import argparse
import shutil
from pathlib import Path

import numpy as np
from lightning.pytorch import Trainer, seed_everything
from tqdm.auto import trange

from ..datamodules import create
from ..demo import Policy
from ..demo.examples import inputs_of
from ..demo.record import WRITERS
from ..demo.rollouts import Rollout, roll_out, save_picture
from ..demo.task import demonstrate, demonstrate_untidily
from ..episodes import STATE
from ..episodes.errors import check_at_least
from ..storage.files import expand
from ..transforms import Processor, Runner
from .errors import UsageError
from .quiet import quiet_lightning

_MARKER = ".robofeed-demo"


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        f"robofeed {command}",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--format", default="aloha", choices=WRITERS, help="how to store the data")
    parser.add_argument("--out", default="robofeed-demo", help="the folder for all that it writes")
    parser.add_argument("--episodes", type=int, default=400, help="demonstrations to record")
    parser.add_argument("--epochs", type=int, default=10, help="passes over them")
    parser.add_argument("--trials", type=int, default=50, help="closed-loop trials of each policy")
    parser.add_argument("--seed", type=int, default=0, help="for the scenes and the training")
    parser.add_argument("--untidy", action="store_true", help="only record, with some bad episodes")
    options = parser.parse_args(arguments)
    check_at_least(1, episodes=options.episodes, epochs=options.epochs, trials=options.trials)
    check_at_least(0, seed=options.seed)
    out = _fresh_folder(expand(options.out))
    quiet_lightning()
    seed_everything(options.seed, verbose=False)

    scenes = np.random.default_rng([options.seed, 0])
    episodes = [
        demonstrate_untidily(scenes, number) if options.untidy else demonstrate(scenes)
        for number in trange(options.episodes, desc="Recording")
    ]
    WRITERS[options.format](out / "data", episodes)
    if options.untidy:
        print(f"Data: {out / 'data'}")
    else:
        _train_and_try(options, out)


def _train_and_try(options: argparse.Namespace, out: Path) -> None:
    data = create(options.format, root=out / "data", batch_size=64, cache_dir=out / "cache")

    untrained, policy = Policy().size_for(data), Policy(lr=3e-3).size_for(data)
    trainer = Trainer(
        max_epochs=options.epochs, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(policy, data)
    trainer.save_checkpoint(out / "policy.ckpt", weights_only=False)

    processor = Processor.from_checkpoint(out / "policy.ckpt")
    results = {
        name: _trials(model, processor, data.state_dim > 0, options.trials, options.seed)
        for name, model in (("untrained", untrained), ("trained", policy))
    }
    save_picture(dict(results), out / "rollouts.png")
    print(f"\nSuccess in {options.trials} closed-loop trials on new scenes:")
    for name, rollouts in results.items():
        solved = sum(rollout.task.solved for rollout in rollouts)
        print(
            f"  {name + ' policy':<17}{solved / options.trials:>5.0%}  ({solved}/{options.trials})"
        )
    print(f"Picture:    {out / 'rollouts.png'}\nCheckpoint: {out / 'policy.ckpt'}")
    print(f"Data:       {out / 'data'}")


def _fresh_folder(out: Path) -> Path:
    """Clear an earlier demo's data, but never write among files that are not ours."""
    if out.exists() and any(out.iterdir()) and not (out / _MARKER).exists():
        raise UsageError(f"--out: expected a new or empty folder, found files in {out}.")
    for name in ("data", "cache"):
        shutil.rmtree(out / name, ignore_errors=True)
    (out / "data").mkdir(parents=True)
    (out / _MARKER).touch()
    return out


def _trials(
    policy: Policy, processor: Processor, has_state: bool, count: int, seed: int
) -> list[Rollout]:
    """What a robot would run: only the model and what its checkpoint holds."""
    policy, scenes = policy.cpu().eval(), np.random.default_rng([seed, 1])
    runner, rollouts = Runner(processor, lambda batch: policy(*inputs_of(batch))), []

    def control(frames: np.ndarray, states: np.ndarray) -> np.ndarray:
        live = {processor.cameras[0]: frames[0]} | ({STATE: states[0]} if has_state else {})
        return runner.step(live)[None]

    for _ in range(count):
        runner.reset()
        rollouts += roll_out(control, 1, scenes)
    return rollouts
