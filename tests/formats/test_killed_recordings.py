"""The finished episodes of a recording that was killed."""

import os
from functools import partial

import fakes
import numpy as np
import pytest
from fakes.lerobot import FIRST, SECOND, TABLE
from helpers import CAMERA, all_samples, pixels, sound_ones

from robofeed.datamodules import create
from robofeed.episodes import ACTION, DatasetError

DATA = fakes.episodes([3, 2, 4, 3], cameras=0)
samples = partial(all_samples, "lerobot")


def test_a_killed_v3_recording_keeps_the_frames_of_its_finished_files(tmp_path):
    fakes.write_lerobot(tmp_path, fakes.numbered([3, 2, 4]), video={}, per_file=2)
    for name in (TABLE, SECOND):
        os.truncate(tmp_path / name, 900)
    (tmp_path / FIRST).with_stem("file-000 2").write_bytes(b"cut")
    frames = samples(tmp_path, skip_broken=True)[CAMERA][:, 0]
    assert fakes.frame_numbers(pixels(frames)).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "videos", [[range(4), range(4, 10)], [range(6), range(6, 8), range(8, 10)]]
)
def test_a_killed_recordings_videos_that_are_cut_elsewhere_prove_nothing(tmp_path, videos):
    fakes.write_lerobot(tmp_path, fakes.numbered([2] * 5), video={}, per_file=4)
    for number, frames in enumerate(videos):
        path = tmp_path / f"videos/{CAMERA}/chunk-000/file-{number:03d}.mp4"
        fakes.write_numbered_video(path, frames)
    os.truncate(tmp_path / TABLE, 900)
    with pytest.raises(DatasetError, match="no spans"):
        samples(tmp_path, skip_broken=True, include=[4])
    assert len(samples(tmp_path, skip_broken=True, cameras=[])[ACTION]) == 10


@pytest.mark.parametrize("lose", [os.remove, lambda path: os.truncate(path, 900)])
def test_after_a_data_file_that_does_not_open_equal_lengths_prove_nothing(tmp_path, lose):
    fakes.write_lerobot(tmp_path, fakes.numbered([2] * 3), video={}, per_file=1)
    for number, frames in enumerate([range(4), range(4, 6)]):
        fakes.write_numbered_video(
            tmp_path / f"videos/{CAMERA}/chunk-000/file-{number:03d}.mp4", frames
        )
    os.truncate(tmp_path / TABLE, 900)
    lose(tmp_path / FIRST)
    with pytest.raises(DatasetError, match="no data file that opens for the earlier episode 0"):
        samples(tmp_path, skip_broken=True, include=[1])


def test_a_killed_v2_recording(tmp_path):
    path = fakes.write_lerobot(tmp_path, DATA, "v2.1") / "meta/episodes.jsonl"
    os.truncate(path, path.stat().st_size - 9)
    assert sound_ones("lerobot", tmp_path, "episodes.jsonl: line 4") == [0, 1, 2]


def test_a_killed_replay_buffer(tmp_path):
    fakes.write_zarr(tmp_path / "end", DATA, extra={"meta/episode_ends": np.array([3, 5, 9])})
    assert sound_ones("zarr", tmp_path / "end", "expected 9 rows, as .* says, found 12") == [
        0,
        1,
        2,
    ]
    actions = np.concatenate([episode.actions for episode in DATA])
    fakes.write_zarr(tmp_path / "rows", DATA, extra={"data/action": actions[:10]})
    assert sound_ones("zarr", tmp_path / "rows", "expected 12 rows, as .* says, found 10") == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("rows", [16, 24, 8, 7, 35])
def test_an_array_with_other_rows_for_each_episode_is_no_killed_recording(tmp_path, rows):
    fakes.write_zarr(tmp_path, DATA, extra={"data/state": np.ones((rows, 3))})
    with pytest.raises(DatasetError, match=f"expected 12 rows, as .* says, found {rows}"):
        create("zarr", root=tmp_path, skip_broken=True).setup("fit")
