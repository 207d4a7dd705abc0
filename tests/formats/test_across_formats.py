"""Odd storage that several formats can have gives the same result in each of them."""

import os
import shutil

import cv2
import fakes
import h5py
import hdf5plugin
import numpy as np
import pytest
from fakes.arrays import write_file
from fakes.mcap import compressed, messages_of
from fakes.mcap import write_file as write_mcap_file
from helpers import CAMERA, all_samples, assert_same, everything, pixels, python

from robofeed.datamodules import create
from robofeed.episodes import DatasetError

DATA = fakes.episodes([3, 2], cameras=1)
HDF5_FORMATS = ["aloha", "robomimic", "arrays", "d4rl", "minari", "maniskill"]


def arrays_in(group):
    """In the order that they were written, if the file keeps it."""
    for member in group.values():
        if isinstance(member, h5py.Group):
            yield from arrays_in(member)
        elif member.ndim:
            yield member.name


def replace_arrays(root, replace):
    """Calls `replace(file, key)` for each array with rows in the dataset's HDF5 files."""
    for path in filter(h5py.is_hdf5, list(root.rglob("*"))):
        with h5py.File(path, "r+") as file:
            for key in list(arrays_in(file)):
                replace(file, key)


@pytest.mark.parametrize("name", HDF5_FORMATS)
def test_hard_links_to_arrays_and_soft_links_to_those_are_followed(tmp_path, name):
    def link(file, key):
        file[f"metadata{key}"] = file[key]
        del file[key]
        file[key] = h5py.SoftLink(f"/metadata{key}")

    expected = all_samples(name, fakes.WRITERS[name](tmp_path, DATA[:1]))
    replace_arrays(tmp_path, link)
    assert_same(all_samples(name, tmp_path, cameras=["0"]), expected)


def test_a_plugins_filter_is_loaded_for_each_format(tmp_path):
    def compress(file, key):
        values = file.pop(key)[:]
        file.create_dataset(key, data=values, **hdf5plugin.Zstd())

    for name in HDF5_FORMATS:
        replace_arrays(fakes.WRITERS[name](tmp_path / name, DATA), compress)
    program = f"""import os
from robofeed.pipeline import Feed
for name in {HDF5_FORMATS}:
    if not os.fork():  # Each must load the filter itself.
        feed = Feed(name, {str(tmp_path)!r} + "/" + name, image_dtype="uint8")
        frames = next(iter(feed.predict_dataloader()))[{CAMERA!r}]
        print(name, frames[:, 0, 1, -1, -1].tolist(), flush=True)
        os._exit(0)
    os.wait()"""
    result = python("-c", program)
    expected = [f"{name} [5, 15, 25, 5, 15]" for name in HDF5_FORMATS]
    assert result.stdout.splitlines() == expected, result.stderr


PNGS = {
    "alpha": lambda frame: np.dstack([frame, frame[..., 0]]),
    "16 bits": lambda frame: frame.astype("u2") * 256 + 7,
}


@pytest.mark.parametrize("kind", PNGS)
@pytest.mark.parametrize("name", ["aloha", "arrays", "mcap"])
def test_a_camera_of_odd_pngs_is_rgb_of_8_bits(tmp_path, name, kind):
    def encode(frame):
        stored = frame if name == "aloha" else frame[..., ::-1]  # ALOHA hands RGB to OpenCV.
        return cv2.imencode(".png", PNGS[kind](stored))[1].tobytes()

    own = DATA[0]
    if name == "mcap":
        messages = messages_of(own, lambda frame: compressed(encode(frame), "png"))
        write_mcap_file(tmp_path / "0.mcap", messages)
    else:
        files = np.array(list(map(encode, own.frames[0])))
        arrays = {"action": own.actions, "observations/qpos": own.states}
        write_file(tmp_path / "episode_0.hdf5", arrays | {"observations/images/0": files})
    assert (pixels(all_samples(name, tmp_path)[CAMERA][:, 0]) == own.frames[0]).all()


VIDEOS = {
    "lerobot": (f"videos/{CAMERA}/chunk-000/file-000.mp4", {}),
    "zarr": ("videos/0/0.mp4", {}),
    "trajectory": ("obses/episode_000.mp4", {}),
    "arrays": ("run_0/a.mp4", {"videos": {"0": "a.mp4"}}),
}


@pytest.mark.parametrize("cache_frames", [False, True])
@pytest.mark.parametrize("change", ["overwrite", "retarget"])
@pytest.mark.parametrize("name", VIDEOS)
def test_another_video_of_the_same_size_and_time_is_noticed(tmp_path, name, change, cache_frames):
    root, (place, options) = tmp_path / "data", VIDEOS[name]
    if name == "lerobot":
        fakes.write_lerobot(root, fakes.numbered([3]), video={})
    else:
        store = root / "replay_buffer.zarr" if name == "zarr" else root
        fakes.WRITERS[name](store, fakes.episodes([3], cameras=0))
    old, new = (fakes.write_numbered_video(tmp_path / f"{n}.mp4", range(n, n + 3)) for n in (1, 7))
    for path in (old, new):
        filler = 2**14 - path.stat().st_size
        path.write_bytes(path.read_bytes() + filler.to_bytes(4, "big") + b"free".ljust(filler - 4))
        os.utime(path, (1e9, 1e9))
    (link := root / place).parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(old)

    def set_up():
        (module := create(name, root=root, cache_frames=cache_frames, **options)).setup("fit")
        return module

    def numbers(module):
        frames = everything(module.predict_dataloader())[CAMERA][:, 0]
        return fakes.frame_numbers(pixels(frames)).tolist()

    assert numbers(set_up()) == [1, 2, 3]
    running = set_up()
    if change == "overwrite":
        shutil.copy2(new, old)
    else:
        link.unlink()
        link.symlink_to(new)
    try:
        assert numbers(running) == [1, 2, 3]
    except DatasetError as error:
        assert "the one that this run started with" in str(error)
    assert numbers(set_up()) == [7, 8, 9]
