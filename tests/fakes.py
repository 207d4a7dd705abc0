"""Episodes whose every value tells its episode and step, and a writer for each format."""

import json
import os
import pickle
from dataclasses import dataclass
from fractions import Fraction
from importlib import import_module

import av
import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import zarr

from robofeed.demo.rlds_writer import write_shards
from robofeed.storage.video_writer import scheduling_kept

LENGTHS = (5, 9, 1, 7, 12, 3, 8, 6, 4, 10, 2, 11)
ALL_ANCHORS = [(e, t) for e, length in enumerate(LENGTHS) for t in range(length)]
SIZE = (12, 16)
SCENE = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), (160, 120))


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


def numbered_frame(number, size=(32, 64)):
    """Eight stripes spell the number's bits, so that it survives any codec. Red is on top."""
    bits = (number >> np.arange(8)) & 1
    image = np.repeat(np.broadcast_to(255 * bits[None, :, None], (size[0], 8, 3)), size[1] // 8, 1)
    image[: size[0] // 2] = 255, 0, 0
    return image.astype(np.uint8)


def numbered(lengths, cameras=1):
    data, first = episodes(lengths, cameras=0), 0
    for episode in data:
        episode.frames = [
            np.stack([numbered_frame(first + t) for t in range(len(episode))])
        ] * cameras
        first += len(episode)
    return data


def frame_numbers(frames):
    assert (np.abs(frames[..., 2, 2, :].astype(int) - (255, 0, 0)) < 30).all()
    width = frames.shape[-2]
    return (frames[..., -3, width // 16 :: width // 8, 1] > 127) @ (1 << np.arange(8))


def write_video(path, frames, codec="libx264", gop=2, rate=30, times=None, muxer=(), **options):
    """`times` are in steps of 1 / `rate`. `muxer` may hold the container's `format` and `options`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scheduling_kept(), av.open(str(path), "w", **dict(muxer)) as container:
        stream = container.add_stream(codec, rate, {"g": str(gop), **options})
        stream.height, stream.width = frames[0].shape[:2]
        if times is not None:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000 * rate)
        for number, image in enumerate(frames):
            picture = av.VideoFrame.from_ndarray(image)
            if times is not None:
                picture.pts, picture.time_base = (
                    round(1000 * times[number]),
                    Fraction(1, 1000 * rate),
                )
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def write_numbered_video(path, numbers, **options):
    return write_video(path, list(map(numbered_frame, numbers)), **options)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_table(path, rows=slice(None), **columns):
    """Keep some rows of a parquet file, and then replace or add columns. None drops one."""
    table = pq.read_table(path)
    table = table.take(np.arange(len(table))[rows])
    merged = dict(zip(table.column_names, table.columns, strict=True)) | columns
    pq.write_table(pa.table({k: v for k, v in merged.items() if v is not None}), path)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def png(image):
    return cv2.imencode(".png", image[..., ::-1])[1].tobytes()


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


def write_lerobot(root, data=None, version="v3.0", video=None, per_file=5, info=(), drop=()):
    """`video` holds `write_video`'s options. Without it, images go into the parquet files."""
    data, is_v3, first, rows, tables = data or episodes(), version == "v3.0", 0, [], {}
    cameras = [f"observation.images.{camera}" for camera in range(len(data[0].frames))]
    clips = {}
    for number, episode in enumerate(data):
        steps, file = np.arange(len(episode)), number // per_file
        name = f"file-{file:03d}" if is_v3 else f"episode_{number:06d}"
        columns = {"observation.state": list(episode.states), "action": list(episode.actions)}
        columns |= {
            "timestamp": (steps / 30).astype("f4"),
            "frame_index": steps,
            "index": first + steps,
        }
        columns |= {"episode_index": 0 * steps + number, "task_index": (number + steps // 4) % 2}
        row = {"episode_index": number, "length": len(episode), "tasks": [f"task {number % 2}"]}
        row |= {"data/chunk_index": 0, "data/file_index": file} if is_v3 else {}
        for camera, frames in zip(cameras, episode.frames, strict=True):
            if video is None:
                columns[camera] = [{"bytes": png(image), "path": None} for image in frames]
                continue
            clip = clips.setdefault(
                f"{camera}/chunk-000/{name}" if is_v3 else f"chunk-000/{camera}/{name}", []
            )
            place = {"chunk_index": 0, "file_index": file, "from_timestamp": len(clip) / 30}
            row |= {f"videos/{camera}/{key}": value for key, value in place.items() if is_v3}
            clip += list(frames)
        tables.setdefault(name, []).append(
            pa.table({k: v for k, v in columns.items() if k not in drop})
        )
        rows.append({key: value for key, value in row.items() if not key.startswith(tuple(drop))})
        first += len(episode)
    for folder in ("data/chunk-000", "meta/episodes/chunk-000" if is_v3 else "meta"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name, parts in tables.items():
        pq.write_table(pa.concat_tables(parts), root / f"data/chunk-000/{name}.parquet")
    for name, frames in clips.items():
        write_video(root / f"videos/{name}.mp4", frames, **video)
    tasks = [{"task_index": index, "task": f"task {index}"} for index in (1, 0)]
    for name, table in (
        ("episodes/chunk-000/file-000" if is_v3 else "episodes", rows),
        ("tasks", tasks),
    ):
        if is_v3:
            pq.write_table(pa.Table.from_pylist(table), root / f"meta/{name}.parquet")
        else:
            (root / f"meta/{name}.jsonl").write_text(
                "".join(json.dumps(row) + "\n" for row in table)
            )
    features = {camera: {"dtype": "image" if video is None else "video"} for camera in cameras}
    content = {"codebase_version": version, "fps": 30, "features": features} | dict(info)
    (root / "meta/info.json").write_text(json.dumps(content))
    return root


def written_by(module, name):
    """A writer in a module that builds on this one."""
    return lambda *given, **options: getattr(import_module(module), name)(*given, **options)


WRITERS = {
    "lerobot": write_lerobot,
    "robomimic": write_robomimic,
    "rlds": write_rlds,
    "aloha": write_aloha,
    "stitched": write_stitched,
    "memmap": write_memmap,
    "trajectory": write_trajectory,
    "zarr": write_zarr,
    "minari": written_by("minari_fakes", "write_minari"),
    "d4rl": written_by("d4rl_fakes", "write_d4rl"),
    "maniskill": written_by("maniskill_fakes", "write_maniskill"),
    "mcap": written_by("mcap_fakes", "write_mcap"),
    "arrays": written_by("arrays_fakes", "write_arrays"),
}


def write_examples(folder):
    """The datasets that the docs and the shipped configs name."""
    write_aloha(folder / "aloha")
    write_aloha(folder / "mobile", episodes([8, 8, 8]), base_action=np.ones((8, 2)))
    write_zarr(folder / "replay.zarr", rows_per_chunk=40)
    write_trajectory(folder / "pusht")
    write_lerobot(folder / "lerobot")
    write_robomimic(folder / "robomimic")
    write_rlds(folder / "rlds")
    written_by("minari_fakes", "write_examples")(folder)
    written_by("d4rl_fakes", "write_examples")(folder)
    written_by("maniskill_fakes", "write_examples")(folder)
    written_by("mcap_fakes", "write_examples")(folder)
    written_by("arrays_fakes", "write_examples")(folder)
    steps = sum(LENGTHS)
    write_stitched(folder / "dppo", rewards=np.ones(steps), terminals=np.zeros(steps, bool))
    latents = np.random.default_rng(0).normal(size=(300, 4, 4, 4)).astype(np.float16)
    write_hma(folder / "hma", latents, segment_ids([50] * 6), latents[:, :2, 0, 0], name="bridge")
    write_hma(
        folder / "hma_kuka", latents, segment_ids([30] * 10), latents[:, :3, 0, 0], name="kuka"
    )
