"""Episodes whose every value tells its episode and step, and a writer for each format."""

from dataclasses import dataclass

import cv2
import h5py
import numpy as np
import zarr

LENGTHS = (5, 9, 1, 7, 12, 3, 8, 6, 4, 10, 2, 11)
SIZE = (12, 16)


def state(episode, step):
    return np.stack(np.broadcast_arrays(episode, step, 100 * episode + step), -1).astype(np.float32)


def action(episode, step):
    return np.stack(np.broadcast_arrays(-1.0 * episode, step + 0.5), -1).astype(np.float32)


def frame(episode, step, camera=0, size=SIZE):
    """Red tells the episode, green the step, blue the camera. The top left corner is white."""
    image = np.empty((*size, 3), np.uint8)
    image[:] = (10 + 10 * episode) % 256, (5 + 10 * step) % 256, 40 + 80 * camera
    image[: size[0] // 4, : size[1] // 4] = 255
    return image


@dataclass
class Episode:
    states: np.ndarray
    actions: np.ndarray
    frames: list[np.ndarray]

    def __len__(self):
        return len(self.actions)


def episodes(lengths=LENGTHS, cameras=2, size=SIZE):
    return [
        Episode(
            state(e, np.arange(n)),
            action(e, np.arange(n)),
            [np.stack([frame(e, t, c, size) for t in range(n)]) for c in range(cameras)],
        )
        for e, n in enumerate(lengths)
    ]


def jpeg(image, quality=95):
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].ravel()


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


WRITERS = {"aloha": write_aloha, "zarr": write_zarr}


def write_examples(folder):
    """The datasets that the docs and the shipped configs name."""
    write_aloha(folder / "aloha")
    write_zarr(folder / "replay.zarr", rows_per_chunk=40)
