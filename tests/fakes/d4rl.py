"""Flat arrays as D4RL and OGBench save them."""

import h5py
import numpy as np
from transitions import rollouts


def flat_arrays(data=None):
    parts = {}
    for own in rollouts(data):
        observed = {"observations": own.states}
        observed |= {f"images/{camera}": frames for camera, frames in enumerate(own.frames)}
        arrays = {key: values[:-1] for key, values in observed.items()}
        arrays |= {f"next_{key}": values[1:] for key, values in observed.items()}
        arrays |= {"actions": own.actions, "rewards": own.rewards}
        for key, values in (
            arrays | {"terminals": own.terminated, "timeouts": own.truncated}
        ).items():
            parts.setdefault(key, []).append(values)
    return {key: np.concatenate(own) for key, own in parts.items()}


def write_d4rl(root, data=None, compression="gzip", **changed):
    """An array that is changed to None is left out."""
    root.mkdir(parents=True, exist_ok=True)
    with h5py.File(root / "hopper.hdf5", "w") as file:
        file["metadata/algorithm"], file["metadata/policy/fc0/weight"] = "SAC", np.ones((4, 3))
        for key, values in (flat_arrays(data) | changed).items():
            if values is not None:
                file.create_dataset(key, data=values, compression=compression)
    return root


def write_ogbench(path, data=None, visual=False):
    """Each episode has a last row, whose action led nowhere."""
    episodes = rollouts(data)
    np.savez_compressed(
        path,
        observations=np.concatenate([own.frames[0] if visual else own.states for own in episodes]),
        qpos=np.concatenate([own.states for own in episodes]),
        actions=np.concatenate([np.vstack([own.actions, [99, 99]]) for own in episodes]),
        terminals=np.concatenate([np.append(0 * own.rewards, 1) for own in episodes]),
    )
    return path


def write_examples(folder):
    write_d4rl(folder / "d4rl")
