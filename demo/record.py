"""Writes demonstrations as a dataset."""

from collections.abc import Sequence
from pathlib import Path

import h5py

from .task import Demonstration


def write_aloha(folder: Path, demonstrations: Sequence[Demonstration]) -> None:
    for number, episode in enumerate(demonstrations):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs["sim"] = True
            file["action"] = episode.actions
            file["observations/qpos"] = episode.states
            file["observations/images/top"] = episode.frames
