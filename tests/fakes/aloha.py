"""ALOHA's HDF5 files, with frames stored in every way."""

import h5py
import numpy as np

from .steps import episodes, jpeg


def write_frames(file, key, frames, storage):
    if storage in ("padded", "padded_contiguous", "bytes", "variable"):
        rows = [jpeg(image) for image in frames]
        longest = max(map(len, rows)) + 3
        if storage == "bytes":
            file[key] = np.array([row.tobytes() for row in rows], f"S{longest}")
        elif storage == "variable":
            dataset = file.create_dataset(key, (len(rows),), h5py.vlen_dtype(np.uint8))
            for step, row in enumerate(rows):
                dataset[step] = row
        else:
            padded = np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
            file.create_dataset(
                key, data=padded, chunks=(1, longest) if storage == "padded" else None
            )
        return
    one_frame = (1, *frames.shape[1:])
    options = {
        "raw": {"chunks": one_frame},
        "contiguous": {},
        "blocks": {"chunks": (min(4, len(frames)), *frames.shape[1:])},
        "tiles": {"chunks": (1, 4, 4, 1)},
        "gzip": {"chunks": one_frame, "compression": "gzip", "shuffle": True},
        "lzf": {"chunks": one_frame, "compression": "lzf"},
    }[storage]
    file.create_dataset(key, data=frames, **options)


def write_aloha_file(path, episode, storage="raw", attrs=(("sim", True),), **extra):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(dict(attrs))
        file["action"] = episode.actions
        file["observations/qpos"] = episode.states
        for camera, frames in enumerate(episode.frames):
            write_frames(file, f"observations/images/{camera}", frames, storage)
        for key, values in extra.items():
            file[key.replace("__", "/")] = values
    return path


def write_aloha(root, data=None, **options):
    for number, episode in enumerate(data or episodes()):
        write_aloha_file(root / f"episode_{number}.hdf5", episode, **options)
    return root
