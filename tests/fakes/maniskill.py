"""Trajectory files in the layout of ManiSkill's RecordEpisode."""

import json

import h5py
import numpy as np
from transitions import rollouts


def nested(own):
    """Written in another order than that of the names."""
    cameras = {
        str(camera): {"rgb": frames, "depth": frames[..., 1:2].astype(np.int16)}
        for camera, frames in enumerate(own.frames)
    }
    return {
        "agent": {"qpos": own.states[:, :1], "controller": {}},
        "extra": {"tcp": own.states[:, 1], "goal": own.states[:, 2:]},
        "sensor_data": cameras,
    }


def add(group, content):
    for key, value in content.items():
        if isinstance(value, dict):
            add(group.create_group(key, track_order=True), value)
        else:
            is_picture = key in ("rgb", "depth")
            group.create_dataset(key, data=value, compression="gzip" if is_picture else None)


def write_maniskill(
    root, data=None, name="trajectory.rgbd", observe=nested, failed=(), **env_kwargs
):
    root.mkdir(parents=True, exist_ok=True)
    episodes = []
    with h5py.File(root / f"{name}.h5", "w") as file:
        for number, own in enumerate(rollouts(data)):
            content = {"obs": observe(own), "actions": own.actions, "rewards": own.rewards}
            content |= {"terminated": own.terminated, "truncated": own.truncated}
            content |= {"env_states": {"actors": {"cube": own.states}}}
            add(file, {f"traj_{number}": content})
            episodes.append(
                {"episode_id": number, "episode_seed": 7 * number, "reset_kwargs": {"seed": 0}}
                | {"elapsed_steps": len(own.actions), "success": number not in failed}
            )
    environment = {"env_id": "PickCube-v1", "env_kwargs": env_kwargs}
    (root / f"{name}.json").write_text(json.dumps({"env_info": environment, "episodes": episodes}))
    return root


def write_examples(folder):
    write_maniskill(folder / "maniskill", failed=[2])
