"""Datasets that Minari itself writes."""

import shutil

import h5py
import numpy as np
import pytest
from transitions import rollouts


def imported(module="minari"):
    return pytest.importorskip(module, reason="Minari writes this data, and needs Python 3.11")


def write_episodes(root, observation_space, action_space, episodes, storage="hdf5", **options):
    """Each episode is given as the arguments of an `EpisodeBuffer`."""
    minari = imported()
    shutil.rmtree(root / "data", ignore_errors=True)
    root.mkdir(parents=True, exist_ok=True)
    kind, buffer = minari.dataset.minari_storage.MinariStorage, minari.data_collector.EpisodeBuffer
    store = kind.new(root / "data", observation_space, action_space, None, storage, **options)
    store.update_episodes([buffer(**own) for own in episodes])
    store.update_metadata({"dataset_id": "fake-v0", "minari_version": minari.__version__})
    return root


def steps_of(own):
    flags = {"terminations": own.terminated, "truncations": own.truncated}
    return {"actions": own.actions, "rewards": own.rewards} | flags


def write_minari(root, data=None, storage="hdf5"):
    spaces, episodes = imported("gymnasium").spaces, rollouts(data)
    first = episodes[0]
    observed = {
        str(c): spaces.Box(0, 255, f.shape[1:], np.uint8) for c, f in enumerate(first.frames)
    }
    observed["state"] = spaces.Box(-np.inf, np.inf, first.states.shape[1:])
    buffers = [
        {"observations": dict(zip(observed, [*own.frames, own.states], strict=True))}
        | steps_of(own)
        for own in episodes
    ]
    action = spaces.Box(-np.inf, np.inf, first.actions.shape[1:])
    return write_episodes(root, spaces.Dict(observed), action, buffers, storage)


def write_early_minari(root, data=None):
    """As before version 0.5, whose metadata were attributes. This needs no Minari."""
    (root / "data").mkdir(parents=True)
    with h5py.File(root / "data/main_data.hdf5", "w") as file:
        for number, own in enumerate(episodes := rollouts(data)):
            for key, values in ({"observations": own.states} | steps_of(own)).items():
                file[f"episode_{number}/{key}"] = values.reshape(len(values), -1)
        file.attrs["total_episodes"] = len(episodes)
    return root


def write_examples(folder):
    write_early_minari(folder / "minari")
