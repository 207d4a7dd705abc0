import signal
from pathlib import Path

import fakes
import pytest
from fakes import numbered
from helpers import CAMERA, all_samples, assert_same, pixels
from warm_starts import warm_python

from robofeed.collate import ActCollator
from robofeed.datamodules import create
from robofeed.episodes import DatasetError
from robofeed.transforms import CropRotateJitter, TrimIdle

WRITERS = {
    "aloha": lambda root: fakes.write_aloha(root, fakes.episodes([4, 3]), storage="padded"),
    "lerobot": lambda root: fakes.write_lerobot(root, numbered([4, 3], cameras=2), video={}),
    "rlds": lambda root: fakes.write_rlds(root, fakes.episodes([4, 3])),
    "robomimic": lambda root: fakes.write_robomimic(
        root, fakes.episodes([4, 3]), compression="gzip"
    ),
    "zarr": lambda root: fakes.write_zarr(root, fakes.episodes([4, 3]), rows_per_chunk=1),
}


@pytest.mark.parametrize("size", [None, (6, 10)])
@pytest.mark.parametrize("name", WRITERS)
def test_batches_are_the_same_and_frames_are_decoded_once(tmp_path, name, size, caplog):
    def batches(**options):
        module = create(
            name,
            root=root,
            image_size=size,
            augment=[CropRotateJitter()],
            collate=ActCollator(2),
            **options,
        )
        return [*module.train_dataloader(), *module.val_dataloader()]

    root = WRITERS[name](tmp_path)
    expected = batches()
    for _ in range(2):
        assert_same(batches(cache_frames=True), expected)
        assert caplog.text.count("GB for all cameras") == 2


def test_a_disk_that_is_too_small_is_refused_with_the_size(tmp_path):
    module = create(
        "rlds", root=WRITERS["rlds"](tmp_path), cache_frames=True, image_size=(10**7, 10**7)
    )
    with pytest.raises(DatasetError, match="expected 2100000.0 GB free"):
        module.prepare_data()


def test_a_kill_leaves_nothing_that_is_trusted(tmp_path):
    root, cache = WRITERS["aloha"](tmp_path / "data"), tmp_path / "cache"
    code = f"""
import os, signal, cv2
from robofeed.datamodules import create
options = dict(cache_dir={str(cache)!r}, cache_frames=True, image_size=(5, 5))
cv2.resize = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
create("aloha", root={str(root)!r}, **options).prepare_data()
"""
    assert warm_python("-c", code).returncode == -signal.SIGKILL
    assert len(list(cache.rglob("*.partial"))) == 1
    assert_same(
        all_samples("aloha", root, cache_dir=cache, cache_frames=True, image_size=(5, 5)),
        all_samples("aloha", root, image_size=(5, 5)),
    )
    assert list(cache.rglob("*.partial")) == []


def test_as_jpeg_each_frame_is_its_own_and_the_cache_is_small(tmp_path):
    root = fakes.write_lerobot(tmp_path / "data", fakes.numbered([9, 4, 7]), video={})
    options = {"image_size": (64, 128), "transforms": [TrimIdle(1.5, feature="frame_index")]}
    raw = all_samples("lerobot", root, cache_frames=True, cache_dir="raw", **options)[CAMERA]
    for workers in (0, 1):
        found = all_samples(
            "lerobot", root, cache_frames="jpeg", cache_dir="jpeg", num_workers=workers, **options
        )[CAMERA]
        assert (
            fakes.frame_numbers(pixels(found)).tolist() == fakes.frame_numbers(pixels(raw)).tolist()
        )
        assert 0 < (found - raw).abs().mean() < 3 / 255
    sizes = [max(path.stat().st_size for path in Path(f).rglob("*.bin")) for f in ("jpeg", "raw")]
    assert sizes[0] < sizes[1] / 10
    with pytest.raises(DatasetError, match="cache_frames: expected one of 'jpeg', found 'png'"):
        all_samples("lerobot", root, cache_frames="png")
