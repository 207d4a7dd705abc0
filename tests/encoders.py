"""An encoder for workers to import, without Lightning."""

import os
import signal
from pathlib import Path

import torch
from torch import nn


class Logged(nn.Module):
    """Writes down its process and each batch's first frame, as (episode, step).

    Given the frame `fatal`, it kills the process that the file `victim` names, or else its own. It
    does so once, and only if that file is there.
    """

    def __init__(self, folder: str, fatal: tuple[int, int] | None = None):
        super().__init__()
        self.folder, self.fatal = folder, fatal
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, images):
        red, green, _ = (images[0, :, -1, -1] * 255).round().int().tolist()
        first, victim = (red // 10 - 1, green // 10), Path(self.folder, "victim")
        with Path(self.folder, "calls").open("a") as calls:
            calls.write(f"{os.getpid()} {first[0]} {first[1]}\n")
        if first == self.fatal and victim.exists():
            process = int(victim.read_text() or os.getpid())
            victim.unlink()
            os.kill(process, signal.SIGKILL)
        # Its result shows where the batch begins and ends.
        return images[:, :, -1, -1] * self.scale + images.mean()


def calls(folder):
    """Those since the last look, as (process, episode, step)."""
    path = Path(folder, "calls")
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return [tuple(map(int, line.split())) for line in lines]
