import json
import logging
import shutil
import sys
from functools import partial

import fakes
import numpy as np
import pytest
import zarr
from contract import FormatContract
from helpers import CAMERA, all_samples, everything, pixels

from robofeed.collate import WindowCollator
from robofeed.datamodules import AlohaDataModule, ZarrDataModule
from robofeed.episodes import ACTION, STATE, DatasetError

needs_zarr3 = pytest.mark.skipif(zarr.__version__[0] == "2", reason="needs zarr 3")


class TestContract(FormatContract):
    name = "zarr"


samples = partial(all_samples, "zarr")


def stored_frames(data):
    return np.concatenate([episode.frames[0] for episode in data])


@pytest.mark.parametrize("rows_per_chunk", [1, 4])
@pytest.mark.parametrize(
    "stored_as",
    [
        lambda frames: frames.astype(np.float32),
        lambda frames: frames / 255,
        lambda frames: (frames / 255).astype(np.float16),
        lambda frames: np.moveaxis(frames, -1, 1),
    ],
    ids=["to_255", "to_1", "half", "channels_first"],
)
def test_images_in_any_stored_form(tmp_path, stored_as, rows_per_chunk):
    data = fakes.episodes([6, 5], cameras=1)
    data[0].frames[0][:5] = 0
    fakes.write_zarr(tmp_path, data, stored_as, rows_per_chunk=rows_per_chunk)
    assert (pixels(samples(tmp_path)[CAMERA][:, 0]) == stored_frames(data)).all()


def test_float_images_outside_their_range_are_an_error(tmp_path):
    data = fakes.episodes([6], cameras=1)
    fakes.write_zarr(tmp_path, data, lambda frames: frames * 4.0)
    with pytest.raises(DatasetError, match="episode 0, step 0: expected pixels from 0 to 255"):
        samples(tmp_path)
    assert (
        pixels(samples(tmp_path, float_image_max=1020)[CAMERA][:, 0]) == stored_frames(data)
    ).all()


@pytest.mark.parametrize("zarr_format", [2, pytest.param(3, marks=needs_zarr3)])
def test_an_absent_chunk_matters_only_where_it_is_needed(tmp_path, zarr_format):
    data = fakes.episodes([4, 3, 5], cameras=1)
    fakes.write_zarr(tmp_path, data, zarr_format=zarr_format)
    chunk = "2.0.0.0" if zarr_format == 2 else "c/2/0/0/0"
    (tmp_path / "data/0" / chunk).unlink()
    with pytest.raises(
        DatasetError, match=f"data/0: episode 2: expected the chunk '{chunk}'.*max_episodes=2"
    ):
        ZarrDataModule(tmp_path).setup("fit")
    assert (
        pixels(samples(tmp_path, max_episodes=2)[CAMERA][:, 0]) == stored_frames(data[:2])
    ).all()
    assert len(samples(tmp_path, cameras=[])[ACTION]) == 12
    assert samples(tmp_path, missing_chunks="fill")[CAMERA][8:].max() == 0


def test_shuffled_reading_decodes_no_chunk(tmp_path):
    fakes.write_zarr(tmp_path / "store")
    module = ZarrDataModule(tmp_path / "store", batch_size=8, normalize={})
    loader = module.train_dataloader()
    shutil.rmtree(tmp_path / "store")
    batch = everything(loader)
    assert (pixels(batch[CAMERA])[:, 0, -1, -1, 1] == 5 + 10 * batch["frame_index"].numpy()).all()


def test_without_a_state_the_robots_own_arrays_are_joined_and_logged(tmp_path, caplog):
    arrays = {
        "robot_joint": np.full((3, 2), 2.0),
        "robot_eef_pose": np.ones((3, 1)),
        "stage": np.arange(3),
    }
    arrays = {f"data/{key}": values for key, values in arrays.items()}
    fakes.write_zarr_arrays(tmp_path, arrays | {"meta/episode_ends": np.array([3])})
    with caplog.at_level(logging.INFO):
        batch = samples(tmp_path, collate=WindowCollator(features=["stage"]))
    assert batch[STATE][0, 0].tolist() == [1, 2, 2]
    assert batch["stage"].tolist() == [[0], [1], [2]]
    assert "the state is 'data/robot_eef_pose', 'data/robot_joint'" in caplog.text
    assert samples(tmp_path, keys={STATE: "stage"})[STATE].tolist() == [[[0]], [[1]], [[2]]]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"data/action": np.ones((5, 2))}, "action: length: expected 6 rows.*found 5"),
        ({"meta/episode_ends": np.array([6, 3])}, r"episode_ends': expected the rising.*\[6 3\]"),
    ],
)
def test_arrays_that_disagree_are_named(tmp_path, extra, message):
    with pytest.raises(DatasetError, match=message):
        samples(fakes.write_zarr(tmp_path, fakes.episodes([3, 3]), extra=extra))


def test_a_damaged_chunk_is_named(tmp_path):
    (fakes.write_zarr(tmp_path, fakes.episodes([6])) / "data/state/1.0").write_bytes(b"junk" * 9)
    with pytest.raises(DatasetError, match="data/state: rows from 4: expected chunks that decode"):
        samples(tmp_path)


def test_a_codec_that_would_run_code_is_refused(tmp_path):
    path = fakes.write_zarr(tmp_path, fakes.episodes([3])) / "data/state/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(DatasetError, match="could run code"):
        samples(tmp_path)


def test_without_the_library_the_error_gives_the_install_command(tmp_path, monkeypatch):
    fakes.write_zarr(tmp_path, fakes.episodes([3]))
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(DatasetError, match=r"pip install 'robofeed\[zarr\]'"):
        samples(tmp_path)


def test_the_wrong_datamodule_names_the_right_one(tmp_path):
    with pytest.raises(DatasetError, match="holds the format 'zarr': use that in place of Aloha"):
        AlohaDataModule(fakes.write_zarr(tmp_path, fakes.episodes([3]))).setup("fit")


def test_pusht_equals_a_direct_read(pusht):
    batch, group = (
        samples(pusht, max_episodes=25, image_dtype="uint8"),
        zarr.open(str(pusht), mode="r"),
    )
    rows = int(group["meta/episode_ends"][24])
    assert (batch[STATE][:, 0].numpy() == group["data/state"][:rows]).all()
    assert (batch[ACTION][:, 0].numpy() == group["data/action"][:rows]).all()
    assert (pixels(batch["observation.images.img"][:, 0]) == group["data/img"][:rows]).all()
    assert len(samples(pusht, cameras=[])[ACTION]) == 25650
    with pytest.raises(DatasetError, match="episode 25: expected the chunk '20.0.0.0'"):
        ZarrDataModule(pusht).setup("fit")
