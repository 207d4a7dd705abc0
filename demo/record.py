"""Writes demonstrations as a dataset, in each format that can hold them."""

import json
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import h5py
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..episodes import ACTION, STATE
from ..episodes.errors import import_extra
from ..pipeline import Feed
from ..storage.images import swap_red_and_blue
from .rlds_writer import write_shards
from .task import IMAGE_SIZE, Demonstration

Demonstrations = Sequence[Demonstration]
_TASK = "put the red cube in the green bowl"


def _joined(episodes: Demonstrations) -> Demonstration:
    fields = (
        [e.frames for e in episodes],
        [e.states for e in episodes],
        [e.actions for e in episodes],
    )
    return Demonstration(*map(np.concatenate, fields))


def _lengths(episodes: Demonstrations) -> list[int]:
    return [len(episode.actions) for episode in episodes]


def write_aloha(folder: Path, episodes: Demonstrations) -> None:
    for number, episode in enumerate(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs["sim"] = True
            file["action"] = episode.actions
            file["observations/qpos"] = episode.states
            file["observations/images/top"] = episode.frames


def write_stitched(folder: Path, episodes: Demonstrations) -> None:
    steps = _joined(episodes)
    is_last = np.concatenate([np.arange(length) == length - 1 for length in _lengths(episodes)])
    np.savez_compressed(
        folder / "train.npz",
        states=steps.states,
        actions=steps.actions,
        images=np.ascontiguousarray(np.moveaxis(steps.frames, -1, 1)),
        rewards=is_last.astype(np.float32),
        terminals=is_last,
        traj_lengths=_lengths(episodes),
    )


def write_memmap(folder: Path, episodes: Demonstrations) -> None:
    """The format has no place for a state, so the policy has to see the gripper."""
    steps = _joined(episodes)
    (folder / "actions").mkdir()
    steps.frames.tofile(folder / "video.bin")
    steps.actions.tofile(folder / "actions/actions.bin")
    np.repeat(np.arange(len(episodes), dtype=np.int32), _lengths(episodes)).tofile(
        folder / "segment_ids.bin"
    )
    metadata = {"name": "pick_and_place", "token_dtype": "uint8", "num_images": len(steps.frames)}
    (folder / "metadata.json").write_text(json.dumps(metadata | {"h": IMAGE_SIZE, "w": IMAGE_SIZE}))


def write_trajectory(folder: Path, episodes: Demonstrations) -> None:
    for name, arrays in (
        ("states", [e.states for e in episodes]),
        ("actions", [e.actions for e in episodes]),
    ):
        torch.save(pad_sequence(list(map(torch.from_numpy, arrays)), True), folder / f"{name}.pth")
    (folder / "seq_lengths.pkl").write_bytes(pickle.dumps(_lengths(episodes)))
    (folder / "obses").mkdir()
    for number, episode in enumerate(episodes):
        torch.save(torch.from_numpy(episode.frames), folder / f"obses/episode_{number:03d}.pth")


def write_zarr(folder: Path, episodes: Demonstrations) -> None:
    steps, group = _joined(episodes), import_extra("zarr", "zarr").open_group(str(folder), mode="w")
    group["meta/episode_ends"] = np.cumsum(_lengths(episodes))
    group["data/state"], group["data/action"], group["data/top"] = (
        steps.states,
        steps.actions,
        steps.frames,
    )


def write_robomimic(folder: Path, episodes: Demonstrations) -> None:
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number, episode in enumerate(episodes):
            arrays = {
                "actions": episode.actions,
                "obs/robot0_state": episode.states,
                "obs/top": episode.frames,
            }
            for key, values in arrays.items():
                file[f"data/demo_{number}/{key}"] = values


def write_lerobot(folder: Path, episodes: Demonstrations) -> None:
    with TemporaryDirectory() as temporary:
        (source := Path(temporary, "aloha")).mkdir()
        write_aloha(source, episodes)
        feed = Feed("aloha", source, default_task=_TASK, cache_dir=Path(temporary, "cache"))
        feed.export(folder, fps=10, codec="png")
        feed.close()
    info = json.loads((path := folder / "meta/info.json").read_text())
    info["features"][STATE]["names"] = ["x", "y", "closed", "holding"]
    info["features"][ACTION]["names"] = ["dx", "dy", "grip"]
    path.write_text(json.dumps(info, indent=4))


def write_rlds(folder: Path, episodes: Demonstrations) -> None:
    records = [
        {
            "is_first": np.arange(len(episode.actions)) == 0,
            "action": episode.actions,
            "observation/state": episode.states,
            "observation/top": _pngs(episode),
            "language_instruction": [_TASK] * len(episode.actions),
        }
        for episode in episodes
    ]
    write_shards(folder, {"train": records})


def _pngs(episode: Demonstration) -> list[bytes]:
    return [cv2.imencode(".png", swap_red_and_blue(frame))[1].tobytes() for frame in episode.frames]


WRITERS: dict[str, Callable[[Path, Demonstrations], None]] = {
    "aloha": write_aloha,
    "stitched": write_stitched,
    "memmap": write_memmap,
    "trajectory": write_trajectory,
    "zarr": write_zarr,
    "lerobot": write_lerobot,
    "robomimic": write_robomimic,
    "rlds": write_rlds,
}
