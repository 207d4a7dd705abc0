"""The formats whose fake data takes only a few lines."""

import json
import pickle

import h5py
import numpy as np
import torch
import zarr

from robofeed.demo.rlds_writer import write_shards

from .steps import episodes, png


def write_zarr_arrays(root, arrays, rows_per_chunk=4, zarr_format=2):
    is_zarr3 = int(zarr.__version__[0]) >= 3
    version = {"zarr_format": zarr_format} if is_zarr3 else {}
    group = zarr.open_group(str(root), mode="w", **version)
    for key, values in arrays.items():
        options = {"shape": values.shape, "dtype": values.dtype, "fill_value": 0}
        options["chunks"] = (rows_per_chunk, *values.shape[1:])
        if is_zarr3:
            array = group.create_array(key, config={"write_empty_chunks": True}, **options)
        else:
            array = group.create_dataset(key, **options)
        array[...] = values
    return root


def write_zarr(root, data=None, pixels=lambda frames: frames, extra=(), **options):
    data = data or episodes()
    arrays = {
        "meta/episode_ends": np.cumsum([len(episode) for episode in data]),
        "data/state": np.concatenate([episode.states for episode in data]),
        "data/action": np.concatenate([episode.actions for episode in data]),
    }
    for camera in range(len(data[0].frames)):
        arrays[f"data/{camera}"] = pixels(np.concatenate([e.frames[camera] for e in data]))
    return write_zarr_arrays(root, arrays | dict(extra), **options)


def stitched_arrays(data):
    arrays = {
        "states": np.concatenate([episode.states for episode in data]),
        "actions": np.concatenate([episode.actions for episode in data]),
        "traj_lengths": np.array([len(episode) for episode in data]),
    }
    if data[0].frames:
        stacked = np.concatenate([np.concatenate(episode.frames, axis=-1) for episode in data])
        arrays["images"] = np.ascontiguousarray(np.moveaxis(stacked, -1, 1))
    return arrays


def write_stitched(root, data=None, save=np.savez, name="train.npz", **extra):
    root.mkdir(parents=True, exist_ok=True)
    save(root / name, **stitched_arrays(data or episodes()) | extra)
    return root


def write_hma(root, video, ids=None, actions=None, **metadata):
    """`video` is (frames, channels, h, w), (frames, h, w) or (frames, h, w, 3) uint8."""
    (root / "actions").mkdir(parents=True, exist_ok=True)
    video.tofile(root / "video.bin")
    if ids is not None:
        np.array(ids, np.int32).tofile(root / "segment_ids.bin")
    height, width = video.shape[1:3] if video.dtype == np.uint8 else video.shape[-2:]
    facts = {"name": "toy", "num_images": len(video), "h": height, "w": width}
    facts["token_dtype"] = video.dtype.name
    facts["latent_channels"] = video.shape[1] if video.dtype.kind == "f" else None
    if actions is not None:
        np.asarray(actions, np.float32).tofile(root / "actions/actions.bin")
    facts = {key: value for key, value in (facts | metadata).items() if value is not ...}
    (root / "metadata.json").write_text(json.dumps(facts))
    return root


def segment_ids(lengths):
    return np.repeat(3 * np.arange(len(lengths)) + 20, lengths)


def write_memmap(root, data=None):
    data = data or episodes()
    video = np.concatenate([episode.frames[0] for episode in data])
    actions = np.concatenate([episode.actions for episode in data])
    return write_hma(root, video, segment_ids([len(episode) for episode in data]), actions)


def padded(arrays):
    return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(a) for a in arrays], batch_first=True)


def write_trajectory(
    root, data=None, actions="abs_actions", states="states", frames=torch.from_numpy
):
    data = data or episodes()
    (root / "obses").mkdir(parents=True, exist_ok=True)
    torch.save(padded([episode.states for episode in data]), root / f"{states}.pth")
    torch.save(padded([episode.actions for episode in data]), root / f"{actions}.pth")
    (root / "seq_lengths.pkl").write_bytes(pickle.dumps([len(episode) for episode in data]))
    for number, episode in enumerate(data if data[0].frames else []):
        views = np.stack(episode.frames, 1) if len(episode.frames) > 1 else episode.frames[0]
        torch.save(frames(views), root / f"obses/episode_{number:03d}.pth")
    return root


def write_robomimic(root, data=None, name="demos.hdf5", masks=(), attrs=(), **options):
    root.mkdir(parents=True, exist_ok=True)
    with h5py.File(root / name, "w") as file:
        for number, episode in enumerate(data or episodes()):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"], demo["obs/object"] = (
                episode.actions.astype(float),
                np.ones((len(episode), 4)),
            )
            demo["obs/robot0_gripper_qpos"] = episode.states[:, 2:]
            demo["obs/robot0_eef_pos"] = episode.states[:, :2]
            for camera, frames in enumerate(episode.frames):
                demo.create_dataset(f"obs/{camera}", data=frames, **options)
        file["data"].attrs.update({key: json.dumps(value) for key, value in dict(attrs).items()})
        for mask, numbers in dict(masks).items():
            file[f"mask/{mask}"] = np.array([f"demo_{number}" for number in numbers], "S")
    return root


def rlds_steps(episode, encode=png):
    steps = {"is_first": np.arange(len(episode)) == 0, "action": episode.actions}
    steps["observation/state"] = episode.states
    return steps | {f"observation/{c}": list(map(encode, f)) for c, f in enumerate(episode.frames)}


def write_rlds(root, data=None):
    write_shards(root, {"train": list(map(rlds_steps, data or episodes()))}, per_shard=5)
    return root
