"""A first episode that differs from the others is the one that is blamed."""

import fakes
import numpy as np
import pyarrow as pa
import pytest
from fakes import edit_table
from helpers import CAMERA, sound_ones

from robofeed.datamodules import create
from robofeed.episodes import ACTION, STATE

DATA = fakes.episodes([3, 2, 4, 3], cameras=0)
FIRST = "data/chunk-000/file-000.parquet"


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({STATE: [[0.0, 0.0]] * 3}, r"0.parquet: 'observation.state'.*\(3,\), found \(2,\)"),
        ({ACTION: pa.nulls(3, pa.list_(pa.float32()))}, "0.parquet: 'action', from row 0"),
        ({CAMERA: None, ACTION: None}, "0.parquet: .*expected this column"),
        ({CAMERA: [{"bytes": fakes.png(fakes.SCENE[:8, :8])}] * 3}, "0.parquet: .*other files"),
    ],
)
def test_its_columns_are_blamed(tmp_path, caplog, version, columns, message):
    features = {STATE: {"dtype": "float32", "shape": [3]}, CAMERA: {"dtype": "image"}}
    data = fakes.episodes([3, 2, 2], cameras=1)
    fakes.write_lerobot(tmp_path, data, version, per_file=1, info={"features": features})
    edit_table(min(tmp_path.glob("data/*/*")), **columns)
    assert sound_ones("lerobot", tmp_path, message) == [1, 2]
    assert "left out" not in caplog.text


def test_its_rows_are_blamed_in_a_shared_file(tmp_path):
    features = {STATE: {"dtype": "float32", "shape": [3]}}
    fakes.write_lerobot(tmp_path, DATA, info={"features": features})
    edit_table(tmp_path / FIRST, **{STATE: [[0.0] * 2] * 3 + [[0.0] * 3] * 9})
    assert sound_ones("lerobot", tmp_path, r"\(3,\), found \(2,\)") == [1, 2, 3]


@pytest.mark.parametrize(("width", "left"), [(2, ["0"]), (3, ["1"]), (9, ["0"])])
def test_the_declaration_breaks_a_tie_among_the_chosen(tmp_path, width, left):
    features = {STATE: {"dtype": "float32", "shape": [width]}}
    fakes.write_lerobot(tmp_path, DATA, "v2.1", info={"features": features})
    edit_table(min(tmp_path.glob("data/*/*")), **{STATE: [[0.0, 0.0]] * 3})
    assert create("lerobot", root=tmp_path, include=[0, 1], skip_broken=True).episodes == left


@pytest.mark.parametrize("name", ["lerobot", "zarr"])
def test_its_video_is_blamed(tmp_path, name):
    if name == "lerobot":
        fakes.write_lerobot(tmp_path, fakes.numbered([3, 2, 4, 3]), "v2.1", {})
    else:
        times = {"data/timestamp": np.arange(12) / 30}
        fakes.write_zarr(tmp_path / "replay_buffer.zarr", DATA, extra=times)
        for number, episode in enumerate(DATA):
            fakes.write_numbered_video(tmp_path / f"videos/{number}/0.mp4", range(len(episode)))
    fakes.write_video(min(tmp_path.rglob("*.mp4")), [fakes.numbered_frame(0, (16, 32))] * 3)
    assert sound_ones(name, tmp_path, r"expected \(32, 64\).*found \(16, 32\)") == [1, 2, 3]
