"""What is away or unreadable for a moment leaves nothing in the cache."""

import json
import os
import shutil
import subprocess
import sys

import cv2
import fakes
import h5py
import hdf5plugin
import numpy as np
import pytest
from helpers import CAMERA, TESTS, all_samples, assert_same, everything, python

from robofeed.datamodules import create
from robofeed.episodes import DatasetError
from robofeed.formats.lerobot.bulk import LeRobotBulk

DATA = fakes.episodes([3, 2, 4])


def write_linked_images(root, shade=10):
    fakes.write_lerobot(root, fakes.episodes([2, 2], cameras=1))
    cells = [{"bytes": None, "path": f"images/{row}.png"} for row in range(4)]
    fakes.edit_table(root / "data/chunk-000/file-000.parquet", **{CAMERA: cells})
    (root / "images").mkdir()
    paint(root, range(4), shade)
    return root


def paint(root, rows, shade):
    for row in rows:
        cv2.imwrite(str(root / f"images/{row}.png"), np.full((8, 8, 3), shade + row, np.uint8))


def shades(root, **options):
    return all_samples("lerobot", root, image_dtype="uint8", **options)[CAMERA][
        :, 0, 0, 0, 0
    ].tolist()


@pytest.mark.parametrize("cache_frames", [False, True])
def test_an_edit_to_an_image_that_a_row_names_is_noticed(tmp_path, cache_frames):
    assert shades(write_linked_images(tmp_path), cache_frames=cache_frames) == [10, 11, 12, 13]
    paint(tmp_path, [2], 50)
    assert shades(tmp_path, cache_frames=cache_frames) == [10, 11, 52, 13]


def test_such_an_edit_during_a_run_is_an_error(tmp_path):
    (module := create("lerobot", root=write_linked_images(tmp_path))).setup("fit")
    paint(tmp_path, [2], 50)
    with pytest.raises(DatasetError, match="the images that this run started with"):
        everything(module.predict_dataloader())


@pytest.mark.parametrize(("row", "left"), [(0, [12, 13]), (3, [10, 11])])
def test_an_absent_image_spoils_its_episode_while_it_is_away(tmp_path, row, left):
    (write_linked_images(tmp_path) / f"images/{row}.png").rename(tmp_path / "away")
    with pytest.raises(DatasetError, match=f"{row}.png.*expected an image, found none"):
        create("lerobot", root=tmp_path).setup("fit")
    assert shades(tmp_path, skip_broken=True) == left
    assert len(all_samples("lerobot", tmp_path, cameras=[])["action"]) == 4
    (tmp_path / "away").rename(tmp_path / f"images/{row}.png")
    assert shades(tmp_path, skip_broken=True) == [10, 11, 12, 13]


def test_a_chunk_that_is_away_while_the_cache_fills(tmp_path):
    expected = all_samples("zarr", fakes.write_zarr(tmp_path / "data", DATA), cache_dir="other")
    module = create("zarr", root=tmp_path / "data")
    assert module.state_dim == 3
    (tmp_path / "data/data/0").rename(tmp_path / "away")
    with pytest.raises(DatasetError, match="No such file"):
        module.setup("fit")
    (tmp_path / "away").rename(tmp_path / "data/data/0")
    assert_same(all_samples("zarr", tmp_path / "data"), expected)


@pytest.mark.parametrize("name", fakes.WRITERS)
def test_an_error_while_reading_is_no_lasting_verdict(tmp_path, monkeypatch, name):
    root = fakes.WRITERS[name](tmp_path, DATA)
    kind = create(name, root=root).reader_class

    def read(self, episode, *arguments, sound=kind.read):
        if episode.length == 2 and episode.id:
            raise DatasetError("Input/output error")
        sound(self, episode, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "read", read)
        patch.setattr(LeRobotBulk, "read", lambda *_: None)  # What it gives when a file fails.
        assert len(create(name, root=root, skip_broken=True).episodes) == 2
    assert len(create(name, root=root, skip_broken=True).episodes) == 3


def test_image_files_behind_a_missing_filter_never_join_the_state(tmp_path):
    root = fakes.write_robomimic(tmp_path / "data", fakes.episodes([2], cameras=0))
    rows = np.tile(fakes.jpeg(fakes.frame(0, 0)), (2, 1))
    with h5py.File(root / "demos.hdf5", "a") as file:
        file.create_dataset("data/demo_0/obs/robot0_eye_in_hand", data=rows, **hdf5plugin.Zstd())
    program = f"""
import sys
sys.modules["hdf5plugin"] = None
from robofeed.episodes import DatasetError
from robofeed.pipeline import Feed
try:
    Feed("robomimic", {str(root)!r}).train_dataloader()
except DatasetError as error:
    print(error)
"""
    assert "robofeed[hdf5]" in python("-c", program).stdout
    assert create("robomimic", root=root).state_dim == 3


def test_a_disks_error_in_an_npz_is_named_and_forgotten(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    fakes.write_stitched(tmp_path, DATA)
    with monkeypatch.context() as patch, pytest.raises(DatasetError, match="npz: .*Input/output"):
        patch.setattr(np, "memmap", fail)
        all_samples("stitched", tmp_path)
    assert len(all_samples("stitched", tmp_path)["action"]) == 9


def every_format(folder):
    roots = [write(folder / name, DATA) for name, write in fakes.WRITERS.items()]
    videos = fakes.numbered([3, 2, 4])
    return [*roots, fakes.write_lerobot(folder / "video/lerobot", videos, "v2.1", {})]


def with_one_file_of_frames(folder):
    """No other file can then tell a camera's size, its kind, or the number of views."""
    info = {"features": {CAMERA: {"dtype": "video", "shape": [32, 64, 1]}}}
    depth = fakes.write_lerobot(folder / "depth/lerobot", fakes.numbered([2]), video={}, info=info)
    fakes.write_grey_video(next(depth.rglob("*.mp4")), "gray16le")
    shared = fakes.write_lerobot(folder / "lerobot", fakes.numbered([3, 2, 4]), video={})
    views = fakes.write_trajectory(folder / "trajectory", fakes.episodes([5]))
    npz = fakes.WRITERS["arrays"](folder / "arrays", fakes.episodes([1, 4]))
    (npz / "run_0/steps.h5").unlink()
    return [depth, shared, views, npz]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
@pytest.mark.parametrize(("write", "tries"), [(every_format, 8), (with_one_file_of_frames, 50)])
def test_a_read_that_fails_is_named_as_such_and_leaves_no_trace(tmp_path, write, tries):
    library, source = tmp_path / "failing_reads.so", TESTS / "fixtures/failing_reads.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    roots, preloaded = write(tmp_path), os.environ | {"LD_PRELOAD": str(library)}
    result = python(TESTS / "failing_disk_job.py", library, str(tries), *roots, env=preloaded)
    assert result.returncode == 0, result.stderr
    for root in roots:
        errors = json.loads(result.stdout)[str(root)]
        assert errors, root
        for error in errors:
            assert "Input/output error" in error
            assert "whole" not in error and "holds the format" not in error
