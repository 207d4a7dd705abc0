"""The share of a `Trainer.fit` step that a small ACT-style model waits for ALOHA JPEG data."""

import logging
import time
from typing import Any

import aloha
import numpy as np
import torch
from clocks import CORES
from harness import quietly
from lightning.pytorch import LightningModule, Trainer
from run import chosen, parser
from torch import nn

WIDTH, WARM_UP, STEPS = 128, 4, 16


class SmallAct(LightningModule):
    """Patches of every camera and the state go into a transformer, which decodes a chunk."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Sequential(
            nn.Conv2d(3, 32, 16, 16), nn.ReLU(), nn.Conv2d(32, WIDTH, 5, 5)
        )
        self.state, self.head = nn.Linear(14, WIDTH), nn.Linear(WIDTH, 16)
        self.queries = nn.Parameter(torch.randn(aloha.CHUNK, WIDTH))
        self.transformer = nn.Transformer(WIDTH, 4, 2, 2, 256, dropout=0, batch_first=True)
        self.starts, self.ends = [], []

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        images, qpos, actions, is_pad = batch
        patches = self.patches(images.flatten(0, 1)).movedim(1, -1).reshape(len(qpos), -1, WIDTH)
        tokens = torch.cat([self.state(qpos)[:, None], patches], dim=1)
        chunk = self.head(self.transformer(tokens, self.queries.expand(len(qpos), -1, -1)))
        return ((chunk - actions).abs() * ~is_pad[..., None]).mean()

    def on_train_batch_start(self, *_: Any) -> None:
        self.starts.append(time.perf_counter())

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


def fit(**data: Any) -> tuple[float, float]:
    """Seconds for a step, and the share of them between one step's end and the next one's start."""
    model = SmallAct()
    options = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    Trainer(max_steps=WARM_UP + STEPS, enable_model_summary=False, **options).fit(model, **data)
    ends = np.array(model.ends[WARM_UP - 1 :])
    total = ends[-1] - ends[0]
    return total / STEPS, (model.starts[WARM_UP:] - ends[:-1]).sum() / total


def main() -> None:
    logging.disable(logging.INFO)
    arguments = parser(__doc__, rounds=3)
    arguments.set_defaults(suites=["aloha"], only="ALOHA JPEG, float32")
    options = arguments.parse_args()
    for _, _, workload in chosen(options):
        contenders = {"robofeed": {"datamodule": workload.ours()}}
        for workers in (0, len(CORES)) if (peer := workload.peer) else ():
            loader = peer.loader(quietly(peer.dataset), workload.batch_size, workers)
            contenders[f"{peer.name} with {workers} workers"] = {"train_dataloaders": loader}
        runs = [[fit(**data) for data in contenders.values()] for _ in range(options.rounds)]
        for name, (seconds, share) in zip(contenders, np.median(runs, axis=0), strict=True):
            print(f"{name}: {seconds * 1000:.0f} ms a step, {share:.1%} of it waiting for data")


if __name__ == "__main__":
    main()
